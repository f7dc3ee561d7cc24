"""For all nodes at once: at least how many evictions would make room.

There is one level for each priority, which supposes that pods of that priority or less may go. The
figures are bounds. They order the nodes, and a search on each then finds the victims.
"""

import math
from collections.abc import Callable, Iterator
from itertools import accumulate, islice

from gpubus_allocator.ledger.cards import CardState, Price
from gpubus_allocator.ledger.entries import Booking
from gpubus_allocator.ledger.index.bits import Column, Tags
from gpubus_allocator.ledger.node import NodeState

LEAVING = -(2**32)  # below every priority: pods that are on their way out already
NEVER = 1023

_CARD_COUNTS = (1, 2, 4, 8)
_SHARE_STEPS = 4
_RESOURCES = ("cpu", "memory")

# A pod's priority as a victim: `LEAVING`, its own, or None if it must stay.
VictimPriority = Callable[[str, Booking], int | None]


class _CardRoom:
    __slots__ = ("card", "cores", "free_mib", "slots", "victims", "victims_mib")

    def __init__(self, card: CardState) -> None:
        self.card = card
        self.slots = card.free_slots  # once all have gone
        self.cores = card.free_cores  # likewise
        self.free_mib = card.free_mib  # with no eviction
        self.victims_mib: list[int] = []
        self.victims = 0.0


class Level:
    """What each node could offer if the pods up to one priority went."""

    def __init__(self) -> None:
        self.youngest = Column()  # when the youngest victim was created
        self._to_empty = [Column() for _ in _CARD_COUNTS]  # victims, for that many whole cards
        self._room_mib = [Column() for _ in range(_SHARE_STEPS + 1)]  # after n victims, then all
        # After all victims: what that many cards each have, and the most cores on one.
        self._each_mib = [Column() for _ in _CARD_COUNTS]
        self._cores = Column()
        self._free = {name: Column() for name in _RESOURCES}

    def update(self, node: NodeState, leaving: list[Booking], victims: list[Booking]) -> None:
        position = node.position
        youngest = max((one.pod.created_at for one in victims), default=0)
        self.youngest.set(position, math.ceil(youngest))
        for name, column in self._free.items():
            free = node.free(name)
            freed = sum(one.pod.demand.get(name, 0) for one in leaving + victims)
            column.set(position, 2**62 if free is None else free + freed)
        rooms = {card.uuid: _CardRoom(card) for card in node.cards if not card.out}
        for bookings, evicted in ((leaving, False), (victims, True)):
            for booking in bookings:
                uses = node.uses_of(booking)
                for uuid, use in uses.items():
                    if room := rooms.get(uuid):
                        room.slots += room.card.slots_taken_by(use)
                        room.cores += use.cores
                        if evicted:
                            room.victims_mib.append(use.memory_mib)
                            room.victims += 1 / len(uses)  # It frees other cards too.
                        else:
                            room.free_mib += use.memory_mib
        most_mib, to_empty, each_mib = [0] * (_SHARE_STEPS + 1), [], []
        for room in rooms.values():
            if room.slots >= len(room.card.devices):
                to_empty.append(room.victims)
            if room.slots > 0:
                room.victims_mib.sort(reverse=True)
                steps = list(accumulate(room.victims_mib, initial=room.free_mib))
                steps = (steps + steps[-1:] * _SHARE_STEPS)[:_SHARE_STEPS] + steps[-1:]
                most_mib = list(map(max, most_mib, steps))
                each_mib.append(steps[-1])
        each_mib.sort(reverse=True)
        for cards, column in zip(_CARD_COUNTS, self._each_mib, strict=True):
            column.set(position, each_mib[cards - 1] if cards <= len(each_mib) else 0)
        self._cores.set(position, max((room.cores for room in rooms.values()), default=0))
        totals = list(accumulate(sorted(to_empty)))
        for cards, column in zip(_CARD_COUNTS, self._to_empty, strict=True):
            needed = math.ceil(totals[cards - 1] - 1e-6) if cards <= len(totals) else NEVER
            column.set(position, needed)
        for column, room_mib in zip(self._room_mib, most_mib, strict=True):
            column.set(position, room_mib)

    def with_room(self, demand: dict[str, int], among: int) -> int:
        for name, column in self._free.items():
            among = column.at_least(demand.get(name, 0), among)
        return among

    def fewest_victims(self, cost: Price, cards: int, among: int) -> Iterator[tuple[int, int]]:
        """Numbers of victims, and the nodes that need at least that many."""
        count = min(cards.bit_length(), len(_CARD_COUNTS)) - 1
        if cost.exclusive:
            column = self._to_empty[count]
            yield from column.by_value(column.at_most(NEVER - 1, among)).items()
            return
        among = self._each_mib[count].at_least(cost.memory_mib, among)
        among = self._cores.at_least(cost.cores, among)
        for victims, column in enumerate(self._room_mib):
            nodes = column.at_least(cost.memory_mib, among)
            among ^= nodes
            yield victims, nodes


class VictimIndex:
    """The levels. It lags behind the ledger until it is refreshed, which only preemption needs."""

    def __init__(self, priority_of: VictimPriority) -> None:
        self.stale: set[NodeState] = set()
        self.nodes_at: Tags[int] = Tags()  # by priority
        self.levels: dict[int, Level] = {}
        self._priority_of = priority_of
        self._indexed: dict[int, object] = {}  # by position: what the figures were made from

    def refresh(self, most_nodes: int) -> int:
        """Returns how many nodes were brought up to date."""
        nodes = list(islice(self.stale, most_nodes))
        for node in nodes:
            self.update(node)
        for priority in self.levels.keys() - self.nodes_at.masks.keys():
            del self.levels[priority]
        return len(nodes)

    def update(self, node: NodeState) -> None:
        self.stale.discard(node)
        bookings = node.bookings if node.facts else {}
        as_victims = {uid: self._priority_of(uid, one) for uid, one in bookings.items()}
        cards = [(card, card.out) for card in node.cards]
        state = bookings.copy(), as_victims, node.reservations.copy(), cards, node.facts
        if self._indexed.get(node.position) == state:  # as after a what-if
            return
        self._indexed[node.position] = state
        by_priority: dict[int, list[Booking]] = {}
        for uid, priority in as_victims.items():
            if priority is not None:
                by_priority.setdefault(priority, []).append(bookings[uid])
        priorities = tuple(sorted(by_priority))
        self.nodes_at.set(node.position, priorities)
        leaving: list[Booking] = by_priority.pop(LEAVING, [])
        victims: list[Booking] = []
        for priority in priorities:
            victims += by_priority.get(priority, ())
            level = self.levels.get(priority) or self.levels.setdefault(priority, Level())
            level.update(node, leaving, victims)
