"""One leader at a time, over a lock on the bus."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from gpubus.bus.connection import connect
from gpubus.bus.lock import BusLock
from gpubus.runtime.election import Election, LockError, LockOwner
from tests.rig import eventually


@pytest.fixture(autouse=True)
def short_lease(monkeypatch):
    for name, seconds in {"LEASE": 2, "_VALID": 1.5, "_RENEW": 0.1, "_POLL": 0.02}.items():
        monkeypatch.setattr(f"gpubus.runtime.election.{name}_SECONDS", seconds)


@asynccontextmanager
async def campaigning(lock, handover_note=None):
    async def lead(term):
        term.handover_note = handover_note
        await asyncio.Future()

    election = Election(lock)
    task = asyncio.create_task(election.run(lead))
    try:
        yield election
    finally:
        task.cancel()
        await asyncio.wait([task])


async def test_a_write_replaces_only_the_version_that_it_names(settings):
    async with connect(settings, "test") as bus:
        lock, other = BusLock(bus, "one"), BusLock(bus, "other")
        assert await lock.read() is None
        await lock.write(LockOwner("a"), None)
        _, version = await lock.read()
        await other.write(LockOwner("z"), None)
        await lock.write(LockOwner("b"), version)
        for stale in (None, version):
            with pytest.raises(LockError):
                await lock.write(LockOwner("c"), stale)
        assert (await lock.read())[0] == LockOwner("b")


@pytest.mark.parametrize("words", ["handover note", pytest.param(None, marks=pytest.mark.slow)])
async def test_the_successor_learns_whether_the_handover_was_clean(settings, words):
    async with connect(settings, "test") as bus:
        first = campaigning(BusLock(bus, "x"), words)
        leader = await first.__aenter__()
        assert (await eventually(lambda: leader.term)).handover == ""
        async with campaigning(BusLock(bus, "x")) as standby:
            await eventually(standby.follows)
            assert standby.term is None
            await first.__aexit__(None, None, None)
            assert (await eventually(lambda: standby.term)).handover == words


@pytest.mark.slow
async def test_a_takeover_whose_answer_is_lost_is_still_unclean(settings):
    class Deaf(BusLock):
        answered = False

        async def write(self, holder, version):
            await super().write(holder, version)
            if not self.answered:
                self.answered = True
                raise LockError("no answer")

    async with connect(settings, "test") as bus:
        await BusLock(bus, "x").write(LockOwner("crashed"), None)
        async with campaigning(Deaf(bus, "x")) as election:
            assert (await eventually(lambda: election.term)).handover is None


async def test_an_eager_holder_is_absent_once_its_connection_is(settings):
    async with connect(settings, "standby") as bus:
        lock = BusLock(bus, "x", eager=True)
        async with connect(settings, "leader") as leaders:
            await BusLock(leaders, "x", eager=True).write(LockOwner("a"), None)
            assert not (await lock.read())[0].absent

        async def absent():
            return (await lock.read())[0].absent

        await eventually(absent)
