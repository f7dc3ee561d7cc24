"""Waiting workloads in their order, and what wakes them.

Pods that placement cannot tell apart form one class, so a thousand of them cost one attempt. A
class that did not fit is parked until something happens that could help it. A gang is a class of
its own, for which one member stands.
"""

import heapq
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from itertools import count, islice

from gpubus_allocator.ledger.entries import Candidate, Rank
from gpubus_allocator.ledger.ledger import Ledger
from gpubus_allocator.ledger.openings import Openings
from gpubus_allocator.placement.budget import Budget
from gpubus_allocator.placement.wait_reasons import Waiting
from gpubus_allocator.scheduling.parking import Parking

_RECOUNT_SECONDS = 30.0
_REWRITES_PER_SECOND = 100
_CLASSES_PER_REFRESH = 5


class PodClass:
    """Waiting pods that are alike. It is ready, parked or set aside for a long search."""

    __slots__ = (
        "budget",
        "explained_at",
        "key",
        "members",
        "newcomers",
        "order",
        "parked",
        "waiting",
    )

    def __init__(self, key: Hashable) -> None:
        self.key = key
        self.members: dict[str, Candidate] = {}
        self.newcomers: set[str] = set()  # members that have not been told why they wait
        self.order: list[tuple[Rank, str]] = []  # a heap; entries of pods that left are skipped
        self.parked = False
        self.budget: Budget | None = None  # while it is set aside
        self.waiting: Waiting | None = None
        self.explained_at = 0.0

    def explain(self, waiting: Waiting, now: float, all_waiting: int) -> bool:
        """Returns True if the pods' status should be rewritten. If only the numbers changed, that
        is limited to about one write a second across all waiting pods."""
        before, pause_seconds = self.waiting, len(self.members) / _REWRITES_PER_SECOND
        if before and before.reason == waiting.reason:
            pause_seconds = max(_RECOUNT_SECONDS, all_waiting)
        if before == waiting or (before and now < self.explained_at + pause_seconds):
            return False
        self.waiting, self.explained_at = waiting, now
        return True

    @property
    def head(self) -> Candidate:
        while True:
            rank, uid = self.order[0]
            if (member := self.members.get(uid)) and member.rank == rank:
                return member
            heapq.heappop(self.order)

    @property
    def ready(self) -> bool:
        return bool(self.members) and not self.parked and self.budget is None


