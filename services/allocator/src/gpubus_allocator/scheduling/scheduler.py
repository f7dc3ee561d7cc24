"""The scheduling core: pods and events go in, and `Action`s come out. No I/O, and no clock."""

import math
from enum import Enum, auto

from msgspec.structs import replace

from gpubus.kube.objects import Pod
from gpubus.pods.assignment import DEVICES_ANNOTATION
from gpubus.pods.requests import NOTHING
from gpubus.pods.resource_names import RefusedError
from gpubus.protocol.inventory import Inventory
from gpubus_allocator.admission.refusals import read_supported
from gpubus_allocator.admission.routing import DIRECT, EXTENDED, unchecked_rule
from gpubus_allocator.ledger.bound_pods import BoundDevices, read_bound_devices
from gpubus_allocator.ledger.entries import Candidate, make_booking, make_candidate, pod_facts
from gpubus_allocator.ledger.gangs import Declaration, DeclarationKey
from gpubus_allocator.ledger.ledger import Ledger
from gpubus_allocator.placement.place import Policies
from gpubus_allocator.placement.topology import confined
from gpubus_allocator.placement.wait_reasons import Waiting
from gpubus_allocator.scheduling import outcomes
from gpubus_allocator.scheduling.actions import Report, Warn
from gpubus_allocator.scheduling.attempts import Attempts
from gpubus_allocator.scheduling.gangs import Gangs
from gpubus_allocator.scheduling.pod_states import Entry, PodState, PodStates
from gpubus_allocator.scheduling.queue import WaitQueue
from gpubus_allocator.scheduling.reservations import Reservations
from gpubus_allocator.scheduling.starvation import Starvation
from gpubus_allocator.scheduling.writes import Writes

# Longer than kubelet takes to show on the Node that a plugin has gone.
REJECTION_PAUSE_SECONDS = 15.0
REVIEW_SECONDS = 0.25
_INDEX_PAUSE_SECONDS = 0.01
_NODES_PER_STEP = 20
_VICTIM_NODES_PER_STEP = 8
_REPORTS_PER_STEP = 20


class Step(Enum):
    DECIDED = auto()  # a workload was tried
    BUSY = auto()  # other work was done, and there may be more
    IDLE = auto()  # nothing is left to do until `due_at`, or until something happens


