"""What a pod was given, or why it waits and what would change that."""

from msgspec.structs import replace

from gpubus.kube.objects import Pod
from gpubus.model.devices import owner_uuid
from gpubus.protocol.allocations import Allocation, AssignedDevice
from gpubus.protocol.allocator import Explanation, GivenDevice
from gpubus_allocator.admission.routing import DIRECT, EXTENDED
from gpubus_allocator.ledger.bound_pods import read_bound_devices
from gpubus_allocator.ledger.entries import Candidate
from gpubus_allocator.ledger.node import NodeState
from gpubus_allocator.placement.node_filters import passing
from gpubus_allocator.placement.place import decide, feasible
from gpubus_allocator.placement.wait_reasons import Waiting
from gpubus_allocator.scheduling import outcomes
from gpubus_allocator.scheduling.engine import Engine

_NODES_TRIED = 8
# By reason, for a pod that no other pod's end would help.
_ADVICE = {
    "quota_exceeded": "Ask for less, end pods of the namespace, or raise its ResourceQuota.",
    "held": "It is tried again once the pod that has waited longer is placed.",
    "nominated": "It is tried again once the nominated pod is placed.",
    "anti_affinity": "Change its labels, or end the pods whose anti-affinity selects them.",
    "node_selector": "Change its node selector or affinity, or label a node to match.",
    "taint": "Give it a toleration, or remove the taint from a node.",
    "cordoned": "Uncordon a node.",
    "no_nodes": "Start a node agent.",
    "agent_not_serving": "`gpubus doctor` on that node says how to mend it.",
    "limits_not_enforced": "Ask for a whole card, or see `gpubus doctor` about enforcement.",
    "cards_unhealthy": "Repair a card: `gpubus status --state unhealthy` says what each needs.",
    "cards_unknown": "Bring back an agent: `gpubus status --state unknown` lists the nodes.",
}
_OTHER_ADVICE = "No pod's end would make room. Ask for less, or add nodes that suit it."


def current_state(engine: Engine, pod: Pod) -> Allocation:
    uid, ledger, spec = pod.metadata.uid, engine.ledger, pod.spec
    if spec.node_name:
        bound = read_bound_devices(pod, ledger.nodes.get(spec.node_name), ledger.names)
        if not bound.needs_devices and not bound.unreadable:
            return outcomes.placed(pod, spec.node_name, bound.assignment, pod.metadata.annotations)
    if uid in engine.waiting:
        waiting = engine.waiting[uid]
    elif spec.scheduling_gates:
        waiting = Waiting("gated", "it has scheduling gates")
    elif spec.node_name and uid not in engine.queue.groups and uid not in engine.writes:
        waiting = Waiting("no_nodes", f"gpubus does not assign the devices of {spec.node_name}")
    elif spec.node_name or spec.scheduler_name == DIRECT:
        waiting = Waiting("queued", "not decided yet")
    elif spec.scheduler_name == EXTENDED:
        waiting = Waiting("kube_scheduler", "kube-scheduler has offered no node; see its Events")
    else:
        waiting = Waiting("other_scheduler", f"left to the scheduler {spec.scheduler_name}")
    return outcomes.not_placed(pod, "pending", waiting.reason, waiting.message)


def explain_pod(engine: Engine, pod: Pod) -> Explanation:
    state = current_state(engine, pod)
    if state.node:
        node = engine.ledger.nodes[state.node]
        devices = (
            _held(node, name, one) for name, some in state.containers.items() for one in some
        )
        return Explanation(pod=state, devices=tuple(devices))
    candidate = engine.queue.get(pod.metadata.uid)
    if candidate is None:
        return Explanation(pod=state)
    outcome = decide(engine.ledger, candidate, engine.policies)
    if isinstance(outcome, Waiting):  # with today's counts
        state = replace(state, reason=outcome.reason, message=outcome.message)
    nearest = _nearest_fit(engine, candidate)
    if nearest is None:
        return Explanation(pod=state, advice=_ADVICE.get(state.reason, _OTHER_ADVICE))
    name, pods = nearest
    these = "this pod ends" if len(pods) == 1 else f"these {len(pods)} pods end"
    advice = f"It fits on {name} " + (f"once {these}: {', '.join(pods)}." if pods else "now.")
    return Explanation(pod=state, nearest_node=name, in_the_way=pods, advice=advice)


def _held(node: NodeState, container: str, device: AssignedDevice) -> GivenDevice:
    for group in node.health.groups if node.health else ():
        if group.reaches(device.gpu, owner_uuid(device.device)):
            return GivenDevice(container, device, group.state, group.message)
    return GivenDevice(container, device, "unknown", "The node does not report this device.")


def _nearest_fit(engine: Engine, candidate: Candidate) -> tuple[str, tuple[str, ...]] | None:
    """Among the emptiest nodes that could hold the pod, the one where the fewest pods must end."""
    ledger = engine.ledger
    nodes = passing(ledger, candidate, if_empty=True)
    nodes = ledger.card_index.nodes_if_empty(candidate.request, nodes)
    found = []
    for _ in range(min(_NODES_TRIED, nodes.bit_count())):
        ledger.refresh_indexes()
        node = ledger.members.first(ledger.node_index.fullness.lowest(nodes))
        nodes ^= node.bit
        there = replace(candidate, offered=node.bit)

        def fits_without(uids: list[str], there: Candidate = there) -> bool:
            with ledger.without(uids):
                return bool(feasible(ledger, there, engine.policies))

        # Small pods are let back in first, so that few large ones are left in the way.
        leaving = sorted(node.bookings, key=lambda uid: _booked_mib(node, uid))
        if not fits_without(leaving):
            continue
        for uid in list(leaving):
            if fits_without(rest := [other for other in leaving if other != uid]):
                leaving = rest
        found.append((node.name, tuple(node.bookings[uid].pod for uid in leaving)))
    return min(found, key=lambda one: len(one[1]), default=None)


def _booked_mib(node: NodeState, uid: str) -> int:
    return sum(claim.memory_mib for claim in node.bookings[uid].claims.values())
