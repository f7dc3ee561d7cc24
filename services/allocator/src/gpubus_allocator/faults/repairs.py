"""The allocator's part in a repair: it gives each its turn, and evicts the card's pods."""

import asyncio
import time
from contextlib import suppress
from typing import NoReturn

import structlog

from gpubus.bus.connection import BUS_ERRORS, Bus
from gpubus.kube.objects import Pod
from gpubus.protocol import subjects
from gpubus.protocol.messages import encode
from gpubus.protocol.repair import Cancel, Order, Proceed, Repair, RepairOrders, Start, Wait
from gpubus_allocator.faults.breaker import Breaker
from gpubus_allocator.faults.repair_nodes import ClientLabels, Escalations
from gpubus_allocator.faults.repair_settings import RepairSettings
from gpubus_allocator.faults.repair_turns import (
    Job,
    beyond_reset,
    has_claim,
    has_lost_its_cause,
    is_all_held,
    jobs_on,
    turns,
)
from gpubus_allocator.ledger.node import NodeState
from gpubus_allocator.metrics import EVICTIONS
from gpubus_allocator.scheduling.loop import SchedulerLoop, WriteError

log = structlog.get_logger()

_ROUND_SECONDS = 1.0
_MIN_ROUND_SECONDS = 0.05
_EVICT_AGAIN_SECONDS = 5.0
_PODS_ENDING = "Its pods have yet to end"


class Repairs:
    """Works out every order afresh from health's summaries, so a new leader just goes on.

    Without a cluster there are no `labels` and no `escalations`.
    """

    def __init__(
        self,
        loop: SchedulerLoop,
        breaker: Breaker,
        settings: RepairSettings,
        labels: ClientLabels | None = None,
        escalations: Escalations | None = None,
    ) -> None:
        self._loop = loop
        self._nodes = loop.scheduler.ledger.nodes
        self._pods = loop.scheduler.states.pods
        self._breaker = breaker
        self._settings = settings
        self._labels = labels
        self._escalations = escalations
        self._jobs: dict[str, list[Job]] = {}  # by node
        self._beyond_reset: set[str] = set()  # nodes
        self._evictions: dict[str, tuple[float, str]] = {}  # by UID: when tried, and any refusal
        self._changed = asyncio.Event()

    def update(self, name: str) -> None:
        node, before = self._nodes.get(name), self._jobs.pop(name, None)
        if node and (jobs := jobs_on(node, automatic=self._settings.auto_repair)):
            self._jobs[name] = jobs
        self._beyond_reset.discard(name)
        if node and beyond_reset(node):
            self._beyond_reset.add(name)
        if before != self._jobs.get(name):
            self._changed.set()
        if self._escalations:
            self._escalations.update(name)

    async def run(self, bus: Bus) -> NoReturn:
        while True:
            self._changed.clear()
            for name, orders in (await self.decide()).items():
                with suppress(*BUS_ERRORS):
                    bus.require_connection()
                    await bus.client.publish(subjects.REPAIR_ORDERS(name), encode(orders))
            await asyncio.sleep(_MIN_ROUND_SECONDS)
            with suppress(TimeoutError):
                async with asyncio.timeout(_ROUND_SECONDS):
                    await self._changed.wait()

    async def decide(self) -> dict[str, RepairOrders]:
        """One round. Returns each node's orders."""
        if not self._is_informed():
            return {}
        jobs = [job for name, some in self._jobs.items() if self._exists(name) for job in some]
        breaker = self._breaker.why_open() if jobs or self._beyond_reset else None
        if self._labels:
            await self._labels.pause_only_on({job.node for job in jobs if _needs_no_clients(job)})
        orders: dict[str, list[Order]] = {}
        for job, why in turns(jobs, self._settings.max_repairs, breaker):
            if order := await self._order(job, why):
                orders.setdefault(job.node, []).append(order)
        reboots = set() if breaker else set(filter(self._exists, self._beyond_reset))
        for name in reboots:
            if self._escalations:  # The breaker may have held it back.
                self._escalations.update(name)
        self._evictions = {uid: one for uid, one in self._evictions.items() if uid in self._pods}
        if not self._is_informed():
            return {}
        return {
            name: RepairOrders(orders=tuple(orders.get(name, ())), reboot_needed=name in reboots)
            for name in orders.keys() | reboots
        }

    def _is_informed(self) -> bool:
        return self._loop.may_decide() and not self._loop.stalled_by()

    def _exists(self, name: str) -> bool:
        return name in self._nodes and self._nodes[name].facts is not None

    async def _order(self, job: Job, why: str | None) -> Order | None:
        repair, node = job.repair, self._nodes.get(job.node)
        if repair is None:
            return None if why else Start(job.gpu, job.fault_event)
        if job.committed:  # It needs no order, but an agent that has lost its journal needs a copy.
            return Proceed(repair)
        if node is None or not is_all_held(node, repair):
            return None
        if has_lost_its_cause(node, repair):
            return Cancel(repair, "The fault has ended")
        if why is None and repair.step != "queued":
            why = await self._drain(node, repair)
        if why is None and repair.step == "releasing" and self._labels:
            why = self._labels.why_not_paused(node)
        return Wait(repair, why) if why else Proceed(repair)

    async def _drain(self, node: NodeState, repair: Repair) -> str | None:
        """Returns why the cards are not free yet."""
        pods = [
            self._pods[uid]
            for uid, booking in node.bookings.items()
            if any(use.gpu in repair.gpus for use in booking.uses.values())
            or has_claim(self._pods[uid], repair)
        ]
        refusals = await asyncio.gather(*(self._evict(pod, repair) for pod in pods))
        return min(filter(None, refusals), default=_PODS_ENDING) if pods else None

    async def _evict(self, pod: Pod, repair: Repair) -> str:
        """Returns why the pod stays, if it does."""
        if pod.metadata.deletion_timestamp or not pod.spec.node_name:  # or its Binding is in flight
            return ""
        in_cluster = self._labels is not None
        if repair.fault_event and in_cluster and pod.metadata.controller is None:
            return f"No controller would replace the pod {pod.key}; delete it when it may go"
        uid, now = pod.metadata.uid, time.monotonic()
        tried_at, refusal = self._evictions.get(uid, (None, ""))
        is_due = tried_at is None or now - tried_at >= _EVICT_AGAIN_SECONDS
        if not (is_due and self._is_informed()):
            return refusal
        try:
            await self._loop.store.evict(pod)
        except WriteError as error:
            refusal = f"The pod {pod.key} cannot be evicted: {error}"
        else:
            refusal = ""
            EVICTIONS.inc()
            message = f"Evicted, because {' and '.join(repair.gpus)} will be reset."
            log.warning(message, pod=pod.key, reason="EvictedForRepair")
            self._loop.store.warn(pod, "EvictedForRepair", message)
        self._evictions[uid] = now, refusal
        return refusal


def _needs_no_clients(job: Job) -> bool:
    step = job.repair.step if job.repair else None
    return step == "resetting" or (step == "releasing" and not job.unheard)
