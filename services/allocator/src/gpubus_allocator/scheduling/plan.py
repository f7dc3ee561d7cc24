"""Admission and placement with no cluster behind them. No I/O."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from gpubus.base.errors import UserError
from gpubus.kube.objects import Pod
from gpubus.pods.demand import pod_demand
from gpubus.pods.hami import assignment_annotations, is_assignment_annotation
from gpubus.pods.resource_names import RefusedError
from gpubus.protocol.allocations import Allocation
from gpubus_allocator.admission.routing import DEFAULT, DIRECT, EXTENDED, beyond_direct
from gpubus_allocator.admission.rules import admit, read_supported
from gpubus_allocator.ledger.bound_pods import read_bound_devices
from gpubus_allocator.ledger.entries import make_booking, make_candidate
from gpubus_allocator.ledger.ledger import Ledger
from gpubus_allocator.placement.place import Policies, decide
from gpubus_allocator.placement.wait_reasons import Waiting
from gpubus_allocator.scheduling import outcomes


def admit_without_cluster(manifest: Pod, ledger: Ledger) -> Pod:
    """There is no other scheduler here, so we also take the pods that the default one would."""
    pod = admit(manifest, ledger.names, ledger.quotas)
    request = read_supported(pod, ledger.names)
    try:
        pod_demand(pod)
    except UserError as error:
        raise RefusedError("bad_request", str(error)) from error
    scheduler = pod.spec.scheduler_name
    if scheduler == EXTENDED or (scheduler in ("", DEFAULT) and not request.asks):
        scheduler = DIRECT
    annotations = {
        k: v for k, v in pod.metadata.annotations.items() if not is_assignment_annotation(k)
    }
    return replace(
        pod,
        metadata=replace(pod.metadata, annotations=annotations),
        spec=replace(pod.spec, scheduler_name=scheduler),
    )


def obstacle_without_cluster(pod: Pod, ledger: Ledger) -> Waiting | None:
    """Why the engine would not even try to place the pod."""
    if pod.spec.node_name:
        node = ledger.nodes.get(pod.spec.node_name)
        if node is None or node.inventory is None:
            return Waiting("no_nodes", f"node {pod.spec.node_name} has no gpubus agent")
    elif pod.spec.scheduling_gates:
        return Waiting("gated", "it has scheduling gates")
    elif pod.spec.scheduler_name != DIRECT:
        return Waiting("other_scheduler", f"left to the scheduler {pod.spec.scheduler_name}")
    return None


def plan_pods(ledger: Ledger, manifests: Iterable[Pod], policies: Policies) -> Iterator[Allocation]:
    """In the order given, except that pods which already hold devices are booked first."""
    pods = list(manifests)
    running = {
        index: held for index, pod in enumerate(pods) if (held := _book_as_found(ledger, pod))
    }
    for index, manifest in enumerate(pods):
        yield running.get(index) or plan_one(ledger, manifest, policies)


def _book_as_found(ledger: Ledger, pod: Pod) -> Allocation | None:
    node = ledger.nodes.get(pod.spec.node_name)
    if node is None:
        return None
    assignment = read_bound_devices(pod, node, ledger.names).assignment
    gpus = {one.gpu for devices in assignment.values() for one in devices}
    if not gpus or not gpus <= {card.gpu.uuid for card in node.cards}:
        return None
    ledger.book(pod.metadata.uid, make_booking(pod, node.name, assignment, ledger.names))
    return outcomes.placed(pod, node.name, assignment, pod.metadata.annotations)


def plan_one(ledger: Ledger, manifest: Pod, policies: Policies) -> Allocation:
    """Books the pod if it fits."""
    try:
        pod = admit_without_cluster(manifest, ledger)
    except RefusedError as refusal:
        return outcomes.not_placed(manifest, "refused", refusal.reason, str(refusal))
    candidate = make_candidate(pod, read_supported(pod, ledger.names))
    outcome = obstacle_without_cluster(pod, ledger) or decide(ledger, candidate, policies)
    if isinstance(outcome, Waiting):
        return outcomes.not_placed(pod, "pending", outcome.reason, outcome.message)
    ledger.book(outcome.uid, make_booking(pod, outcome.node, outcome.containers, ledger.names))
    annotations = assignment_annotations(pod, outcome, ledger.names)
    allocation = outcomes.placed(pod, outcome.node, outcome.containers, annotations)
    if not pod.spec.node_name and (feature := beyond_direct(pod)):
        caveat = f" (not checked: {feature}, which is up to kube-scheduler)"
        return replace(allocation, message=allocation.message + caveat)
    return allocation
