"""Keeps a `Board` in step with the bus."""

import asyncio
import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import NoReturn

from gpubus.base.errors import UserError
from gpubus.base.settings import BusSettings
from gpubus.bus.connection import BUS_ERRORS, Bus, connect
from gpubus.bus.fleet_view import FleetView
from gpubus.protocol import subjects
from gpubus.protocol.allocations import Allocation
from gpubus.protocol.allocator import WHO, BookedCard, WaitingPods
from gpubus.protocol.health import Judgement
from gpubus.protocol.messages import BadMessageError, Message, decode
from gpubus.runtime.tasks import together
from gpubus_cli.commands.history import read_history
from gpubus_cli.dashboard.board import Board
from gpubus_cli.output.card_status import read_booked_cards

_TICK_SECONDS = 0.25
_RECHECK_SECONDS = 5.0
_WATCHED_SECONDS = 10.0
_REST_PER_SECOND_ASKED = 10  # The allocator has pods to place.


class Follower:
    """Feeds a `Board` from the bus, and asks the allocator for what it does not publish."""

    def __init__(self) -> None:
        self.waiting = WaitingPods(pods=(), total=0)
        self._board = Board()
        self._stale: set[str] = set()
        self._view = FleetView(self._stale.add)
        self._shown_problem = ""
        self._bookings: dict[str, list[BookedCard]] = {}
        self._bus: Bus | None = None
        self._allocator_problem = ""
        self._recheck_at = 0.0
        self._watched_until = time.monotonic() + _WATCHED_SECONDS

    def board(self) -> Board:
        """Work is done only while somebody looks."""
        self._watched_until = time.monotonic() + _WATCHED_SECONDS
        if self._shown_problem != self._view.problem:
            self._shown_problem = self._view.problem
            self._stale.update(self._view.inventories)
        for name in self._stale:
            self._board.remove_node(name)
            if inventory := self._view.inventories.get(name):
                health = self._view.current_health(name)
                self._board.add_node(inventory, health, self._bookings.get(name, []))
        self._stale.clear()
        return self._board

    def problem(self) -> str:
        """Why the page may be out of date."""
        if not (self._bus and self._bus.client.is_connected):
            return "The dashboard cannot reach NATS. This is the last that it heard."
        if not self._view.caught_up.is_set():
            return "Waiting for the fleet. Is the health service running?"
        return self._view.problem or self._allocator_problem

    async def history(self, gpu: str) -> list[Judgement]:
        if self._bus and self._bus.client.is_connected:
            with suppress(*BUS_ERRORS):
                return await read_history(self._bus, gpu)
        raise UserError("The history cannot be read while NATS is away.")

    async def run(self, settings: BusSettings) -> None:
        async with (
            connect(settings, "dashboard", wait=True) as bus,
            bus.listen(subjects.HISTORY(), Judgement, self._board.note_fault),
            bus.listen(subjects.ALLOCATIONS(), Allocation, self._note_pod),
        ):
            self._bus = bus
            await together(self._view.follow(bus), self._recall_faults(bus), self._ask(bus))

    def _note_pod(self, allocation: Allocation) -> None:
        self._board.note_pod(allocation, datetime.now(UTC))
        self._recheck_at = 0.0

    async def _recall_faults(self, bus: Bus) -> None:
        """Starts the feed with each GPU's last events."""
        began = time.time()

        def recall(data: bytes) -> None:
            if (event := decode(data, Judgement)).time.timestamp() < began:
                self._board.note_fault(event)

        with suppress(*BUS_ERRORS):
            await bus.read(
                subjects.HISTORY_STREAM,
                subjects.HISTORY(),
                lambda message: recall(message.data),
                last_only=True,
            )

    async def _ask(self, bus: Bus) -> NoReturn:
        while True:
            began = time.monotonic()
            if not self._recheck_at <= began < self._watched_until:
                await asyncio.sleep(_TICK_SECONDS)
                continue
            self._recheck_at = began + _RECHECK_SECONDS
            try:
                bus.require_connection()
                bookings = await read_booked_cards(bus)
                self.waiting = await bus.ask(subjects.WAITING(), Message(), WaitingPods, WHO)
            except (UserError, BadMessageError, *BUS_ERRORS) as error:
                self._allocator_problem = f"Pods may be out of date: {error}"
                self._recheck_at = began + 1
                continue
            names = bookings.keys() | self._bookings.keys()
            self._stale.update(n for n in names if bookings.get(n) != self._bookings.get(n))
            self._bookings, self._allocator_problem = bookings, ""
            rest_seconds = _REST_PER_SECOND_ASKED * (time.monotonic() - began)
            await asyncio.sleep(min(max(rest_seconds, _TICK_SECONDS), 2 * _RECHECK_SECONDS))
