"""Parked workloads, indexed by what they lack, so that a change wakes only those it could help."""

from collections.abc import Iterator, Sequence
from typing import Generic, TypeVar

from gpubus.model.devices import ALL_CORES
from gpubus_allocator.ledger.entries import Candidate, Rank
from gpubus_allocator.ledger.index.bits import Column, Members, Tags, union
from gpubus_allocator.ledger.index.cards import largest_first
from gpubus_allocator.ledger.ledger import Ledger
from gpubus_allocator.ledger.node import NodeState
from gpubus_allocator.ledger.openings import Openings
from gpubus_allocator.ledger.quota_charge import UNLIMITED
from gpubus_allocator.ledger.selectors import BySelector, PodSelector
from gpubus_allocator.placement.node_filters import suitable
from gpubus_allocator.placement.pod_filters import repelled_from

T = TypeVar("T")

# Cards, idle cards, MiB and cores on one card, CPU, memory.
_Room = tuple[int, int, int, int, int, int]
# Any departure might let a pod preempt. Beyond this many, they wait for the queue's slow refresh.
_MOST_PREEMPTORS_WOKEN = 32


class Parking(Generic[T]):
    """Each parked item has a position, and sets of them are bits, as nodes are in the ledger."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._parked: Members[T] = Members()
        self._positions: dict[T, int] = {}
        self._heads: dict[T, Candidate] = {}
        self._needs = [Column() for _ in range(6)]
        self._suitable: Tags[int] = Tags()  # by the nodes that could hold them if they were empty
        self._namespaces: Tags[str] = Tags()
        self._claims: Tags[str] = Tags()
        self._flags: Tags[str] = Tags()
        self._selectors: Tags[PodSelector] = Tags()
        self._by_selector: BySelector[PodSelector] = BySelector(ledger.pod_index.namespaces)

    def add(self, item: T, members: Sequence[Candidate], *, may_preempt: bool) -> None:
        ledger, position = self._ledger, self._parked.add(item)
        self._positions[item], self._heads[item] = position, members[0]
        self._claims.set(position, tuple({c for one in members for c in one.pod.volumes.claims}))
        kinds = list({one.likeness: one for one in members}.values()) if members[1:] else members
        nodes = union(suitable(ledger, one) for one in kinds)
        if not nodes:
            return  # Only a change to a node can help.
        self._suitable.set(position, (nodes,))
        self._namespaces.set(position, (members[0].pod.scope.namespace,))
        needs = zip(*map(self._needs_of, kinds), strict=True)
        for column, amounts in zip(self._needs, needs, strict=True):
            column.set(position, min(amounts))
        repelled = any(repelled_from(ledger, one) & nodes for one in kinds)
        self._flags.set(position, ("preempting",) * may_preempt + ("repelled",) * repelled)
        selectors = {one for kind in kinds for one in kind.pod.rules.required_selectors}
        for selector in selectors - self._selectors.masks.keys():
            self._by_selector.add(selector, selector)
        self._selectors.set(position, tuple(selectors))

    def remove(self, item: T) -> None:
        position = self._positions.pop(item)
        del self._heads[item]
        self._parked.remove(position)
        selectors = self._selectors.carried(position)
        for tags in (self._suitable, self._namespaces, self._claims, self._flags, self._selectors):
            tags.set(position, ())
        for selector in selectors:
            if not self._selectors[selector]:
                self._by_selector.remove(selector)

    def hoping_for(self, nodes: int) -> Iterator[tuple[T, int]]:
        """The items that one of these nodes could hold, each with those nodes."""
        for some, items in list(self._suitable.masks.items()):
            for item in self._parked.within(items if some & nodes else 0):
                yield item, some & nodes

    def woken_by(self, openings: Openings) -> list[T]:
        woken = self._parked.mask
        if woken and not (openings.anywhere or openings.changed):
            woken = union(self._namespaces[name] for name in openings.namespaces)
            woken |= union(self._claims[claim] for claim in openings.claims)
            woken |= self._flags["preempting"] if openings.budgets else 0
            for pod in openings.pods:
                matching = self._by_selector.matching(pod.scope.namespace, pod.labels)
                woken |= union(self._selectors[selector] for selector in matching)
            if openings.released and any(pod.rules.anti_affinity for pod in openings.pods):
                woken |= self._flags["repelled"]
            for node in self._ledger.members.within(openings.released):
                woken |= self._helped_on(node, ~woken)
        return list(self._parked.within(woken))

    def _helped_on(self, node: NodeState, among: int) -> int:
        bit = node.bit
        hoping = among & union(items for some, items in self._suitable.masks.items() if some & bit)
        if not hoping:
            return 0
        helped = hoping
        for column, room in zip(self._needs, _room_on(node), strict=True):
            helped = column.at_most(room, helped)
        if (preempting := hoping & self._flags["preempting"]).bit_count() <= _MOST_PREEMPTORS_WOKEN:
            helped |= preempting
        if node.reservations:
            helped |= self._ahead_of(max(one.rank for one in node.reservations.values()), hoping)
        return helped

    def _ahead_of(self, rank: Rank, among: int) -> int:
        ahead = (item for item in self._parked.within(among) if self._heads[item].rank < rank)
        return union(1 << self._positions[item] for item in ahead)

    def _needs_of(self, candidate: Candidate) -> _Room:
        """The least that a node must have free, whatever the arrangement."""
        cards = idle = memory_mib = cores = 0
        for ask in largest_first(candidate.request):
            costs = self._ledger.card_index.prices(ask, candidate.request.preferences).values()
            cards = max(cards, ask.count)
            idle = max(idle, ask.count * all(cost.exclusive for cost in costs))
            memory_mib = max(memory_mib, min((cost.memory_mib for cost in costs), default=0))
            cores = max(cores, min((cost.cores for cost in costs), default=ALL_CORES))
        demand = {} if candidate.bound_to else candidate.pod.demand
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
