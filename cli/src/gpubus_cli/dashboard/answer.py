"""What is not published must be asked for. This asks only while somebody looks."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from gpubus.base.errors import UserError
from gpubus.bus.connection import BUS_ERRORS
from gpubus.protocol.messages import BadMessageError

T = TypeVar("T")

_PATIENCE_SECONDS = 1.0
_RETRY_SECONDS = 1.0
_REST_PER_SECOND_ASKED = 10  # Whoever answers has other work.
_LONGEST_REST_SECONDS = 15.0
_OUTDATED_SECONDS = 5.0  # past the time at which it should have been asked again


class Answer(Generic[T]):
    """The latest answer to one question. `value` is None while there is none that still holds."""

    def __init__(self, ask: Callable[[], Awaitable[T]], every_seconds: float) -> None:
        self.value: T | None = None
        self.problem = ""  # why the last try failed
        self._ask = ask
        self._every_seconds = every_seconds
        self._asking: asyncio.Task[None] | None = None
        self._rested_at = self._due_at = 0.0
        self._changed = False

    def note_change(self) -> None:
        self._changed = True

    async def refresh(self) -> None:
        """Waits, and only briefly, if there is nothing to show meanwhile."""
        now = time.monotonic()
        if self._asking and self._asking.done():
            finished, self._asking = self._asking, None
            finished.result()
        if not self._asking and now >= (self._rested_at if self._changed else self._due_at):
            if now > self._due_at + _OUTDATED_SECONDS:
                self.value, self.problem = None, ""
            self._changed, self._asking = False, asyncio.create_task(self._ask_once())
        if self._asking and self.value is None and not self.problem:
            await asyncio.wait([self._asking], timeout=_PATIENCE_SECONDS)

    async def _ask_once(self) -> None:
        began = time.monotonic()
        try:
            self.value, self.problem = await self._ask(), ""
        except (UserError, BadMessageError, *BUS_ERRORS) as error:
            self.value, self.problem = None, str(error) or "no answer"
            self._rested_at = self._due_at = time.monotonic() + _RETRY_SECONDS
            return
        now = time.monotonic()
        self._rested_at = now + min(_REST_PER_SECOND_ASKED * (now - began), _LONGEST_REST_SECONDS)
        self._due_at = max(self._rested_at, now + self._every_seconds)
