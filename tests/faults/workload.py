"""Pods that come and go, and cards that fail and are cleared."""

import asyncio
import contextlib
import itertools
import random
from collections import Counter

from urllib3.exceptions import HTTPError

from gpubus.bus.connection import BUS_ERRORS, NobodyAnsweredError
from gpubus.protocol import subjects
from gpubus.protocol.agent import Command, Outcome
from tests.faults import checks
from tests.faults.system import CANARY, CARDS, NODE_OF, SHARE, URGENT
from tests.rig.api import ApiError

API_ERRORS = (ApiError, HTTPError)
WORKING_CARDS = [gpu for gpu, node in NODE_OF.items() if node != CANARY]
POPULATION = 24  # more than fit, so that some always wait
CHURN_SECONDS = 0.1


def gpu_pod(name, *, count=1, memory_mib=100, cores=10, canary=False, **spec):
    limits = {SHARE: count, "nvidia.com/gpumem": memory_mib, "nvidia.com/gpucores": cores}
    resources = {"limits": {name: str(amount) for name, amount in limits.items()}}
    spec |= {
        "schedulerName": "gpubus",
        "nodeSelector": {"canary": str(canary).lower()},
        "containers": [{"name": "main", "image": "none", "resources": resources}],
    }
    return {"kind": "Pod", "metadata": {"name": name}, "spec": spec}


class Workload:
    def __init__(self, cluster, bus, seed):
        self.counts = Counter()
        self.failed = set()  # the cards that agents have accepted a grave Xid or a hold for
        self.event_ids = set()  # accepted in this round
        self.standing = set()  # failed before this round, and left alone during it
        self._cluster = cluster
        self._bus = bus
        self._seed = seed
        self._names = (f"pod-{number}" for number in itertools.count())
        self._assignments = {}

    @contextlib.asynccontextmanager
    async def running(self, number):
        """One round. Every command has been accepted when it ends."""
        self.event_ids.clear()
        self.standing = set(self._random(number).sample(sorted(self.failed), len(self.failed))[:2])
        stop = asyncio.Event()
        async with asyncio.TaskGroup() as group:
            group.create_task(self._churn(self._random(number, "pods"), stop))
            for gpu in WORKING_CARDS:
                group.create_task(self._trouble(gpu, self._random(number, gpu), stop))
            yield
            stop.set()

    async def pods(self):
        """Every listing is checked. We list before each delete, so most bookings are seen."""
        pods = await asyncio.to_thread(self._cluster.list, "Pod", "default")
        checks.no_card_overcommitted(pods)
        for pod in filter(checks.given, pods):
            name, devices = pod["metadata"]["name"], checks.given(pod)
            if name not in self._assignments:
                self.counts["pods placed"] += 1
                broken = self.standing & {device["gpu"] for device in devices}
                assert not broken, f"{name} was placed on {broken}"
            assert self._assignments.setdefault(name, devices) == devices, f"{name} was moved"
        return pods

    async def command(self, gpu, kind, **fields):
        """Repeats the command until the card's agent has taken it."""
        command, subject = Command(kind=kind, gpu=gpu, **fields), subjects.COMMANDS(NODE_OF[gpu])
        while True:
            with contextlib.suppress(NobodyAnsweredError, *BUS_ERRORS):
                self._bus.require_connection()
                async with asyncio.timeout(6):  # An agent answers within five seconds.
                    return await self._bus.ask(subject, command, Outcome, "the agent")
            await asyncio.sleep(0.1)

    def _random(self, *purpose):
        return random.Random(repr((self._seed, *purpose)))

    async def _churn(self, rng, stop):
        while not await _set_within(stop, CHURN_SECONDS):
            with contextlib.suppress(*API_ERRORS):
                pods = await self.pods()
                workloads = checks.workloads(pods)
                if len(workloads) >= POPULATION:
                    await self._delete(rng.choice(workloads))
                for pod in self._random_workload(rng):
                    await asyncio.to_thread(self._cluster.create, pod)
                    self.counts["pods created"] += 1

    def _random_workload(self, rng):
        """A pod or a gang. Some may preempt, and every victim ends at once."""
        name, draw = next(self._names), rng.random()
        fields = {
            "count": rng.choice((1, 1, 1, 2)),
            "memory_mib": rng.choice((3000, 6000, 9000, 15000)),
            "cores": rng.choice((10, 30, 50)),
            "terminationGracePeriodSeconds": 0,
        } | ({"priorityClassName": URGENT} if rng.random() < 0.2 else {})
        if draw < 0.15:
            return [gpu_pod(name, nodeName=rng.choice(sorted(CARDS.keys() - {CANARY})), **fields)]
        if draw > 0.3:
            return [gpu_pod(name, **fields)]
        self.counts["gangs created"] += 1
        gang = {
            "labels": {checks.GANG: name},
            "annotations": {"gpubus.dev/gang-size": str(checks.GANG_SIZE)},
        }
        members = [gpu_pod(f"{name}-{n}", **fields | {"count": 1}) for n in range(checks.GANG_SIZE)]
        return [one | {"metadata": one["metadata"] | gang} for one in members]

    async def _delete(self, pods):
        for pod in pods:
            with contextlib.suppress(ApiError):  # It may have been preempted.
                await asyncio.to_thread(self._cluster.delete, "Pod", pod["metadata"]["name"])

    async def tidy(self):
        """Deletes what is left of gangs that a fault kept us from creating or deleting whole."""
        for pods in checks.workloads(await self.pods()):
            if checks.gang_of(pods[0]) and len(pods) < checks.GANG_SIZE:
                await self._delete(pods)

    async def _trouble(self, gpu, rng, stop):
        while not await _set_within(stop, rng.expovariate(1)):
            draw = 1 if gpu in self.standing else rng.random()
            if gpu in self.failed and draw < 0.4:
                what, outcome = "clears", await self.command(gpu, "clear")
                self.failed.discard(gpu)
            elif draw < 0.04:
                what, outcome = "holds", await self.command(gpu, "hold", text="drill")
                self.failed.add(gpu)
            elif draw < 0.18:
                xid = rng.choice((48, 79, 119))
                what, outcome = "grave Xids", await self.command(gpu, "inject", xid=xid)
                self.failed.add(gpu)
            else:
                xid = rng.choice((13, 31, 43))
                what, outcome = "mild Xids", await self.command(gpu, "inject", xid=xid)
            self.counts[what] += 1
            self.event_ids.add(outcome.event_id)


async def _set_within(event, seconds):
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()
