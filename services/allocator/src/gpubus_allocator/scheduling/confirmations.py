"""kube-scheduler's part in placing a pod whose rules the core does not all know.

The core chooses a node in the pod's turn and reserves it. kube-scheduler then confirms that node
or rules it out, in which case the core chooses again among those that it has offered.
"""

from contextlib import suppress

from msgspec.structs import replace

from gpubus_allocator.ledger.entries import ALL_NODES
from gpubus_allocator.placement.budget import Budget, UnfinishedError
from gpubus_allocator.placement.node_filters import passing
from gpubus_allocator.placement.wait_reasons import Waiting
from gpubus_allocator.scheduling.pod_states import Entry, PodState
from gpubus_allocator.scheduling.reservations import CONFIRMATION_SECONDS
from gpubus_allocator.scheduling.scheduler import Scheduler

_PROVISIONING_SECONDS = 600.0  # how long kube-scheduler waits for new volumes, before it binds
_FIRST_DOUBT_SECONDS = 5.0  # It may only have been behind, so its no is questioned now and then.
_MOST_DOUBLINGS = 6

_ELSEWHERE = Waiting("kube_scheduler", "its room is reserved on another node")


class Confirmations:
    """A call is an `offer`, then `answer` after each step until there is one, and then `end`."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._ledger, self._states = scheduler.ledger, scheduler.states
        self._reservations = scheduler.reservations

    def is_ready_for(self, entry: Entry) -> bool:
        return (
            entry.uid not in self._states.unread and not self._scheduler.attempts.gang_in_progress
        )

    def offer(self, entry: Entry, nodes: int, now: float) -> None:
        ledger, states, candidate = self._ledger, self._states, entry.candidate
        entry.offered, self._reservations.kube_scheduler_called_at = nodes, now
        reservation = ledger.reservations.get(entry.uid)
        if candidate is None or entry.state in (PodState.REFUSED, PodState.IGNORED):
            return
        is_own = reservation is not None and reservation.cause != "replacement"
        if reservation and is_own and nodes & ledger.node_index.named(reservation.booking.node):
            if entry.state is PodState.RESERVED and not ledger.is_in_service(reservation.booking):
                self._reservations.drop(reservation.workload)
            return
        if entry.state is PodState.BACKOFF:
            states.start_over(entry)
        # It tries a nominated node alone first, which says nothing of the others.
        if nodes == ledger.node_index.named(entry.pod.status.nominated_node_name) and nodes:
            return
        declined = 0
        with ledger.what_if(), suppress(UnfinishedError):
            ledger.reserve(entry.uid, None)
            declined = passing(ledger, replace(candidate, among=ALL_NODES), Budget()) & ~nodes
        if reservation and entry.state is PodState.RESERVED:
            declined |= ledger.node_index.named(reservation.booking.node)
            self._reservations.drop(reservation.workload)
        if declined != entry.declined:
            entry.declined = declined
            states.start_over(entry)

    def answer(self, entry: Entry, now: float) -> str | Waiting | None:
        """The node, why there is none, or None while the core has yet to decide."""
        scheduler, uid = self._scheduler, entry.uid
        gang = scheduler.gangs.of(uid)
        if not self.is_ready_for(entry) or gang in scheduler.gangs.changed:
            return None
        if entry.state is PodState.RESERVED:
            reservation = self._ledger.reservations[uid]
            node = reservation.booking.node
            if not entry.offered & self._ledger.node_index.named(node):
                return _ELSEWHERE
            entry.confirmed = True
            claims, volumes = reservation.booking.pod.volumes.claims, self._ledger.volumes
            if not all(map(volumes.bound_volume, claims)):
                self._reservations.extend(uid, now + _PROVISIONING_SECONDS)
            elif reservation.until < now + CONFIRMATION_SECONDS / 2:
                self._reservations.extend(uid, now + CONFIRMATION_SECONDS)
            return node
        if entry.state is PodState.QUEUED:
            waiting = scheduler.queue.classes.get(uid) or scheduler.queue.of_workload(gang or "")
            if waiting is None or waiting.ready or not entry.waiting:
                return None
            if entry.declined:
                entry.failures += 1
                seconds = _FIRST_DOUBT_SECONDS * 2 ** min(entry.failures - 1, _MOST_DOUBLINGS)
                self._states.move(entry, PodState.QUEUED, now + seconds)
        return entry.waiting or Waiting("queued", "not decided yet")

    def end(self, entry: Entry) -> None:
        entry.offered = 0

    def bind(self, entry: Entry) -> bool:
        """Writes a reserved pod, and the direct members of its gang. False while it has to wait."""
        ledger = self._ledger
        members = self._reservations.awaiting_confirmation(ledger.reservations[entry.uid].workload)
        if entry.touched or not all(member.confirmed for member in members):
            return False
        for member in members:
            if member is entry or member.pod.spec.scheduler_name != entry.pod.spec.scheduler_name:
                assert member.assignment
                booking = ledger.reservations[member.uid].booking
                self._states.write(member, member.assignment, booking)
        if gang := self._scheduler.gangs.of(entry.uid):
            self._scheduler.gangs.changed.add(gang)
        return True
