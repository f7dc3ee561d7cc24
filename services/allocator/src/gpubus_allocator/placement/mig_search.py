"""The search for cards on a node where some are places for MIG instances, which overlap.

All of a pod's instances stand for as long as the pod does. So an init container either shares a
later container's place, or has one beside it.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from functools import reduce
from operator import or_

from gpubus.model.mig_places import MEDIA_SLICE
from gpubus.pods.requests import Request
from gpubus_allocator.ledger.cards import CardState
from gpubus_allocator.ledger.quota_charge import Allowance
from gpubus_allocator.placement.budget import Budget
from gpubus_allocator.placement.card_search import CardRank, Cost, Left, Search, Terms
from gpubus_allocator.placement.card_sets import Choice
from gpubus_allocator.placement.mig_layouts import OpenPlaces, most_instances, rank_place, without


class MigSearch(Search):
    """A `Search` in which taking a place closes those that overlap it."""

    def __init__(
        self,
        cards: Sequence[CardState],
        request: Request,
        costs: list[list[Cost | None]],
        terms: Terms,
        budget: Budget,
    ) -> None:
        self._open: dict[str, OpenPlaces] = {}  # by GPU, before this pod
        for card in cards:
            if card.slices and card.free_slots > 0 and not card.out:
                self._open[card.gpu.uuid] = (*self._open.get(card.gpu.uuid, ()), card.slices)
        self._with_fixed = {card.gpu.uuid for card in cards if not card.slices}
        # Most places are of no use to a pod, and would only slow the search.
        kept = [i for i, card in enumerate(cards) if not card.slices or any(c[i] for c in costs)]
        costs = [[cost[index] for index in kept] for cost in costs]
        super().__init__([cards[index] for index in kept], request, costs, terms, budget)
        self._places: dict[str, list[int]] = {}  # by GPU
        for index, card in enumerate(self._cards):
            if card.slices:
                self._places.setdefault(card.gpu.uuid, []).append(index)
        self._allowance_left = self._allowance.left  # for the ask that is being placed
        self._described: tuple[object, dict[str, int]] = None, {}

    def _extend(self, depth: int, left: list[Left], allowance: Allowance) -> bool:
        if depth < len(self._order):
            self._allowance_left = allowance.left
            return super()._extend(depth, left, allowance)
        running = self._chosen.copy()
        if self._choose_for_inits():
            return True
        self._chosen = running
        return False

    def _choices(self, a: int, left: list[Left], own: frozenset[int]) -> Iterator[Choice]:
        ask, costs = self._asks[a], self._costs[a]
        if ask.count == 1 or not any(costs[i] for some in self._places.values() for i in some):
            return super()._choices(a, left, own)
        # What an init container can have also depends on the places of the others.
        failed = set() if ask.role == "init" else self._dead_ends
        return self._one_by_one(a, left, own, (), failed, (a, self._allowance_left))

    def _one_by_one(
        self,
        a: int,
        left: list[Left],
        own: frozenset[int],
        chosen: Choice,
        failed: set[Hashable],
        stage: Hashable,
    ) -> Iterator[Choice]:
        """Each place changes which is best for the next."""
        if len(chosen) == self._asks[a].count:
            yield chosen
            return
        if failed and (stage, self._progress(left, chosen)) in failed:
            return
        tried: set[Hashable] = set()
        for index in self._next_options(a, left, own, chosen):
            if not tried or (self._likeness(index, left), index in own) not in tried:
                after, more = self._taking(a, index, left.copy()), (*chosen, index)
                yield from self._one_by_one(a, after, own, more, failed, stage)
                tried.add((self._likeness(index, left), index in own))
        failed.add((stage, self._progress(left, chosen)))

    def _next_options(
        self, a: int, left: list[Left], own: frozenset[int], chosen: Choice
    ) -> list[int]:
        """Best first. None if they could not make up the ask's count."""
        ask, cards = self._asks[a], self._cards
        self._budget.spend(2 * len(left))
        # A count of GPUs means different GPUs, even where MIG instances stand in for them.
        gpus = {cards[i].gpu.uuid for i in chosen if ask.resource == cards[i].kind.resource}
        numa = {cards[i].gpu.numa for i in chosen if self._preferences.same_numa}
        options = [
            index
            for index in self._ranked(a, left, own)
            if index not in chosen
            and cards[index].gpu.uuid not in gpus
            and numa <= {cards[index].gpu.numa}
        ]
        by_gpu: dict[str, list[CardState]] = {}
        for index in sorted(options):
            by_gpu.setdefault(cards[index].gpu.uuid, []).append(cards[index])
        most = sum(
            1
            if ask.resource == some[0].kind.resource
            else most_instances(tuple(card.slices for card in some))
            for some in by_gpu.values()
        )
        return options if len(chosen) + most >= ask.count else []

    def _progress(self, left: list[Left], chosen: Choice) -> Hashable:
        """Equal for choices that differ only in their order, or in which of two like GPUs."""
        firsts = {some[0] for some in self._places.values()}
        alike = Counter(
            (self._likeness(index, left), index in chosen)
            for index, card in enumerate(self._cards)
            if not card.slices or index in firsts or index in chosen
        )
        return frozenset(alike.items())

    def _in_order(self, ranks: list[CardRank], left: list[Left], own: frozenset[int]) -> list[int]:
        cards, packing = self._cards, self._terms.policy == "binpack"
        taken = {gpu: self._slices(i for i in some if i in own or not left[i][1])
                 for gpu, some in self._places.items()}  # fmt: skip
        still_open = {gpu: without(self._open[gpu], slices) for gpu, slices in taken.items()}
        ordered = []
        for rank in ranks:
            index = rank[-1]
            card = cards[index]
            layouts: tuple[int, ...] = ()  # What is there anyway goes before what must be made.
            if card.slices and index not in own:
                if card.slices & taken[card.gpu.uuid]:
                    continue
                cost = rank_place(still_open[card.gpu.uuid], card.slices, packing)
                layouts = (*cost, not card.has_instance)
            ordered.append((rank[:4], layouts, rank[4:]))
        return [rest[-1] for _, _, rest in sorted(ordered)]

    def _spend(
        self, a: int, choice: Choice, left: list[Left], allowance: Allowance
    ) -> tuple[list[Left], Allowance] | None:
        if after := super()._spend(a, choice, left, allowance):
            for index in choice:
                self._close_overlapping(index, after[0])
        return after

    def _taking(self, a: int, index: int, left: list[Left]) -> list[Left]:
        cost, (slots, memory_mib, cores) = self._costs[a][index], left[index]
        assert cost is not None
        left[index] = slots - cost[0], memory_mib - cost[1], cores - cost[2]
        self._close_overlapping(index, left)
        return left

    def _close_overlapping(self, index: int, left: list[Left]) -> None:
        card = self._cards[index]
        for other in self._places.get(card.gpu.uuid, ()):
            if card.slices & self._cards[other].slices:
                left[other] = 0, *left[other][1:]

    def _likeness(self, index: int, left: list[Left]) -> Hashable:
        card = self._cards[index]
        if not card.slices:
            return super()._likeness(index, left)
        if self._described[0] is not left:
            self._budget.spend(2 * len(left))
            self._described = left, {gpu: self._describe(gpu, left) for gpu in self._places}
        gpu = card.gpu.uuid
        return self._described[1][gpu], self._places[gpu].index(index)

    def _describe(self, gpu: str, left: list[Left]) -> int:
        """The same number for GPUs whose places are all alike."""
        places = tuple(
            (self._cards[index].slices, self._own_likeness(index, left))
            for index in self._places[gpu]
        )
        numbers = self._budget.likenesses
        return numbers.setdefault((places, gpu if gpu in self._with_fixed else ""), len(numbers))

    def _too_little(self, depth: int, left: list[Left]) -> bool:
        """Also whether the slices run out."""
        free = sum(
            _count(self._slices(index for index in some if left[index][0] > 0))
            for some in self._places.values()
        )
        needed = sum(
            self._asks[a].count
            * min(_count(card.slices) for card, cost in self._with_costs(a) if cost)
            for a in self._order[depth:]
        )
        return needed > free or super()._too_little(depth, left)

    def _with_costs(self, a: int) -> Iterator[tuple[CardState, Cost | None]]:
        return zip(self._cards, self._costs[a], strict=True)

    def _slices(self, indexes: Iterator[int]) -> int:
        return reduce(or_, (self._cards[index].slices for index in indexes), 0)


def _count(slices: int) -> int:
    return (slices & ~MEDIA_SLICE).bit_count()
