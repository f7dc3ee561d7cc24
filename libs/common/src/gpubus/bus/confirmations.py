"""Turns a subscriber's healthy devices unknown while health does not confirm them, and back."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import NoReturn

from nats.js.errors import NotFoundError

from gpubus.bus.connection import BUS_ERRORS, RETRY_SECONDS, Bus
from gpubus.bus.shown_states import ShownStates
from gpubus.protocol.health import (
    BUS_AWAY,
    DEFAULT_SILENCE_SECONDS,
    HEALTH_AWAY,
    Confirmation,
    DeviceHealth,
)
from gpubus.protocol.messages import decode
from gpubus.protocol.subjects import CONFIRMATIONS, HEALTH_STREAM
from gpubus.runtime.tasks import together

_FIRST_CONFIRMATION_SECONDS = 3  # Health sends two a second.
_CHECK_SECONDS = 0.1
_RELEASE_CHECK_SECONDS = 2


class ConfirmationWatch:
    """Listens for health's confirmations on behalf of one subscriber, whose messages it `send`s."""

    def __init__(
        self,
        bus: Bus,
        subject: str,
        states: ShownStates,
        send: Callable[[list[DeviceHealth]], None],
    ) -> None:
        self.decided = asyncio.Event()  # Until then, it is too early to say either.
        self.feed_works = True  # A confirmation is no use to one whom the messages do not reach.
        self._bus = bus
        self._subject = subject
        self._states = states
        self._send = send
        self._valid_until = time.monotonic() + _FIRST_CONFIRMATION_SECONDS
        self._confirmed_at: float | None = None
        self._health_confirms = False  # whether it is of a release that does
        self._reconnected = bus.next_reconnect()
        self._must_compare = asyncio.Event()

    async def run(self) -> None:
        async with self._bus.listen(CONFIRMATIONS(), Confirmation, self._on_confirmation):
            await together(self._expire(), self._compare(), self._allow_for_earlier_release())

    def _on_confirmation(self, confirmation: Confirmation) -> None:
        self._health_confirms, self._confirmed_at = True, time.monotonic()
        if self.feed_works:
            self._trust(confirmation.valid_seconds)

    def _trust(self, seconds: float) -> None:
        self._valid_until = time.monotonic() + seconds
        missed_some = self._reconnected.is_set() and self._health_confirms
        if self._states.problem or missed_some or not self.decided.is_set():
            self._must_compare.set()
        self._states.problem, self._reconnected = "", self._bus.next_reconnect()
        self.decided.set()

    async def _expire(self) -> NoReturn:
        while True:
            # Two looks, since a caller that blocked the loop has confirmations waiting to be read.
            was_late = time.monotonic() > self._valid_until
            await asyncio.sleep(_CHECK_SECONDS)
            if was_late and time.monotonic() > self._valid_until and not self._states.problem:
                problem = HEALTH_AWAY if self._bus.client.is_connected else BUS_AWAY
                self._send(self._states.expire(problem, datetime.now(UTC)))
                if not self.decided.is_set():
                    self._must_compare.set()
                    self.decided.set()

    async def _compare(self) -> NoReturn:
        states = self._states
        while True:
            await self._must_compare.wait()
            self._must_compare.clear()
            states.begin_comparing()
            try:
                self._bus.require_connection()
                await self._bus.read(
                    HEALTH_STREAM,
                    self._subject,
                    lambda message: states.note_stored(decode(message.data, DeviceHealth)),
                    last_only=True,
                )
            except BUS_ERRORS:
                self._must_compare.set()
                await asyncio.sleep(RETRY_SECONDS)
            else:
                self._send(states.finish_comparing(datetime.now(UTC)))

    async def _allow_for_earlier_release(self) -> NoReturn:
        """Where health never confirms, all that can be shown is that JetStream answers."""
        while True:
            at = self._confirmed_at
            if at is None or time.monotonic() > at + _RELEASE_CHECK_SECONDS:
                with suppress(*BUS_ERRORS):
                    await self._check_release()
                    if not self._health_confirms:
                        self._trust(DEFAULT_SILENCE_SECONDS)
            await asyncio.sleep(_RELEASE_CHECK_SECONDS)

    async def _check_release(self) -> None:
        self._bus.require_connection()
        with suppress(NotFoundError):
            stream = await self._bus.jetstream.stream_info(HEALTH_STREAM.name)
            # A stream that is empty may have been made anew while health is away.
            if stream.config.description or stream.state.messages:
                self._health_confirms = stream.config.description == HEALTH_STREAM.description
