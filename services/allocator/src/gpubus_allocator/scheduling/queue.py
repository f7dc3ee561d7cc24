"""Waiting pods, and what wakes them. No I/O.

Pods that placement cannot tell apart form one group, so a thousand of them cost one attempt.
A group that did not fit is parked, and a release wakes only those that it could satisfy.
"""

import heapq
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from itertools import count, islice

from gpubus.model.devices import ALL_CORES
from gpubus_allocator.ledger.entries import Candidate, Rank
from gpubus_allocator.ledger.index.bits import Column, Members, Tags, union
from gpubus_allocator.ledger.ledger import Ledger, Openings
from gpubus_allocator.ledger.node import NodeState
from gpubus_allocator.ledger.quota_charge import UNLIMITED
from gpubus_allocator.placement.node_filters import passing
from gpubus_allocator.placement.wait_reasons import Waiting

_RECOUNT_SECONDS = 30.0
_REWRITES_PER_SECOND = 100
_GROUPS_PER_REFRESH = 5

# Cards, idle cards, MiB and cores on one card, CPU, memory.
_Room = tuple[int, int, int, int, int, int]


class Group:
    __slots__ = ("explained_at", "key", "members", "order", "position", "potential", "waiting")

    def __init__(self, key: Hashable) -> None:
        self.key = key
        self.members: dict[str, Candidate] = {}
        self.order: list[tuple[Rank, str]] = []  # a heap; entries of pods that left are skipped
        self.position: int | None = None  # None unless parked
        self.potential = 0  # the nodes that could take it if they were empty
        self.waiting: Waiting | None = None
        self.explained_at = 0.0

    def explain(self, waiting: Waiting, now: float, all_waiting: int) -> bool:
        """Whether to tell the members, which costs a write for each. Counts change with every pod
        that comes or goes, so they get about one write a second between all waiting pods."""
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


