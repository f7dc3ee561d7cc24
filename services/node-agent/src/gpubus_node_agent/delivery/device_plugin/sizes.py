"""The sizes that hold on a card today, where they differ from those that were booked. No I/O.

A new driver, or switching ECC, changes the figure that a card reports.
"""

from collections.abc import Mapping
from contextlib import suppress

from msgspec.structs import replace

from gpubus.base.errors import UserError
from gpubus.cards import Card
from gpubus.kube.objects import Pod
from gpubus.model.devices import ALL_CORES, owner_uuid
from gpubus.pods.assignment import ContainerDevices
from gpubus.pods.requests import Ask, read_request
from gpubus.pods.resource_names import ResourceNames
from gpubus.protocol.allocations import AssignedDevice


def resized(
    pod: Pod, assignment: ContainerDevices, cards: Mapping[str, Card], names: ResourceNames
) -> ContainerDevices:
    """The assignment with the sizes that hold today. Sizes asked for in MiB stay."""
    sized = dict(assignment)
    with suppress(UserError):  # The guard refuses such a pod.
        for ask in read_request(pod, names).asks:
            if ask.resource == names.gpu and not ask.memory_mib and ask.container in sized:
                sized[ask.container] = tuple(
                    device
                    if _is_replica(ask, device)
                    else _resized(device, ask.memory_percent, cards)
                    for device in sized[ask.container]
                )
    return sized


def limits_of(
    pod: Pod,
    container: str,
    assignment: ContainerDevices,
    cards: Mapping[str, Card],
    names: ResourceNames,
) -> tuple[AssignedDevice, ...]:
    """The container's devices, sized as it may use them. A time slice may use all of its card."""
    devices = resized(pod, assignment, cards, names).get(container, ())
    with suppress(UserError):
        asks = (ask for ask in read_request(pod, names).asks if ask.container == container)
        if any(ask.plain and ask.resource in (names.gpu, names.replica) for ask in asks):
            return tuple(_unlimited_if_sliced(device, cards) for device in devices)
    return devices


def _is_replica(ask: Ask, device: AssignedDevice) -> bool:
    return ask.plain and device.cores < ALL_CORES


def _unlimited_if_sliced(device: AssignedDevice, cards: Mapping[str, Card]) -> AssignedDevice:
    card = cards.get(owner_uuid(device.device))
    if card is None or not card.divisible:
        return device
    if not device.cores and not card.plugin.mps:
        return replace(device, memory_mib=card.memory_mib, cores=ALL_CORES)
    return device if card.memory_mib else replace(device, memory_mib=0)


def _resized(device: AssignedDevice, percent: int, cards: Mapping[str, Card]) -> AssignedDevice:
    card = cards.get(owner_uuid(device.device))
    if card is None or not card.divisible:
        return device
    if percent == 100:
        return replace(device, memory_mib=card.memory_mib)
    # It does not grow, since the allocator may give the difference to a neighbour.
    today_mib = card.memory_mib * percent // 100 or device.memory_mib
    return replace(device, memory_mib=min(device.memory_mib, today_mib))
