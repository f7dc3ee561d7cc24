"""Whether a pod can go on where it is. No I/O."""

from typing import NamedTuple

from gpubus.kube.objects import Pod
from gpubus.model.devices import owner_uuid
from gpubus.pods.assignment import ContainerDevices
from gpubus.pods.demand import roles
from gpubus.protocol.allocations import AssignedDevice
from gpubus.protocol.health import DeviceGroup
from gpubus_allocator.admission.routing import DIRECT, EXTENDED
from gpubus_allocator.ledger.node import NodeState
from gpubus_allocator.scheduling.pod_states import Entry, PodState

REFUSED_BY_AGENT = ("CreateContainerConfigError", "CreateContainerError")

_LOST_REASONS = ("gpu_lost", "pcie_failed")
_FELL_OFF_THE_BUS = 79
# For these a replacement would wait as well, or this pod will not for long.
_NOT_THE_NODES_FAULT = ("cards_unknown", "agent_not_serving", "quota_exceeded", "no_nodes")


class Stranded(NamedTuple):
    cause: str
    card_is_lost: bool = False


def stranded(
    pod: Pod, assignment: ContainerDevices, node: NodeState, *, running_too: bool
) -> Stranded | None:
    """Why one of the pod's containers cannot go on with the devices that it was given."""
    states, found = {status.name: status.state for status in pod.all_statuses}, None
    for container, role in roles(pod):
        state = states.get(container.name)
        if state and state.terminated and role == "init":
            continue
        waiting = state.waiting if state else None
        stuck = waiting is not None and waiting.reason != "PodInitializing"
        for device in assignment.get(container.name, ()):
            holds = f"Container {container.name} holds {device.device}"
            if fault := _fault(node, device):
                cause = f"{holds}: {fault.message.rstrip('.')}"
                if _is_lost(node, fault):
                    return Stranded(cause, card_is_lost=True)
                if stuck or (running_too and state and state.running and fault.is_fault):
                    found = found or Stranded(cause)
            elif waiting and waiting.reason in REFUSED_BY_AGENT and _is_gone(node, device):
                found = found or Stranded(f"{holds}, which no longer exists")
    return found


def bound_by_another_scheduler(pod: Pod) -> bool:
    return bool(pod.spec.node_name) and pod.spec.scheduler_name not in (DIRECT, EXTENDED)


def lost_race(entry: Entry) -> Stranded | None:
    """For a pod that another scheduler bound: the card that it counted on has been taken."""
    waiting = entry.waiting
    if entry.state is not PodState.QUEUED or not waiting or waiting.reason in _NOT_THE_NODES_FAULT:
        return None
    return Stranded(f"It was bound to {entry.pod.spec.node_name}, but {waiting.message}")


def _fault(node: NodeState, device: AssignedDevice) -> DeviceGroup | None:
    card = owner_uuid(device.device)
    groups = node.health.groups if node.health else ()
    return next(
        (one for one in groups if one.state == "unhealthy" and one.reaches(device.gpu, card)), None
    )


def _is_lost(node: NodeState, fault: DeviceGroup) -> bool:
    """Nothing can be running on such a card. A verdict names only the gravest of several faults,
    so a failed card that has left the inventory counts too."""
    listed = not node.cards or any(card.gpu.uuid == fault.gpu for card in node.cards)
    vanished = not listed and fault.is_fault
    return vanished or fault.reason in _LOST_REASONS or fault.xid == _FELL_OFF_THE_BUS


def _is_gone(node: NodeState, device: AssignedDevice) -> bool:
    serving = node.inventory is not None and node.inventory.delivery.serving
    known = any(device.device in (*card.devices, card.uuid, card.gpu.uuid) for card in node.cards)
    return serving and bool(node.cards) and not known
