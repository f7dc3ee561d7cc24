"""Which pods must leave so that another fits. Preemption, starvation and `explain` all ask this.

The best set has the lowest top priority, then the fewest pods, and then the youngest: its oldest
pod was created last.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from gpubus.pods.assignment import Assignment
from gpubus_allocator.ledger.entries import Booking, Candidate, PodFacts
from gpubus_allocator.ledger.index.victims import LEAVING
from gpubus_allocator.ledger.ledger import Ledger
from gpubus_allocator.ledger.node import NodeState
from gpubus_allocator.ledger.volumes import NO_VOLUMES
from gpubus_allocator.placement.budget import Budget, UnfinishedError
from gpubus_allocator.placement.node_filters import last, neighbour_stages, passing
from gpubus_allocator.placement.node_victims import NodeVictims
from gpubus_allocator.placement.place import Policies, fit_node

_CHECK_UNITS = 60
_UNITS_PER_POD = 25  # to take a pod off the ledger and put it back


class Room(Struct, frozen=True):
    """A pod's place, and who has to give way for it. All are pod UIDs."""

    assignment: Assignment
    victims: tuple[str, ...] = ()
    leaving: tuple[str, ...] = ()  # on their way out already
    displaced: tuple[str, ...] = ()  # whose reservations yield

    @property
    def awaits(self) -> frozenset[str]:
        return frozenset(self.victims + self.leaving)


