"""Evicts pods that a failed or missing device would otherwise leave hanging."""

import asyncio
import time
from contextlib import suppress
from typing import NoReturn

import structlog

from gpubus.kube.client import STRATEGIC_PATCH, ApiError, Kube
from gpubus.kube.events import timestamp
from gpubus.kube.objects import Pod, find_condition
from gpubus_allocator.faults.breaker import Breaker
from gpubus_allocator.faults.stranding import (
    REFUSED_BY_AGENT,
    Stranded,
    bound_by_another_scheduler,
    lost_race,
    stranded,
)
from gpubus_allocator.ledger.bound_pods import read_bound_devices
from gpubus_allocator.metrics import BREAKER_OPEN, EVICTIONS
from gpubus_allocator.scheduling.loop import PodStore, WriteError
from gpubus_allocator.scheduling.scheduler import Scheduler

log = structlog.get_logger()

_ROUND_SECONDS = 1.0
_RETRY_SECONDS = 10.0
_RACE_SECONDS = 10.0  # in which a card that is being given up may still come free
_AT_ONCE = 16
_DISRUPTED = "DisruptionTarget"


class Evictor:
    """Finds pods that are stuck where they are, and evicts them unless too many GPUs are down."""

    def __init__(
        self,
        scheduler: Scheduler,
        store: PodStore,
        kube: Kube,
        *,
        running_too: bool,
        breaker_percent: float,
    ) -> None:
        self.breaker = Breaker(scheduler.ledger, breaker_percent)
        self._ledger = scheduler.ledger
        self._states = scheduler.states
        self._store = store
        self._kube = kube
        self._running_too = running_too
        self._troubled: set[str] = set()  # nodes with a fault or a hold
        self._woken = asyncio.Event()
        self._writing = asyncio.Semaphore(_AT_ONCE)
        # By pod UID:
        self._suspects: dict[str, float] = {}  # when to look
        self._unserved_since: dict[str, float] = {}
        self._reported: dict[str, str] = {}

    def observe(self, pod: Pod) -> None:
        uid = pod.metadata.uid
        refused = any(
            status.state.waiting and status.state.waiting.reason in REFUSED_BY_AGENT
            for status in pod.all_statuses
        )
        unserved = uid in self._states.entries and bound_by_another_scheduler(pod)
        if refused or unserved or pod.spec.node_name in self._troubled:
            self._suspects.setdefault(uid, 0)

    def update(self, name: str) -> None:
        node = self._ledger.nodes.get(name)
        self.breaker.update(name)
        self._troubled.discard(name)
        if node is None or node.health is None:
            return
        if any(group.state == "unhealthy" for group in node.health.groups):
            self._troubled.add(name)
            # A program dies with its card, and its Job must hear the cause before kubelet's report.
            self._suspects |= dict.fromkeys(node.bookings, 0)
            self._woken.set()
        for uid in node.bookings:
            self.observe(self._states.pods[uid])

    async def run(self) -> NoReturn:
        pods = self._states.pods
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_ROUND_SECONDS):
                    await self._woken.wait()
            self._woken.clear()
            tripped, now = self.breaker.why_open(), time.monotonic()
            BREAKER_OPEN.set(bool(tripped))
            due = [uid for uid, due_at in self._suspects.items() if due_at <= now]
            await asyncio.gather(*(self._look(uid, tripped) for uid in due))
            self._reported = {u: r for u, r in self._reported.items() if u in pods}
            self._unserved_since = {u: t for u, t in self._unserved_since.items() if u in pods}

    async def _look(self, uid: str, tripped: str | None) -> None:
        async with self._writing:
            del self._suspects[uid]
            pod = self._states.pods.get(uid)
            if pod and (seconds := await self._handle(pod, tripped)):
                self._suspects.setdefault(uid, time.monotonic() + seconds)

    async def _handle(self, pod: Pod, tripped: str | None) -> float | None:
        """Returns how soon the pod needs another look, if it does."""
        node = self._ledger.nodes.get(pod.spec.node_name)
        if node is None or pod.metadata.deletion_timestamp:
            return None
        bound = read_bound_devices(pod, node, self._ledger.names)
        if bound.needs_devices:
            return await self._handle_unserved(pod)
        why = stranded(pod, bound.devices, node, running_too=self._running_too)
        if why is None or not self._has_controller(pod, why):
            return None
        if tripped:
            self._report(pod, "EvictionPaused", f"{why.cause}. Not evicted, because {tripped}.")
        elif await self._evict(pod, why):
            return None
        if why.card_is_lost:
            await self._mark_disrupted(pod, why)
        return _RETRY_SECONDS

    async def _handle_unserved(self, pod: Pod) -> float | None:
        """Such a pod has never run, so the breaker does not protect it."""
        uid, now = pod.metadata.uid, time.monotonic()
        entry = self._states.entries.get(uid)
        if entry is None or not bound_by_another_scheduler(pod):
            return None
        since, why = self._unserved_since.pop(uid, now), lost_race(entry)
        if why is None or uid in self._ledger.reservations:
            return _ROUND_SECONDS
        self._unserved_since[uid] = since
        if now < since + _RACE_SECONDS:
            return _ROUND_SECONDS
        if self._has_controller(pod, why) and not await self._evict(pod, why):
            return _RETRY_SECONDS
        return None

    def _has_controller(self, pod: Pod, why: Stranded) -> bool:
        """A pod without one is told what to do."""
        if pod.metadata.controller is None:
            advice = "No controller would replace this pod: delete it and create it again."
            self._report(pod, "DeviceUnavailable", f"{why.cause}. {advice}")
        return pod.metadata.controller is not None

    async def _evict(self, pod: Pod, why: Stranded) -> bool:
        """The API server gives an evicted pod the condition DisruptionTarget."""
        try:
            await self._store.evict(pod)
        except WriteError as error:
            self._report(pod, "EvictionBlocked", f"{why.cause}. Its eviction failed: {error}")
            return False
        EVICTIONS.inc()
        self._report(
            pod, "Evicted", f"{why.cause}. Evicted, so that a replacement lands elsewhere."
        )
        return True

    async def _mark_disrupted(self, pod: Pod, why: Stranded) -> None:
        """If the pod dies before it can be evicted, its Job is still not to count that."""
        shown = find_condition(pod.status.conditions, _DISRUPTED)
        if shown and shown.status == "True":
            return
        condition = {"type": _DISRUPTED, "status": "True", "reason": "DeviceLost"}
        condition |= {"message": why.cause, "lastTransitionTime": timestamp()}
        patch = {"metadata": {"uid": pod.metadata.uid}, "status": {"conditions": [condition]}}
        with suppress(ApiError):  # The next look tries again.
            path = f"{pod.path}/status"
            await self._kube.request("PATCH", path, patch, content_type=STRATEGIC_PATCH)

    def _report(self, pod: Pod, reason: str, message: str) -> None:
        if self._reported.get(pod.metadata.uid) != reason:
            self._reported[pod.metadata.uid] = reason
            log.warning(message, pod=pod.key, reason=reason)
            self._store.warn(pod, reason, message)
