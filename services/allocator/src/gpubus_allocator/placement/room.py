"""Finding room for a pod that does not fit as things are, across all nodes."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress

from gpubus_allocator.ledger.entries import Booking, Candidate
from gpubus_allocator.ledger.index.bits import union
from gpubus_allocator.ledger.index.cards import largest_first
from gpubus_allocator.ledger.index.victims import LEAVING, Level
from gpubus_allocator.ledger.ledger import Ledger
from gpubus_allocator.ledger.node import NodeState
from gpubus_allocator.placement.budget import Budget, UnfinishedError
from gpubus_allocator.placement.node_filters import suitable
from gpubus_allocator.placement.place import Policies, within_quota
from gpubus_allocator.placement.victims import Room, VictimSearch

_INDEX_UNITS_PER_NODE = 150
_NODES_PER_REFRESH = 10
# Once some set of victims will do, this much more work may go into finding a better one.
_IMPROVEMENT_UNITS = 2500
_NODES_DRAINED = 8


def can_preempt(ledger: Ledger, candidate: Candidate, policies: Policies) -> bool:
    lowest = min(ledger.priorities, default=candidate.pod.priority)
    return policies.preemption and candidate.may_preempt and lowest < candidate.pod.priority


def by_preemption(
    ledger: Ledger, candidate: Candidate, policies: Policies, budget: Budget, *, evicting: bool
) -> VictimSearch:
    """The search, with its best room. Without `evicting`, only reservations give way."""
    search = VictimSearch(ledger, candidate, policies, budget, evicting=True)
    reservations = ledger.reservations.values()
    budget.spend(len(reservations) // 8)
    yielding = {one.booking.node for one in reservations if candidate.rank < one.rank}
    nodes = suitable(ledger, candidate) if evicting or yielding else 0
    if not nodes or not (yielding or within_quota(ledger, candidate)):
        return search
    index, promising = ledger.victim_index, nodes & union(map(ledger.node_index.named, yielding))
    while evicting and index.refresh(_NODES_PER_REFRESH):
        budget.spend(_NODES_PER_REFRESH * _INDEX_UNITS_PER_NODE)
    lower = {one for one in index.levels if one < candidate.pod.priority} if evicting else set()
    for priority in sorted(lower | {LEAVING}):
        at_level = nodes & index.nodes_at[priority] if evicting else 0
        # The index takes every reservation to stand, so it has no bound where one yields.
        unbounded = promising if priority == LEAVING else promising & at_level
        level = index.levels.get(priority)
        bounds = _bounds(ledger, candidate, level, at_level & ~unbounded) if level else {}
        bounds[0] = bounds.get(0, 0) | unbounded
        try:
            _search_level(ledger, search, priority, bounds, budget)
        except UnfinishedError:
            if not search.best:
                raise
        if search.best:
            break
    return search


def _search_level(
    ledger: Ledger, search: VictimSearch, priority: int, bounds: dict[int, int], budget: Budget
) -> None:
    level = ledger.victim_index.levels.get(priority) or Level()
    for victims, nodes in sorted(bounds.items()):
        nodes &= ~budget.ruled_out.get(priority, 0)
        while nodes:
            node = ledger.members.first(level.youngest.highest(nodes))
            nodes ^= node.bit
            youngest = level.youngest[node.position] if victims else math.inf
            if not search.is_better(victims, youngest):
                break
            had_one = search.best is not None
            search.search(node, lambda booking: booking.pod.priority <= priority)
            if not search.best:
                budget.rule_out(priority, node.bit)
            elif not had_one:
                budget.limit = budget.used + _IMPROVEMENT_UNITS


def _bounds(ledger: Ledger, candidate: Candidate, level: Level, nodes: int) -> dict[int, int]:
    """For each number of victims, the nodes that need at least that many."""
    request, cards = candidate.request, ledger.card_index
    if not candidate.bound_to:
        nodes = level.with_room(candidate.pod.demand, nodes)
    if not request.asks:
        return {0: nodes}
    ask, bounds = largest_first(request)[0], dict[int, int]()
    for kind, cost in cards.prices(ask, request.preferences).items():
        for victims, some in level.fewest_victims(cost, ask.count, nodes & cards.kinds[kind]):
            bounds[victims] = bounds.get(victims, 0) | some
    return bounds


def by_waiting(
    ledger: Ledger,
    candidate: Candidate,
    policies: Policies,
    budget: Budget,
    may_go: Callable[[Booking], bool],
) -> Room | None:
    """Among the emptiest nodes that could hold the pod, where the fewest pods must end."""
    search = VictimSearch(ledger, candidate, policies, budget, evicting=False)
    nodes = suitable(ledger, candidate)
    with suppress(UnfinishedError):
        for tried, node in enumerate(_emptiest_first(ledger, nodes)):
            if search.best and tried >= _NODES_DRAINED:
                break
            search.search(node, may_go)
    return search.result()


def _emptiest_first(ledger: Ledger, nodes: int) -> Iterator[NodeState]:
    while nodes:
        ledger.refresh_indexes()
        node = ledger.members.first(ledger.node_index.fullness.lowest(nodes))
        nodes ^= node.bit
        yield node
