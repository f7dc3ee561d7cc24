"""The fleet's inventory and health, replayed from the bus."""

import asyncio
from collections.abc import Callable, Iterator

from nats.aio.msg import Msg

from gpubus.bus.connection import Bus
from gpubus.protocol.health import NodeHealth
from gpubus.protocol.inventory import Inventory
from gpubus.protocol.messages import decode
from gpubus.protocol.subjects import FLEET_STREAM, INVENTORY, SUMMARY
from gpubus.runtime.tasks import together


class FleetView:
    """`on_change` gets the node's name, also when the node has been forgotten.

    Through an outage the view keeps what it last knew.
    """

    def __init__(
        self, on_change: Callable[[str], None] = lambda _: None, *, node: str | None = None
    ) -> None:
        self.inventories: dict[str, Inventory] = {}
        self.health: dict[str, NodeHealth] = {}
        self.caught_up = asyncio.Event()
        self._on_change = on_change
        self._newly_heard: set[str] = set()  # nodes whose inventory is newer than their summary
        # NATS 2.9 takes one filter for each consumer, and refuses one that spans two subjects.
        self._subjects = [INVENTORY(node), SUMMARY(node)] if node else ["gpubus.*.*"]

    async def read(self, bus: Bus) -> None:
        for subject in self._subjects:
            await bus.read(FLEET_STREAM, subject, self._receive)

    async def follow(self, bus: Bus) -> None:
        """Runs until cancelled."""
        replayed = {subject: asyncio.Event() for subject in self._subjects}

        async def announce() -> None:
            for event in replayed.values():
                await event.wait()
            self.caught_up.set()

        parts = (bus.follow(FLEET_STREAM, s, self._receive, done) for s, done in replayed.items())
        await together(announce(), *parts)

    def healthy_devices(self, node: str) -> Iterator[str]:
        for group in self.health[node].groups if node in self.health else ():
            if group.state == "healthy":
                yield from group.devices

    def _receive(self, message: Msg) -> None:
        if message.subject.startswith(INVENTORY.prefix):
            inventory = decode(message.data, Inventory)
            self.inventories[inventory.node] = inventory
            self._newly_heard.add(inventory.node)
            self._on_change(inventory.node)
            return
        health = decode(message.data, NodeHealth)
        self.health[health.node] = health
        if health.forgotten and health.node not in self._newly_heard:
            del self.health[health.node]
            self.inventories.pop(health.node, None)
        self._newly_heard.discard(health.node)
        self._on_change(health.node)
