"""What a pod was given, or why it waits and what would change that."""

from collections.abc import Iterable
from contextlib import suppress

from msgspec.structs import replace

from gpubus.kube.objects import Pod
from gpubus.model.devices import owner_uuid
from gpubus.protocol.allocations import Allocation, AssignedDevice
from gpubus.protocol.allocator import Explanation, GivenDevice
from gpubus_allocator.admission.routing import DIRECT, EXTENDED
from gpubus_allocator.ledger.bound_pods import read_bound_devices
from gpubus_allocator.ledger.ledger import Ledger
from gpubus_allocator.ledger.node import NodeState
from gpubus_allocator.placement.budget import Budget, UnfinishedError
from gpubus_allocator.placement.decide import Options, decide_pod
from gpubus_allocator.placement.room import by_waiting
from gpubus_allocator.placement.wait_reasons import Waiting
from gpubus_allocator.scheduling import outcomes
from gpubus_allocator.scheduling.pod_states import PodState
from gpubus_allocator.scheduling.scheduler import Scheduler

# By reason, for a pod that no other pod's end would help.
_ADVICE = {
    "quota_exceeded": "Ask for less, end pods of the namespace, or raise its ResourceQuota.",
    "held": "It is tried again once the pod that has waited longer is placed.",
    "nominated": "It is tried again once the nominated pod is placed.",
    "anti_affinity": "Change its labels, or end the pods whose anti-affinity selects them.",
    "own_anti_affinity": "Add a node, or make its anti-affinity a preference.",
    "pod_affinity": "Start a pod that its affinity selects.",
    "volume_claim": "`kubectl describe` on the claim says what it lacks.",
    "volume_zone": "Add a node with GPUs where its volume is.",
    "gang_incomplete": "It is tried once all of its gang's minimum exists.",
    "gang_does_not_fit": "Its gang holds nothing until all of it fits. Free or add what it lacks.",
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


def current_state(scheduler: Scheduler, pod: Pod) -> Allocation:
    ledger, spec = scheduler.ledger, pod.spec
    if spec.node_name:
        bound = read_bound_devices(pod, ledger.nodes.get(spec.node_name), ledger.names)
        if not bound.needs_devices and not bound.unreadable:
            return outcomes.placed(pod, spec.node_name, bound.devices, pod.metadata.annotations)
    entry = scheduler.states.entries.get(pod.metadata.uid)
    if entry and entry.waiting:
        waiting = entry.waiting
    elif spec.scheduling_gates:
        waiting = Waiting("gated", "it has scheduling gates")
    elif entry is None:
        waiting = Waiting("no_nodes", f"gpubus does not assign the devices of {spec.node_name}")
    elif entry.state is PodState.RESERVED and entry.assignment:
        waiting = Waiting(
            "kube_scheduler", f"kube-scheduler has yet to accept {entry.assignment.node}"
        )
    elif spec.node_name or spec.scheduler_name in (DIRECT, EXTENDED):
        waiting = Waiting("queued", "not decided yet")
    else:
        waiting = Waiting("other_scheduler", f"left to the scheduler {spec.scheduler_name}")
    return outcomes.not_placed(pod, "pending", waiting.reason, waiting.message)


def explain_pod(scheduler: Scheduler, pod: Pod) -> Explanation:
    ledger, uid, state = scheduler.ledger, pod.metadata.uid, current_state(scheduler, pod)
    if state.node:
        node, given = ledger.nodes[state.node], state.containers.items()
        devices = (_given(node, name, one) for name, some in given for one in some)
        return Explanation(pod=state, devices=tuple(devices))
    entry = scheduler.states.entries.get(uid)
    if not (entry and entry.candidate and entry.state is PodState.QUEUED):
        return Explanation(pod=state, advice=_ADVICE.get(state.reason, ""))
    if reservation := ledger.reservations.get(uid):
        name, pods = reservation.booking.node, _keys(ledger, reservation.awaits)
        advice = f"Room on {name} is reserved for it, and is free {_once_ended(pods)}"
        return Explanation(pod=state, nearest_node=name, in_the_way=pods, advice=advice)
    candidate, policies = entry.candidate, scheduler.policies
    if candidate.pod.gang or scheduler.attempts.stalled:
        return Explanation(pod=state, advice=_ADVICE.get(state.reason, ""))
    with suppress(UnfinishedError):
        outcome = decide_pod(ledger, candidate, Options(policies), Budget())
        if isinstance(outcome, Waiting):  # with today's counts
            state = replace(state, reason=outcome.reason, message=outcome.message)
    room = by_waiting(ledger, candidate, policies, Budget(), lambda _: True)
    if room is None or state.reason in ("held", "nominated"):
        return Explanation(pod=state, advice=_ADVICE.get(state.reason, _OTHER_ADVICE))
    name, pods = room.assignment.node, _keys(ledger, room.awaits)
    advice = f"It fits on {name} {_once_ended(pods)}"
    return Explanation(pod=state, nearest_node=name, in_the_way=pods, advice=advice)


def _keys(ledger: Ledger, uids: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(one.pod.key for one in map(ledger.bookings.get, uids) if one))


def _once_ended(pods: tuple[str, ...]) -> str:
    these = "this pod ends" if len(pods) == 1 else f"these {len(pods)} pods end"
    return f"once {these}: {', '.join(pods)}." if pods else "now."


def _given(node: NodeState, container: str, device: AssignedDevice) -> GivenDevice:
    for group in node.health.groups if node.health else ():
        if group.reaches(device.gpu, owner_uuid(device.device)):
            return GivenDevice(container, device, group.state, group.message)
    return GivenDevice(container, device, "unknown", "The node does not report this device.")
