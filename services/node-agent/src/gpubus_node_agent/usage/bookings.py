"""What each pod has booked, as reports of use with nothing measured yet."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from msgspec import Struct

from gpubus.cards import Card
from gpubus.kube.objects import Pod
from gpubus.model.devices import ALL_CORES, owner_uuid
from gpubus.pods.assignment import ContainerDevices, card_uses
from gpubus.pods.tenants import ANY_CONTAINER, Tenant
from gpubus.protocol.allocator import BookedCard
from gpubus.protocol.usage import ContainerUse, PodUse


class _Booking(Struct, frozen=True, gc=False):
    pod: str  # namespace/name
    card: str
    memory_mib: int
    cores: int
    whole: bool
    containers: tuple[ContainerUse, ...] = ()


def of_tenants(tenants: Iterable[Tenant], cards: Mapping[str, Card]) -> list[PodUse]:
    return _unmeasured([one for t in tenants for one in _bookings(t.pod, t.devices)], cards)


def of_allocator(booked: Iterable[BookedCard], cards: Mapping[str, Card]) -> list[PodUse]:
    """The allocator does not name containers, so each pod has one without a name."""
    bookings = [
        _Booking(
            *(one.pod, one.card, one.memory_mib, one.cores),
            whole=one.cores >= ALL_CORES or not one.memory_mib,
            containers=(ContainerUse(name="", booked_mib=one.memory_mib, booked_cores=one.cores),),
        )
        for one in booked
    ]
    return _unmeasured(bookings, cards)


def _bookings(pod: Pod, given: ContainerDevices) -> Iterator[_Booking]:
    running = [status.name for status in pod.all_statuses if status.state.running is not None]

    def containers_on(card: str) -> Iterator[ContainerUse]:
        for name in running:
            devices = given.get(name, ()) + given.get(ANY_CONTAINER, ())
            if here := [device for device in devices if owner_uuid(device.device) == card]:
                yield ContainerUse(
                    name=name,
                    booked_mib=sum(device.memory_mib for device in here),
                    booked_cores=sum(device.cores for device in here),
                )

    counted = {pod.spec.containers[0].name: given[ANY_CONTAINER]} if ANY_CONTAINER in given else {}
    for card, use in card_uses(pod, given | counted).items() if given else ():
        containers = tuple(containers_on(card))
        yield _Booking(pod.key, card, use.memory_mib, use.cores, use.exclusive, containers)


def _unmeasured(bookings: list[_Booking], cards: Mapping[str, Card]) -> list[PodUse]:
    # Under time-slicing, or through one claim, several pods each have all of a card.
    holders = Counter(one.card for one in bookings if one.whole)
    return [
        PodUse(
            namespace=one.pod.partition("/")[0],
            name=one.pod.partition("/")[2],
            card=one.card,
            booked_mib=one.memory_mib,
            booked_cores=one.cores,
            booked_gpus=round(_gpus(one, cards.get(one.card), holders[one.card]), 4),
            containers=one.containers,
        )
        for one in bookings
    ]


def _gpus(booking: _Booking, card: Card | None, whole_holders: int) -> float:
    if booking.whole:
        part = 1 / whole_holders
    elif card and card.memory_mib:
        part = max(booking.memory_mib / card.memory_mib, booking.cores / card.cores)
    else:
        part = booking.cores / ALL_CORES
    if card and card.mig:
        return part * card.memory_mib / (card.gpu.memory_mib or card.memory_mib or 1)
    return part
