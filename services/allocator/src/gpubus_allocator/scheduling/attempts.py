"""One attempt to place the workload at the head of the queue, and what follows from its outcome."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from gpubus_allocator.ledger.entries import Candidate, Reservation
from gpubus_allocator.ledger.ledger import Ledger
from gpubus_allocator.placement import room as rooms
from gpubus_allocator.placement.budget import Budget, UnfinishedError
from gpubus_allocator.placement.decide import Options, decide_pod
from gpubus_allocator.placement.gang_search import GangSearch
from gpubus_allocator.placement.node_filters import suitable
from gpubus_allocator.placement.place import Policies
from gpubus_allocator.placement.wait_reasons import SEARCH_LIMIT, Waiting
from gpubus_allocator.scheduling.gangs import Gangs, WaitingGang
from gpubus_allocator.scheduling.long_searches import LongSearches
from gpubus_allocator.scheduling.pod_states import PodStates
from gpubus_allocator.scheduling.queue import PodClass, WaitQueue
from gpubus_allocator.scheduling.reservations import Reservations
from gpubus_allocator.scheduling.starvation import Starvation

_REST_FACTOR = 9  # so that a gang which does not fit takes a tenth of the time at most
_QUICK_GANG_SECONDS = 0.02

_Reserved = dict[str, Reservation]


@dataclass
class _GangAttempt:
    key: str
    gang: WaitingGang
    members: list[Candidate]
    search: GangSearch
    steps: Generator[None, None, Waiting | None]
    lifted: _Reserved
    is_full: bool
    began_at: float


class Attempts:
    """A workload's own reservations are lifted while it is tried, and put back if it must wait."""

    def __init__(
        self,
        ledger: Ledger,
        states: PodStates,
        queue: WaitQueue,
        gangs: Gangs,
        reservations: Reservations,
        starvation: Starvation,
        policies: Policies,
    ) -> None:
        self.long_searches = LongSearches(queue)
        self.stalled: Waiting | None = None  # why no card may be given out
        self._ledger, self._states, self._queue, self._gangs = ledger, states, queue, gangs
        self._reservations, self._starvation, self._policies = reservations, starvation, policies
        self._gang: _GangAttempt | None = None

    @property
    def gang_in_progress(self) -> str | None:
        return self._gang.key if self._gang else None

    def next(self, now: float) -> bool:
        """Returns whether there was a workload to try."""
        if turn := self.long_searches.next(now):
            self.long_searches.rest(self._try_pod(*turn, now), now)
            return True
        waiting = self._queue.first()
        if waiting is None:
            return False
        head = waiting.head
        gang = self._gangs.waiting.get(waiting.key) if isinstance(waiting.key, str) else None
        if self.stalled and (gang or head.request.asks):
            self._park(waiting, gang.candidates() if gang else [head], self.stalled, now)
        elif gang:
            self._begin_gang(waiting, gang, now)
        elif self.long_searches.must_wait(head, now):
            self.long_searches.add(waiting, Budget())
        else:
            self._try_pod(waiting, Budget(), now)
        return True

    def _try_pod(self, waiting: PodClass, budget: Budget, now: float) -> int:
        """Returns the work that it took."""
        ledger, candidate = self._ledger, waiting.head
        uid = candidate.uid
        lifted = self._lift(uid, [candidate])
        evicting = not _has(lifted, "preemption")
        entry, options = self._states.entries[uid], Options(self._policies, evicting)
        known_reason = entry.waiting if entry.nominated_node and not evicting else None
        try:
            outcome = decide_pod(ledger, candidate, options, budget, known_reason)
        except UnfinishedError:
            self._restore(lifted)
            self.long_searches.charge(candidate, units := budget.used, now)
            if budget.renew():
                self.long_searches.add(waiting, budget)
            else:
                self.long_searches.give_up(waiting, now)
                self._tell(waiting, [candidate], SEARCH_LIMIT, now)
            return units
        self.long_searches.charge(candidate, budget.used, now)
        room, draining = outcome, False
        if isinstance(outcome, Waiting) and not lifted and (turn := self._starvation.turn(uid)):
            there = replace(candidate, among=candidate.among & turn[0])
            room = rooms.by_waiting(ledger, there, self._policies, Budget(), turn[1]) or outcome
            draining = True
        # One place that must first be left is as good as another.
        if isinstance(room, Waiting) or (room.awaits and not evicting):
            self._restore(lifted)
            self._park(waiting, [candidate], room if isinstance(room, Waiting) else None, now)
            return budget.used
        self._release(lifted)
        booking = candidate.booking(room.assignment, ledger.names)
        self._reservations.take(uid, {uid: (room, booking)}, now, evicting=not draining)
        if room.awaits:
            why = outcome if isinstance(outcome, Waiting) else None
            self._park(self._queue.add(candidate, uid), [candidate], why, now)
        if waiting.budget and waiting.members:
            self._queue.make_ready(waiting)
        return budget.used

    def _begin_gang(self, waiting: PodClass, gang: WaitingGang, now: float) -> None:
        key, members, ledger = str(waiting.key), gang.candidates(), self._ledger
        own = self._reservations.of(key)
        awaited = [uid for one in own.values() for uid in one.awaits]
        cleared = bool(awaited) and not any(uid in ledger.bookings for uid in awaited)
        turn = self._starvation.turn(waiting.head.uid)
        is_full = cleared or turn is not None or now >= gang.full_search_at
        if not is_full and (own or now < gang.any_search_at):
            self._park(waiting, members, None, now)
            self._queue.mark_outdated(waiting)
            return
        lifted = self._lift(key, members)
        will_end = turn[1] if turn and not _has(lifted, "starvation") else None
        options = Options(self._policies, not _has(lifted, "preemption"), will_end)
        earlier_nodes = {uid: one.booking.node for uid, one in own.items()}
        search = GangSearch(ledger, members, gang.needed, options, earlier_nodes)
        steps = search.run(only_if_free=not is_full)
        self._gang = _GangAttempt(key, gang, members, search, steps, lifted, is_full, now)

    def continue_gang(self, now: float) -> None:
        attempt = self._gang
        assert attempt
        try:
            next(attempt.steps)
            return
        except StopIteration as end:
            why: Waiting | None = end.value
        self._gang, gang, search = None, attempt.gang, attempt.search
        seconds = now - attempt.began_at
        if attempt.is_full:
            gang.full_search_at = now + _REST_FACTOR * seconds
        elif seconds > _QUICK_GANG_SECONDS:
            gang.any_search_at = now + _REST_FACTOR * seconds
        awaiting = any(room.awaits for room, _ in search.rooms.values())
        if awaiting and _has(attempt.lifted, "preemption"):
            search.abandon()
        if search.rooms:
            self._release(attempt.lifted)
            evicting = search.means == "preempt"
            if not evicting:
                search.unmark_victims()
            self._reservations.take(attempt.key, search.rooms, now, evicting=evicting)
        else:
            self._restore(attempt.lifted)
        waiting = self._queue.of_workload(attempt.key)
        if search.rooms and not awaiting:
            self._gangs.changed.add(attempt.key)
        elif waiting:
            self._park(waiting, attempt.members, why, now)
            if not attempt.is_full:
                self._queue.mark_outdated(waiting)

    def abandon_gang(self) -> None:
        """It stays at the head of the queue."""
        if attempt := self._gang:
            self._gang = None
            attempt.search.abandon()
            self._restore(attempt.lifted)

    def _lift(self, workload: str, members: Sequence[Candidate]) -> _Reserved:
        """Returns the reservations that are worth putting back."""
        ledger = self._ledger
        if workload not in ledger.reserved_for:
            return {}
        own = self._reservations.of(workload)
        for uid in own:
            ledger.reserve(uid, None, quietly=True)
        waits = {uid: one for uid, one in own.items() if one.cause != "replacement"}
        awaited = any(uid in ledger.bookings for one in waits.values() for uid in one.awaits)
        by_uid = {member.uid: member for member in members}
        if awaited and all(self._can_come_true(by_uid.get(u), one) for u, one in waits.items()):
            return own
        self._release(waits)
        return {uid: one for uid, one in own.items() if uid not in waits}

    def _can_come_true(self, member: Candidate | None, reservation: Reservation) -> bool:
        ledger, booking = self._ledger, reservation.booking
        there = ledger.node_index.named(booking.node)
        return bool(member and ledger.is_in_service(booking) and suitable(ledger, member) & there)

    def _restore(self, lifted: _Reserved) -> None:
        for uid, reservation in lifted.items():
            self._ledger.reserve(uid, reservation)

    def _release(self, lifted: _Reserved) -> None:
        for reservation in lifted.values():
            self._ledger.note_release(reservation.booking)

    def _park(
        self, waiting: PodClass, members: Sequence[Candidate], why: Waiting | None, now: float
    ) -> None:
        own = self._reservations.of(waiting.key) if isinstance(waiting.key, str) else {}
        preempting = _has(own, "preemption")
        able = not preempting and rooms.can_preempt(self._ledger, members[0], self._policies)
        self._queue.park(waiting, members, may_preempt=able)
        self._starvation.waiting(waiting.head.uid, now)
        if why and not (preempting and self._states.entries[waiting.head.uid].nominated_node):
            self._tell(waiting, members, why, now)

    def _tell(
        self, waiting: PodClass, members: Sequence[Candidate], why: Waiting, now: float
    ) -> None:
        is_news = waiting.explain(why, now, len(self._queue.classes))
        uids, waiting.newcomers = waiting.newcomers | {one.uid for one in members}, set()
        reservations = self._ledger.reservations
        for uid in uids | waiting.members.keys() if is_news else uids:
            self._starvation.waiting(uid, now)
            kept = reservations.get(uid)
            node = kept.booking.node if kept and kept.cause == "preemption" else ""
            self._states.tell(self._states.entries[uid], waiting.waiting or why, node)
        if waiting.waiting != why and waiting.parked:
            self._queue.mark_outdated(waiting)


def _has(reservations: _Reserved, cause: str) -> bool:
    return any(one.cause == cause for one in reservations.values())
