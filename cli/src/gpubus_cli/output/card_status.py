"""Each card's inventory, health and pods joined into one, for `status` and the dashboard."""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from itertools import groupby

from msgspec import Struct

from gpubus.bus.connection import Bus
from gpubus.cards import read_cards
from gpubus.model.devices import LogicalDevice, owner_uuid
from gpubus.protocol import subjects
from gpubus.protocol.allocator import WHO, BookedCard, BookedCards, BookedCardsQuery
from gpubus.protocol.health import DeviceGroup, NodeHealth, State
from gpubus.protocol.inventory import Inventory

GRAVITY: dict[State, int] = {"unhealthy": 0, "unknown": 1, "healthy": 2}

_NOT_JUDGED = "not_judged", "The health service has not judged this device yet."
_NO_INSTANCE = "no_mig_instance", "It is in MIG mode and has no instance, so it takes no pods."


def gravity(verdict: DeviceGroup) -> tuple[int, bool]:
    """A sort key: the gravest first, and degraded before sound."""
    return GRAVITY[verdict.state], verdict.reason != "degraded"


class CardStatus(Struct, gc=False):
    """A whole card or a MIG instance."""

    node: str
    uuid: str
    model: str
    memory_mib: int  # 0 when unknown
    cores: int
    devices: tuple[LogicalDevice, ...]
    verdicts: list[DeviceGroup]  # one for each device
    verdict: DeviceGroup  # the gravest of them
    bookings: list[BookedCard]

    @property
    def label(self) -> str:
        """Its state, for people: a degraded card is healthy, but should stand out."""
        degraded = (self.verdict.state, self.verdict.reason) == ("healthy", "degraded")
        return "degraded" if degraded else self.verdict.state

    @property
    def has_problem(self) -> bool:
        return self.label != "healthy"

    @property
    def booked_mib(self) -> int:
        return sum(booking.memory_mib or self.memory_mib for booking in self.bookings)

    @property
    def booked_cores(self) -> int:
        return sum(booking.cores for booking in self.bookings)

    def pods_on(self, device: LogicalDevice) -> list[str]:
        # A pod that another plugin served names only its card.
        return [b.pod for b in self.bookings if device.id in b.devices or self.uuid in b.devices]


def node_cards(
    inventory: Inventory, health: NodeHealth | None, bookings: Iterable[BookedCard]
) -> Iterator[CardStatus]:
    verdicts = {one: group for group in (health.groups if health else ()) for one in group.devices}
    booked: dict[str, list[BookedCard]] = {}
    for booking in bookings:
        booked.setdefault(booking.card, []).append(booking)

    def card(
        gpu: str, uuid: str, model: str, mib: int, cores: int, devices: tuple[LogicalDevice, ...]
    ) -> CardStatus:
        own = [
            verdicts.pop(d.id) if d.id in verdicts else _unknown(gpu, *_NOT_JUDGED) for d in devices
        ]
        gravest = min(own, key=gravity)
        pods = booked.get(uuid, [])
        return CardStatus(inventory.node, uuid, model, mib, cores, devices, own, gravest, pods)

    for one in read_cards(inventory).values():
        model = one.gpu.model.removeprefix("NVIDIA ") + (f" {one.mig.profile}" if one.mig else "")
        yield card(one.gpu.uuid, one.uuid, model, one.memory_mib, one.cores, one.devices)
    for uuid, names in groupby(list(verdicts), owner_uuid):
        devices = tuple(map(LogicalDevice, names))
        # A card that never gave its UUID goes by its PCI address and its node.
        model = "card that does not start" if "@" in uuid else "vanished card"
        yield card(verdicts[devices[0].id].gpu, uuid, model, 0, 0, devices)
    without_devices = {g.gpu: g for g in (health.groups if health else ()) if not g.devices}
    for gpu in inventory.gpus:
        if gpu.mig == ():
            verdict = without_devices.pop(gpu.uuid, None) or _unknown(gpu.uuid, *_NO_INSTANCE)
            model = gpu.model.removeprefix("NVIDIA ")
            yield CardStatus(inventory.node, gpu.uuid, model, 0, 0, (), [], verdict, [])
    for uuid, verdict in without_devices.items():
        yield CardStatus(inventory.node, uuid, "vanished card", 0, 0, (), [], verdict, [])


def delivery_problem(inventory: Inventory) -> str:
    """Why a node takes no pods whatever its cards' health, or nothing."""
    delivery = inventory.delivery
    if inventory.driver_problem:
        return f"Takes no pods: {inventory.driver_problem.rstrip('.')}."
    if delivery.serving:
        return ""
    return f"Takes no pods: {delivery.problem or 'its agent is not serving kubelet'}."


async def read_booked_cards(bus: Bus, node: str | None = None) -> dict[str, list[BookedCard]]:
    bookings: dict[str, list[BookedCard]] = {}
    while True:
        query = BookedCardsQuery(after=max(bookings, default=""), node=node)
        page = await bus.ask(subjects.HOLDERS(), query, BookedCards, WHO)
        bookings |= page.nodes
        if not page.more:
            return bookings


def _unknown(gpu: str, reason: str, message: str) -> DeviceGroup:
    return DeviceGroup(
        gpu=gpu,
        devices=(),
        state="unknown",
        action="none",
        reason=reason,
        message=message,
        time=datetime.now(UTC),
    )
