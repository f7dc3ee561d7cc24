"""Taking over from the last leader, and handing over to the next."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

import aiohttp
import msgspec
import structlog

from gpubus.kube.objects import Pod
from gpubus.kube.watch import Watch
from gpubus.runtime.election import LEASE_SECONDS, Election, Term
from gpubus_allocator.http.server import Handler
from gpubus_allocator.http.tls import Credentials
from gpubus_allocator.scheduling.loop import SchedulerLoop

log = structlog.get_logger()

_CATCH_UP_SECONDS = 0.5
_SETTLE_SECONDS = 0.5
_STUCK_SECONDS = LEASE_SECONDS + 4
_FORWARD_SECONDS = 20
_POLL_SECONDS = 0.01


@asynccontextmanager
async def as_leader(term: Term, loop: SchedulerLoop, pods: Watch[Pod]) -> AsyncIterator[None]:
    """Enters once every earlier write is in the ledger or can no longer land."""
    if term.handover is None:
        await _fence(loop, pods)
    elif term.handover.isdecimal():
        version = term.handover
        if not await _soon(lambda: pods.has_seen(version), _CATCH_UP_SECONDS):
            await _relist(pods)
    elif term.handover:
        await _fence(loop, pods)
    try:
        yield
    finally:
        settled = await _soon(lambda: not loop.scheduler.states.unsettled, _SETTLE_SECONDS)
        term.handover_note = pods.last_change if settled and pods.synced.is_set() else "unsettled"


async def _fence(loop: SchedulerLoop, pods: Watch[Pod]) -> None:
    """A paused leader may wake and write. Its writes name versions, so we move those versions."""
    await _relist(pods)
    states = loop.scheduler.states
    log.info("fencing the last leader", pods=loop.scheduler.writes.fence())
    loop.act()
    while left := states.unsettled:
        if not await _soon(lambda: states.unsettled < left, _STUCK_SECONDS):
            # Our term has not run out, so the API server answers, and it is these pods that cannot
            # be changed. They stay unplaced until they do change, but must not hold up all others.
            log.warning("some pods could not be fenced", pods=left)
            return


async def _relist(pods: Watch[Pod]) -> None:
    pods.relist()
    await pods.synced.wait()


async def _soon(condition: Callable[[], bool], seconds: float) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while not condition():
                await asyncio.sleep(_POLL_SECONDS)
    return condition()


def on_the_leader(
    path: str,
    handler: Handler,
    election: Election,
    session: aiohttp.ClientSession,
    credentials: Credentials | None,
) -> Handler:
    """A standby passes extender calls on, to a path from which they go no further."""

    async def handle(body: bytes) -> object:
        leader = election.leader
        if election.term or not (leader.identity and leader.note):
            return await handler(body)
        with suppress(aiohttp.ClientError, TimeoutError):
            async with session.post(
                f"{leader.note}/leader{path}",
                data=body,
                ssl=credentials.client() if credentials else True,
                timeout=aiohttp.ClientTimeout(total=_FORWARD_SECONDS, sock_connect=1),
                raise_for_status=True,
            ) as response:
                return msgspec.Raw(await response.read())
        return await handler(body)  # which answers that we cannot decide now

    return handle
