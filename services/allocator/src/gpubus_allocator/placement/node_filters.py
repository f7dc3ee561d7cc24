"""The rules that a node must pass, apart from its cards. Each yields the nodes that still pass."""

from collections.abc import Iterator

from gpubus_allocator.ledger.entries import Candidate
from gpubus_allocator.ledger.index.cards import largest_first
from gpubus_allocator.ledger.ledger import Ledger
from gpubus_allocator.ledger.volumes import NO_VOLUMES
from gpubus_allocator.placement import pod_filters, volume_filters
from gpubus_allocator.placement.budget import Budget

# A reason code (after a colon, what it is about), and the nodes left.
Stage = tuple[str, int]


def fixed_stages(ledger: Ledger, candidate: Candidate) -> Iterator[Stage]:
    """The rules that no pod's departure could change."""
    ledger.refresh_indexes()
    index, asks = ledger.node_index, candidate.request.asks
    nodes = index.flags["managed"] | index.flags["dra"] if asks else index.known
    nodes &= index.named(candidate.bound_to) if candidate.bound_to else candidate.among
    yield "no_nodes", nodes
    if not candidate.bound_to:
        yield "node_selector", (nodes := index.selected_by(candidate, nodes))
        yield "cordoned", (nodes := nodes & ~index.cordoned_for(candidate))
        yield "taint", (nodes := nodes & ~index.repelling(candidate))
        if candidate.pod.volumes is not NO_VOLUMES:
            nodes = yield from volume_filters.reachable(ledger, candidate, nodes)
    if asks:
        yield "dra_node", (nodes := nodes & index.flags["managed"])
        yield "agent_not_serving", nodes & index.flags["serving"]


def filter_stages(
    ledger: Ledger, candidate: Candidate, budget: Budget, *, explaining: bool = False
) -> Iterator[Stage]:
    """When `explaining`, a node that lacks both tokens and cards passes: its cards say more."""
    for stage in fixed_stages(ledger, candidate):
        yield stage
    nodes = stage[1]
    if candidate.request.asks:
        yield "unreadable_pod", (nodes := nodes & ~ledger.node_index.flags["unreadable"])
    if candidate.bound_to:
        return  # whoever bound it has answered for the rest
    for resource, amount in candidate.pod.demand.items():
        lacking = nodes ^ _with_room(ledger, resource, amount, nodes, if_empty=False)
        if lacking and explaining and ledger.names.is_ours(resource):
            request = candidate.request
            asks = largest_first(request)
            lacking = ledger.card_index.nodes_for(asks, request.preferences, lacking)
        yield f"insufficient_resource:{resource}", (nodes := nodes ^ lacking)
    yield from neighbour_stages(ledger, candidate, nodes, budget)


def neighbour_stages(
    ledger: Ledger, candidate: Candidate, nodes: int, budget: Budget
) -> Iterator[Stage]:
    """The rules by which other pods keep this one away, whatever room there is."""
    if candidate.pod.volumes is not NO_VOLUMES:
        nodes = yield from volume_filters.attachable(ledger, candidate.pod.volumes, nodes)
    yield from pod_filters.stages(ledger, candidate, nodes, budget)


def passing(ledger: Ledger, candidate: Candidate, budget: Budget) -> int:
    return last(filter_stages(ledger, candidate, budget))


def suitable(ledger: Ledger, candidate: Candidate) -> int:
    """The nodes that could take the pod if they were empty."""
    nodes = last(fixed_stages(ledger, candidate))
    for resource, amount in () if candidate.bound_to else candidate.pod.demand.items():
        nodes = _with_room(ledger, resource, amount, nodes, if_empty=True)
    return nodes and ledger.card_index.nodes_if_empty(candidate.request, nodes)


def last(stages: Iterator[Stage], nodes: int = 0) -> int:
    """The nodes that pass every stage; `nodes` if there is none."""
    for _, nodes in stages:
        if not nodes:
            break
    return nodes


def is_optional(ledger: Ledger, resource: str) -> bool:
    """Whether a node that does not list the resource has no limit on it."""
    return not ledger.in_cluster or resource in ledger.names.sizes


def _with_room(ledger: Ledger, resource: str, amount: int, nodes: int, *, if_empty: bool) -> int:
    optional = is_optional(ledger, resource)
    return ledger.node_index.with_room(
        resource, amount, nodes, optional=optional, if_empty=if_empty
    )
