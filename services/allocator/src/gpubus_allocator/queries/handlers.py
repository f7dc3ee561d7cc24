"""Answers the command line's and the dashboard's questions. None of them changes anything."""

import asyncio
import time
from itertools import islice
from uuid import uuid4

from msgspec.structs import replace

from gpubus.base.errors import UserError, suggest
from gpubus.bus.connection import Bus
from gpubus.protocol import subjects
from gpubus.protocol.allocator import (
    MAX_LIVE_PLAN_PODS,
    Allocations,
    BookedCard,
    BookedCards,
    BookedCardsQuery,
    Explanation,
    PlanQuery,
    PodName,
    WaitingPods,
)
from gpubus.protocol.messages import Message
from gpubus_allocator.queries.daemon_sets import with_daemon_pods
from gpubus_allocator.queries.explanation import current_state, explain_pod
from gpubus_allocator.scheduling.plan import Plan
from gpubus_allocator.scheduling.scheduler import Scheduler

_CARDS_PER_PAGE = 2500  # with a node's worth more, well within NATS's 1 MiB
_WAITING_PODS_LISTED = 200
_PODS_COMPARED = 200
_PLAN_SLICE_SECONDS = 0.01
_PLAN_SECONDS = 8.0  # The asker waits for 10.


class QueryHandlers:
    """Serves one request of each kind at a time."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._ledger = scheduler.ledger

    async def serve(self, bus: Bus) -> None:
        await bus.answer(subjects.HOLDERS(), BookedCardsQuery, self._booked_cards)
        await bus.answer(subjects.WAITING(), Message, self._waiting)
        await bus.answer(subjects.EXPLAIN(), PodName, self._explain)
        await bus.answer(subjects.PLAN(), PlanQuery, self._plan)

    async def _booked_cards(self, query: BookedCardsQuery) -> BookedCards:
        nodes: dict[str, list[BookedCard]] = {}
        total = 0
        names = self._ledger.nodes.keys() & {query.node} if query.node else self._ledger.nodes
        for name in sorted(name for name in names if name > query.after):
            if total >= _CARDS_PER_PAGE:
                return BookedCards(nodes=nodes, more=True)
            if booked := [
                BookedCard(booking.pod.key, card, use.devices, use.memory_mib, use.cores)
                for booking in self._ledger.nodes[name].bookings.values()
                for card, use in booking.uses.items()
            ]:
                nodes[name] = booked
                total += len(booked)
        return BookedCards(nodes=nodes, more=False)

    async def _waiting(self, _: Message) -> WaitingPods:
        waiting = self._scheduler.states.waiting()
        pods = (current_state(self._scheduler, pod) for pod, _ in waiting[:_WAITING_PODS_LISTED])
        return WaitingPods(pods=tuple(pods), total=len(waiting))

    async def _explain(self, name: PodName) -> Explanation:
        key = f"{name.namespace}/{name.name}"
        if pod := self._scheduler.states.find(key):
            return explain_pod(self._scheduler, pod)
        keys = [pod.key for pod in self._scheduler.states.pods.unbound.values()]
        keys += (booking.pod.key for booking in self._ledger.bookings.values())
        # Only likely ones are compared: difflib would take seconds over a large cluster.
        elsewhere = [one for one in keys if one.endswith(f"/{name.name}")][:1]
        nearby = [one for one in keys if one.startswith(f"{name.namespace}/")][:_PODS_COMPARED]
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
