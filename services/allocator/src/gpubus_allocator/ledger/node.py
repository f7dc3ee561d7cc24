"""One node: what it has, and what is booked on it."""

from msgspec import Struct

from gpubus.base.quantities import resource_amount
from gpubus.kube.objects import Node, NodeTaint
from gpubus.model.mig_places import read_places
from gpubus.pods.assignment import CardUse
from gpubus.protocol.health import NodeHealth
from gpubus.protocol.inventory import Inventory
from gpubus_allocator.ledger.cards import CardState
from gpubus_allocator.ledger.entries import Booking, Reservation

CARD_CORDON_ANNOTATION = "hami.io/device-cordon"


class NodeFacts(Struct, frozen=True, kw_only=True, gc=False):
    """What scheduling needs of a Node object."""

    labels: dict[str, str]
    taints: tuple[NodeTaint, ...]
    allocatable: dict[str, int]
    cordoned: bool = False
    cordoned_cards: frozenset[str] = frozenset()


def facts_of_node(node: Node) -> NodeFacts:
    cordoned_cards = node.metadata.annotations.get(CARD_CORDON_ANNOTATION, "")
    return NodeFacts(
        labels=node.metadata.labels,
        taints=node.spec.taints,
        allocatable={
            name: resource_amount(name, text) for name, text in node.status.allocatable.items()
        },
        cordoned=node.spec.unschedulable,
        cordoned_cards=frozenset(cordoned_cards.replace(",", " ").split()),
    )


def facts_of_inventory(inventory: Inventory) -> NodeFacts:
    """Where there is no cluster, the inventory stands in for the Node."""
    machine = inventory.machine
    sizes = {"cpu": machine.cpu_millicores, "memory": machine.memory_bytes}
    return NodeFacts(
        labels={"kubernetes.io/hostname": inventory.node, "kubernetes.io/os": "linux"}
        | machine.labels,
        taints=tuple(
            NodeTaint(key=taint.key, effect=taint.effect, value=taint.value)
            for taint in machine.taints
        ),
        allocatable={name: size for name, size in sizes.items() if size is not None},
    )


class NodeState:
    """Bookings name cards by UUID and do not depend on the inventory, so they outlast any change
    of it."""

    __slots__ = (
        "bookings", "cards", "facts", "has_mig", "has_places", "health", "inventory", "name",
        "paused", "position", "reservations", "unreadable", "used",
    )  # fmt: skip

    def __init__(self, name: str) -> None:
        self.name = name
        self.position = 0
        self.facts: NodeFacts | None = None
        self.inventory: Inventory | None = None
        self.health: NodeHealth | None = None
        self.cards: list[CardState] = []
        self.has_mig = self.has_places = False
        self.bookings: dict[str, Booking] = {}
        self.reservations: dict[str, Reservation] = {}
        self.used: dict[str, int] = {}
        self.unreadable = 0
        self.paused = False

    @property
    def bit(self) -> int:
        return 1 << self.position

    def free(self, resource: str) -> int | None:
        """None when the node does not list the resource."""
        total = self.facts.allocatable.get(resource) if self.facts else None
        if total is None:
            return None
        return min(total, self.tokens.get(resource, total)) - self.used.get(resource, 0)

    @property
    def tokens(self) -> dict[str, int]:
        """The agent's own counts. The Node shows a withdrawn token for up to 10 s longer."""
        return self.inventory.delivery.tokens if self.inventory else {}

    def charge(self, booking: Booking, sign: int) -> None:
        used = self.used
        for name, amount in booking.pod.demand.items():
            used[name] = used.get(name, 0) + sign * amount
        self.unreadable += sign * bool(booking.unreadable)
        self._charge_cards(booking, sign)

    def set_cards(self, cards: list[CardState]) -> None:
        self.cards = cards
        self.has_mig = any(card.kind.mig for card in cards)
        self.has_places = self.has_mig and any(card.slices for card in cards)
        for booking in self.occupants():
            self._charge_cards(booking, 1)

    def uses_of(self, booking: Booking) -> dict[str, CardUse]:
        """Its own uses, and one of each card that its places for MIG instances keep from others."""
        places = read_places(booking.uses) if self.has_mig else None
        if not places:
            return booking.uses
        slices: dict[str, int] = {}
        for place in places:
            slices[place.gpu] = slices.get(place.gpu, 0) | place.slices
        # If a place is no longer offered, any fixed instance of its GPU may be the pod's.
        offered = {card.uuid for card in self.cards if card.uuid in booking.uses}
        unsure = {place.gpu for place in places if place.id not in offered}
        return {
            card.uuid: CardUse(gpu, (), 1, 0, 0, exclusive=True)
            for card in self.cards
            if (gpu := card.gpu.uuid) in slices
            and (card.slices & slices[gpu] if card.slices else gpu in unsure)
        } | booking.uses

    def occupants(self) -> list[Booking]:
        """The pods that are booked here, and those for which room is reserved."""
        return [*self.bookings.values(), *(one.booking for one in self.reservations.values())]

    def mark_cards(self) -> bool:
        """Marks the cards that take no pods; returns whether any mark changed."""
        groups = self.health.groups if self.health else ()
        verdicts = {device: group for group in groups for device in group.devices}
        cordoned = self.facts.cordoned_cards if self.facts else frozenset()
        before = [(card.out, card.xid, card.degraded) for card in self.cards]
        for card in self.cards:
            found = [verdicts.get(device) for device in card.devices]
            fault = next((one for one in found if one and one.state == "unhealthy"), None)
            card.xid, card.indexed = fault.xid if fault else None, False
            card.degraded = any(one and one.reason == "degraded" for one in found)
            if fault:
                card.out = "unhealthy"
            elif not all(one and one.state == "healthy" for one in found):
                card.out = "unknown"
            else:
                card.out = "cordoned" if {card.uuid, card.gpu.uuid} & cordoned else None
        return before != [(card.out, card.xid, card.degraded) for card in self.cards]

    def _charge_cards(self, booking: Booking, sign: int) -> None:
        if uses := self.uses_of(booking) if self.has_mig else booking.uses:
            for card in self.cards:
                if use := uses.get(card.uuid) or uses.get(card.gpu.uuid):
                    card.charge(use, sign)
