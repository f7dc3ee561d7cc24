"""Every node's status, kept ready so that a visit costs little however large the fleet. No I/O."""

from msgspec import Struct

from gpubus.protocol.health import State
from gpubus_cli.output.card_status import GRAVITY, CardStatus, NodeStatus
from gpubus_cli.output.figures import Sums, percent


class BoardNode(Struct, gc=False):
    status: NodeStatus
    state: State  # of its gravest card, and at best unknown if it takes no pods
    has_problem: bool
    booked_percent: int
    words: str  # all that a search can find


class Board:
    """The nodes and their totals, updated one node at a time."""

    def __init__(self) -> None:
        self.nodes: dict[str, BoardNode] = {}
        self.sums = Sums()

    def set_node(self, name: str, status: NodeStatus | None) -> None:
        if before := self.nodes.pop(name, None):
            self.sums.add_node(before.status.cards, -1)
        if status is None:
            return
        cards = status.cards
        self.sums.add_node(cards)
        states: list[State] = [card.verdict.state for card in cards]
        states.append("unknown" if status.problem else "healthy")
        self.nodes[name] = BoardNode(
            status,
            state=min(states, key=GRAVITY.__getitem__),
            has_problem=bool(status.problem) or any(card.has_problem for card in cards),
            booked_percent=percent(
                sum(card.booked_mib for card in cards), sum(card.memory_mib for card in cards)
            ),
            words="\n".join([name.lower(), status.problem.lower(), *map(card_words, cards)]),
        )

    def matching(self, search: str, problems_only: bool) -> list[BoardNode]:
        """A node of that very name first, then problems."""

        def order(node: BoardNode) -> tuple[object, ...]:
            name = node.status.name
            return name != search, GRAVITY[node.state], not node.has_problem, len(name), name

        found = (node for node in self.nodes.values() if search in node.words)
        return sorted((node for node in found if node.has_problem or not problems_only), key=order)


def card_words(card: CardStatus) -> str:
    words = [card.uuid, card.verdict.gpu, card.model, *(device.id for device in card.devices)]
    words += (one.pod for one in card.bookings + card.reserved)
    if card.card:
        words += (card.card.gpu.model, card.card.gpu.pci)
    if card.label != "healthy":
        words += (card.label, card.verdict.message)
    return "\n".join(words).lower()