class WaitQueue:
    def __init__(self, ledger: Ledger) -> None:
        self.groups: dict[str, Group] = {}  # by pod UID
        self._ledger = ledger
        self._by_key: dict[Hashable, Group] = {}
        self._ready: list[tuple[Rank, int, Group]] = []
        self._ticket = count()
        self._label_keys: frozenset[str] = frozenset()
        self._parked: Members[Group] = Members()
        self._current: dict[Group, None] = {}  # parked, with nothing changed since
        self._outdated: OrderedDict[Group, None] = OrderedDict()  # parked, oldest first
        self._needs = [Column() for _ in range(6)]
        # Of the parked groups that a release could help:
        self._namespaces: Tags[str] = Tags()
        self._potentials: Tags[int] = Tags()

    def get(self, uid: str) -> Candidate | None:
        group = self.groups.get(uid)
        return group.members[uid] if group else None

    def add(self, candidate: Candidate) -> Group:
        """Adds the pod or brings it up to date."""
        uid, key = candidate.uid, self._key(candidate)
        group = self.groups.get(uid)
        if group and group.key == key and group.members[uid].rank == candidate.rank:
            group.members[uid] = candidate
            return group
        self.discard(uid)
        group = self.groups[uid] = self._by_key.get(key) or self._by_key.setdefault(key, Group(key))
        group.members[uid] = candidate
        heapq.heappush(group.order, (candidate.rank, uid))
        if group.head is candidate:
            self._make_ready(group)
        return group

    def discard(self, uid: str) -> None:
        group = self.groups.pop(uid, None)
        if group is None:
            return
        was_head = group.head.uid == uid
        del group.members[uid]
        if not group.members:
            self._unpark(group)
            del self._by_key[group.key]
        elif len(group.order) > 2 * len(group.members):
            group.order = sorted((member.rank, member.uid) for member in group.members.values())
        if group.members and was_head and group.position is None:
            self._make_ready(group)

    def first(self) -> Candidate | None:
        """The pod to try now. Follow with `discard` or `park`."""
        self._wake()
        while self._ready:
            rank, _, group = self._ready[0]
            if group.members and group.position is None and group.head.rank == rank:
                return group.head
            heapq.heappop(self._ready)
        return None

    def park(self, candidate: Candidate) -> Group:
        group, ledger = self.groups[candidate.uid], self._ledger
        self._unpark(group)
        position = group.position = self._parked.add(group)
        self._current[group] = None
        nodes = passing(ledger, candidate, if_empty=True)
        group.potential = ledger.card_index.nodes_if_empty(candidate.request, nodes)
        if group.potential:
            self._namespaces.set(position, (candidate.scope.namespace,))
            self._potentials.set(position, (group.potential,))
            for column, need in zip(self._needs, self._needs_of(candidate), strict=True):
                column.set(position, need)
        return group

    def refresh(self) -> None:
        """Has a few parked groups tried again, so that their reasons do not go stale."""
        for group in list(islice(self._outdated, _GROUPS_PER_REFRESH)):
            self._make_ready(group)

    def mark_outdated(self, group: Group) -> None:
        self._outdated[group] = None

    def parked_for(self, nodes: int) -> Iterator[Group]:
        """The parked groups that one of these nodes could hold."""
        return self._parked.within(self._hoping_for(nodes))

    def _hoping_for(self, nodes: int) -> int:
        potentials = self._potentials.masks.items()
        return union(groups for potential, groups in potentials if potential & nodes)

    def _wake(self) -> None:
        ledger, openings = self._ledger, self._ledger.openings
        if len(ledger.anti_affinity.label_keys) != len(self._label_keys):
            self._regroup()
        if not (openings.released or openings.changed or openings.anywhere or openings.namespaces):
            return
        ledger.openings = Openings()
        self._outdated.update(self._current)
        self._current.clear()
        woken = self._parked.mask
        if woken and not (openings.anywhere or openings.changed):
            woken = union(self._namespaces[name] for name in openings.namespaces)
            for node in ledger.members.within(openings.released):
                groups = self._hoping_for(node.bit) & ~woken
                if not groups:
                    continue
                for column, room in zip(self._needs, _room_on(node), strict=True):
                    groups = column.at_most(room, groups)
                woken |= groups
        for group in list(self._parked.within(woken)):
            self._make_ready(group)

    def _make_ready(self, group: Group) -> None:
        self._unpark(group)
        heapq.heappush(self._ready, (group.head.rank, next(self._ticket), group))

    def _unpark(self, group: Group) -> None:
        if group.position is not None:
            self._namespaces.set(group.position, ())
            self._potentials.set(group.position, ())
            self._parked.remove(group.position)
            self._current.pop(group, None)
            self._outdated.pop(group, None)
            group.position = None

    def _key(self, candidate: Candidate) -> Hashable:
        return (
            candidate.priority,
            candidate.scope,
            candidate.request,
            frozenset(candidate.demand.items()),
            frozenset(candidate.node_selector.items()),
            candidate.node_affinity,
            candidate.tolerations,
            candidate.bound_to,
            candidate.nominated_to,
            candidate.offered,
            frozenset(label for label in candidate.labels.items() if label[0] in self._label_keys),
        )

    def _regroup(self) -> None:
        """Labels tell pods apart only once some anti-affinity looks at them."""
        self._label_keys = frozenset(self._ledger.anti_affinity.label_keys)
        for uid, group in list(self.groups.items()):
            self.add(group.members[uid])

    def _needs_of(self, candidate: Candidate) -> _Room:
        """The least that a node must have free, whatever the arrangement."""
        cards = idle = memory_mib = cores = 0
        for ask in candidate.request.asks:
            costs = self._ledger.card_index.prices(ask, candidate.request.preferences).values()
            cards = max(cards, ask.count)
            idle = max(idle, ask.count * all(cost.exclusive for cost in costs))
            memory_mib = max(memory_mib, min((cost.memory_mib for cost in costs), default=0))
            cores = max(cores, min((cost.cores for cost in costs), default=ALL_CORES))
        demand = {} if candidate.bound_to else candidate.demand
        return cards, idle, memory_mib, cores, demand.get("cpu", 0), demand.get("memory", 0)


def _room_on(node: NodeState) -> _Room:
    cards = [card for card in node.cards if not card.out and card.free_slots > 0]
    cpu, memory = node.free("cpu"), node.free("memory")
    return (
        len(cards),
        sum(card.idle for card in cards),
        max([0, *(card.free_mib for card in cards)]),
        max([0, *(card.free_cores for card in cards)]),
        UNLIMITED if cpu is None else max(0, cpu),
        UNLIMITED if memory is None else max(0, memory),
    )
