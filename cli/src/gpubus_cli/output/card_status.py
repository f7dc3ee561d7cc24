"""Each card's inventory, health and pods joined into one, for `status` and the dashboard."""

from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import groupby

from msgspec import Struct

from gpubus.cards import Card, read_cards
from gpubus.model.devices import LogicalDevice, owner_uuid
from gpubus.model.mig_places import one_layout
from gpubus.protocol.allocator import BookedCard, Closed
from gpubus.protocol.health import DeviceGroup, NodeHealth, State
from gpubus.protocol.inventory import Inventory
from gpubus_cli.output.allocator_state import NodeBookings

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
    verdict: DeviceGroup  # the gravest of its devices'
    verdicts: list[DeviceGroup] = []  # one for each device
    devices: tuple[LogicalDevice, ...] = ()
    card: Card | None = None  # None if it has vanished, or has no device
    pods_known: bool = False  # whether the allocator has said what follows
    bookings: list[BookedCard] = []
    reserved: list[BookedCard] = []
    cordoned: bool = False  # it alone, not its node
    node_takes_pods: bool = False

    @property
    def memory_mib(self) -> int:
        """0 when unknown."""
        return self.card.memory_mib if self.card else 0

    @property
    def cores(self) -> int:
        return self.card.cores if self.card else 0

    @property
    def label(self) -> str:
        """Its state, for people: a degraded card is healthy, but should stand out."""
        return verdict_label(self.verdict)

    @property
    def has_problem(self) -> bool:
        return self.label != "healthy" or self.cordoned

    @property
    def booked_mib(self) -> int:
        return sum(booking.memory_mib for booking in self.bookings)

    @property
    def booked_cores(self) -> int:
        return sum(booking.cores for booking in self.bookings)

    @property
    def takes_pods(self) -> bool:
        return self.node_takes_pods and self.verdict.state == "healthy" and not self.cordoned

    @property
    def is_free(self) -> bool:
        """Whether a pod could have all of it now."""
        return self.takes_pods and self.card is not None and not (self.bookings or self.reserved)

    @property
    def free_mib(self) -> int:
        """The most that one more pod could have."""
        if not (self.takes_pods and self.card):
            return 0
        if not (taken := self.bookings + self.reserved):
            return self.card.memory_mib
        if (
            any(one.whole for one in taken)
            or len({device for one in taken for device in one.devices}) >= len(self.devices)
            or sum(one.cores for one in taken) >= self.card.cores
        ):
            return 0
        return max(0, self.card.shareable_mib - sum(one.memory_mib for one in taken))

    def pods_on(self, device: LogicalDevice) -> list[str]:
        # A pod that another plugin served names only its card or GPU.
        names = {device.id, self.uuid, self.verdict.gpu}
        return [one.pod for one in self.bookings if not names.isdisjoint(one.devices)]


class NodeStatus(Struct, gc=False):
    inventory: Inventory
    cards: list[CardStatus]
    cordoned: bool | None  # None: the allocator has not said
    problem: str  # why it takes no pods whatever its cards' health

    @property
    def name(self) -> str:
        return self.inventory.node


def verdict_label(verdict: DeviceGroup) -> str:
    degraded = (verdict.state, verdict.reason) == ("healthy", "degraded")
    return "degraded" if degraded else verdict.state


def node_status(
    inventory: Inventory, health: NodeHealth | None, bookings: NodeBookings | None
) -> NodeStatus:
    """Without `bookings`, nothing is known of pods."""
    cards = list(_cards(inventory, health))
    taken = {one.card for one in (*bookings.booked, *bookings.reserved)} if bookings else set()
    sound = {card.uuid for card in cards if card.verdict.state == "healthy"}
    shown = one_layout((card.uuid for card in cards), taken, sound)
    cards = [card for card in cards if card.uuid in shown]
    problem = _problem(inventory, bookings.closed if bookings else Closed())
    if bookings is None:
        return NodeStatus(inventory, cards, None, problem)
    cordoned_cards = bookings.closed.cordoned_cards
    for card in cards:
        card.pods_known, card.node_takes_pods = True, not problem
        card.bookings = [one for one in bookings.booked if one.card == card.uuid]
        card.reserved = [one for one in bookings.reserved if one.card == card.uuid]
        card.cordoned = not cordoned_cards.isdisjoint((card.uuid, card.verdict.gpu))
    return NodeStatus(inventory, cards, bookings.closed.cordoned, problem)


def _cards(inventory: Inventory, health: NodeHealth | None) -> Iterator[CardStatus]:
    node, groups = inventory.node, health.groups if health else ()
    verdicts = {one: group for group in groups for one in group.devices}

    def judged(
        gpu: str, uuid: str, model: str, devices: tuple[LogicalDevice, ...], card: Card | None
    ) -> CardStatus:
        own = [
            verdicts.pop(d.id) if d.id in verdicts else _unknown(gpu, *_NOT_JUDGED) for d in devices
        ]
        return CardStatus(node, uuid, model, min(own, key=gravity), own, devices, card)

    for one in read_cards(inventory).values():
        model = one.gpu.model.removeprefix("NVIDIA ") + (f" {one.mig.profile}" if one.mig else "")
        yield judged(one.gpu.uuid, one.uuid, model, one.devices, one)
    for uuid, names in groupby(list(verdicts), owner_uuid):
        devices = tuple(map(LogicalDevice, names))
        # A card that never gave its UUID goes by its PCI address and its node.
        model = "card that does not start" if "@" in uuid and "::" not in uuid else "vanished card"
        yield judged(verdicts[devices[0].id].gpu, uuid, model, devices, None)
    without_devices = {group.gpu: group for group in groups if not group.devices}
    for gpu in inventory.gpus:
        if gpu.mig == ():
            verdict = without_devices.pop(gpu.uuid, None) or _unknown(gpu.uuid, *_NO_INSTANCE)
            yield CardStatus(node, gpu.uuid, gpu.model.removeprefix("NVIDIA "), verdict)
    for uuid, verdict in without_devices.items():
        yield CardStatus(node, uuid, "vanished card", verdict)


def _problem(inventory: Inventory, closed: Closed) -> str:
    delivery = inventory.delivery
    causes = (
        inventory.driver_problem.rstrip("."),
        "" if delivery.serving else delivery.problem or "its agent is not serving kubelet",
        "it is cordoned" if closed.cordoned else "",
        "the cluster has no Node of this name" if closed.not_in_cluster else "",
        closed.unreadable_pod and f"the devices of {closed.unreadable_pod} are not known",
    )
    return f"Takes no pods: {'; '.join(filter(None, causes))}." if any(causes) else ""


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
