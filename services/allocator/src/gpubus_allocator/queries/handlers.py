"""Answers the command line's and the dashboard's questions. None of them changes anything."""

from datetime import UTC, datetime
from itertools import islice
from uuid import uuid4

from msgspec.structs import replace

from gpubus.base.errors import UserError, suggest
from gpubus.bus.connection import Bus
from gpubus.kube.objects import Pod
from gpubus.protocol import subjects
from gpubus.protocol.allocations import Allocation
from gpubus.protocol.allocator import (
    MAX_LIVE_PLAN_PODS,
    Allocations,
    BookedCard,
    BookedCards,
    BookedCardsQuery,
    Explanation,
    PodName,
    Submission,
    WaitingPods,
)
from gpubus.protocol.messages import Message
from gpubus_allocator.queries.explanation import current_state, explain_pod
from gpubus_allocator.scheduling.engine import Engine
from gpubus_allocator.scheduling.plan import plan_one

_HOLDERS_PER_PAGE = 2500  # with a node's worth more, well within NATS's 1 MiB
_WAITING_PODS_LISTED = 200
_PODS_COMPARED = 500


class QueryHandlers:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._ledger = engine.ledger

    async def serve(self, bus: Bus) -> None:
        await bus.answer(subjects.HOLDERS(), BookedCardsQuery, self._holders)
        await bus.answer(subjects.WAITING(), Message, self._waiting)
        await bus.answer(subjects.EXPLAIN(), PodName, self._explain)
        await bus.answer(subjects.PLAN(), Submission, self._plan)

    async def _holders(self, query: BookedCardsQuery) -> BookedCards:
        nodes: dict[str, list[BookedCard]] = {}
        total = 0
        names = self._ledger.nodes.keys() & {query.node} if query.node else self._ledger.nodes
        for name in sorted(name for name in names if name > query.after):
            if total >= _HOLDERS_PER_PAGE:
                return BookedCards(nodes=nodes, more=True)
            if holders := [
                BookedCard(booking.pod, card, claim.devices, claim.memory_mib, claim.cores)
                for booking in self._ledger.nodes[name].bookings.values()
                for card, claim in booking.claims.items()
            ]:
                nodes[name] = holders
                total += len(holders)
        return BookedCards(nodes=nodes, more=False)

    async def _waiting(self, _: Message) -> WaitingPods:
        engine = self._engine
        oldest = islice(engine.waiting, _WAITING_PODS_LISTED)
        pods = tuple(current_state(engine, engine.pods[uid]) for uid in oldest)
        return WaitingPods(pods=pods, total=len(engine.waiting))

    async def _explain(self, name: PodName) -> Explanation:
        key = f"{name.namespace}/{name.name}"
        if pod := self._engine.find(key):
            return explain_pod(self._engine, pod)
        keys = [pod.key for pod in self._engine.pods.unbound.values()]
        keys += (booking.pod for booking in self._ledger.bookings.values())
        # Only likely ones are compared: difflib would take seconds over a large cluster.
        elsewhere = [one for one in keys if one.endswith(f"/{name.name}")][:1]
        nearby = [one for one in keys if one.startswith(f"{name.namespace}/")][:_PODS_COMPARED]
        hint = suggest(key, elsewhere, 0) or suggest(key, nearby, 0.85)
        raise UserError(f"no pod {key} is waiting or running{hint}")

    async def _plan(self, submission: Submission) -> Allocations:
        """Books and releases within one turn of the event loop, so nobody else sees it."""
        if len(submission.pods) > MAX_LIVE_PLAN_PODS:
            raise UserError(f"a live plan takes at most {MAX_LIVE_PLAN_PODS} pods")
        engine, booked = self._engine, []
        now = datetime.now(UTC).isoformat(timespec="microseconds")  # behind the pods that wait

        def try_out(pod: Pod) -> Allocation:
            if existing := engine.pods.get(pod.metadata.uid):  # as from `kubectl get -o yaml`
                return current_state(engine, existing)
            booked.append(uid := str(uuid4()))
            newcomer = replace(pod, metadata=replace(pod.metadata, uid=uid, creation_timestamp=now))
            return plan_one(self._ledger, newcomer, engine.policies)

        try:
            return Allocations(pods=tuple(map(try_out, submission.pods)))
        finally:
            for uid in booked:
                self._ledger.release(uid)
