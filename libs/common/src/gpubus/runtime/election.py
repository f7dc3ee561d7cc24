"""One leader at a time, over any store that can compare and set.

Clocks are never compared between machines: a standby times how long the lock has stayed unchanged.
"""

import asyncio
import secrets
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NoReturn, Protocol, TypeVar

import structlog
from msgspec import Struct

log = structlog.get_logger()

T = TypeVar("T")

LEASE_SECONDS = 8.0
_VALID_SECONDS = 6.0  # shorter, so that a leader stops before a standby may start
_ABSENT_SECONDS = 1.0
_UNFIT_SECONDS = 1.5
_RENEW_SECONDS = 1.0
_POLL_SECONDS = 0.25
_CALL_SECONDS = 2.0


class LockError(Exception):
    """The store did not answer, or the lock has changed."""


class LockOwner(Struct, frozen=True, omit_defaults=True):
    identity: str = ""  # empty once released
    note: str = ""  # while locked, the leader's address; after release, its `Term.handover_note`
    absent: bool = False  # the store can tell that the holder is no longer connected to it


class Lock(Protocol):
    async def read(self) -> tuple[LockOwner, str] | None:
        """The holder and the lock's version, or None if there is no lock."""

    async def write(self, holder: LockOwner, version: str | None) -> None:
        """Replaces that version, or with None creates the lock. Every write makes a new version."""


class Term:
    """One spell as leader."""

    def __init__(self, handover: str | None, began_at: float) -> None:
        # None: the last leader vanished, and its writes may yet land. Empty: there was none.
        self.handover = handover
        self.handover_note: str | None = None  # set to hand over cleanly when cancelled
        self.renewed_at = began_at

    def valid(self) -> bool:
        """Check before each decision: a paused process wakes with its tasks still running."""
        return time.monotonic() < self.renewed_at + _VALID_SECONDS

    async def confirmed(self) -> None:
        """Returns once the lock has been renewed after this call."""
        asked_at = time.monotonic()
        while self.renewed_at < asked_at:
            await asyncio.sleep(_POLL_SECONDS / 5)


class Election:
    """Campaigns for a lock, and runs a job for as long as this process has it."""

    def __init__(self, lock: Lock, address: str = "") -> None:
        self.leader = LockOwner()  # as last seen
        self.term: Term | None = None
        self._lock = lock
        self._me = LockOwner(f"{socket.gethostname()}_{secrets.token_hex(4)}", address)
        self._complaint = ""

    def follows(self) -> bool:
        """Whether another process was last seen to lead."""
        return self.leader.identity not in ("", self._me.identity) and not self.leader.absent

    async def run(
        self, lead: Callable[[Term], Awaitable[object]], is_fit: Callable[[], bool] = lambda: True
    ) -> NoReturn:
        """Runs `lead` during each term, and cancels it when the term ends. If it returns, the
        lead is given up. A process that is not fit takes it only if no other does."""
        while True:
            term = self.term = await self._campaign(is_fit)
            log.info("leading", identity=self._me.identity, clean=term.handover is not None)
            job = asyncio.ensure_future(lead(term))
            keeper = asyncio.create_task(self._keep(term))
            try:
                await asyncio.wait([job, keeper], return_when=asyncio.FIRST_COMPLETED)
            finally:
                stopping = not keeper.done()
                job.cancel()
                await asyncio.wait([job])
                keeper.cancel()
                await asyncio.wait([keeper])
                self.term = None
                if stopping and term.handover_note is not None:
                    with suppress(LockError):
                        await self._replace_own(LockOwner(note=term.handover_note))
            if not job.cancelled():
                job.result()
            log.warning("no longer leading")

    async def _campaign(self, is_fit: Callable[[], bool]) -> Term:
        seen: str | None = None
        since = time.monotonic()
        while True:
            try:
                holder, version = await self._read() or (None, None)
                now = time.monotonic()
                if version != seen:
                    seen, since = version, now
                # A lock that has vanished may still have a leader who does not know it.
                self.leader = holder or self.leader
                released = not self.leader.identity
                patience = _ABSENT_SECONDS if holder and holder.absent else LEASE_SECONDS
                vacant_at = since + (0 if released else patience)
                due_at = vacant_at + (0 if is_fit() else _UNFIT_SECONDS)
                if self.leader == self._me or now >= due_at:
                    await self._call(self._lock.write(self._me, version))
                    # Finding our own name there proves nothing: a takeover whose answer was lost
                    # leaves it there too, with the leader before us still unfenced.
                    handover = self.leader.note if released else None
                    self.leader = self._me
                    return Term(handover, now)
            except LockError as error:
                self._complain(error)
            await asyncio.sleep(_POLL_SECONDS)

    async def _keep(self, term: Term) -> None:
        while True:
            await asyncio.sleep(_RENEW_SECONDS)
            if not term.valid():
                return
            now = time.monotonic()
            try:
                if not await self._replace_own(self._me):
                    return
                term.renewed_at = now
            except LockError as error:
                self._complain(error)

    async def _replace_own(self, holder: LockOwner) -> bool:
        self.leader, version = await self._read() or (self._me, None)
        if self.leader != self._me:
            return False
        await self._call(self._lock.write(holder, version))
        return True

    async def _read(self) -> tuple[LockOwner, str] | None:
        return await self._call(self._lock.read())

    async def _call(self, call: Awaitable[T]) -> T:
        try:
            async with asyncio.timeout(_CALL_SECONDS):
                return await call
        except TimeoutError:
            raise LockError("no answer") from None

    def _complain(self, error: LockError) -> None:
        if str(error) != self._complaint:
            self._complaint = str(error)
            log.warning("cannot take or renew the lead", cause=self._complaint)
