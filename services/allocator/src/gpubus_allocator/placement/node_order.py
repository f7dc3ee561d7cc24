"""The order in which nodes are tried. Each criterion breaks the ties that the one before leaves."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from gpubus_allocator.ledger.entries import Candidate
from gpubus_allocator.ledger.index.bits import in_at_least, union
from gpubus_allocator.ledger.index.cards import largest_first
from gpubus_allocator.ledger.ledger import Ledger
from gpubus_allocator.placement.budget import Budget
from gpubus_allocator.placement.scores import by_preference

# Splits nodes into sets, the best first. The sets may overlap.
Criterion = Callable[[Ledger, Candidate, int], Iterable[int]]


def tiers(
    ledger: Ledger, candidate: Candidate, nodes: int, budget: Budget, *, packing: bool
) -> Iterator[int]:
    """Sets of nodes that are equally good, but for how full they are."""
    cards, asks = ledger.card_index, candidate.request.asks
    criteria: list[Criterion] = []
    if asks and cards.degraded & nodes:
        criteria.append(_sound_cards_first)
    if not candidate.bound_to:
        criteria.append(partial(by_preference, budget=budget))
    if only_node_of_replicas(ledger, candidate):
        criteria.append(_away_from_replicas)
    if not asks:
        criteria.append(_without_cards_first)
    elif cards.has_mig:
        criteria.append(_smallest_instance_first)
    if asks and cards.linked & nodes and (packing or largest_first(candidate.request)[0].count > 1):
        criteria.append(_by_links)
    return _split(ledger, candidate, nodes, criteria)


def only_node_of_replicas(ledger: Ledger, candidate: Candidate) -> str | None:
    """The node that has all of the pod's fellow replicas, unless the pod has asked for packing."""
    nodes = ledger.pod_index.replicas.get(candidate.pod.replica_of)
    if not nodes or len(nodes) > 1 or candidate.request.preferences.node_policy:
        return None
    return next(iter(nodes))


def _split(
    ledger: Ledger, candidate: Candidate, nodes: int, criteria: list[Criterion]
) -> Iterator[int]:
    if not criteria or not nodes & (nodes - 1):
        yield nodes
        return
    for tier in criteria[0](ledger, candidate, nodes):
        if tier := tier & nodes:
            nodes ^= tier
            yield from _split(ledger, candidate, tier, criteria[1:])


def _fitting_cards(ledger: Ledger, candidate: Candidate, nodes: int) -> tuple[int, list[int]]:
    """How many cards the largest ask needs, and for each lane those that it could have."""
    index, request = ledger.card_index, candidate.request
    ask = largest_first(request)[0]
    prices = index.prices(ask, request.preferences)
    return ask.count, index.cards_for(prices, request.preferences, nodes)


def _unmarked(ledger: Ledger, cards: list[int], mark: str) -> list[int]:
    lanes = zip(ledger.card_index.lanes, cards, strict=False)
    return [some & ~lane.marks[mark] for lane, some in lanes]


def _sound_cards_first(ledger: Ledger, candidate: Candidate, nodes: int) -> Iterable[int]:
    count, cards = _fitting_cards(ledger, candidate, nodes)
    return in_at_least(count, _unmarked(ledger, cards, "degraded")), nodes


def _away_from_replicas(ledger: Ledger, candidate: Candidate, nodes: int) -> Iterable[int]:
    return ~ledger.node_index.named(only_node_of_replicas(ledger, candidate) or ""), nodes


def _without_cards_first(ledger: Ledger, _: Candidate, nodes: int) -> Iterable[int]:
    return ~union(ledger.card_index.kinds.masks.values()), nodes


def _smallest_instance_first(ledger: Ledger, candidate: Candidate, nodes: int) -> Iterator[int]:
    index, request = ledger.card_index, candidate.request
    ask = request.asks[0]
    prices = index.prices(ask, request.preferences)
    for size in sorted({kind.mig.memory_mib for kind in prices if kind.mig})[:-1]:
        small = {k: p for k, p in prices.items() if not k.mig or k.mig.memory_mib <= size}
        yield in_at_least(ask.count, index.cards_for(small, request.preferences, nodes))
    yield nodes


def _by_links(ledger: Ledger, candidate: Candidate, nodes: int) -> Iterable[int]:
    """Several cards should be linked, and a single one should leave linked sets whole."""
    count, cards = _fitting_cards(ledger, candidate, nodes)
    if count == 1:
        return union(_unmarked(ledger, cards, "unbroken")), nodes
    by_set: dict[int, list[int]] = {}
    for lane, some in zip(ledger.card_index.lanes, cards, strict=False):
        for number, linked in lane.links.masks.items():
            by_set.setdefault(number, []).append(some & linked)
    return union(in_at_least(count, lanes) for lanes in by_set.values()), nodes
