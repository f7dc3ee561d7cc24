"""The decision for a gang."""

import math
from collections.abc import Generator, Hashable, Mapping, Sequence

from msgspec.structs import replace

from gpubus_allocator.ledger.entries import (
    Booking,
    Candidate,
    Reservation,
    first_of_priority,
)
from gpubus_allocator.ledger.ledger import Ledger
from gpubus_allocator.placement import room as rooms
from gpubus_allocator.placement.budget import Budget, UnfinishedError
from gpubus_allocator.placement.decide import Means, Options, find_room, with_budget
from gpubus_allocator.placement.place import place
from gpubus_allocator.placement.spare_victims import spare_victims
from gpubus_allocator.placement.topology import (
    allowed_domains,
    domains_with_room,
    free_cards,
    required_label,
)
from gpubus_allocator.placement.victims import Room
from gpubus_allocator.placement.wait_reasons import SEARCH_LIMIT, Waiting, explain, for_gang

# Each member's room, and the booking that it would be. By UID.
Rooms = dict[str, tuple[Room, Booking]]


class GangSearch:
    """Finds room for all of a gang's minimum, or for none of it.

    `run` yields between members, so that a large gang does not hold up the event loop. Meanwhile
    the members found so far are reserved, and nobody else may be placed. If it succeeds they stay
    reserved, and their victims marked.
    """

    def __init__(
        self,
        ledger: Ledger,
        members: Sequence[Candidate],
        needed: int,
        options: Options,
        earlier_nodes: Mapping[str, str],
    ) -> None:
        self.means: Means = "free"
        self.rooms: Rooms = {}
        self._ledger, self._needed, self._options = ledger, needed, options
        self._members = sorted(members, key=lambda one: (-_size(one), one.rank))
        self._earlier_nodes = earlier_nodes  # by UID; they are tried first
        self._nearest: tuple[int, Waiting] | None = None  # the trial that got furthest
        self._refusing_budget: str | None = None

    def run(self, *, only_if_free: bool = False) -> Generator[None, None, Waiting | None]:
        """Returns why the gang must wait, or None once `rooms` has its minimum. With
        `only_if_free` it looks no further than free room, and gives no reason."""
        ledger, members, options = self._ledger, self._members, self._options
        labels = options.policies.topology_labels
        for domain in domains_with_room(ledger, members, self._needed, labels):
            if (yield from self._try(domain, "free")):
                return None
        if only_if_free:
            return None
        allowed = sorted(allowed_domains(ledger, members), key=lambda d: -free_cards(ledger, d))
        evicting = options.may_evict and rooms.can_preempt(ledger, members[0], options.policies)
        rank = min(member.rank for member in members)
        yielding = any(rank < one.rank for one in ledger.reservations.values())
        means: list[Means] = ["preempt"] if evicting or yielding else []
        if options.will_end:
            means.append("drain")
        for one in means:
            for domain in allowed:
                if (yield from self._try(domain, one)):
                    return None
        if self._nearest is None and allowed and (yield from self._try(allowed[0], "free")):
            return None
        label = required_label(members)
        if self._nearest is None:
            return Waiting("gang_does_not_fit", f"no node has the label {label}, which it requires")
        fitting, waiting = self._nearest
        return with_budget(for_gang(waiting, fitting, self._needed, label), self._refusing_budget)

    def abandon(self) -> None:
        self.unmark_victims()
        for uid in self.rooms:
            self._ledger.reserve(uid, None, quietly=True)
        self.rooms = {}

    def unmark_victims(self) -> None:
        for room, _ in self.rooms.values():
            for victim in room.victims:
                self._ledger.set_fate(victim, None)

    def _try(self, domain: int, means: Means) -> Generator[None, None, bool]:
        orders = [self._members]
        if len(self._members) > self._needed and _size(orders[0][0]) != _size(orders[0][-1]):
            orders.append(self._members[::-1])  # The small members alone may make the minimum.
        for members in orders:
            yield from self._fill(members, domain, means)
            if len(self.rooms) >= self._needed:
                self.means = means
                yield from self._without_spare_victims()
                return True
            self.abandon()
        return False

    def _without_spare_victims(self) -> Generator[None, None, None]:
        spared: set[str] = set()
        for some in spare_victims(self._ledger, self.rooms):
            spared.update(some)
            yield
        for uid in spared:
            self._ledger.set_fate(uid, None)
        for uid, (room, booking) in self.rooms.items() if spared else ():
            victims = tuple(one for one in room.victims if one not in spared)
            leaving = tuple(one for one in room.leaving if one not in spared)
            self.rooms[uid] = replace(room, victims=victims, leaving=leaving), booking

    def _fill(
        self, members: Sequence[Candidate], domain: int, means: Means
    ) -> Generator[None, None, None]:
        failed = set[Hashable]()
        spare = len(members) - self._needed
        for member in members:
            yield
            has_minimum = len(self.rooms) >= self._needed
            if has_minimum and means != "free":
                return
            there = replace(member, among=member.among & domain)
            outcome = None
            if member.likeness not in failed:
                outcome = yield from self._room_for(there, means, explained=not has_minimum)
            if isinstance(outcome, Room):
                self._reserve(member, outcome)
                continue
            failed.add(member.likeness)
            furthest = self._nearest is None or len(self.rooms) > self._nearest[0]
            if isinstance(outcome, Waiting) and furthest and means != "drain":
                self._nearest = len(self.rooms), outcome
            if (spare := spare - 1) < 0:
                return

    def _room_for(
        self, member: Candidate, means: Means, *, explained: bool
    ) -> Generator[None, None, Room | Waiting | None]:
        ledger, options, budget = self._ledger, self._options, Budget()
        earlier = member.among & ledger.node_index.named(self._earlier_nodes.get(member.uid, ""))
        while True:
            try:
                there = replace(member, among=earlier)
                if earlier and (assignment := place(ledger, there, options.policies, budget)):
                    return Room(assignment)
                found = find_room(ledger, member, options, budget, means)
                if isinstance(found, Room):
                    return found
                self._refusing_budget = found or self._refusing_budget
                return explain(ledger, member, budget) if explained else None
            except UnfinishedError:
                if not budget.renew():
                    return SEARCH_LIMIT
                yield

    def _reserve(self, member: Candidate, room: Room) -> None:
        ledger, gang = self._ledger, member.pod.gang
        booking = member.booking(room.assignment, ledger.names)
        self.rooms[member.uid] = room, booking
        reservation = Reservation(
            booking=booking,
            workload=gang.key if gang else member.uid,
            cause="binding",
            rank=first_of_priority(2**32),  # not even to its fellow members
            until=math.inf,
        )
        ledger.reserve(member.uid, reservation)
        for victim in room.victims:
            ledger.set_fate(victim, "evicted")  # Later members may count on its room.


def _size(member: Candidate) -> int:
    asks = member.request.asks
    return sum(ask.count * (ask.memory_mib or 2**20 * ask.memory_percent) for ask in asks)