class WaitQueue:
    """Every pod that waits for room, whatever its entrance."""

    def __init__(self, ledger: Ledger) -> None:
        self.classes: dict[str, PodClass] = {}  # by pod UID
        self.parking: Parking[PodClass] = Parking(ledger)
        self.set_aside: set[PodClass] = set()
        self._ledger = ledger
        self._by_key: dict[Hashable, PodClass] = {}
        self._ready: list[tuple[Rank, int, PodClass]] = []
        self._ticket = count()
        self._repelling_keys = 0  # how many of the ledger's the classes go by
        self._current: dict[PodClass, None] = {}  # parked, with nothing changed since
        self._outdated: OrderedDict[PodClass, None] = OrderedDict()  # parked, oldest first
        self._labelled: dict[str, set[str]] = {}  # pod UIDs, by label

    def add(self, candidate: Candidate, workload: str | None = None) -> PodClass:
        """Adds the pod or brings it up to date. With `workload`, it is in a class of its own."""
        uid, key = candidate.uid, workload or self._key(candidate)
        own = self.classes.get(uid)
        if own and own.key == key:
            before = own.members[uid]
            same = (before.rank, before.pod.labels) == (candidate.rank, candidate.pod.labels)
            if same and (workload is None or before.likeness == candidate.likeness):
                own.members[uid] = candidate
                return own
        self.discard(uid)
        own = self._by_key.get(key) or self._by_key.setdefault(key, PodClass(key))
        self.classes[uid], own.members[uid] = own, candidate
        own.newcomers.add(uid)
        for label in candidate.pod.labels:
            self._labelled.setdefault(label, set()).add(uid)
        heapq.heappush(own.order, (candidate.rank, uid))
        if own.head is candidate and own.budget is None:
            self.make_ready(own)
        return own

    def discard(self, uid: str) -> None:
        own = self.classes.pop(uid, None)
        if own is None:
            return
        was_head = own.head.uid == uid
        own.newcomers.discard(uid)
        for label in own.members.pop(uid).pod.labels:
            self._labelled[label].remove(uid)
            if not self._labelled[label]:
                del self._labelled[label]
        if not own.members:
            self._unpark(own)
            del self._by_key[own.key]
        elif len(own.order) > 2 * len(own.members):
            own.order = sorted((member.rank, member.uid) for member in own.members.values())
        if was_head and own.ready:
            self.make_ready(own)

    def first(self) -> PodClass | None:
        """The class to try now. Follow with `discard` of its head, `park` or `put_aside`."""
        self._wake()
        while self._ready:
            rank, _, own = self._ready[0]
            if own.ready and own.head.rank == rank:
                return own
            heapq.heappop(self._ready)
        return None

    def park(self, own: PodClass, members: Sequence[Candidate], *, may_preempt: bool) -> None:
        """`members` is the class's head, or all of a gang."""
        self._unpark(own)
        own.parked = True
        self._current[own] = None
        self.parking.add(own, members, may_preempt=may_preempt)

    def put_aside(self, own: PodClass, budget: Budget) -> None:
        self._unpark(own)
        own.budget = budget
        self.set_aside.add(own)

    def make_ready(self, own: PodClass) -> None:
        self._unpark(own)
        heapq.heappush(self._ready, (own.head.rank, next(self._ticket), own))

    def of_workload(self, workload: str) -> PodClass | None:
        return self._by_key.get(workload)

    def refresh(self) -> None:
        """Has a few parked classes tried again, so that their reasons do not go stale."""
        for own in list(islice(self._outdated, _CLASSES_PER_REFRESH)):
            self.make_ready(own)

    def mark_outdated(self, own: PodClass) -> None:
        self._outdated[own] = None

    def _wake(self) -> None:
        ledger = self._ledger
        if len(ledger.pod_index.repelling_keys) != self._repelling_keys:
            self._split_by_new_labels()
        if not (openings := ledger.openings):
            return
        ledger.openings = Openings()
        changed = -1 if openings.anywhere or openings.namespaces else openings.changed
        for own in self.set_aside:
            assert own.budget
            own.budget.reconsider(changed | openings.released)
        if openings.released or openings.changed or openings.anywhere:
            self._outdated.update(self._current)
            self._current.clear()
        for own in [*self.parking.woken_by(openings), *self._reserving(openings.released)]:
            if own.parked:
                self.make_ready(own)

    def _reserving(self, nodes: int) -> Iterator[PodClass]:
        """The classes for which room is reserved there. Their own reservations hide it."""
        for node in self._ledger.members.within(nodes if self._ledger.reservations else 0):
            # On a full node, a pod whose card is still taken has nothing to gain from a try.
            is_full = not node.has_mig and all(card.free_slots <= 0 for card in node.cards)
            taken = {card.uuid for card in node.cards if is_full and card.free_slots < 0}
            for reservation in node.reservations.values():
                own = self._by_key.get(reservation.workload)
                blocked = reservation.cause == "preemption" and taken & {*reservation.booking.uses}
                if own and not blocked:
                    yield own

    def _unpark(self, own: PodClass) -> None:
        if own.parked:
            self.parking.remove(own)
            self._current.pop(own, None)
            self._outdated.pop(own, None)
        self.set_aside.discard(own)
        own.parked, own.budget = False, None

    def _key(self, candidate: Candidate) -> Hashable:
        """A label tells pods apart only once some required rule looks at it."""
        pod, repelling = candidate.pod, self._ledger.pod_index.repelling_keys
        own = {rule.key for selector in pod.rules.required_selectors for rule in selector.rules}
        labels = (item for item in pod.labels.items() if item[0] in repelling or item[0] in own)
        return candidate.likeness, *labels

    def _split_by_new_labels(self) -> None:
        keys = self._ledger.pod_index.repelling_keys
        new = list(islice(reversed(keys), len(keys) - self._repelling_keys))
        self._repelling_keys = len(keys)
        for uid in {uid for key in new for uid in self._labelled.get(key, ())}:
            if not isinstance((own := self.classes[uid]).key, str):
                self.add(own.members[uid])
