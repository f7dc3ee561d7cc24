"""The pods of a DaemonSet, for a plan: only the ledger knows which nodes would get one."""

from collections.abc import Collection, Iterable, Iterator
from uuid import NAMESPACE_DNS, uuid5

from msgspec.structs import replace

from gpubus.kube.objects import NodeSelector, NodeSelectorTerm, Pod, Requirement, Toleration
from gpubus.pods.requests import NOTHING
from gpubus_allocator.ledger.entries import make_candidate
from gpubus_allocator.ledger.ledger import Ledger

# The DaemonSet controller gives every pod these.
_TOLERATIONS = tuple(
    Toleration(key=f"node.kubernetes.io/{name}", operator="Exists", effect=effect)
    for effect, names in (
        ("NoExecute", ("not-ready", "unreachable")),
        ("NoSchedule", ("disk-pressure", "memory-pressure", "pid-pressure", "unschedulable")),
    )
    for name in names
)


def with_daemon_pods(
    ledger: Ledger, pods: Iterable[Pod], daemon_sets: Collection[str]
) -> Iterator[Pod]:
    """Each pod whose UID is in `daemon_sets` becomes one for each node that it selects. If it
    selects none, it stays, and the plan says why."""
    for pod in pods:
        if pod.metadata.uid not in daemon_sets:
            yield pod
            continue
        pod = replace(pod, spec=replace(pod.spec, tolerations=pod.spec.tolerations + _TOLERATIONS))
        ledger.refresh_indexes()
        index, candidate = ledger.node_index, make_candidate(pod, NOTHING)
        nodes = index.selected_by(candidate, index.known) & ~index.repelling(candidate)
        names = sorted(node.name for node in ledger.members.within(nodes))
        yield from (_on_node(pod, name) for name in names) if names else [pod]


def _on_node(pod: Pod, node: str) -> Pod:
    own, affinity = pod.metadata, pod.spec.affinity
    by_name = Requirement(key="metadata.name", operator="In", values=(node,))
    required = NodeSelector(node_selector_terms=(NodeSelectorTerm(match_fields=(by_name,)),))
    affinity = replace(affinity, node_affinity=replace(affinity.node_affinity, required=required))
    uid = str(uuid5(NAMESPACE_DNS, f"{own.uid}/{node}"))
    return replace(
        pod,
        metadata=replace(own, name=f"{own.name}-{node}", uid=uid),
        spec=replace(pod.spec, affinity=affinity),
    )
