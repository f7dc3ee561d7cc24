"""The state of each pod, and the writes and reports that go with a change of it.

The pods are the truth, and the ledger follows them. A decision is booked ahead of its write, and
that booking gives way to whatever the pod's next version says.
"""

import math
from collections import OrderedDict
from enum import Enum, auto
from itertools import count, islice

from gpubus.kube.objects import Pod
from gpubus.pods.assignment import Assignment
from gpubus.pods.hami import assignment_annotations
from gpubus_allocator.ledger.entries import Booking, Candidate
from gpubus_allocator.ledger.ledger import Ledger
from gpubus_allocator.placement.wait_reasons import Waiting
from gpubus_allocator.scheduling import outcomes
from gpubus_allocator.scheduling.actions import Action, Assign, Report
from gpubus_allocator.scheduling.pod_table import PodTable
from gpubus_allocator.scheduling.queue import WaitQueue


class PodState(Enum):
    NEW = auto()  # not read yet; a standby reads none
    IGNORED = auto()  # gated, being deleted, another scheduler's, or beyond our help
    REFUSED = auto()  # only a change to the pod will help
    GATHERING = auto()  # its gang cannot be tried yet
    QUEUED = auto()  # waits for room, which may be reserved for it while other pods leave
    BACKOFF = auto()  # its write was refused, or kube-scheduler did not take it up
    RESERVED = auto()  # has free room, and waits for kube-scheduler to confirm it or its gang
    WRITING = auto()  # until its next version shows whether the write has landed
    BOUND = auto()  # has all that it needs, and so no `Entry`


class Entry:
    """A pod that is not settled yet."""

    __slots__ = (
        "arrival", "assignment", "candidate", "confirmed", "declined", "failures",
        "nominated_node", "offered", "pod", "state", "touched", "waiting", "written",
    )  # fmt: skip

    def __init__(self, pod: Pod, arrival: int) -> None:
        self.pod = pod
        self.arrival = arrival  # orders pods that were created in the same second
        self.state = PodState.NEW
        self.candidate: Candidate | None = None
        self.waiting: Waiting | None = None  # what it was last told
        self.nominated_node = ""  # likewise
        self.failures = 0
        self.assignment: Assignment | None = None  # that is reserved, or being written
        self.written: Assign | None = None
        # For a pod of kube-scheduler's:
        self.offered = 0  # the nodes of its call that awaits our answer
        self.declined = 0  # nodes that it has ruled out, by rules that we do not know
        self.confirmed = False  # it accepts the reserved node
        self.touched = False  # a new version is on its way, so a write now would fail

    @property
    def uid(self) -> str:
        return self.pod.metadata.uid

    @property
    def waits_for(self) -> Waiting | None:
        return None if self.state is PodState.WRITING else self.waiting


class PodStates:
    """Every pod that has not finished. `actions` collects what must be done outside."""

    def __init__(self, ledger: Ledger, queue: WaitQueue) -> None:
        self.pods = PodTable()
        self.entries: dict[str, Entry] = {}
        self.unread: OrderedDict[str, Entry] = OrderedDict()  # changed since the scheduler looked
        self.actions: list[Action] = []
        self.writes_in_flight = 0
        self.unsettled = 0  # how many are `WRITING`
        self._ledger = ledger
        self._queue = queue
        self._arrivals = count()
        self._due_at: dict[str, float] = {}
        self._untold: OrderedDict[str, Entry] = OrderedDict()
        self._tell_at: dict[str, float] = {}

    def state(self, uid: str) -> PodState | None:
        entry = self.entries.get(uid)
        return entry.state if entry else PodState.BOUND if uid in self.pods else None

    def waiting(self) -> list[tuple[Pod, Waiting]]:
        """The oldest first. Safe to call from another thread."""
        return [(one.pod, why) for one in list(self.entries.values()) if (why := one.waits_for)]

    def note(self, pod: Pod) -> Entry:
        """Takes this version of a pod that needs a look."""
        uid = pod.metadata.uid
        entry = self.entries.get(uid)
        if entry is None:
            entry = self.entries[uid] = Entry(pod, next(self._arrivals))
        entry.touched &= entry.pod.metadata.resource_version == pod.metadata.resource_version
        entry.pod, self.unread[uid] = pod, entry
        return entry

    def move(self, entry: Entry, state: PodState, due_at: float = math.inf) -> None:
        """`due` yields the entry once that time has come."""
        uid = entry.uid
        if entry.state is PodState.QUEUED and state is not PodState.QUEUED:
            self._queue.discard(uid)
        self.unsettled += (state is PodState.WRITING) - (entry.state is PodState.WRITING)
        entry.state = state
        if due_at < math.inf:
            self._due_at[uid] = due_at
        else:
            self._due_at.pop(uid, None)
        if state is PodState.BOUND:
            for table in (self.entries, self.unread, self._untold, self._tell_at):
                table.pop(uid, None)

    def start_over(self, entry: Entry) -> None:
        self.move(entry, PodState.NEW)
        self.unread[entry.uid] = entry

    def due(self, now: float) -> list[Entry]:
        uids = [uid for uid, due_at in self._due_at.items() if due_at <= now]
        for uid in uids:
            del self._due_at[uid]
        for uid in [uid for uid, tell_at in self._tell_at.items() if tell_at <= now]:
            del self._tell_at[uid]
            self._untold[uid] = self.entries[uid]
        return [self.entries[uid] for uid in uids]

    def write(self, entry: Entry, assignment: Assignment, booking: Booking) -> None:
        pod, ledger = entry.pod, self._ledger
        ledger.book(entry.uid, booking)
        self.move(entry, PodState.WRITING)
        annotations = assignment_annotations(pod, assignment, ledger.names)
        entry.assignment, entry.written = assignment, Assign(pod, assignment.node, annotations)
        self.actions.append(entry.written)
        self.writes_in_flight += 1

    def tell(
        self, entry: Entry, waiting: Waiting, nominated_node: str = "", not_before: float = 0.0
    ) -> None:
        """A later report replaces one that `not_before` has delayed, which saves a write."""
        if (entry.waiting, entry.nominated_node) == (waiting, nominated_node):
            return
        entry.waiting, entry.nominated_node = waiting, nominated_node
        if not_before:
            self._tell_at.setdefault(entry.uid, not_before)
        else:
            self._untold[entry.uid] = entry

    def report_waiting(self, most: int) -> bool:
        """Returns whether any report was due."""
        uids = list(islice(self._untold, most))
        for uid in uids:
            entry = self._untold.pop(uid)
            waiting = entry.waiting
            if waiting and entry.state not in (PodState.WRITING, PodState.RESERVED):
                pending = outcomes.not_placed(entry.pod, "pending", waiting.reason, waiting.message)
                self.actions.append(Report(entry.pod, pending, entry.nominated_node))
            else:
                entry.waiting = None
        return bool(uids)
