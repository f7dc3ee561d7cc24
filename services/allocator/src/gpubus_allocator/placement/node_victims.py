"""On one node, the sets of pods whose departure would leave a candidate enough of everything.

It only adds up amounts. Whoever takes a set checks it against every rule.
"""

import math
from collections.abc import Callable, Iterator, Mapping

from gpubus.pods.requests import Ask
from gpubus_allocator.ledger.cards import price
from gpubus_allocator.ledger.entries import Booking, Candidate
from gpubus_allocator.ledger.node import NodeState
from gpubus_allocator.placement.budget import Budget

# A resource's name, or a card's position with 0 for slots, 1 for MiB and 2 for cores.
_Key = str | tuple[int, int]
_Amounts = dict[_Key, int]
# Whether a set of at least that many victims, the oldest created then, is still of interest.
IsBetter = Callable[[int, float], bool]

_STEP_UNITS = 4


class NodeVictims:
    """Chooses cards for each ask, and then victims for whatever those cards lack. Sets that
    cannot beat the best so far are cut off."""

    def __init__(
        self,
        node: NodeState,
        candidate: Candidate,
        gone: list[Booking],
        removable: Mapping[str, Booking],
        is_better: IsBetter,
        budget: Budget,
    ) -> None:
        budget.spend(20 + 4 * len(node.bookings) + 2 * len(node.cards))
        self._node, self._candidate = node, candidate
        self._removable, self._is_better, self._budget = removable, is_better, budget
        self._positions = {card.uuid: index for index, card in enumerate(node.cards)}
        demand = {} if candidate.bound_to else candidate.pod.demand
        self._room: _Amounts = {n: free for n in demand if (free := node.free(n)) is not None}
        self._demand: _Amounts = {name: demand[str(name)] for name in self._room}
        for index, card in enumerate(node.cards):
            parts = card.free_slots, card.free_mib, card.free_cores
            self._room |= {(index, part): amount for part, amount in enumerate(parts)}
        for booking in gone:
            self._add(self._freed_by(booking), 1)
        self._uses = {uid: node.uses_of(booking) for uid, booking in removable.items()}
        self._frees = {uid: self._freed_by(booking) for uid, booking in removable.items()}
        self._freeing: dict[_Key, list[tuple[int, float, str]]] = {}  # most first, then youngest
        for uid, frees in self._frees.items():
            for key, amount in frees.items():
                entry = amount, removable[uid].pod.created_at, uid
                self._freeing.setdefault(key, []).append(entry)
        for entries in self._freeing.values():
            entries.sort(reverse=True)
        self._chosen: list[str] = []
        self._oldest = [math.inf]
        self._own: _Amounts = {}  # what the containers that run together need of the cards

    def sets(self, required: list[str]) -> Iterator[list[str]]:
        for uid in required:
            self._choose(uid)
        asks = sorted(self._candidate.request.asks, key=lambda ask: ask.role == "init")
        for _ in self._for_asks(asks):
            for _ in self._cover(self._demand, frozenset()):
                yield self._chosen.copy()

    def _for_asks(self, asks: list[Ask]) -> Iterator[None]:
        if not asks:
            yield
            return
        options = sorted(self._options(asks[0]), key=lambda option: option[:2])
        for _ in self._for_cards(asks[0], options, asks[0].count, 0.0):
            yield from self._for_asks(asks[1:])

    def _options(self, ask: Ask) -> Iterator[tuple[float, float, _Amounts]]:
        """For each card: at least how many victims it costs, their age, and what the ask needs."""
        preferences = self._candidate.request.preferences
        self._budget.spend(3 * len(self._node.cards))
        for index, card in enumerate(self._node.cards):
            cost = price(ask, preferences, card.kind)
            if card.out or isinstance(cost, str) or not card.allows(preferences):
                continue
            slots = len(card.devices) if cost.exclusive else 1
            need: _Amounts = {
                (index, 0): slots,
                (index, 1): cost.memory_mib,
                (index, 2): cost.cores,
            }
            pods = self._freeing.get((index, 0), []) if cost.exclusive else []
            # A pod on several cards counts in part on each.
            victims = sum(1 / len(self._uses[uid]) for _, _, uid in pods)
            yield victims, -min((created for _, created, _ in pods), default=math.inf), need

    def _for_cards(
        self, ask: Ask, options: list[tuple[float, float, _Amounts]], count: int, victims: float
    ) -> Iterator[None]:
        if not count:
            yield
            return
        for first in range(len(options) - count + 1):
            least = victims + sum(option[0] for option in options[first : first + count])
            at_least = max(len(self._chosen), math.ceil(least - 1e-6))
            if not self._is_better(at_least, self._oldest[-1]):
                return
            own_victims, newness, need = options[first]
            if not self._is_better(at_least, min(self._oldest[-1], -newness)):
                continue
            # An init container runs before the others. Any pod needs a card with some cores left.
            before = self._own
            if ask.role != "init":
                need = {key: amount + before.get(key, 0) for key, amount in need.items()}
                self._own = before | need
            need = {key: amount or key[1] == 2 for key, amount in need.items()}
            for _ in self._cover(need, frozenset()):
                yield from self._for_cards(
                    ask, options[first + 1 :], count - 1, victims + own_victims
                )
            self._own = before

    def _cover(self, need: _Amounts, passed_over: frozenset[str]) -> Iterator[None]:
        """Yields with each choice of further victims that meets the need."""
        self._budget.spend(_STEP_UNITS)
        room, chosen = self._room, self._chosen
        key = next((key for key, amount in need.items() if room[key] < amount), None)
        if key is None:
            yield
            return
        lack = need[key] - room[key]
        helpful = [one for one in self._freeing.get(key, ()) if one[2] not in chosen]
        helpful = [one for one in helpful if one[2] not in passed_over]
        left = sum(one[0] for one in helpful)
        for amount, created_at, uid in helpful:
            if left < lack:
                return
            at_least = len(chosen) + math.ceil(lack / amount)
            if self._is_better(at_least, min(self._oldest[-1], created_at)):
                self._choose(uid)
                yield from self._cover(need, passed_over)
                self._unchoose()
            left -= amount
            passed_over |= {uid}

    def _choose(self, uid: str) -> None:
        self._chosen.append(uid)
        self._oldest.append(min(self._oldest[-1], self._removable[uid].pod.created_at))
        self._add(self._frees[uid], 1)

    def _unchoose(self) -> None:
        self._oldest.pop()
        self._add(self._frees[self._chosen.pop()], -1)

    def _add(self, amounts: _Amounts, sign: int) -> None:
        for key, amount in amounts.items():
            self._room[key] += sign * amount

    def _freed_by(self, booking: Booking) -> _Amounts:
        demand = booking.pod.demand
        frees: _Amounts = {name: demand[name] for name in demand.keys() & self._demand.keys()}
        for uuid, use in self._node.uses_of(booking).items():
            if (index := self._positions.get(uuid)) is not None:
                frees[index, 0] = self._node.cards[index].slots_taken_by(use)
                if use.memory_mib:
                    frees[index, 1] = use.memory_mib
                if use.cores:
                    frees[index, 2] = use.cores
        return frees
