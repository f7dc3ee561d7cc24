"""Arranges a pod's containers on the cards of one node, if any arrangement exists."""

from gpubus.pods.assignment import ContainerDevices
from gpubus.pods.requests import Request
from gpubus_allocator.ledger.node import NodeState
from gpubus_allocator.placement.budget import Budget
from gpubus_allocator.placement.card_search import Search, Terms, card_cost
from gpubus_allocator.placement.mig_search import MigSearch


def fit(node: NodeState, request: Request, terms: Terms, budget: Budget) -> ContainerDevices | None:
    """The devices for each container. Raises `UnfinishedError`."""
    cards, costs = node.cards, []
    for ask in request.asks:
        budget.spend(len(cards))
        cost = [card_cost(ask, request.preferences, card) for card in cards]
        if len(cost) - cost.count(None) < ask.count:
            return None
        costs.append(cost)
    search = (MigSearch if node.has_places else Search)(cards, request, costs, terms, budget)
    return search.devices() if search.run() else None