class VictimSearch:
    """Keeps the best set of victims among the nodes that it has been shown.

    With `evicting`, disruption budgets hold, and a gang that would fall below its minimum goes
    whole. Otherwise the pods are only waited for.
    """

    def __init__(
        self,
        ledger: Ledger,
        candidate: Candidate,
        policies: Policies,
        budget: Budget,
        *,
        evicting: bool,
    ) -> None:
        self.best: Room | None = None
        self.refusing_budget: str | None = None  # one that forbade a set which would have done
        self._ledger, self._candidate = ledger, candidate
        self._policies, self._budget, self._evicting = policies, budget, evicting
        self._cost: tuple[float, float] = math.inf, math.inf
        self._is_minimal = True

    def is_better(self, victims: int, oldest_created_at: float) -> bool:
        return (victims, -oldest_created_at) < self._cost

    def search(self, node: NodeState, may_go: Callable[[Booking], bool]) -> None:
        """Raises `UnfinishedError`; `best` is then still a set that will do."""
        ledger, candidate = self._ledger, self._candidate
        gang = candidate.pod.gang
        leaving, removable = [], {}
        for uid, booking in node.bookings.items():
            priority = ledger.victim_priority(uid, booking)
            if priority is None or uid == candidate.uid:
                continue
            if priority == LEAVING:
                leaving.append(uid)
            elif may_go(booking) and not (gang and booking.pod.gang == gang):
                removable[uid] = booking
        yielding = [uid for uid, one in node.reservations.items() if candidate.rank < one.rank]
        if not (leaving or removable or yielding):
            return
        gone = [node.bookings[uid] for uid in leaving]
        gone += [node.reservations[uid].booking for uid in yielding]
        required = self._in_conflict(node, leaving + yielding, list(removable))
        if required is None:
            return

        def consider(chosen: list[str]) -> bool:
            victims = self._with_gangs(chosen) if self._evicting else chosen
            if victims is None:
                return True
            pods = [ledger.bookings[uid].pod for uid in victims]
            oldest = min((pod.created_at for pod in pods), default=math.inf)
            if not self.is_better(len(pods), oldest):
                return True
            if self._evicting and (refusing := ledger.budgets.broken_by(pods)):
                self.refusing_budget = refusing
                return True
            if assignment := self._fits_without(node, [*victims, *leaving, *yielding]):
                self.best = Room(assignment, tuple(victims), tuple(leaving), tuple(yielding))
                self._cost, self._is_minimal = (len(pods), -oldest), False
            return assignment is not None

        before = self.best
        sets = NodeVictims(node, candidate, gone, removable, self.is_better, self._budget)
        amounts_suffice = all([consider(chosen) for chosen in sets.sets(required)])  # noqa: C419
        if not amounts_suffice and self.best is before:
            # Some rule needs more than the amounts show, such as an attach limit or a NUMA node.
            fewer = self._put_back(node, oldest_first(ledger, removable), leaving + yielding)
            if fewer is not None:
                consider(fewer)
        self._is_minimal |= amounts_suffice and self.best is not before

    def result(self) -> Room | None:
        """The best room, with nobody in it who could stay."""
        room = self.best
        if room is None or (self._is_minimal and not room.leaving and not room.displaced):
            return room
        ledger, self._budget = self._ledger, Budget()
        node = ledger.nodes[room.assignment.node]
        with suppress(UnfinishedError):  # Then it will do as it is.
            victims = list(room.victims)
            free = [*room.displaced, *room.leaving]
            if not self._is_minimal:
                here = oldest_first(ledger, (uid for uid in victims if uid in node.bookings))
                fewer = self._put_back(node, here, free) or []
                victims = (self._with_gangs(fewer) or []) if self._evicting else fewer
            if assignment := self._fits_without(node, victims):
                return Room(assignment, tuple(victims))
            needed = self._put_back(node, free, victims) or []
            if assignment := self._fits_without(node, victims + needed):
                leaving = tuple(uid for uid in room.leaving if uid in needed)
                displaced = tuple(uid for uid in room.displaced if uid in needed)
                return Room(assignment, tuple(victims), leaving, displaced)
        return room

    def _in_conflict(self, node: NodeState, gone: list[str], pods: list[str]) -> list[str] | None:
        """Those of `pods` that keep the candidate away by a rule. None if no going would help."""
        ledger, candidate = self._ledger, self._candidate

        def is_welcome(without: list[str]) -> bool:
            self._budget.spend(10 + _UNITS_PER_POD * len(without))
            with ledger.what_if():
                remove(ledger, without)
                ledger.refresh_indexes()
                stages = neighbour_stages(ledger, candidate, node.bit, self._budget)
                return bool(last(stages, node.bit))

        if candidate.bound_to or is_welcome([]) or (gone and is_welcome(gone)):
            return []
        pods = [
            uid for uid in pods if may_conflict(ledger, candidate.pod, ledger.bookings[uid].pod)
        ]
        if not is_welcome(gone + pods):
            return None
        return [uid for uid in pods if not is_welcome(gone + [o for o in pods if o != uid])]

    def _with_gangs(self, chosen: list[str]) -> list[str] | None:
        """None if a gang would have to go that has a member of too high a priority."""
        ledger, victims = self._ledger, dict.fromkeys(chosen)
        gangs = Counter(gang for uid in chosen if (gang := ledger.bookings[uid].pod.gang))
        for gang, taken in gangs.items():
            members = ledger.staying_members(gang.key)
            self._budget.spend(len(members) // 2)
            if len(members) - taken < (ledger.gang_minimum(gang) or 0):
                top = max(ledger.bookings[uid].pod.priority for uid in members)
                if top >= self._candidate.pod.priority:
                    return None
                victims |= dict.fromkeys(members)
        return list(victims)

    def _fits_without(self, node: NodeState, uids: list[str]) -> Assignment | None:
        """Pods on other nodes are left where they are, which is safe and much cheaper."""
        ledger, candidate = self._ledger, replace(self._candidate, among=node.bit)
        uids = [uid for uid in uids if uid in node.bookings or uid in node.reservations]
        self._budget.spend(_CHECK_UNITS + _UNITS_PER_POD * len(uids))
        with ledger.what_if():
            remove(ledger, uids)
            if not passing(ledger, candidate, self._budget):
                return None
            return fit_node(ledger, node, candidate, self._policies, self._budget)

    def _put_back(self, node: NodeState, pods: list[str], gone: list[str]) -> list[str] | None:
        """Those of `pods` that cannot stay, each let back in turn. None if all are not enough."""
        ledger, needed = self._ledger, []
        with ledger.what_if():
            remove(
                ledger, [uid for uid in gone if uid in node.bookings or uid in node.reservations]
            )
            reservations = {uid: ledger.reserve(uid, None) for uid in pods}
            bookings = {uid: ledger.release(uid) for uid in pods if not reservations[uid]}
            if not self._fits_without(node, []):
                return None
            for uid in pods:
                if uid in bookings:
                    ledger.book(uid, bookings[uid])
                else:
                    ledger.reserve(uid, reservations[uid])
                if not self._fits_without(node, []):
                    remove(ledger, [uid])
                    needed.append(uid)
        return needed


def may_conflict(ledger: Ledger, ours: PodFacts, theirs: PodFacts) -> bool:
    """Whether some rule of either pod's is about the other."""
    repelling = [term.selector for term in ours.rules.anti_affinity]
    repelling += [rule.selector for rule in ours.rules.spread]
    return bool(
        (ours.rules.ports and theirs.rules.ports)
        or (ours.volumes is not NO_VOLUMES and theirs.volumes is not NO_VOLUMES)
        or any(ledger.pod_index.matches(selector, theirs) for selector in repelling)
        or any(ledger.pod_index.matches(t.selector, ours) for t in theirs.rules.anti_affinity)
    )


def remove(ledger: Ledger, uids: Iterable[str]) -> None:
    for uid in uids:
        if not ledger.reserve(uid, None):
            ledger.release(uid)


def oldest_first(ledger: Ledger, uids: Iterable[str]) -> list[str]:
    pods = {uid: ledger.bookings[uid].pod for uid in uids}
    return sorted(pods, key=lambda uid: (-pods[uid].priority, pods[uid].created_at))
