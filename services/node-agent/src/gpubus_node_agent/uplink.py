"""Carries any number of nodes' inventories, events and heartbeats over one connection."""

import asyncio
import secrets
from collections.abc import Iterable
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import NoReturn

import structlog
from nats.aio.msg import Msg

from gpubus.bus.connection import BUS_ERRORS, RETRY_SECONDS, Bus
from gpubus.bus.stream_writer import StreamWriter
from gpubus.protocol import subjects
from gpubus.protocol.agent import Command, Heartbeat, Hello, Receipt
from gpubus.protocol.health import NodeHealth
from gpubus.protocol.messages import decode, encode
from gpubus.protocol.repair import RepairOrders
from gpubus.runtime.tasks import together
from gpubus_node_agent.node import Node

log = structlog.get_logger()


class _Queue:
    """Nodes that have something to send, each listed once."""

    def __init__(self) -> None:
        self._nodes: dict[Node, None] = {}
        self._filled = asyncio.Event()

    def add(self, *nodes: Node) -> None:
        self._nodes.update(dict.fromkeys(nodes))
        self._filled.set()

    async def take(self) -> Iterable[Node]:
        await self._filled.wait()
        self._filled.clear()
        nodes, self._nodes = self._nodes, {}
        return nodes


class Uplink:
    """Sends what the nodes have to say, and passes on health's receipts and operators' commands."""

    def __init__(self, bus: Bus, nodes: list[Node], heartbeat_seconds: float) -> None:
        self._bus = bus
        self._nodes = nodes
        self._heartbeat_seconds = heartbeat_seconds
        self._session = ""
        self._announced = False
        self._to_greet: set[Node] = set()
        self._events = _Queue()
        self._inventories = _Queue()
        self._sent_inventories: dict[Node, bytes] = {}
        for node in nodes:
            node.on_event = self._events.add
            node.on_inventory(partial(self._on_inventory, node))

    async def run(self) -> None:
        async with AsyncExitStack() as stack:
            for node in self._nodes:
                on_receipt = partial(self._on_receipt, node)
                listener = self._bus.listen(subjects.RECEIPTS(node.name), Receipt, on_receipt)
                await stack.enter_async_context(listener)
                orders = subjects.REPAIR_ORDERS(node.name)
                listener = self._bus.listen(orders, RepairOrders, node.hardware.repairs.on_orders)
                await stack.enter_async_context(listener)
                await self._bus.answer(
                    subjects.COMMANDS(node.name), Command, node.obey, overlap=True
                )
            roll_call = self._bus.listen(subjects.ROLL_CALL(), Receipt, lambda _: self._greet_all())
            await stack.enter_async_context(roll_call)
            delivering = (node for node in self._nodes if node.inventory.delivery.mode != "none")
            await together(self._sessions(), *map(self._follow_health, delivering))

    async def _sessions(self) -> NoReturn:
        while True:
            try:
                await self._bus.until_reconnect(self._serve())
            except BUS_ERRORS as error:
                log.warning("cannot report", cause=repr(error))
                with suppress(TimeoutError):
                    async with asyncio.timeout(8 * RETRY_SECONDS):
                        await self._bus.next_reconnect().wait()

    async def _serve(self) -> None:
        """Says everything again, since the server may have lost it."""
        await self._bus.round_trip()
        await self._bus.create_streams()
        self._session = secrets.token_hex(6)
        self._inventories.add(*self._nodes)
        self._greet_all()
        await together(self._send_inventories(), self._send_events(), self._send_heartbeats())

    def _greet_all(self) -> None:
        self._to_greet.update(self._nodes)
        self._events.add(*self._nodes)

    def _on_inventory(self, node: Node) -> None:
        self._inventories.add(node)

    def _on_receipt(self, node: Node, receipt: Receipt) -> None:
        node.receive(receipt)
        if receipt.ask == "hello":
            self._to_greet.add(node)
            # Another agent may have used this node's name, and stored its own inventory.
            self._sent_inventories.pop(node, None)
            self._inventories.add(node)
        elif receipt.ask == "resend":
            node.events.rewind()
        self._events.add(node)

    async def _send_inventories(self) -> NoReturn:
        writer = StreamWriter(self._bus, subjects.FLEET_STREAM)
        self._sent_inventories.clear()
        while True:
            latest = {node: node.inventory for node in await self._inventories.take()}
            encoded = {node: encode(inventory) for node, inventory in latest.items()}
            await writer.write(
                (subjects.INVENTORY(node.name), data)
                for node, data in encoded.items()
                if data != self._sent_inventories.get(node)
            )
            self._sent_inventories |= encoded
            for node, inventory in latest.items():
                node.mark_published(inventory)
            if not self._announced:
                self._announced = True
                log.info("ready", nodes=len(self._nodes))

    async def _send_events(self) -> NoReturn:
        publish = self._bus.client.publish
        while True:
            for node in await self._events.take():
                if node in self._to_greet:
                    self._to_greet.remove(node)
                    hello = Hello(
                        node=node.name,
                        session=self._session,
                        journal=node.events.id,
                        gpus=node.events.progress(),
                    )
                    if self._bus.fits(subject := subjects.HELLO(node.name), data := encode(hello)):
                        await publish(subject, data)
                for event in list(node.events.unsent()):
                    # The stream drops a repeated id; health, a plain subscriber, still hears it.
                    headers = {"Nats-Msg-Id": event.id}
                    if self._bus.fits(subject := subjects.EVENTS(node.name), data := encode(event)):
                        await publish(subject, data, headers=headers)

    async def _send_heartbeats(self) -> NoReturn:
        while True:
            await asyncio.sleep(self._heartbeat_seconds)
            for node in self._nodes if self._bus.client.is_connected else ():
                stalled = node.events.stalled()
                beat = Heartbeat(node=node.name, session=self._session, stalled=stalled)
                await self._bus.client.publish(subjects.HEARTBEAT(node.name), encode(beat))

    async def _follow_health(self, node: Node) -> NoReturn:
        def on_summary(message: Msg) -> None:
            node.receive_health(decode(message.data, NodeHealth))

        subject = subjects.SUMMARY(node.name)
        await self._bus.follow(subjects.FLEET_STREAM, subject, on_summary, node.knows_health)
