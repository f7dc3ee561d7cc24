"""The search for an arrangement of a pod's containers on the cards of one node.

Sidecars and app containers run together, so they are searched with backtracking. An ordinary init
container meets only the sidecars declared before it, so each is then placed on its own.
"""

from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate

from msgspec import Struct

from gpubus.model.devices import ALL_CORES
from gpubus.pods.preferences import Policy, Preferences
from gpubus.pods.requests import Ask, Request
from gpubus.pods.resource_names import ResourceNames
from gpubus.protocol.allocations import AssignedDevice
from gpubus_allocator.ledger.cards import CardState, busy_gpus, is_unbroken, price
from gpubus_allocator.ledger.quota_charge import Allowance, card_charge
from gpubus_allocator.placement.budget import Budget
from gpubus_allocator.placement.card_sets import Choice, choices

_EASY_UNITS = 1000

# Slots, MiB and cores.
Left = tuple[int, int, int]
# The same, and the MiB that the container is given.
Cost = tuple[int, int, int, int]
# What speaks against a card, the weightiest first, and then its position.
CardRank = tuple[bool, bool, bool, int, int, int, float, bool, int]


class Terms(Struct, frozen=True, kw_only=True, gc=False):
    """What bears on the choice of cards, besides the request."""

    policy: Policy
    allowance: Allowance  # the quota left
    names: ResourceNames
    avoided_gpu: str | None = None  # used only if no other will do


def card_cost(ask: Ask, preferences: Preferences, card: CardState) -> Cost | None:
    """None unless the card could take this ask on its own."""
    if card.out or card.free_slots <= 0 or card.free_cores <= 0:
        return None
    quote = price(ask, preferences, card.kind)
    if isinstance(quote, str) or quote.memory_mib > card.free_mib or quote.cores > card.free_cores:
        return None
    if (quote.exclusive and not card.idle) or (preferences.pins and not card.allows(preferences)):
        return None
    slots = len(card.devices) if quote.exclusive else 1
    return slots, quote.memory_mib, quote.cores, quote.memory_mib + quote.extra_mib


