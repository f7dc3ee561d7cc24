"""Keeps the board and the feed in step with the bus, and asks for what is not published."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from functools import lru_cache
from typing import NoReturn, TypeVar

from gpubus.base.errors import UserError
from gpubus.base.settings import BusSettings
from gpubus.bus.connection import BUS_ERRORS, RETRY_SECONDS, Bus, connect
from gpubus.bus.fleet_view import FleetView
from gpubus.bus.usage import read_usage
from gpubus.protocol import subjects
from gpubus.protocol.allocations import Allocation
from gpubus.protocol.allocator import WHO, Explanation
from gpubus.protocol.health import Judgement
from gpubus.protocol.messages import decode
from gpubus.protocol.usage import NodeUsage
from gpubus.runtime.tasks import together
from gpubus_cli.commands.history import read_history
from gpubus_cli.commands.pods import pod_name
from gpubus_cli.dashboard.answer import Answer
from gpubus_cli.dashboard.board import Board
from gpubus_cli.dashboard.feed import FEED_LENGTH, Feed
from gpubus_cli.output.allocator_state import AllocatorState, read_allocator_state
from gpubus_cli.output.card_status import node_status
from gpubus_cli.output.render import counted

T = TypeVar("T")

_QUESTIONS_KEPT = 64  # of each kind
_NODES_AT_ONCE = 100
_LOSS_SHOWN_SECONDS = 600
_LOST_NODES_NAMED = 5


class Follower:
    """All that the dashboard knows. Work is done only while somebody looks."""

    def __init__(self) -> None:
        self.board = Board()
        self.feed = Feed()
        self.allocator: AllocatorState | None = None  # as the board has it
        self.has_fleet = False
        self._bus: Bus | None = None
        self._stale: set[str] = set()
        self._view = self._newest_view = FleetView()
        self._shown_problem = ""
        self._lost: dict[str, float] = {}  # by node: until when its loss is shown
        self._allocator = self._answer(read_allocator_state, 5)
        self._updating = asyncio.Lock()
        kept = lru_cache(_QUESTIONS_KEPT)
        self.history = kept(self._history)
        self.explanation = kept(self._explanation)
        self.usage = kept(self._usage)

    @property
    def is_connected(self) -> bool:
        return bool(self._bus and self._bus.client.is_connected)

    @property
    def is_current(self) -> bool:
        return self.is_connected and self._view is self._newest_view and self._view.following

    async def update(self) -> None:
        await self._allocator.refresh()
        async with self._updating:
            before = self.allocator
            now = self.allocator = self._allocator.value if self.is_connected else None
            if (before is None) != (now is None) or self._shown_problem != self._view.problem:
                self._shown_problem = self._view.problem
                self._stale.update(self._view.inventories)
            elif before and now and before is not now:
                names = before.nodes.keys() | now.nodes.keys()
                self._stale.update(name for name in names if before.on(name) != now.on(name))
            for count in range(1, len(self._stale) + 1):
                self._update_node(self._stale.pop())
                if count % _NODES_AT_ONCE == 0:
                    await asyncio.sleep(0)  # or NATS's heartbeats would be missed

    def problems(self) -> list[str]:
        """Why the page is out of date or incomplete."""
        if not self.is_connected:
            last = " This is the last that it heard." if self.has_fleet else ""
            return [f"The dashboard cannot reach NATS.{last}"]
        if not self.is_current:
            return ["Waiting for the fleet. Is the health service running?"]
        problems = [self._view.problem]
        if self._allocator.problem:
            problems.append(f"Pods and bookings are not known: {self._allocator.problem}")
        elif self.allocator is None:
            problems.append("Pods and bookings are not known yet: asking the allocator.")
        now, known = time.monotonic(), self._view.inventories
        self._lost = {n: until for n, until in self._lost.items() if n not in known and now < until}
        if lost := sorted(self._lost):
            rest = ", ..." if len(lost) > _LOST_NODES_NAMED else ""
            problems.append(
                f"NATS has come back without {counted(len(lost), 'node')}, which no agent has "
                f"reported since: {', '.join(lost[:_LOST_NODES_NAMED])}{rest}."
            )
        return list(filter(None, problems))

    async def run(self, settings: BusSettings) -> None:
        async with (
            connect(settings, "dashboard", wait=True) as bus,
            bus.listen(subjects.HISTORY(), Judgement, self.feed.note_fault),
            bus.listen(subjects.ALLOCATIONS(), Allocation, self._note_pod),
        ):
            self._bus = bus
            while True:
                await bus.until_reconnect(together(self._follow(bus), self._recall_faults(bus)))

    async def _follow(self, bus: Bus) -> None:
        """Each connection gets a view of its own, which holds only what NATS has now."""
        view = self._newest_view = FleetView(self._stale.add)

        async def adopt() -> None:
            await view.caught_up.wait()
            gone = self._view.inventories.keys() - view.inventories.keys()
            self._lost |= dict.fromkeys(gone, time.monotonic() + _LOSS_SHOWN_SECONDS)
            self._stale.update(gone, view.inventories)
            self._view, self.has_fleet = view, True

        await together(view.follow(bus), adopt())

    async def _recall_faults(self, bus: Bus) -> NoReturn:
        while True:
            try:
                await self._read_missed_faults(bus)
                await asyncio.Future()
            except BUS_ERRORS:
                await asyncio.sleep(RETRY_SECONDS)

    async def _read_missed_faults(self, bus: Bus) -> None:
        """The whole history is too much to read, so each GPU's last events say where to look."""
        last: list[Judgement] = []
        await bus.read(
            subjects.HISTORY_STREAM,
            subjects.HISTORY(),
            lambda message: last.append(decode(message.data, Judgement)),
            last_only=True,
        )
        latest = sorted(last, key=lambda event: event.time, reverse=True)[:FEED_LENGTH]
        for gpu in dict.fromkeys(event.gpu for event in latest):
            for event in await read_history(bus, gpu):
                self.feed.note_fault(event)

    def _update_node(self, name: str) -> None:
        status = None
        if inventory := self._view.inventories.get(name):
            bookings = self.allocator.on(name) if self.allocator else None
            status = node_status(inventory, self._view.current_health(name), bookings)
        self.board.set_node(name, status)

    def _note_pod(self, allocation: Allocation) -> None:
        self.feed.note_pod(allocation, datetime.now(UTC))
        self._allocator.note_change()

    def _answer(self, ask: Callable[[Bus], Awaitable[T]], every_seconds: float) -> Answer[T]:
        async def ask_if_connected() -> T:
            if not (self._bus and self.is_connected):
                raise UserError("NATS is away")
            return await ask(self._bus)

        return Answer(ask_if_connected, every_seconds)

    def _history(self, gpu: str) -> Answer[list[Judgement]]:
        return self._answer(lambda bus: read_history(bus, gpu), 2)

    def _explanation(self, pod: str) -> Answer[Explanation]:
        return self._answer(
            lambda bus: bus.ask(subjects.EXPLAIN(), pod_name(pod), Explanation, WHO), 5
        )

    def _usage(self, node: str | None) -> Answer[dict[str, NodeUsage]]:
        """Of one node, or of all."""
        return self._answer(
            lambda bus: read_usage(bus, [node] if node else list(self._view.inventories)), 10
        )
