"""The `gpubus.dev/devices` annotation: the record of what a pod was given."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from gpubus.kube.objects import Pod
from gpubus.model.devices import ALL_CORES, owner_uuid
from gpubus.pods.demand import peak, roles
from gpubus.protocol.allocations import AssignedDevice

DEVICES_ANNOTATION = "gpubus.dev/devices"
FORMAT_VERSION = 1

ContainerDevices = dict[str, tuple[AssignedDevice, ...]]


class UnreadableError(Exception):
    """The pod may hold devices, but we cannot tell which."""


class Assignment(Struct, frozen=True, kw_only=True, gc=False):
    version: Annotated[int, Meta(ge=1, le=FORMAT_VERSION)] = FORMAT_VERSION
    uid: str
    node: str
    containers: ContainerDevices
    models: dict[str, str] = {}  # by GPU UUID, so that a replacement card can be recognised

    def annotation(self) -> str:
        return msgspec.json.encode(self).decode()


class CardUse(Struct, frozen=True, gc=False):
    """The most that one pod uses of one card or MIG instance, in any phase."""

    gpu: str
    devices: tuple[str, ...]
    slots: int
    memory_mib: int
    cores: int
    exclusive: bool


_decode_record = msgspec.json.Decoder(Assignment).decode


def read_assignment(pod: Pod) -> Assignment | None:
    """None also when the annotation was made for another pod or node, as in a copied manifest."""
    text = pod.metadata.annotations.get(DEVICES_ANNOTATION)
    if text is None:
        return None
    try:
        record = _decode_record(text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise UnreadableError(f"{DEVICES_ANNOTATION} cannot be read: {error}") from error
    if record.uid != pod.metadata.uid or record.node != pod.spec.node_name:
        return None
    names = {container.name for container in pod.all_containers}
    for name, devices in record.containers.items():
        if name not in names or any(min(one.memory_mib, one.cores) < 0 for one in devices):
            raise UnreadableError(f"{DEVICES_ANNOTATION} has a bad entry for container {name!r}")
    return record


def takes_whole_card(device: AssignedDevice) -> bool:
    """No memory figure means all of a card whose memory is unknown."""
    return device.alone or device.cores >= ALL_CORES or not device.memory_mib


def card_uses(pod: Pod, assignment: ContainerDevices) -> dict[str, CardUse]:
    """The pod's claims by the UUID of the card or MIG instance."""
    uses = []
    given: dict[str, list[AssignedDevice]] = {}
    for container, role in roles(pod):
        use: dict[tuple[str, int], int] = {}
        for device in assignment.get(container.name, ()):
            card = owner_uuid(device.device)
            given.setdefault(card, []).append(device)
            for index, amount in enumerate((1, device.memory_mib, device.cores)):
                use[card, index] = use.get((card, index), 0) + amount
        uses.append((role, use))
    most = peak(uses)
    return {
        card: CardUse(
            gpu=devices[0].gpu,
            devices=tuple({device.device: None for device in devices}),
            slots=most[card, 0],
            memory_mib=most[card, 1],
            cores=most[card, 2],
            exclusive=any(map(takes_whole_card, devices)),
        )
        for card, devices in given.items()
    }
