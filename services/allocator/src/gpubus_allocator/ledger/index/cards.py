"""Which nodes have cards with room, answered for all nodes at once.

Lane n holds the nth card of every node, so a lane's masks are masks of nodes.
"""

from collections.abc import Iterable, Sequence
from itertools import combinations, zip_longest

from gpubus.pods.preferences import Preferences
from gpubus.pods.requests import Ask, Request
from gpubus_allocator.ledger.cards import Kind, Price, busy_gpus, is_unbroken, price
from gpubus_allocator.ledger.index.bits import Column, Tags, in_at_least, union
from gpubus_allocator.ledger.node import NodeState

Prices = dict[Kind, Price]

_MOST_ASKS_COMPARED = 4
_MOST_ASKS_INDEXED = 8
_IDLE, _SHARED, _FULL = ("usable", "open", "idle"), ("usable", "open"), ("usable",)


class Lane:
    """The nth card of every node."""

    def __init__(self) -> None:
        self.kinds: Tags[Kind] = Tags()
        self.uuids: Tags[str] = Tags()
        self.states: Tags[str] = Tags()  # those above, or why the card is out
        self.links: Tags[int] = Tags()  # the cards of a node that NVLink joins share a number
        self.marks: Tags[str] = Tags()  # degraded; or unbroken: idle, like all it is linked to
        self.free_mib = Column()
        self.free_cores = Column()

    def allowed(self, kind: Kind, preferences: Preferences, among: int) -> int:
        """The cards of this kind that the pod's UUID lists allow."""
        among &= self.kinds[kind]
        for pin in preferences.pins:
            if pin.applies_to == kind.family:
                if pin.use:
                    among &= union(self.uuids[uuid] for uuid in pin.use)
                among &= ~union(self.uuids[uuid] for uuid in pin.avoid)
        return among

    def affording(self, cost: Price, among: int) -> int:
        among &= self.states["idle" if cost.exclusive else "open"]
        # A card whose cores are all promised takes nobody, not even a pod that asks for none.
        return self.free_cores.at_least(
            cost.cores or 1, self.free_mib.at_least(cost.memory_mib, among)
        )


