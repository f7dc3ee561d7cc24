"""The rules that a node must pass, apart from its cards. Each yields the nodes that still pass."""

from collections.abc import Iterator

from gpubus_allocator.ledger.entries import Candidate
from gpubus_allocator.ledger.index.bits import union
from gpubus_allocator.ledger.ledger import Ledger, Nominee

# A reason code (after a colon, the resource), and the nodes left.
Stage = tuple[str, int]


def filter_stages(
    ledger: Ledger, candidate: Candidate, *, if_empty: bool = False
) -> Iterator[Stage]:
    """With `if_empty`, only the rules that no pod's departure could change."""
    ledger.refresh_indexes()
    index = ledger.node_index
    nodes = index.flags["managed"] | index.flags["dra"]
    if candidate.bound_to:
        nodes &= index.named(candidate.bound_to)
    elif candidate.offered is not None:
        nodes &= candidate.offered
    yield "no_nodes", nodes
    if not candidate.bound_to:
        yield "node_selector", (nodes := index.selected_by(candidate, nodes))
        taints = index.tainted_for(candidate, ("NoSchedule", "NoExecute"))
        yield "cordoned", (nodes := nodes & ~index.cordoned_for(candidate))
        yield "taint", (nodes := nodes & ~taints)
    yield "dra_node", (nodes := nodes & index.flags["managed"])
    if candidate.request.asks:
        yield "agent_not_serving", (nodes := nodes & index.flags["serving"])
        if not if_empty:
            yield "unreadable_pod", (nodes := nodes & ~index.flags["unreadable"])
    if candidate.bound_to:
        return  # whoever bound it has answered for the rest
    for resource, amount in candidate.demand.items():
        optional = not ledger.in_cluster or resource in ledger.names.sizes
        nodes = index.with_room(resource, amount, nodes, optional=optional, if_empty=if_empty)
        yield f"insufficient_resource:{resource}", nodes
    if not if_empty:
        yield "anti_affinity", (nodes := nodes & ~_repelling(ledger, candidate))
        yield "nominated", (nodes := nodes & ~_promised(ledger, candidate))
        yield "held", nodes & ~_held(ledger, candidate)


def passing(ledger: Ledger, candidate: Candidate, *, if_empty: bool = False) -> int:
    for _, nodes in filter_stages(ledger, candidate, if_empty=if_empty):
        if not nodes:
            return 0
    return nodes


def domain(ledger: Ledger, topology_key: str, name: str) -> int:
    """The nodes that have the same value for that label as the named one."""
    facts = ledger.nodes[name].facts
    if facts is None or topology_key not in facts.labels:
        return 0
    return ledger.node_index.labelled(topology_key, facts.labels[topology_key])


def _repelling(ledger: Ledger, candidate: Candidate) -> int:
    return union(domain(ledger, *where) for where in ledger.anti_affinity.against(candidate))


def _held(ledger: Ledger, candidate: Candidate) -> int:
    named = ledger.node_index.named
    return union(named(name) for name, rank in ledger.holds.items() if rank < candidate.rank)


def _promised(ledger: Ledger, candidate: Candidate) -> int:
    """Nodes where this pod would take the room made for a pod of the same or a higher priority."""
    by_node: dict[str, list[Nominee]] = {}
    for uid, nominee in ledger.nominees.items():
        other = nominee.candidate
        if (
            uid != candidate.uid
            and uid not in ledger.bookings
            and other.priority >= candidate.priority
        ):
            by_node.setdefault(other.nominated_to, []).append(nominee)
    return union(
        ledger.nodes[name].bit
        for name, nominees in by_node.items()
        if name in ledger.nodes and _in_the_way(ledger, candidate, name, nominees)
    )


def _in_the_way(ledger: Ledger, candidate: Candidate, name: str, nominees: list[Nominee]) -> bool:
    node = ledger.nodes[name]
    for resource, amount in candidate.demand.items():
        free = node.free(resource)
        promised = sum(nominee.candidate.demand.get(resource, 0) for nominee in nominees)
        if free is not None and amount > free - promised:
            return True
    for nominee in nominees:
        # A nominee's cards are not chosen yet, so all are kept for it. Two nominees do not keep
        # each other out.
        if (
            nominee.candidate.request.asks
            and candidate.request.asks
            and candidate.nominated_to != name
        ):
            return True
        namespace = nominee.candidate.scope.namespace
        for term in nominee.anti_affinity:
            in_domain = node.facts is not None and term.topology_key in node.facts.labels
            if in_domain and ledger.anti_affinity.repels(
                term, namespace, candidate.scope.namespace, candidate.labels
            ):
                return True
    return False
