"""The one placement function. It books nothing. All here may raise `UnfinishedError`."""

from functools import partial

from msgspec import Struct

from gpubus.pods.assignment import Assignment
from gpubus.pods.preferences import Policy
from gpubus.pods.requests import Ask
from gpubus_allocator.ledger.cards import Kind
from gpubus_allocator.ledger.entries import Candidate
from gpubus_allocator.ledger.index.bits import in_at_least
from gpubus_allocator.ledger.index.cards import largest_first
from gpubus_allocator.ledger.ledger import Ledger
from gpubus_allocator.ledger.node import NodeState
from gpubus_allocator.ledger.quota_charge import Amounts, Measure, asked_charge, card_charge
from gpubus_allocator.placement.budget import Budget, UnfinishedError
from gpubus_allocator.placement.card_search import Terms
from gpubus_allocator.placement.fit import fit
from gpubus_allocator.placement.node_filters import passing
from gpubus_allocator.placement.node_order import tiers

_AS_IT_IS = "as it is"  # the kind of search, beside those that suppose evictions
_NODE_UNITS = 20


class Policies(Struct, frozen=True):
    node: Policy = "binpack"  # for pods that name none
    card: Policy = "binpack"
    preemption: bool = True
    topology_labels: tuple[str, ...] = ()  # whose domains gangs prefer


def place(
    ledger: Ledger, candidate: Candidate, policies: Policies, budget: Budget
) -> Assignment | None:
    """The best node and its devices. The indexes rule nodes out; only `fit` rules one in."""
    request, fullness = candidate.request, ledger.node_index.fullness
    nodes = likely_nodes(ledger, candidate, budget) & ~budget.ruled_out.get(_AS_IT_IS, 0)
    packing = (request.preferences.node_policy or policies.node) == "binpack"
    best = fullness.highest if packing else fullness.lowest
    missed = False
    for some in (nodes & ~budget.postponed, nodes & budget.postponed):
        for tier in tiers(ledger, candidate, some, budget, packing=packing) if some else ():
            while tier := tier & nodes:
                node = ledger.members.first(best(tier))
                try:
                    if assignment := fit_node(ledger, node, candidate, policies, budget):
                        return assignment
                except UnfinishedError:
                    budget.postponed |= node.bit
                    raise
                budget.rule_out(_AS_IT_IS, node.bit)
                nodes ^= node.bit
                if not missed:
                    missed, nodes = True, ledger.card_index.nodes_for_all(request, nodes)
    return None


def likely_nodes(ledger: Ledger, candidate: Candidate, budget: Budget) -> int:
    """A first, cheap cut: the largest ask rules out most nodes."""
    request = candidate.request
    nodes = passing(ledger, candidate, budget)
    if not (nodes and within_quota(ledger, candidate)):
        return 0
    if ledger.quotas.limited(candidate.pod.scope.namespace):
        nodes = _with_affordable_cards(ledger, candidate, nodes)
    return ledger.card_index.nodes_for(largest_first(request)[:1], request.preferences, nodes)


def fit_node(
    ledger: Ledger, node: NodeState, candidate: Candidate, policies: Policies, budget: Budget
) -> Assignment | None:
    """Looks only at the node's cards, and at the quota."""
    budget.spend(_NODE_UNITS)
    request = candidate.request
    terms = Terms(
        policy=request.preferences.card_policy or policies.card,
        allowance=ledger.quotas.allowance(candidate.pod.scope),
        names=ledger.names,
        avoided_gpu=_only_gpu_of_replicas(ledger, node, candidate),
    )
    containers = fit(node, request, terms, budget)
    if containers is None:
        return None
    used = {device.gpu for devices in containers.values() for device in devices}
    models = {card.gpu.uuid: card.gpu.model for card in node.cards if card.gpu.uuid in used}
    return Assignment(uid=candidate.uid, node=node.name, containers=containers, models=models)


def within_quota(ledger: Ledger, candidate: Candidate) -> bool:
    """False if even the cheapest cards are beyond the quota, which spares a search of all nodes."""
    allowance = ledger.quotas.allowance(candidate.pod.scope)
    if not (allowance.measures and candidate.request.asks):
        return True
    cheapest = []
    for ask in candidate.request.asks:
        charges = quota_charges(ledger, candidate, ask, allowance.measures).values()
        if not (affordable := list(filter(allowance.less, charges))):
            return False
        cheapest.append((ask, tuple(map(min, zip(*affordable, strict=True)))))
    return allowance.less(asked_charge(cheapest)) is not None


def quota_charges(
    ledger: Ledger, candidate: Candidate, ask: Ask, measures: tuple[Measure, ...]
) -> dict[Kind | None, Amounts]:
    """For one card of each kind that would do or, if the cluster has none, of an unknown kind."""
    charge = partial(card_charge, ledger.names, measures, ask)
    prices = ledger.card_index.prices(ask, candidate.request.preferences)
    if not prices:
        return {None: charge(None, ask.memory_mib, ask.cores)}
    return {kind: charge(kind, cost.given_mib, cost.cores) for kind, cost in prices.items()}


def _with_affordable_cards(ledger: Ledger, candidate: Candidate, nodes: int) -> int:
    """A quota may rule out a model, or cards that are large, and leave the others."""
    index, preferences = ledger.card_index, candidate.request.preferences
    allowance = ledger.quotas.allowance(candidate.pod.scope)
    for ask in candidate.request.asks if allowance.measures else ():
        charges = quota_charges(ledger, candidate, ask, allowance.measures)
        prices = index.prices(ask, preferences).items()
        affordable = {kind: cost for kind, cost in prices if allowance.less(charges[kind])}
        nodes = in_at_least(ask.count, index.cards_for(affordable, preferences, nodes))
    return nodes


def _only_gpu_of_replicas(ledger: Ledger, node: NodeState, candidate: Candidate) -> str | None:
    """The GPU whose failure would end all of the pod's fellow replicas, if there is one."""
    owner = candidate.pod.replica_of
    nodes = ledger.pod_index.replicas.get(owner)
    if not nodes or nodes.keys() != {node.name} or candidate.request.preferences.card_policy:
        return None
    gpus = [
        {use.gpu for use in booking.uses.values()}
        for booking in node.occupants()
        if booking.pod.replica_of == owner and not booking.terminating
    ]
    return min(set.intersection(*gpus), default=None)
