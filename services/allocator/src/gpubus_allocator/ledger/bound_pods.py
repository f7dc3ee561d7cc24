"""What a pod that is bound to a node holds there, whoever placed it. No I/O."""

from msgspec import Struct
from msgspec.structs import replace

from gpubus.kube.objects import Pod
from gpubus.model.devices import owner_uuid
from gpubus.model.mig_places import read_place
from gpubus.pods.assignment import (
    Assignment,
    CardUse,
    ContainerDevices,
    UnreadableError,
    card_uses,
    read_assignment,
)
from gpubus.pods.hami import read_hami_assignment
from gpubus.pods.resource_names import ResourceNames
from gpubus.protocol.allocations import AssignedDevice
from gpubus_allocator.ledger.cards import CardState
from gpubus_allocator.ledger.node import NodeState


class BoundDevices(Struct, frozen=True, gc=False):
    """What a bound pod has, needs, or should be given in place of a card that was replaced."""

    devices: ContainerDevices = {}
    unreadable: str | None = None
    needs_devices: bool = False
    moved: Assignment | None = None  # the assignment to write, now that a card has been replaced


def read_bound_devices(pod: Pod, node: NodeState | None, names: ResourceNames) -> BoundDevices:
    try:
        if stored := read_assignment(pod):
            moved = _after_swap(pod, stored, node) if node else None
            return BoundDevices((moved or stored).containers, moved=moved)
        asking = _asking_containers(pod, names)
        if not asking:
            return BoundDevices()
        if found := read_hami_assignment(pod, names) or _served_elsewhere(pod, node):
            return BoundDevices(found)
    except UnreadableError as error:
        return BoundDevices(unreadable=str(error))
    for status in pod.all_statuses:
        if status.name in asking and (
            status.state.running or status.state.terminated or status.restart_count
        ):
            return BoundDevices(
                unreadable=f"container {status.name} has run, with no record of its devices"
            )
    if pod.status.phase == "Running":
        return BoundDevices(unreadable="it is running, with no record of its devices")
    return BoundDevices(needs_devices=True)


def _asking_containers(pod: Pod, names: ResourceNames) -> set[str]:
    """Read loosely: a pod that we would refuse may be running all the same."""
    return {
        container.name
        for container in pod.all_containers
        for name, text in (container.resources.requests | container.resources.limits).items()
        if text != "0"
        and names.is_ours(name)
        and (name not in names.sizes or container.resources.limits.get(names.gpu) != "0")
    }


def _served_elsewhere(pod: Pod, node: NodeState | None) -> ContainerDevices:
    """Nothing limits such a container, so even a replica counts as its whole card."""
    if node is None or node.inventory is None:
        return {}
    gpus = {card.uuid: card.gpu.uuid for card in node.cards}
    assignment: dict[str, tuple[AssignedDevice, ...]] = {}
    for served in node.inventory.delivery.foreign:
        if served.pod_uid != pod.metadata.uid:
            continue
        if not served.devices:
            raise UnreadableError(f"another plugin gave {served.container} devices unknown to us")
        assignment[served.container] = assignment.get(served.container, ()) + tuple(
            AssignedDevice(
                gpu=gpus.get(owner_uuid(device), owner_uuid(device)),
                device=device,
                memory_mib=0,
                cores=0,
            )
            for device in served.devices
        )
    return assignment


def _after_swap(pod: Pod, stored: Assignment, node: NodeState) -> Assignment | None:
    """The assignment with each vanished GPU replaced by the same model in the same slot."""
    present = {card.gpu.uuid for card in node.cards}
    if not present or present.issuperset(stored.models):
        return None
    booked = node.bookings.get(stored.uid)
    devices = {one.device: one for some in stored.containers.values() for one in some}
    renamed: dict[str, tuple[str, str]] = {}
    used: list[CardState] = []
    for use in card_uses(pod, stored.containers).values():
        if use.gpu in present:
            continue
        sample = devices[use.devices[0]]
        for card in node.cards:
            same = card.gpu.slot == sample.slot and card.gpu.model == stored.models.get(use.gpu)
            share = card.kind.mig
            if not same or card in used or bool(share) != (owner_uuid(sample.device) != use.gpu):
                continue
            if _position(card.uuid) != _position(sample.device):
                continue
            if booked and card.uuid in booked.uses:  # moved already; the write has yet to land
                spare = list(booked.uses[card.uuid].devices)
            elif _has_room(card, use) and (not share or share.memory_mib == sample.memory_mib):
                spare = [device for device in card.devices if device not in card.taken]
            else:
                continue
            renamed |= {
                old: (card.gpu.uuid, new) for old, new in zip(use.devices, spare, strict=False)
            }
            used.append(card)
            break
    if not renamed:
        return None

    def moved(one: AssignedDevice) -> AssignedDevice:
        gpu, device = renamed.get(one.device, (one.gpu, one.device))
        return replace(one, gpu=gpu, device=device)

    containers = {name: tuple(map(moved, some)) for name, some in stored.containers.items()}
    models = stored.models | {card.gpu.uuid: card.gpu.model for card in used}
    kept = {one.gpu for some in containers.values() for one in some}
    return replace(
        stored,
        containers=containers,
        models={gpu: model for gpu, model in models.items() if gpu in kept},
    )


def _position(device: str) -> str | None:
    place = read_place(device)
    return place.position if place else None


def _has_room(card: CardState, use: CardUse) -> bool:
    return (
        (card.idle if use.exclusive else use.slots <= card.free_slots)
        and use.memory_mib <= (card.total_mib if use.exclusive else card.free_mib)
        and use.cores <= card.free_cores
    )
