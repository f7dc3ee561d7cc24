"""Writes of assignments, from when they are sent until their outcome is certain.

A write names the pod's version. Once another version has been seen, it has either landed or never
can; until then it is unsettled, and its booking stands.
"""

from enum import Enum, auto

from gpubus_allocator.admission.routing import DIRECT, EXTENDED
from gpubus_allocator.ledger.bound_pods import read_bound_devices
from gpubus_allocator.ledger.entries import make_booking
from gpubus_allocator.ledger.ledger import Ledger
from gpubus_allocator.placement.wait_reasons import Waiting
from gpubus_allocator.scheduling.actions import Assign, Touch
from gpubus_allocator.scheduling.gangs import Gangs
from gpubus_allocator.scheduling.pod_states import Entry, PodState, PodStates
from gpubus_allocator.scheduling.reservations import Reservations

MAX_IN_FLIGHT = 32
THROTTLED_SECONDS = 1.0
_FIRST_BACKOFF_SECONDS = 0.1
_MAX_BACKOFF_SECONDS = 10.0


class Failure(Enum):
    UNKNOWN = auto()  # it may have been applied or may yet be, or the pod has changed
    REFUSED = auto()  # certainly not applied
    THROTTLED = auto()  # likewise, but through no fault of the pod's
    WITHDRAWN = auto()  # never sent


def backoff_seconds(failures: int) -> float:
    return min(_MAX_BACKOFF_SECONDS, _FIRST_BACKOFF_SECONDS * 2.0 ** min(failures, 10))


def is_still_needed(touch: Touch, entry: Entry) -> bool:
    if touch.nominated_node:
        waiting = entry.state is PodState.RESERVED and not entry.confirmed
        return (
            waiting
            and entry.assignment is not None
            and entry.assignment.node == touch.nominated_node
        )
    return entry.state is PodState.WRITING and entry.pod is touch.pod


class Writes:
    """No write is ever sent again: by then its card may have failed, so the pod is decided anew."""

    def __init__(
        self, ledger: Ledger, states: PodStates, reservations: Reservations, gangs: Gangs
    ) -> None:
        self.throttled_until = 0.0
        self._ledger, self._states = ledger, states
        self._reservations, self._gangs = reservations, gangs

    @property
    def backed_up(self) -> bool:
        return self._states.writes_in_flight >= MAX_IN_FLIGHT

    def may_begin(self, now: float) -> bool:
        if self.throttled_until <= now:
            self.throttled_until = 0.0
        return not (self.throttled_until or self.backed_up)

    def is_sound(self, write: Assign) -> bool:
        """Whether a write that had to wait its turn still names cards that are in service."""
        booking = self._ledger.bookings.get(write.pod.metadata.uid)
        if booking is None or self._awaiting(write) is None:
            return False
        if write.pod.spec.node_name:  # It can go nowhere else.
            return True
        return self._ledger.is_in_service(booking)

    def done(self) -> None:
        self._states.writes_in_flight -= 1

    def failed(self, write: Assign, failure: Failure, cause: str, now: float) -> None:
        entry, states = self._awaiting(write), self._states
        if entry is None:
            return
        if failure is Failure.UNKNOWN:
            entry.failures += 1
            states.actions.append(Touch(write.pod, delay_seconds=backoff_seconds(entry.failures)))
            return
        self.undo(entry, now)
        states.start_over(entry)
        if failure is Failure.THROTTLED:
            self.throttled_until = now + THROTTLED_SECONDS
        elif failure is Failure.REFUSED:
            entry.failures += 1
            states.move(entry, PodState.BACKOFF, now + backoff_seconds(entry.failures))
            states.tell(entry, Waiting("write_refused", f"its assignment was refused: {cause}"))

    def undo(self, entry: Entry, now: float) -> None:
        """Takes back the booking of a write that has not landed. A gang keeps the room."""
        ledger, pod, uid = self._ledger, entry.pod, entry.uid
        entry.written = entry.assignment = None
        booking = ledger.release(uid)
        if pod.spec.node_name:
            devices = read_bound_devices(pod, ledger.nodes.get(pod.spec.node_name), ledger.names)
            ledger.book(uid, make_booking(pod, pod.spec.node_name, devices.devices, ledger.names))
        elif booking and (gang := self._gangs.of(uid)):
            self._reservations.keep_after_refusal(uid, booking, gang, now)

    def fence(self) -> int:
        """Settles whatever an earlier leader may have sent. Returns the number of pods."""
        states, fenced = self._states, 0
        for entry in states.entries.values():
            if entry.pod.spec.node_name or entry.pod.spec.scheduler_name in (DIRECT, EXTENDED):
                states.move(entry, PodState.WRITING)
                states.actions.append(Touch(entry.pod))
                fenced += 1
        return fenced

    def _awaiting(self, write: Assign) -> Entry | None:
        entry = self._states.entries.get(write.pod.metadata.uid)
        return (
            entry if entry and entry.state is PodState.WRITING and entry.written is write else None
        )
