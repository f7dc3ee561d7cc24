"""Which waiting pods new nodes would let in, and how many whole cards their shares lack. No I/O."""

from collections import Counter
from collections.abc import Generator, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from heapq import nsmallest

from msgspec import Struct

from gpubus_allocator.ledger.entries import Candidate
from gpubus_allocator.placement.budget import Budget, UnfinishedError
from gpubus_allocator.placement.place import place
from gpubus_allocator.placement.topology import required_label
from gpubus_allocator.scheduling.queue import PodClass
from gpubus_allocator.scheduling.scheduler import Scheduler
from gpubus_allocator.stand_ins.machines import Machine, Machines, NewNode
from gpubus_allocator.stand_ins.needs import Need, Where, where_for
from gpubus_allocator.stand_ins.packing import Packing
from gpubus_allocator.stand_ins.quota_forecast import QuotaForecast

# The rest of a longer queue is counted once these have been placed.
MOST_PODS = 2000
_MOST_CLASSES = 500
_MOST_MEMBERS_PLACED = 32
# A pod that waits for one of these would wait on a new node too.
_NOT_FOR_ROOM = frozenset(
    ("search_limit", "volume_claim", "volume_in_use", "needs_kube_scheduler", "pod_affinity")
)


@dataclass
class Shortage:
    needs: Counter[Need] = field(default_factory=Counter)
    # UIDs of pods that an autoscaler would add a node for, but that quota would then keep out.
    beyond_quota: set[str] = field(default_factory=set)


class _Prospect(Struct):
    """The new node that a pod would get."""

    where: Where
    machine: Machine | None  # None: no node that it may use has been seen yet


class ShortageSearch:
    """Goes through the queue in its order. `run` yields often, and the ledger may change then."""

    def __init__(self, scheduler: Scheduler, machines: Machines) -> None:
        self._scheduler, self._ledger, self._machines = scheduler, scheduler.ledger, machines
        self._names = names = scheduler.ledger.names
        self._quotas = QuotaForecast(scheduler.ledger)
        self._prospects: dict[Hashable, _Prospect | None] = {}
        self._packing = Packing(names)
        self._shortage = Shortage()

    def run(self) -> Generator[None, None, Shortage]:
        scheduler = self._scheduler
        classes = () if scheduler.attempts.stalled else set(scheduler.queue.classes.values())
        shares_left = others_left = MOST_PODS
        counted = filter(self._may_count, classes)
        for own in nsmallest(_MOST_CLASSES, counted, key=lambda one: one.head.rank):
            gang = scheduler.gangs.waiting.get(own.key) if isinstance(own.key, str) else None
            members = gang.candidates() if gang else list(own.members.values())
            needed = gang.needed if gang else 0
            if any(map(self._is_share, members if gang else members[:1])):
                if shares_left > 0:
                    shares_left -= yield from self._count(members, needed, shares_left)
            elif members and others_left > 0 and self._is_limited(members[0]):
                others_left -= yield from self._count(members, needed, others_left)
        self._shortage.needs.update(self._packing.needs())
        return self._shortage

    def _may_count(self, own: PodClass) -> bool:
        head = own.head
        if not own.waiting or own.waiting.reason in _NOT_FOR_ROOM or head.bound_to:
            return False
        nominated = self._scheduler.states.entries[head.uid].nominated_node
        return not nominated and bool(
            self._is_limited(head) or head.pod.gang or self._is_share(head)
        )

    def _is_limited(self, candidate: Candidate) -> bool:
        return self._ledger.quotas.limited(candidate.pod.scope.namespace)

    def _is_share(self, candidate: Candidate) -> bool:
        """Autoscalers see for themselves what all other pods lack."""
        names, asks = self._names, candidate.request.asks
        sized = not names.sizes.isdisjoint(candidate.pod.demand)
        return sized and bool(asks) and all(ask.resource == names.gpu for ask in asks)

    def _count(
        self, members: list[Candidate], needed: int, most: int
    ) -> Generator[None, None, int]:
        """`members` is a gang of which `needed` must start together, or pods that are alike.
        Returns how many of them new nodes would let in."""
        able: list[tuple[Candidate, _Prospect | None]] = []
        promised = self._quotas.promised.copy()
        beyond_quota: list[Candidate] = []
        for number, member in enumerate(members[: max(needed, most)]):
            yield
            prospect = self._prospect(member) if member.request.asks else None
            if prospect is None and self._is_share(member):
                if not needed:
                    break
            elif self._quotas.admit(member, prospect.machine if prospect else None):
                able.append((member, prospect))
            elif needed:
                beyond_quota.append(member)
            else:
                beyond_quota = members[number:]
                break
        if len(able) < needed:
            self._quotas.promised = promised
            able, beyond_quota = [], members if beyond_quota else []
        self._shortage.beyond_quota.update(
            one.uid for one in beyond_quota if not self._is_share(one)
        )
        housed = self._on_shared_cards([one for one, _ in able]) if needed else set()
        for member, prospect in able:
            if prospect and self._is_share(member) and member.uid not in housed:
                yield
                self._packing.add(member, prospect.where, prospect.machine)
        return len(able)

    def _prospect(self, candidate: Candidate) -> _Prospect | None:
        """None if no new node would do. The smallest is what an autoscaler tends to choose."""
        if (likeness := candidate.likeness) in self._prospects:
            return self._prospects[likeness]
        known = list(self._machines.allowed_for(candidate))
        able = [one for one in known if NewNode(one, self._names).fit(candidate)]
        unfit = {one.instance_type for one in known} - {one.instance_type for one in able} - {""}
        machine = min(able, key=lambda one: _order(one, candidate), default=None)
        pinned = any(pin.use for pin in candidate.request.preferences.pins)
        prospect = None
        if not pinned and (able or not known):
            prospect = _Prospect(where_for(self._ledger, candidate, unfit), machine)
        self._prospects[likeness] = prospect
        return prospect

    def _on_shared_cards(self, members: Sequence[Candidate]) -> set[str]:
        """The members of a gang that fit on cards in use: room that no autoscaler can see."""
        ledger, housed = self._ledger, set[str]()
        shares = [one for one in members if self._is_share(one)][:_MOST_MEMBERS_PLACED]
        if not shares or required_label(members):
            return housed
        supposed = {one.uid for one in members}
        with ledger.what_if(), suppress(UnfinishedError):
            for uid in supposed:
                ledger.reserve(uid, None)
            for member in shares:
                assignment = place(ledger, member, self._scheduler.policies, Budget())
                if assignment is None or member.uid in ledger.bookings:
                    continue
                ledger.book(member.uid, booking := member.booking(assignment, self._names))
                others = ledger.nodes[booking.node].bookings.items()
                in_use = {card for uid, one in others if uid not in supposed for card in one.uses}
                if in_use.issuperset(booking.uses):
                    housed.add(member.uid)
        return housed


def _order(machine: Machine, candidate: Candidate) -> tuple[bool, int, int]:
    too_small = not machine.has_capacity(candidate.pod.demand, {})
    return too_small, machine.cards[0].memory_mib, len(machine.cards)
