"""Keeps each node's use measured or simulated, and sends it to whoever calls."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import NoReturn

from gpubus.base.errors import UserError
from gpubus.bus.booked_cards import read_booked_cards
from gpubus.bus.connection import BUS_ERRORS, Bus
from gpubus.cards import read_cards
from gpubus.protocol import subjects
from gpubus.protocol.allocator import BookedCard
from gpubus.protocol.messages import BadMessageError, encode
from gpubus.protocol.usage import NodeUsage, UsageCall
from gpubus.roles import AGENT
from gpubus.runtime.tasks import together
from gpubus_node_agent.node import Node
from gpubus_node_agent.usage import bookings
from gpubus_node_agent.usage.history import History
from gpubus_node_agent.usage.meter import Meter
from gpubus_node_agent.usage.simulated_load import simulate
from gpubus_node_agent.usage_settings import UsageSettings

_REST_SECONDS = 0.5  # between answers, however many call
_WORK_SECONDS = 0.002  # the longest that a simulated fleet's faults wait behind its reports
_SIMULATED_NODES_PER_SECOND = 50  # unasked, for the metrics


class UsageService:
    """Nothing here is journalled, queued or sent again: a report that cannot go now is dropped."""

    def __init__(self, nodes: list[Node], settings: UsageSettings, scraped: bool) -> None:
        self._nodes = {node.name: node for node in nodes}
        self._settings = settings
        self._simulated = nodes[0].inventory.simulated
        self._scraped = scraped
        self._simulation_seconds = len(nodes) / _SIMULATED_NODES_PER_SECOND
        stale_seconds = settings.stale_seconds + 2 * self._simulation_seconds
        self.histories = {
            node: History(settings.usage_seconds, stale_seconds, averaged=not self._simulated)
            for node in nodes
        }
        self._wanted: dict[Node, None] = {}
        self._spread_seconds = 0.0
        self._called = asyncio.Event()

    async def measure(self) -> None:
        """Needs no bus."""
        for node, history in self.histories.items() if not self._simulated else ():
            await Meter(node, history, self._settings).run()

    async def serve(self, bus: Bus) -> None:
        async with bus.listen(subjects.USAGE_CALL(), UsageCall, self._on_call):
            unasked = [self._keep_simulating(bus)] if self._simulated and self._scraped else []
            await together(self._answer(bus), *unasked)

    def _on_call(self, call: UsageCall) -> None:
        for name in self._nodes.keys() & {call.node} if call.node else self._nodes:
            self._wanted[self._nodes[name]] = None
            self._spread_seconds = call.spread_seconds
            self._called.set()

    async def _answer(self, bus: Bus) -> NoReturn:
        while True:
            await self._called.wait()
            # So that a fleet's agents do not all send at once.
            await asyncio.sleep(random.uniform(0, self._spread_seconds / len(self._wanted)))
            self._called.clear()
            nodes, self._wanted = list(self._wanted), {}
            async for node in self._refreshed(bus, nodes):
                report = self.histories[node].report(time.monotonic()) or NodeUsage(
                    node=node.name, problems=("the agent has no recent measurement",)
                )
                subject, data = subjects.USAGE(node.name), encode(report)
                if bus.client.is_connected and bus.fits(subject, data):
                    with suppress(*BUS_ERRORS):
                        await bus.client.publish(subject, data)
            await asyncio.sleep(_REST_SECONDS)

    async def _keep_simulating(self, bus: Bus) -> NoReturn:
        while True:
            await asyncio.sleep(max(self._settings.usage_seconds, self._simulation_seconds))
            async for _ in self._refreshed(bus, list(self._nodes.values())):
                pass

    async def _refreshed(self, bus: Bus, nodes: Sequence[Node]) -> AsyncIterator[Node]:
        """Each node, once its history is up to date."""
        booked = await self._ask_allocator(bus, nodes) if self._simulated else None
        rested_at = time.monotonic()
        for node in nodes:
            if self._simulated:
                self.histories[node].record(_simulate(node, booked), time.monotonic())
            yield node
            if time.monotonic() - rested_at > _WORK_SECONDS:
                await asyncio.sleep(_WORK_SECONDS / 2)
                rested_at = time.monotonic()

    async def _ask_allocator(
        self, bus: Bus, nodes: Sequence[Node]
    ) -> dict[str, list[BookedCard]] | None:
        """A simulated node without a kubelet has no other way to learn of its pods."""
        may_ask = bus.user != AGENT.name  # That login must not see other nodes' pods.
        if may_ask and nodes[0].inventory.delivery.mode == "none":
            with suppress(UserError, BadMessageError, *BUS_ERRORS):
                bus.require_connection()
                return await read_booked_cards(bus, nodes[0].name if len(nodes) == 1 else None)
        return None


def _simulate(node: Node, booked: dict[str, list[BookedCard]] | None) -> NodeUsage:
    cards = read_cards(node.inventory)
    if (tenants := node.tenants()) is not None:
        pods = bookings.of_tenants(tenants, cards)
    elif booked is not None:
        pods = bookings.of_allocator(booked.get(node.name, ()), cards)
    else:
        problem = "neither kubelet nor the allocator has told the agent of its pods"
        return NodeUsage(node=node.name, simulated=True, problems=(problem,))
    return simulate(node.inventory, cards, pods, time.time())
