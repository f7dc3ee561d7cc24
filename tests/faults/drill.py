"""Strikes a working system with one fault after another, and checks it after each."""

import asyncio
import contextlib
import itertools
import random
import time
from typing import NamedTuple

import msgspec

from gpubus.bus.connection import BUS_ERRORS, NobodyAnsweredError, connect
from gpubus.kube.objects import Pod
from gpubus.protocol import subjects
from gpubus.protocol.allocator import WHO, Allocations, Submission
from gpubus.protocol.health import DeviceHealth
from tests.faults import checks
from tests.faults.faults import FAULTS, WIPE
from tests.faults.system import CANARY, CARDS, System
from tests.faults.workload import API_ERRORS, Workload, gpu_pod
from tests.rig import eventually

ROUND_SECONDS = 180


class Recovery(NamedTuple):
    """From the strike until a new pod has been placed, a new Xid judged, and after both, a new
    fault has reached the allocator."""

    fault: str
    placing_seconds: float
    judging_seconds: float
    avoiding_seconds: float


async def drill(folder, *, seed, count=None, kinds=tuple(FAULTS), nats_program=None, report=print):
    """Every kind of fault comes once before any comes again. Returns recoveries and counts."""
    rng = random.Random(seed)
    order = itertools.chain.from_iterable(rng.sample(kinds, len(kinds)) for _ in itertools.count())
    recoveries = []
    async with (
        System(folder, nats_program) as system,
        connect(system.nats.settings("operator"), "drill", wait=True) as bus,
    ):
        rounds = _Rounds(system, bus, Workload(system.cluster, bus, seed), rng)
        async with bus.listen(subjects.HEALTH(), DeviceHealth, rounds.hear):
            await rounds.settle()
            for number, fault in enumerate(itertools.islice(order, count or len(kinds)), 1):
                report(f"seed {seed}, fault {number}: {fault}")
                async with asyncio.timeout(ROUND_SECONDS):
                    recoveries.append(await rounds.strike(number, fault))
    return recoveries, rounds.workload.counts


class _Rounds:
    def __init__(self, system, bus, workload, rng):
        self.workload = workload
        self._system = system
        self._bus = bus
        self._rng = rng
        self._lies = []

    def hear(self, health):
        healed = health.gpu in self.workload.standing and health.state != "unhealthy"
        if healed or health.reason == "agent_silent":
            self._lies.append(health)

    async def strike(self, number, fault):
        system, workload = self._system, self.workload
        async with workload.running(number):
            await asyncio.sleep(self._rng.uniform(0.2, 0.8))
            began = time.monotonic()
            async with FAULTS[fault](system, self._rng):
                times = await asyncio.gather(self._places(f"canary-{number}"), self._judges())
                times.append(await self._avoids())
            await asyncio.sleep(0.5)  # under load, for a leader that has just woken
        if fault == WIPE:
            workload.event_ids.clear()  # The history goes with the storage. Open faults must not.
        await system.until_ready()
        await self.settle()
        return Recovery(fault, *(ended - began for ended in times))

    async def settle(self):
        """Safety is checked at once. The rest has a minute to come true."""
        workload = self.workload

        async def settled():
            await _outside_eventually(workload.tidy())
            pods = await _outside_eventually(workload.pods())
            try:
                await checks.no_fault_lost(self._bus, workload.failed, workload.event_ids)
                checks.no_pod_stuck(pods, workload.failed)
                await checks.no_booking_leaked(self._bus, pods)
            except (NobodyAnsweredError, *BUS_ERRORS) as error:
                raise AssertionError(f"the bus does not answer: {error!r}") from error
            return True

        await eventually(settled, interval_s=0.2)
        await self._avoids()  # News comes in order, so the allocator has heard all the rest.
        assert not self._lies
        assert all(service.alive for service in self._system.services)

    async def _places(self, name):
        cluster = self._system.cluster

        def placed():
            with contextlib.suppress(*API_ERRORS):
                return checks.given(
                    cluster.get("Pod", name) or cluster.create(gpu_pod(name, canary=True))
                )

        await eventually(lambda: asyncio.to_thread(placed))
        placed_at = time.monotonic()
        await asyncio.to_thread(cluster.delete, "Pod", name)
        return placed_at

    async def _judges(self):
        """Several tries overlap, so that one that is lost does not count as downtime."""
        tries = []
        while not any(one.done() and one.result().judged for one in tries):
            command = self.workload.command(CARDS[CANARY][0], "inject", xid=43)
            tries.append(asyncio.create_task(command))
            await asyncio.wait(tries[-1:], timeout=0.25)
        for one in tries:
            one.cancel()
        return time.monotonic()

    async def _avoids(self):
        probe = Submission(pods=(msgspec.convert(gpu_pod("probe", canary=True), Pod),))

        async def would_be(status):
            with contextlib.suppress(NobodyAnsweredError, *BUS_ERRORS):
                async with asyncio.timeout(2):
                    plan = await self._bus.ask(subjects.PLAN(), probe, Allocations, WHO)
                return plan.pods[0].status == status

        await self.workload.command(CARDS[CANARY][0], "hold", text="probe")
        await eventually(lambda: would_be("pending"))
        avoided_at = time.monotonic()
        await self.workload.command(CARDS[CANARY][0], "clear")
        await eventually(lambda: would_be("placed"))
        return avoided_at


async def _outside_eventually(check):
    """`eventually` takes a failed assert for "not yet"."""
    try:
        return await check
    except AssertionError as error:
        raise RuntimeError(str(error)) from error
