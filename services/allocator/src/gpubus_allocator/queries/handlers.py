"""Answers the command line's and the dashboard's questions. None of them changes anything."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from uuid import uuid4

import structlog
from msgspec.structs import replace

from gpubus.base.errors import UserError, suggest
from gpubus.bus.connection import Bus
from gpubus.protocol import subjects
from gpubus.protocol.allocator import (
    MAX_LIVE_PLAN_PODS,
    Allocations,
    BookedCardsQuery,
    Explanation,
    PlanQuery,
    PodName,
    QuotaQuery,
    WaitingQuery,
)
from gpubus.protocol.messages import M, Message
from gpubus.protocol.subjects import Subject
from gpubus_allocator.queries.daemon_sets import with_daemon_pods
from gpubus_allocator.queries.explanation import current_state, explain_pod
from gpubus_allocator.queries.pages import booked_cards_page, quota_page, waiting_page
from gpubus_allocator.scheduling.plan import Plan
from gpubus_allocator.scheduling.scheduler import Scheduler

log = structlog.get_logger()

_PODS_SEARCHED_AT_ONCE = 5000
_PODS_COMPARED = 200
_PLAN_SLICE_SECONDS = 0.01
_PLAN_SECONDS = 8.0  # The asker waits for 10.


class QueryHandlers:
    """Serves one request of each kind at a time."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._ledger = scheduler.ledger

    async def serve(self, bus: Bus) -> None:
        async def answer(subject: Subject, kind: type[M], page: Callable[[M], Message]) -> None:
            async def handle(query: M) -> Message:
                began, reply = time.monotonic(), page(query)
                log.debug("answered", query=subject(), seconds=round(time.monotonic() - began, 4))
                return reply

            await bus.answer(subject(), kind, handle)

        await answer(subjects.HOLDERS, BookedCardsQuery, partial(booked_cards_page, self._ledger))
        await answer(subjects.WAITING, WaitingQuery, partial(waiting_page, self._scheduler))
        await answer(subjects.QUOTAS, QuotaQuery, partial(quota_page, self._ledger))
        await bus.answer(subjects.EXPLAIN(), PodName, self._explain)
        await bus.answer(subjects.PLAN(), PlanQuery, self._plan)

    async def _explain(self, name: PodName) -> Explanation:
        key, states = f"{name.namespace}/{name.name}", self._scheduler.states
        # Only likely names are compared: difflib would take seconds over a large cluster.
        elsewhere: list[str] = []
        nearby: list[str] = []
        same_name, same_namespace = f"/{name.name}", f"{name.namespace}/"
        uids = [*states.entries, *self._ledger.bookings]
        for count, uid in enumerate(uids):
            if count % _PODS_SEARCHED_AT_ONCE == 0:
                await asyncio.sleep(0)
            known = self._ledger.bookings.get(uid) or states.entries.get(uid)
            other = known.pod.key if known else ""
            if other == key and uid in states.pods:
                return explain_pod(self._scheduler, states.pods[uid])
            if other.endswith(same_name) and not elsewhere:
                elsewhere.append(other)
            elif other.startswith(same_namespace) and len(nearby) < _PODS_COMPARED:
                nearby.append(other)
        hint = suggest(key, elsewhere, 0) or suggest(key, nearby, 0.85)
        raise UserError(f"no pod {key} is waiting or running{hint}")

    async def _plan(self, query: PlanQuery) -> Allocations:
        """In slices of a what-if, between which the real pods are placed as ever."""
        all_pods = with_daemon_pods(self._ledger, query.pods, query.daemon_sets)
        pods = list(islice(all_pods, MAX_LIVE_PLAN_PODS + 1))
        if len(pods) > MAX_LIVE_PLAN_PODS:
            raise UserError(
                f"a live plan takes at most {MAX_LIVE_PLAN_PODS} pods, and a DaemonSet has one for "
                "each node. Plan more on a fleet file, with --fleet"
            )
        scheduler, known = self._scheduler, self._scheduler.states.pods
        # A pod that exists, as from `kubectl get -o yaml`, is shown as it is.
        existing = {
            index: current_state(scheduler, known[pod.metadata.uid])
            for index, pod in enumerate(pods)
            if pod.metadata.uid in known
        }
        new = (
            replace(pod, metadata=replace(pod.metadata, uid=str(uuid4())))
            for index, pod in enumerate(pods)
            if index not in existing
        )
        plan = Plan(self._ledger, new, scheduler.policies, created_at=time.time())
        steps, what_if = plan.steps(), self._ledger.what_if()
        deadline = time.monotonic() + _PLAN_SECONDS
        while (began := time.monotonic()) < deadline:
            with what_if:
                resumed = time.monotonic()
                if all(time.monotonic() < resumed + _PLAN_SLICE_SECONDS for _ in steps):
                    planned = iter(plan.allocations)
                    indexes = range(len(pods))
                    return Allocations(
                        pods=tuple(existing.get(n) or next(planned) for n in indexes)
                    )
            await asyncio.sleep((time.monotonic() - began) / 2)
        raise UserError("the plan took too long; give fewer pods, or plan on a file with --fleet")
