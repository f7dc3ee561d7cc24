"""The one placement function. It books nothing."""

from collections.abc import Iterator

from msgspec import Struct

from gpubus.pods.assignment import Assignment
from gpubus.pods.preferences import Policy
from gpubus.pods.requests import Request
from gpubus_allocator.ledger.entries import Candidate
from gpubus_allocator.ledger.index.bits import in_at_least
from gpubus_allocator.ledger.index.cards import largest_first
from gpubus_allocator.ledger.ledger import Ledger
from gpubus_allocator.ledger.node import NodeState
from gpubus_allocator.ledger.quota_charge import asked_charge
from gpubus_allocator.placement.card_search import SearchLimitError, fit
from gpubus_allocator.placement.node_filters import passing
from gpubus_allocator.placement.wait_reasons import SEARCH_LIMIT, Waiting, explain

MAX_NODES_AT_SEARCH_LIMIT = 3


class Policies(Struct, frozen=True):
    """For pods that name none."""

    node: Policy = "binpack"
    card: Policy = "binpack"


def decide(ledger: Ledger, candidate: Candidate, policies: Policies) -> Assignment | Waiting:
    try:
        return place(ledger, candidate, policies) or explain(ledger, candidate)
    except SearchLimitError:
        return SEARCH_LIMIT


def place(ledger: Ledger, candidate: Candidate, policies: Policies) -> Assignment | None:
    """The best node and its devices. The indexes rule nodes out; only `fit` rules one in.

    Raises `SearchLimitError` when nothing was found but something may have been missed.
    """
    request = candidate.request
    nodes = _candidates(ledger, candidate)
    spread = (request.preferences.node_policy or policies.node) == "spread"
    best = ledger.node_index.fullness.lowest if spread else ledger.node_index.fullness.highest
    misses = unfinished = 0
    for tier in _tiers(ledger, candidate, nodes):
        while tier & nodes and unfinished < MAX_NODES_AT_SEARCH_LIMIT:
            node = ledger.members.first(best(tier & nodes))
            try:
                if record := fit_node(ledger, node, candidate, policies):
                    return record
            except SearchLimitError:
                unfinished += 1
            nodes ^= node.bit
            misses += 1
            if misses == 1:
                nodes = ledger.card_index.nodes_for_all(request, nodes)
    if unfinished:
        raise SearchLimitError
    return None


def feasible(ledger: Ledger, candidate: Candidate, policies: Policies) -> int:
    """Every node that could take the pod."""
    nodes = _candidates(ledger, candidate)
    if _index_is_exact(candidate.request) and not ledger.quotas.limited(candidate.scope.namespace):
        return nodes
    nodes = ledger.card_index.nodes_for_all(candidate.request, nodes)
    unfinished = 0
    for node in ledger.members.within(nodes):
        try:
            if unfinished < MAX_NODES_AT_SEARCH_LIMIT and fit_node(
                ledger, node, candidate, policies
            ):
                continue
        except SearchLimitError:
            unfinished += 1
        nodes ^= node.bit
    return nodes


def _candidates(ledger: Ledger, candidate: Candidate) -> int:
    """A first, cheap cut: the largest ask rules out most nodes."""
    request = candidate.request
    nodes = passing(ledger, candidate)
    if nodes and ledger.quotas.limited(candidate.scope.namespace):
        nodes = _within_quota(ledger, candidate, nodes)
    return ledger.card_index.nodes_for(largest_first(request)[:1], request.preferences, nodes)


def fit_node(
    ledger: Ledger, node: NodeState, candidate: Candidate, policies: Policies
) -> Assignment | None:
    request = candidate.request
    policy = request.preferences.card_policy or policies.card
    containers = fit(
        node.cards, request, policy, ledger.quotas.allowance(candidate.scope), ledger.names
    )
    if containers is None:
        return None
    used = {device.gpu for devices in containers.values() for device in devices}
    models = {card.gpu.uuid: card.gpu.model for card in node.cards if card.gpu.uuid in used}
    return Assignment(uid=candidate.uid, node=node.name, containers=containers, models=models)


def _index_is_exact(request: Request) -> bool:
    return len(request.asks) <= 1 and all(ask.count == 1 for ask in request.asks)


def _within_quota(ledger: Ledger, candidate: Candidate, nodes: int) -> int:
    """Spares a search of every node when even the cheapest cards are beyond the quota."""
    cheapest = []
    for ask in candidate.request.asks:
        costs = ledger.card_index.prices(ask, candidate.request.preferences).values()
        least_mib = min((cost.memory_mib for cost in costs), default=0)
        cheapest.append((ask, least_mib, min((cost.cores for cost in costs), default=0)))
    allowance = ledger.quotas.allowance(candidate.scope)
    return nodes if allowance.less(asked_charge(ledger.names, cheapest)) else 0


def _tiers(ledger: Ledger, candidate: Candidate, nodes: int) -> Iterator[int]:
    """Nodes in order of preference: untainted first, and the smallest MIG instance that will do."""
    if not nodes:
        return
    request, index = candidate.request, ledger.card_index
    avoided = ledger.node_index.tainted_for(candidate, ("PreferNoSchedule",))
    for among in (nodes & ~avoided, nodes & avoided):
        if among and request.asks:
            ask = request.asks[0]
            prices = index.prices(ask, request.preferences)
            for size in sorted({kind.mig.memory_mib for kind in prices if kind.mig})[:-1]:
                small = {k: p for k, p in prices.items() if not k.mig or k.mig.memory_mib <= size}
                yield in_at_least(ask.count, index.cards_for(small, request.preferences, among))
        yield among