class Search:
    """One backtracking search on one node. Asks and cards go by their positions."""

    def __init__(
        self,
        cards: Sequence[CardState],
        request: Request,
        costs: list[list[Cost | None]],
        terms: Terms,
        budget: Budget,
    ) -> None:
        self._cards = cards
        self._asks = asks = request.asks
        self._preferences = request.preferences
        self._costs = costs
        self._terms = terms
        self._budget = budget
        self._direction = -1 if terms.policy == "binpack" else 1
        self._allowance = terms.allowance
        self._free = [(card.free_slots, card.free_mib, card.free_cores) for card in cards]
        self._busy = busy_gpus(cards) if any(card.gpu.peers for card in cards) else None
        self._inits = [a for a, ask in enumerate(asks) if ask.role == "init"]
        self._sidecars = [a for a, ask in enumerate(asks) if ask.role == "sidecar"]
        self._order = [a for a, ask in enumerate(asks) if ask.role == "app"]
        if len(self._order) > 1:
            self._order.sort(key=self._size, reverse=True)
        self._order[:0] = self._sidecars
        self._chosen: dict[int, Choice] = {}
        self._dead_ends = budget.dead_ends

    def run(self) -> bool:
        return self._extend(0, self._free, self._allowance) and self._choose_for_inits()

    def _choose_for_inits(self) -> bool:
        for a in sorted(self._inits, key=self._size, reverse=True):
            choice = self._init_choice(a)
            if choice is None:  # only without sidecars, where no other choice would help
                return False
            self._chosen[a] = choice
        return True

    def devices(self) -> dict[str, tuple[AssignedDevice, ...]]:
        """An init container borrows the logical device of a container that starts after it."""
        assignment: dict[str, tuple[AssignedDevice, ...]] = {}
        running = [0] * len(self._cards)
        for a, ask in enumerate(self._asks):
            for index in self._chosen[a]:
                card, cost = self._cards[index], self._costs[a][index]
                assert cost is not None
                spare = [device for device in card.devices if device not in card.taken]
                device = AssignedDevice(
                    gpu=card.gpu.uuid,
                    device=spare[running[index] % len(spare)],
                    memory_mib=cost[3],
                    cores=cost[2],
                    slot=card.gpu.slot,
                    template=ask.template,
                    alone=cost[0] > 1 and cost[1] > 0 and cost[2] < ALL_CORES,
                )
                assignment[ask.container] = (*assignment.get(ask.container, ()), device)
                running[index] += ask.role != "init"
        return assignment

    def _extend(self, depth: int, left: list[Left], allowance: Allowance) -> bool:
        if depth and depth == len(self._sidecars) and not all(map(self._init_choice, self._inits)):
            return False
        if depth == len(self._order):
            return True
        if self._is_hard():
            state = self._state(depth, left, allowance)
            if state in self._dead_ends:
                return False
            if self._too_little(depth, left):
                self._dead_ends.add(state)
                return False
        a = self._order[depth]
        for choice in self._choices(a, left, own=frozenset()):
            if after := self._spend(a, choice, left, allowance):
                self._chosen[a] = choice
                if self._extend(depth + 1, *after):
                    return True
                del self._chosen[a]
        if self._is_hard():
            self._dead_ends.add(self._state(depth, left, allowance))
        return False

    def _is_hard(self) -> bool:
        """Most searches end soon, and pruning would cost them more than the search itself."""
        budget = self._budget
        return budget.used + budget.used_before > _EASY_UNITS and len(self._order) > 1

    def _init_choice(self, a: int) -> Choice | None:
        left, allowance = self._free, self._allowance
        for sidecar in self._sidecars:
            if sidecar < a:
                after = self._spend(sidecar, self._chosen[sidecar], left, allowance)
                assert after is not None
                left, allowance = after
        own = frozenset(index for choice in self._chosen.values() for index in choice)
        affordable = (c for c in self._choices(a, left, own) if self._spend(a, c, left, allowance))
        return next(affordable, None)

    def _choices(self, a: int, left: list[Left], own: frozenset[int]) -> Iterator[Choice]:
        single = self._asks[a].count == 1
        self._budget.spend(len(left) * (2 + len(self._inits) // 4 + (not single) * len(left) // 2))
        for choice in choices(
            self._asks[a],
            self._cards,
            self._ranked(a, left, own),
            lambda index: (self._likeness(index, left), index in own),
            same_numa=self._preferences.same_numa,
            prefer_neighbours=not own,
        ):
            self._budget.spend(5 + len(left))
            yield choice

    def _ranked(self, a: int, left: list[Left], own: frozenset[int]) -> list[int]:
        """The cards that have room for the ask, best first."""
        slot_weight, core_weight, memory_weight = self._preferences.weights
        ranks: list[CardRank] = []
        busy, single = self._busy, self._asks[a].count == 1
        for index, cost in enumerate(self._costs[a]):
            slots, memory_mib, cores = left[index]
            if cost is None or cost[0] > slots or cost[1] > memory_mib or cost[2] > cores:
                continue
            card = self._cards[index]
            spare = (
                slot_weight * slots / len(card.devices)
                + core_weight * cores / card.cores
                + memory_weight * memory_mib / (card.memory_mib or 1)
            )
            ranks.append((
                index not in own,
                card.degraded,
                card.gpu.uuid == self._terms.avoided_gpu,
                card.kind.mig.memory_mib if card.kind.mig else 0,
                sum(self._costs[init][index] is None for init in self._inits) if self._inits else 0,
                len(card.gpu.peers) * self._preferences.spare_links * single,
                -self._direction * spare,
                single and busy is not None and is_unbroken(card, busy),
                index,
            ))  # fmt: skip
        return self._in_order(ranks, left, own)

    def _in_order(self, ranks: list[CardRank], left: list[Left], own: frozenset[int]) -> list[int]:
        ranks.sort()
        return [rank[-1] for rank in ranks]

    def _spend(
        self, a: int, choice: Choice, left: list[Left], allowance: Allowance
    ) -> tuple[list[Left], Allowance] | None:
        left = left.copy()
        for index in choice:
            cost, (slots, memory_mib, cores) = self._costs[a][index], left[index]
            assert cost is not None
            left[index] = slots - cost[0], memory_mib - cost[1], cores - cost[2]
            if measures := allowance.measures:
                ask, kind = self._asks[a], self._cards[index].kind
                charge = card_charge(self._terms.names, measures, ask, kind, cost[3], cost[2])
                if (rest := allowance.less(charge)) is None:
                    return None
                allowance = rest
        return left, allowance

    def _likeness(self, index: int, left: list[Left]) -> Hashable:
        """Equal for two cards if swapping them changes nothing for the rest of the search."""
        card = self._cards[index]
        return self._own_likeness(index, left), card.gpu.uuid if card.kind.mig else card.gpu.pair

    def _own_likeness(self, index: int, left: list[Left]) -> Hashable:
        card = self._cards[index]
        return (
            left[index],
            tuple(cost[index] for cost in self._costs),
            tuple(index in self._chosen.get(sidecar, ()) for sidecar in self._sidecars),
            card.gpu.numa if self._preferences.same_numa else None,
            card.kind if self._allowance.measures else None,
        )

    def _state(self, depth: int, left: list[Left], allowance: Allowance) -> Hashable:
        self._budget.spend(len(left) * (3 + len(self._asks) // 3))
        numbers = self._budget.likenesses
        alike = [self._likeness(index, left) for index in range(len(left))]
        return (
            depth,
            allowance.left,
            *sorted(numbers.setdefault(one, len(numbers)) for one in alike),
        )

    def _too_little(self, depth: int, left: list[Left]) -> bool:
        """Whether what is still to be placed exceeds the room that it could use: in sum, or in
        how many containers each card has room for."""
        rest = self._order[depth:]
        self._budget.spend(2 * len(left) * len(rest))
        usable, places = [], 0
        for index, room in enumerate(left):
            costs = [c for a in rest if (c := self._costs[a][index]) and _within(c, room)]
            usable += [room] * bool(costs)
            places += min(
                sum(total <= room[part] for total in accumulate(sorted(c[part] for c in costs)))
                for part in range(3)
            )
        return places < sum(self._asks[a].count for a in rest) or any(
            sum(self._least(a, part) for a in rest) > sum(room[part] for room in usable)
            for part in range(3)
        )

    def _least(self, a: int, part: int) -> int:
        return self._asks[a].count * min(cost[part] for cost in self._costs[a] if cost)

    def _size(self, a: int) -> tuple[int, int]:
        return self._least(a, 1), self._least(a, 2)


def _within(cost: Cost, room: Left) -> bool:
    return cost[0] <= room[0] and cost[1] <= room[1] and cost[2] <= room[2]