class CardIndex:
    """The cards of all nodes, by kind, state and free amounts."""

    def __init__(self) -> None:
        self.lanes: list[Lane] = []
        self.kinds: Tags[Kind] = Tags()
        self._widths: dict[Kind, int] = {}  # how many lanes reach every card of the kind
        self.degraded = 0  # the nodes that have such a card
        self.linked = 0  # likewise

    @property
    def has_mig(self) -> bool:
        return any(kind.mig for kind in self.kinds.masks)

    def describe(self, node: NodeState) -> None:
        """Indexes what only a change of the inventory alters."""
        self.lanes += [Lane() for _ in range(len(node.cards) - len(self.lanes))]
        self.kinds.set(node.position, tuple({card.kind: None for card in node.cards}))
        sets = [frozenset((card.gpu.uuid, *card.gpu.peers)) for card in node.cards]
        for width, card in enumerate(node.cards, 1):
            self._widths[card.kind] = max(width, self._widths.get(card.kind, 0))
        linked = False
        for lane, card, peers in zip(self.lanes, node.cards, sets, strict=False):
            lane.kinds.set(node.position, (card.kind,))
            lane.uuids.set(node.position, (card.uuid, card.gpu.uuid))
            has_links = bool(card.gpu.peers) and not card.kind.mig
            lane.links.set(node.position, (sets.index(peers),) if has_links else ())
            linked |= has_links
        self.linked = self.linked & ~node.bit | node.bit * linked
        for lane in self.lanes[len(node.cards) :]:
            for tags in (lane.kinds, lane.uuids, lane.states, lane.links, lane.marks):
                tags.set(node.position, ())

    def update(self, node: NodeState) -> None:
        position, degraded = node.position, False
        for lane, card in zip(self.lanes, node.cards, strict=False):
            degraded |= card.degraded
            if card.indexed:
                continue
            card.indexed = True
            room = _IDLE if card.idle else _SHARED if card.free_slots > 0 else _FULL
            lane.states.set(position, (card.out,) if card.out else room)
            lane.free_mib.set(position, card.free_mib)
            lane.free_cores.set(position, card.free_cores)
        if degraded or (self.linked | self.degraded) >> position & 1:
            self.degraded = self.degraded & ~node.bit | node.bit * degraded
            busy = busy_gpus(node.cards)
            for lane, card in zip(self.lanes, node.cards, strict=False):
                unbroken = is_unbroken(card, busy)
                lane.marks.set(position, ("degraded",) * card.degraded + ("unbroken",) * unbroken)

    def prices(self, ask: Ask, preferences: Preferences) -> Prices:
        quotes = ((kind, price(ask, preferences, kind)) for kind in self.kinds.masks)
        return {kind: quote for kind, quote in quotes if isinstance(quote, Price)}

    def cards_for(self, prices: Prices, preferences: Preferences, among: int) -> list[int]:
        """For each lane, the cards that can pay their kind's price. Lanes that only other kinds
        reach are left off: MIG makes many, and other pods should not pay for them."""
        by_price: dict[Price, list[Kind]] = {}
        for kind, cost in prices.items():
            by_price.setdefault(cost, []).append(kind)
        found = [0] * max(map(self._widths.__getitem__, prices), default=0)
        for cost, kinds in by_price.items():
            for number, lane in zip(range(len(found)), self.lanes, strict=False):
                cards = 0
                for kind in kinds:
                    cards |= lane.allowed(kind, preferences, among)
                found[number] |= lane.affording(cost, cards)
        return found

    def nodes_for(self, asks: Iterable[Ask], preferences: Preferences, among: int) -> int:
        """The nodes where each ask, taken alone, finds enough cards."""
        for ask in asks:
            if among:
                cards = self.cards_for(self.prices(ask, preferences), preferences, among)
                among = in_at_least(ask.count, cards)
        return among

    def nodes_if_empty(self, request: Request, among: int) -> int:
        """The nodes with enough usable cards of the right size, whatever is booked on them."""
        for ask in largest_first(request):
            kinds = [
                kind
                for kind, cost in self.prices(ask, request.preferences).items()
                if cost.memory_mib <= kind.shareable_mib or kind.mig
            ]
            cards = [
                union(lane.allowed(kind, request.preferences, among) for kind in kinds)
                & lane.states["usable"]
                for lane in self.lanes[: max(map(self._widths.__getitem__, kinds), default=0)]
            ]
            among = in_at_least(ask.count, cards)
        return among

    def nodes_for_all(self, request: Request, among: int) -> int:
        """Drops nodes where an ask finds no cards, or where containers that run together can
        neither spread out nor share."""
        preferences = request.preferences
        asks = [ask for ask in largest_first(request) if ask.role != "init"][:_MOST_ASKS_COMPARED]
        among = self.nodes_for(
            (a for a in largest_first(request) if a not in asks), preferences, among
        )
        prices = [self.prices(ask, preferences) for ask in asks]
        alone = [self.cards_for(one, preferences, among) for one in prices]
        for ask, cards in zip(asks, alone, strict=True):
            among &= in_at_least(ask.count, cards)
        sharing: dict[tuple[int, ...], int] = {}
        for size in range(2, len(asks) + 1):
            for group in combinations(range(len(asks)), size):
                joint = _joint([prices[index] for index in group])
                sharing[group] = union(self.cards_for(joint, preferences, among))
                cards = list(map(union, zip_longest(*(alone[i] for i in group), fillvalue=0)))
                needed = sum(asks[index].count for index in group)
                passing = in_at_least(needed, cards)
                # Each card that a pair shares saves one card.
                pairs = union(sharing[pair] for pair in combinations(group, 2))
                if size == 3 and needed == 3:
                    pairs = pairs & in_at_least(2, cards) | sharing[group]
                among &= passing | pairs
        return among


def largest_first(request: Request) -> Sequence[Ask]:
    """The asks that rule out most nodes. Checking more would cost more than it saves."""
    if len(request.asks) < 2:
        return request.asks
    asks = sorted(request.asks, key=lambda ask: (ask.memory_percent, ask.memory_mib), reverse=True)
    return asks[:_MOST_ASKS_INDEXED]


def _joint(all_prices: Sequence[Prices]) -> Prices:
    """What asks would pay together on one card."""
    joint = {}
    for kind in all_prices[0]:
        costs = [prices[kind] for prices in all_prices if kind in prices]
        if len(costs) == len(all_prices) and not any(cost.exclusive for cost in costs):
            memory_mib = sum(cost.memory_mib for cost in costs)
            joint[kind] = Price(memory_mib, sum(cost.cores for cost in costs), False)
    return joint
