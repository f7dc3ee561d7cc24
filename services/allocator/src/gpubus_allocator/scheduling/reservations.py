"""Makes the reservations that decisions call for, and ends those that have run their course."""

import math
from collections.abc import Iterable
from contextlib import suppress

from msgspec.structs import replace

from gpubus.kube.objects import find_condition
from gpubus_allocator.admission.routing import EXTENDED
from gpubus_allocator.ledger.entries import (
    Booking,
    Candidate,
    Cause,
    Rank,
    Reservation,
    first_of_priority,
)
from gpubus_allocator.ledger.ledger import Ledger
from gpubus_allocator.ledger.pod_rules import NO_RULES
from gpubus_allocator.ledger.volumes import NO_VOLUMES
from gpubus_allocator.placement.budget import Budget, UnfinishedError
from gpubus_allocator.placement.gang_search import Rooms
from gpubus_allocator.placement.place import Policies, fit_node, place
from gpubus_allocator.placement.wait_reasons import Waiting
from gpubus_allocator.scheduling.actions import Evict, Touch
from gpubus_allocator.scheduling.pod_states import Entry, PodState, PodStates
from gpubus_allocator.scheduling.starvation import Starvation

# Longer than kube-scheduler's longest backoff, which is 10 s.
CONFIRMATION_SECONDS = 15.0
REPLACEMENT_SECONDS = 120.0
OVERDUE_SECONDS = 30.0  # after a victim's grace period
_LONGEST_GRACE_SECONDS = 3600
_REFUSED_VICTIM_SECONDS = 30.0
_FIRST_DECLINE_SECONDS = 30.0
_MOST_DECLINE_DOUBLINGS = 4
_TELL_PREEMPTOR_SECONDS = 0.2  # Victims that end at once then cost it no write but its Binding.
_PODS_NAMED = 3

_UNCONFIRMED = Waiting("kube_scheduler", "kube-scheduler has not accepted a node; see its Events")