class Scheduler:
    """Follows the pods on every replica. The leader's every `step` is one short piece of work."""

    def __init__(self, ledger: Ledger, policies: Policies, starvation_seconds: float) -> None:
        self.ledger = ledger
        self.policies = policies
        self.leading = False
        self.queue = queue = WaitQueue(ledger)
        self.states = states = PodStates(ledger, queue)
        self.gangs = Gangs(ledger, states, queue)
        self._starvation = starvation = Starvation(ledger, queue, starvation_seconds)
        self.reservations = reservations = Reservations(ledger, states, starvation, policies)
        self.attempts = Attempts(
            ledger, states, queue, self.gangs, reservations, starvation, policies
        )
        self.writes = Writes(ledger, states, reservations, self.gangs)
        self._paused_until: dict[str, float] = {}  # by node
        self._review_at = self._index_at = -math.inf

    def lead(self) -> None:
        """Call once every pod has been observed."""
        self.leading = True

    def stand_by(self) -> None:
        """Reservations and reasons are the leader's. Writes stay booked until they settle."""
        self.leading, ledger = False, self.ledger
        self.attempts.abandon_gang()
        for uid in list(ledger.reservations):
            ledger.reserve(uid, None)
        for uid in list(ledger.fates):
            ledger.set_fate(uid, None)
        for entry in self.states.entries.values():
            entry.waiting = entry.candidate = None
            if entry.state is not PodState.WRITING:
                self.states.start_over(entry)

    def stall(self, cause: str) -> None:
        """While there is a cause, no card is given out."""
        waiting = (
            Waiting("cards_unknown", f"no card is given out for now. {cause}") if cause else None
        )
        if waiting != self.attempts.stalled:
            self.attempts.abandon_gang()
            self.attempts.stalled, self.ledger.openings.anywhere = waiting, True

    def observe(self, pod: Pod, now: float) -> None:
        uid, states = pod.metadata.uid, self.states
        entry = states.entries.get(uid)
        if pod.finished:
            self._finish(pod, now)
            return
        writing = entry is not None and entry.state is PodState.WRITING
        if (
            entry
            and writing
            and entry.pod.metadata.resource_version == pod.metadata.resource_version
        ):
            return
        states.pods[uid] = pod
        if pod.spec.node_name:
            self._observe_bound(pod, entry, now)
            return
        entry = states.note(pod)
        if writing:  # The write has not landed, and now never can.
            self.writes.undo(entry, now)
            states.start_over(entry)

    def forget(self, uid: str, now: float) -> None:
        self.gangs.note_deleted(uid)
        if pod := self.states.pods.get(uid):
            self._end(pod, now)

    def set_inventory(self, inventory: Inventory, now: float) -> None:
        if self.ledger.set_inventory(inventory):
            for uid in list(self.ledger.nodes[inventory.node].bookings):
                self.observe(self.states.pods[uid], now)

    def set_declaration(self, key: DeclarationKey, declaration: Declaration | None) -> None:
        self.ledger.set_declaration(key, declaration)
        namespace = f"{key[1]}/"
        self.gangs.changed.update(one for one in self.gangs.waiting if one.startswith(namespace))

    @property
    def due_at(self) -> float:
        index_at = self._index_at if self._may_index() else math.inf
        due_at = min(self._review_at, index_at)
        return due_at if self.writes.backed_up else min(due_at, self._attempt_at)

    def step(self, now: float) -> Step:
        """Every changed pod is read before any is placed, or a later one could go first."""
        states, attempts = self.states, self.attempts
        if attempts.gang_in_progress:
            attempts.continue_gang(now)
        elif not self.ledger.refresh_indexes(_NODES_PER_STEP):
            pass
        elif states.unread:
            self._read(states.unread.popitem(last=False)[1], now)
        elif self.gangs.changed:
            self.gangs.update(self.gangs.changed.pop(), now)
        elif now >= self._review_at:
            self._review(now)
        else:
            self._starvation.protect(now)
            reported = states.report_waiting(_REPORTS_PER_STEP)
            if self.writes.may_begin(now) and attempts.next(now):
                return Step.DECIDED
            if not reported:
                self._index_for_preemption(now)
                return Step.IDLE
        return Step.BUSY

    def candidate(self, entry: Entry) -> Candidate:
        """Raises `RefusedError`."""
        pod, ledger = entry.pod, self.ledger
        candidate = make_candidate(pod, read_supported(pod, ledger.names), entry.arrival)
        direct = ledger.in_cluster and pod.spec.scheduler_name == DIRECT and not pod.spec.node_name
        if direct and (feature := unchecked_rule(pod)):
            advice = f"uses {feature}, so it needs schedulerName: {EXTENDED}"
            raise RefusedError("needs_kube_scheduler", advice)
        candidate.among, candidate.needs_bound_claims = ~entry.declined, direct
        return candidate

    @property
    def _attempt_at(self) -> float:
        return self.writes.throttled_until or self.attempts.long_searches.due_at

    def _observe_bound(self, pod: Pod, entry: Entry | None, now: float) -> None:
        ledger, states, uid, node = self.ledger, self.states, pod.metadata.uid, pod.spec.node_name
        before = ledger.bookings.get(uid)
        if entry and _shows_only_our_write(entry, pod) and entry.assignment:
            bound = BoundDevices(entry.assignment.containers)
        else:
            bound = read_bound_devices(pod, ledger.nodes.get(node), ledger.names)
            if entry and not entry.pod.spec.node_name:
                self._withdraw(entry)
            ledger.book(uid, make_booking(pod, node, bound.devices, ledger.names, bound.unreadable))
        booking = ledger.bookings[uid]
        if gang := booking.pod.gang:
            self.gangs.leave(uid)
            self.gangs.changed.add(gang.key)
            if booking.terminating and before and not before.terminating:
                self._keep_place(pod, now)
        if self._needs_attention(pod, bound):
            entry = states.note(pod)
            if entry.state is PodState.WRITING:
                states.start_over(entry)
        elif entry:
            if entry.state is PodState.WRITING and entry.assignment and self.leading:
                placed = outcomes.placed(pod, node, bound.devices, pod.metadata.annotations)
                states.actions.append(Report(pod, placed))
            self._withdraw(entry)
            states.move(entry, PodState.BOUND)

    def _needs_attention(self, pod: Pod, bound: BoundDevices) -> bool:
        inventory = self.ledger.nodes[pod.spec.node_name].inventory
        managed = inventory is not None and inventory.delivery.mode != "dra"
        lacking = bound.needs_devices and not pod.metadata.deletion_timestamp
        return bound.moved is not None or (managed and bool(lacking or bound.unreadable))

    def _read(self, entry: Entry, now: float) -> None:
        pod, states, ledger = entry.pod, self.states, self.ledger
        spec, state = pod.spec, entry.state
        if state is PodState.WRITING or (spec.node_name and not self._lacks_devices(entry)):
            return
        unplaceable = pod.metadata.deletion_timestamp or spec.scheduling_gates
        if not spec.node_name and (unplaceable or spec.scheduler_name not in (DIRECT, EXTENDED)):
            self._withdraw(entry)
            states.move(entry, PodState.IGNORED)
            if pod.status.nominated_node_name and not unplaceable:
                self.reservations.keep_nominated(self._as_far_as_readable(pod), "nominated", now)
            return
        try:
            first_read, candidate = entry.candidate is None, self.candidate(entry)
        except RefusedError as refusal:
            self._withdraw(entry)
            states.move(entry, PodState.REFUSED)
            states.tell(entry, Waiting(refusal.reason, str(refusal)))
            return
        entry.candidate = candidate
        if first_read and pod.status.nominated_node_name and not spec.node_name:
            self.reservations.keep_nominated(candidate, "preemption", now)
        gang = None if spec.node_name else candidate.pod.gang
        if gang:
            self.gangs.join(entry, gang)
        else:
            self.gangs.leave(entry.uid)
        if state in (PodState.BACKOFF, PodState.RESERVED) or (gang and state is PodState.QUEUED):
            return
        if state is not PodState.QUEUED:
            states.move(entry, PodState.GATHERING if gang else PodState.QUEUED)
        if not gang:
            waiting = self.queue.add(
                candidate, entry.uid if entry.uid in ledger.reserved_for else None
            )
            if not waiting.ready and waiting.waiting and not entry.nominated_node:
                self._starvation.waiting(entry.uid, now)
                states.tell(entry, waiting.waiting)

    def _lacks_devices(self, entry: Entry) -> bool:
        """For a bound pod. If it does not, this sees to whatever else it needs."""
        pod, ledger, states = entry.pod, self.ledger, self.states
        node = pod.spec.node_name
        bound = read_bound_devices(pod, ledger.nodes.get(node), ledger.names)
        if bound.moved and entry.state is not PodState.BACKOFF:
            states.write(entry, bound.moved, ledger.bookings[entry.uid])
        elif bound.unreadable:
            states.move(entry, PodState.IGNORED)
            message = f"blocks the cards of {node} until it ends: {bound.unreadable}"
            if entry.waiting != (waiting := Waiting("unreadable_pod", message)):
                entry.waiting = waiting
                states.actions.append(Warn(pod, "UnreadableAssignment", message))
        return bound.needs_devices

    def _withdraw(self, entry: Entry) -> None:
        """It no longer waits, so neither it nor its gang keeps the room reserved with it."""
        uid = entry.uid
        if (gang := self.gangs.of(uid)) and gang == self.attempts.gang_in_progress:
            self.attempts.abandon_gang()
        if reservation := self.ledger.reservations.get(uid):
            self.ledger.reserve(uid, None)
            self.reservations.drop(reservation.workload)
        self.gangs.leave(uid)
        self._starvation.served(uid)

    def _finish(self, pod: Pod, now: float) -> None:
        booking = self.ledger.bookings.get(pod.metadata.uid)
        if booking and booking.uses and pod.status.reason == "UnexpectedAdmissionError":
            self._paused_until[booking.node] = now + REJECTION_PAUSE_SECONDS
            self.ledger.set_paused(booking.node, True)
        if gang := (booking.pod if booking else pod_facts(pod)).gang:
            self.gangs.note_finished(pod, gang)
        if pod.metadata.uid in self.states.pods:
            self._end(pod, now)

    def _end(self, pod: Pod, now: float) -> None:
        uid, states, ledger = pod.metadata.uid, self.states, self.ledger
        entry, booking = states.entries.get(uid), ledger.bookings.get(uid)
        if entry:
            self._withdraw(entry)
            states.move(entry, PodState.BOUND)
        if booking and booking.pod.gang:
            self.gangs.changed.add(booking.pod.gang.key)
        was_evicted = ledger.fates.get(uid) == "evicted"
        ledger.release(uid)
        del states.pods[uid]
        if booking:
            self._starvation.ended(booking)
            if booking.pod.gang and not was_evicted:
                self._keep_place(pod, now)
        if self.leading and ((entry and entry.waiting) or (booking and booking.uses)):
            why = (
                ("preempted", "it was preempted")
                if was_evicted
                else ("released", "the pod has ended")
            )
            ended = outcomes.not_placed(pod, "released", *why)
            states.actions.append(Report(pod, ended))

    def _keep_place(self, lost: Pod, now: float) -> None:
        """For the replacement of a member without which its gang is below its minimum."""
        ledger, candidate = self.ledger, self._as_far_as_readable(lost)
        gang = candidate.pod.gang
        if not (gang and self.leading) or gang.key in self.gangs.waiting:
            return
        if not ledger.staying_members(gang.key):
            self.reservations.drop(gang.key)
        elif (
            self.gangs.started(gang, lost) < (ledger.gang_minimum(gang) or 0)
            and lost.spec.scheduler_name in (DIRECT, EXTENDED)
            and lost.status.phase != "Succeeded"
            and candidate.uid not in ledger.fates
        ):
            (anywhere,) = confined(ledger, [replace(candidate, bound_to="")])
            self.reservations.keep_for_replacement(anywhere, gang.key, now)

    def _as_far_as_readable(self, pod: Pod) -> Candidate:
        try:
            return make_candidate(pod, read_supported(pod, self.ledger.names))
        except RefusedError:
            return make_candidate(pod, NOTHING)

    def _review(self, now: float) -> None:
        self._review_at = now + REVIEW_SECONDS
        for node in [node for node, until in self._paused_until.items() if until <= now]:
            del self._paused_until[node]
            self.ledger.set_paused(node, False)
        for entry in self.states.due(now):
            entry.declined = 0
            self.states.start_over(entry)
        self.reservations.review(now)
        self.gangs.review(now)
        self.attempts.long_searches.review(now)
        self.queue.refresh()

    def _may_index(self) -> bool:
        idle = self.policies.preemption and not self.states.writes_in_flight
        return idle and bool(self.ledger.victim_index.stale)

    def _index_for_preemption(self, now: float) -> None:
        """In spare time, so that an urgent pod finds it done."""
        if now >= self._index_at and self._may_index():
            self._index_at = now + _INDEX_PAUSE_SECONDS
            self.ledger.victim_index.refresh(_VICTIM_NODES_PER_STEP)


def _shows_only_our_write(entry: Entry, pod: Pod) -> bool:
    """Then its booking stands as it is, which spares reading the pod again."""
    before, written = entry.pod, entry.written
    return (
        entry.state is PodState.WRITING
        and written is not None
        and written.node == pod.spec.node_name
        and written.annotations.get(DEVICES_ANNOTATION, "")
        == pod.metadata.annotations.get(DEVICES_ANNOTATION)
        and not pod.metadata.deletion_timestamp
        and pod.metadata.labels == before.metadata.labels
        and pod.all_containers == before.all_containers
    )
