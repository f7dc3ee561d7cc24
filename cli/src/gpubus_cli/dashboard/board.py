"""What the page shows, kept ready so that a visit costs little however large the fleet. No I/O."""

from collections import Counter
from datetime import datetime

from msgspec import Struct

from gpubus.protocol.allocations import Allocation
from gpubus.protocol.allocator import BookedCard
from gpubus.protocol.health import Judgement, NodeHealth, State
from gpubus.protocol.inventory import Inventory
from gpubus_cli.output.card_status import GRAVITY, CardStatus, delivery_problem, node_cards

FEED_LENGTH = 50


class DeviceView(Struct, gc=False, array_like=True):
    state: State
    booked: bool


class CardView(Struct, gc=False):
    uuid: str
    gpu: str
    model: str
    state: State
    label: str  # the state, or "degraded"
    message: str
    memory_mib: tuple[int, int]  # booked and total
    cores: tuple[int, int]
    devices: list[DeviceView]
    pods: list[BookedCard]


class NodeView(Struct, gc=False):
    name: str
    models: str
    simulated: bool
    problem: str
    state: State  # of its gravest card
    cards: list[CardView]
    totals: dict[str, int]

    @property
    def has_problem(self) -> bool:
        return self.state != "healthy" or self.totals["degraded"] > 0


class Entry(Struct, gc=False):
    """A line of the event feed."""

    time: datetime
    state: str
    subject: str
    message: str
    node: str | None = None
    gpu: str | None = None
    times: int = 1


class Board:
    """Every node's view and the recent events, updated as messages arrive."""

    def __init__(self) -> None:
        self.nodes: dict[str, NodeView] = {}
        self.totals: Counter[str] = Counter()
        self._words: dict[str, str] = {}  # by node, all that a search can find
        # Apart, so that busy pods do not push faults out of sight.
        self._faults: dict[object, Entry] = {}
        self._pods: dict[object, Entry] = {}

    def remove_node(self, name: str) -> None:
        if before := self.nodes.pop(name, None):
            self.totals.subtract(before.totals)
            del self._words[name]

    def add_node(
        self, inventory: Inventory, health: NodeHealth | None, bookings: list[BookedCard]
    ) -> None:
        cards = list(node_cards(inventory, health, bookings))
        totals: Counter[str] = Counter(card.verdict.state for card in cards)
        totals["degraded"] = sum(card.label == "degraded" for card in cards)
        totals["pods"] = len({booking.pod for booking in bookings})
        totals["memory_mib"] = sum(card.memory_mib for card in cards)
        totals["booked_mib"] = sum(card.booked_mib for card in cards)
        self.totals.update(totals)
        problem = delivery_problem(inventory)
        states: list[State] = ["unknown" if problem else "healthy"]
        self.nodes[inventory.node] = node = NodeView(
            name=inventory.node,
            models=_models(cards),
            simulated=inventory.simulated,
            problem=problem,
            state=min(states + [card.verdict.state for card in cards], key=GRAVITY.__getitem__),
            cards=[_card_view(card) for card in cards],
            totals=totals,
        )
        uuids = (uuid for card in node.cards for uuid in (card.uuid, card.gpu))
        words = [node.name, node.models, *uuids, *(booking.pod for booking in bookings)]
        self._words[node.name] = "\n".join(words).lower()

    def matching(self, search: str, problems_only: bool) -> list[NodeView]:
        """Problems first."""
        search = search.strip().lower()
        nodes = (
            node
            for name, node in self.nodes.items()
            if search in self._words[name] and (node.has_problem or not problems_only)
        )
        return sorted(
            nodes, key=lambda node: (GRAVITY[node.state], not node.has_problem, node.name)
        )

    def note_fault(self, event: Judgement) -> None:
        key = event.gpu, event.state, event.message
        entry = Entry(event.time, event.state, event.gpu, event.message, event.node, event.gpu)
        if key in self._faults:
            entry.times += self._faults[key].times
        _append(self._faults, key, entry)

    def note_pod(self, allocation: Allocation, now: datetime) -> None:
        pod = f"{allocation.namespace}/{allocation.name}"
        _append(self._pods, pod, Entry(now, allocation.status, pod, allocation.message))

    def feed(self) -> list[Entry]:
        entries = [*self._faults.values(), *self._pods.values()]
        return sorted(entries, key=lambda entry: entry.time.timestamp(), reverse=True)


def _append(feed: dict[object, Entry], key: object, entry: Entry) -> None:
    feed.pop(key, None)
    feed[key] = entry
    if len(feed) > FEED_LENGTH:
        del feed[min(feed, key=lambda key: feed[key].time.timestamp())]


def _models(cards: list[CardStatus]) -> str:
    counts = Counter(card.model for card in cards)
    return ", ".join(f"{count} \N{MULTIPLICATION SIGN} {model}" for model, count in counts.items())


def _card_view(card: CardStatus) -> CardView:
    booked = {device for booking in card.bookings for device in booking.devices}
    return CardView(
        uuid=card.uuid,
        gpu=card.verdict.gpu,
        model=card.model,
        state=card.verdict.state,
        label=card.label,
        message=card.verdict.message,
        memory_mib=(card.booked_mib, card.memory_mib),
        cores=(card.booked_cores, card.cores),
        devices=[
            DeviceView(verdict.state, device.id in booked or card.uuid in booked)
            for device, verdict in zip(card.devices, card.verdicts, strict=True)
        ],
        pods=card.bookings,
    )