class Reservations:
    """All that is done with a workload's reservations is done to all of them."""

    def __init__(
        self, ledger: Ledger, states: PodStates, starvation: Starvation, policies: Policies
    ) -> None:
        self.kube_scheduler_called_at = -math.inf
        self._ledger, self._states = ledger, states
        self._starvation, self._policies = starvation, policies
        self._spared_until: dict[str, float] = {}  # by the UID of a pod that refused eviction

    def of(self, workload: str) -> dict[str, Reservation]:
        ledger = self._ledger
        return {uid: ledger.reservations[uid] for uid in ledger.reserved_for.get(workload, ())}

    def awaiting_confirmation(self, workload: str) -> list[Entry]:
        own = self.of(workload).items()
        return [self._states.entries[uid] for uid, one in own if one.cause == "binding"]

    def drop(self, workload: str) -> None:
        """Its pods are read and tried again."""
        for uid in self.of(workload):
            self._ledger.reserve(uid, None)
            if (entry := self._states.entries.get(uid)) and entry.state is not PodState.IGNORED:
                self._states.start_over(entry)

    def take(self, workload: str, rooms: Rooms, now: float, *, evicting: bool) -> None:
        """Writes the decision if the room is free and needs no confirming, or else reserves it."""
        ledger, entries = self._ledger, self._states.entries
        displaced = {uid for room, _ in rooms.values() for uid in room.displaced}
        for other in {ledger.reservations[u].workload for u in displaced & {*ledger.reservations}}:
            self.drop(other)
        if any(room.awaits for room, _ in rooms.values()):
            self._await_departures(workload, rooms, now, evicting=evicting)
        elif any(_needs_confirming(entries[uid]) for uid in rooms):
            self._await_confirmation(workload, rooms, now)
        else:
            for uid, (room, booking) in rooms.items():
                self._states.write(entries[uid], room.assignment, booking)

    def keep_nominated(self, candidate: Candidate, cause: Cause, now: float) -> None:
        """For a pod whose status says that room is being made for it, by another scheduler or by
        the leader before us."""
        ledger, uid = self._ledger, candidate.uid
        ledger.reserve(uid, None)
        node = ledger.nodes.get(candidate.source.status.nominated_node_name)
        if node is None:
            return
        leaving = [other for other, booking in node.bookings.items() if booking.terminating]
        lower = [u for u, one in node.bookings.items() if one.pod.priority < candidate.pod.priority]
        assignment = None
        for gone in (leaving, lower) if cause == "nominated" else (leaving,):
            with ledger.what_if(), suppress(UnfinishedError):
                for other in gone:
                    ledger.release(other)
                assignment = assignment or fit_node(
                    ledger, node, candidate, self._policies, Budget()
                )
        if assignment:
            booking = candidate.booking(assignment, ledger.names)
        elif cause == "nominated":
            booking = Booking(pod=candidate.pod, node=node.name, uses={})
        else:
            return
        until = math.inf if cause == "nominated" else now + self._departure_seconds(leaving)
        gang = candidate.pod.gang if cause == "preemption" else None
        self._reserve(uid, gang.key if gang else uid, booking, cause, until, leaving)

    def keep_for_replacement(self, lost: Candidate, gang: str, now: float) -> None:
        """Room like the lost member's, on cards that work."""
        ledger, assignment, key = self._ledger, None, f"after {lost.uid}"
        if key in ledger.reservations:
            return
        with ledger.what_if(), suppress(UnfinishedError):
            ledger.release(lost.uid)
            for among in (ledger.node_index.named(lost.source.spec.node_name), lost.among):
                there = replace(lost, among=among)
                assignment = assignment or place(ledger, there, self._policies, Budget())
        if assignment:
            booking = lost.booking(assignment, ledger.names)
            self._reserve(key, gang, booking, "replacement", now + REPLACEMENT_SECONDS)

    def keep_after_refusal(self, uid: str, booking: Booking, gang: str, now: float) -> None:
        self._reserve(uid, gang, booking, "replacement", now + REPLACEMENT_SECONDS)

    def extend(self, uid: str, until: float) -> None:
        reservation = self._ledger.reservations[uid]
        self._ledger.reserve(uid, replace(reservation, until=until), quietly=True)

    def eviction_refused(self, action: Evict, uid: str, unsent: list[str], now: float) -> None:
        """The workload chooses again, without that victim. `unsent` are not evicted after all."""
        if action.reason != "Preempted":
            return
        for other in unsent:
            self._ledger.set_fate(other, None)
        self._ledger.set_fate(uid, "stuck")
        self._spared_until[uid] = now + _REFUSED_VICTIM_SECONDS
        self.drop(action.workload)

    def review(self, now: float) -> None:
        ledger = self._ledger
        for uid in [uid for uid, until in self._spared_until.items() if until <= now]:
            del self._spared_until[uid]
            ledger.openings.budgets |= ledger.set_fate(uid, None) is not None
        for uid in [uid for uid, one in ledger.reservations.items() if one.until <= now]:
            reservation = ledger.reservations.get(uid)
            if reservation and reservation.until <= now:
                self._expire(uid, reservation, now)

    def _expire(self, uid: str, expired: Reservation, now: float) -> None:
        ledger, own = self._ledger, self.of(expired.workload)
        awaited = {other for one in own.values() for other in one.awaits}
        remaining = awaited & ledger.bookings.keys()
        if expired.cause == "binding":
            self._expire_unconfirmed(uid, expired, now)
        elif expired.cause == "replacement":
            ledger.reserve(uid, None)
        elif expired.cause == "starvation" and remaining < awaited:
            until = now + self._starvation.reservation_seconds(uid)
            for member, one in own.items():
                renewed = replace(one, until=until, awaits=one.awaits & remaining)
                ledger.reserve(member, renewed, quietly=True)
        else:
            if expired.cause == "starvation":
                self._starvation.lapsed(own, (ledger.bookings[other] for other in remaining))
            for other in remaining if expired.cause == "preemption" else ():
                ledger.set_fate(other, "stuck")
            self.drop(expired.workload)

    def _expire_unconfirmed(self, uid: str, expired: Reservation, now: float) -> None:
        entries = self.awaiting_confirmation(expired.workload)
        late = [one for one in entries if not one.confirmed] or [self._states.entries[uid]]
        untried = not any(find_condition(e.pod.status.conditions, "PodScheduled") for e in late)
        at_work = now < self.kube_scheduler_called_at + CONFIRMATION_SECONDS
        if untried and at_work and not late[0].confirmed:  # It has yet to reach them.
            for entry in entries:
                self.extend(entry.uid, now + CONFIRMATION_SECONDS)
            return
        self.drop(expired.workload)
        for entry in late:
            seconds = _FIRST_DECLINE_SECONDS * 2 ** min(entry.failures, _MOST_DECLINE_DOUBLINGS)
            entry.failures += 1
            self._states.move(entry, PodState.BACKOFF, now + seconds)
            self._states.tell(entry, _UNCONFIRMED)

    def _await_confirmation(self, workload: str, rooms: Rooms, now: float) -> None:
        for uid, (room, booking) in rooms.items():
            entry = self._states.entries[uid]
            self._reserve(uid, workload, booking, "binding", now + CONFIRMATION_SECONDS)
            self._states.move(entry, PodState.RESERVED)
            entry.waiting = None
            entry.assignment, entry.confirmed = room.assignment, not _needs_confirming(entry)
            if not (entry.confirmed or entry.offered & self._ledger.nodes[booking.node].bit):
                self._states.actions.append(Touch(entry.pod, booking.node))

    def _await_departures(self, workload: str, rooms: Rooms, now: float, *, evicting: bool) -> None:
        ledger, states = self._ledger, self._states
        awaited = sorted({uid for room, _ in rooms.values() for uid in room.awaits})
        names = sorted(ledger.bookings[uid].pod.key for uid in awaited if uid in ledger.bookings)
        more = f" and {len(names) - _PODS_NAMED} more" if len(names) > _PODS_NAMED else ""
        whom = ", ".join(names[:_PODS_NAMED]) + more
        cause: Cause = "preemption" if evicting else "starvation"
        candidates = filter(None, (states.entries[uid].candidate for uid in rooms))
        # Only a higher priority takes a preemptor's room, but any pod ahead that of a starving one.
        rank = None if evicting else min(candidate.rank for candidate in candidates)
        departure_seconds = self._departure_seconds(awaited)
        for uid, (room, booking) in rooms.items():
            entry = states.entries[uid]
            if evicting:
                seconds = departure_seconds
                waiting = Waiting(
                    "preempting", f"will run on {booking.node} once these have ended: {whom}"
                )
                states.tell(entry, waiting, booking.node, now + _TELL_PREEMPTOR_SECONDS)
            else:
                seconds = self._starvation.reservation_seconds(uid)
            self._reserve(uid, workload, booking, cause, now + seconds, room.awaits, rank)
        victims = [uid for room, _ in rooms.values() for uid in room.victims if uid in states.pods]
        if evicting and victims:
            for uid in victims:
                ledger.set_fate(uid, "evicted")
            first = next(iter(rooms.values()))[1].pod
            name = first.key if workload in rooms else f"the gang {workload}"
            message = f"Preempted by {name}, whose priority is {first.priority}."
            pods = tuple(states.pods[uid] for uid in victims)
            states.actions.append(Evict(workload, pods, "Preempted", message))

    def _departure_seconds(self, uids: Iterable[str]) -> float:
        bookings = filter(None, map(self._ledger.bookings.get, uids))
        grace_seconds = max((booking.pod.grace_seconds for booking in bookings), default=0)
        return min(grace_seconds, _LONGEST_GRACE_SECONDS) + OVERDUE_SECONDS

    def _reserve(
        self,
        uid: str,
        workload: str,
        booking: Booking,
        cause: Cause,
        until: float,
        awaits: Iterable[str] = (),
        rank: Rank | None = None,
    ) -> None:
        pod = booking.pod
        if uid in self._ledger.bookings:  # It has its node, and lacks only cards.
            cards_only = replace(pod, demand={}, labels={}, rules=NO_RULES, volumes=NO_VOLUMES)
            booking = replace(booking, pod=cards_only)
        reservation = Reservation(
            booking=booking,
            workload=workload,
            cause=cause,
            rank=rank or first_of_priority(pod.priority),
            until=until,
            awaits=frozenset(awaits),
        )
        self._ledger.reserve(uid, reservation, quietly=True)


def _needs_confirming(entry: Entry) -> bool:
    return entry.pod.spec.scheduler_name == EXTENDED and not entry.pod.spec.node_name
