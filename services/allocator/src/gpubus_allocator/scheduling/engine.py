"""Reserve, write, release: the one path by which any entrance's pod gets its devices.

The pods are the truth, and the ledger follows them. Only a reservation is booked ahead of them,
and it gives way to whatever the pod's next version says.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from itertools import count
from typing import NoReturn

import structlog

from gpubus.kube.objects import Pod
from gpubus.pods.assignment import Assignment
from gpubus.pods.hami import assignment_annotations
from gpubus.pods.requests import NOTHING
from gpubus.pods.resource_names import RefusedError
from gpubus.protocol.inventory import Inventory
from gpubus_allocator.admission.routing import DIRECT, EXTENDED, unchecked_rule
from gpubus_allocator.admission.rules import read_supported
from gpubus_allocator.ledger.bound_pods import BoundDevices, read_bound_devices
from gpubus_allocator.ledger.entries import Candidate, make_booking, make_candidate
from gpubus_allocator.ledger.ledger import Ledger, Nominee
from gpubus_allocator.metrics import DECISION_SECONDS, observe_placement
from gpubus_allocator.placement.place import Policies, decide
from gpubus_allocator.placement.wait_reasons import SEARCH_LIMIT, Waiting
from gpubus_allocator.scheduling import outcomes
from gpubus_allocator.scheduling.pod_table import PodTable
from gpubus_allocator.scheduling.queue import Group, WaitQueue
from gpubus_allocator.scheduling.starvation import Starvation
from gpubus_allocator.scheduling.writes import MAX_IN_FLIGHT, PodStore, Writes

log = structlog.get_logger()

RESERVATION_SECONDS = 10.0
# Longer than kubelet takes to show on the Node that a plugin has gone.
REJECTION_PAUSE_SECONDS = 15.0
_SEARCH_AGAIN_SECONDS = 30.0
_RECENT_WRITES = 256
_REVIEW_SECONDS = 0.25
_SLICE_SECONDS = 0.002


class Engine:
    def __init__(
        self, ledger: Ledger, store: PodStore, policies: Policies, starvation_seconds: float
    ) -> None:
        self.ledger = ledger
        self.policies = policies
        self.pods = PodTable()
        self.waiting: dict[str, Waiting] = {}  # what each pod was last told
        self.queue = WaitQueue(ledger)
        self.writes = Writes(store, self._write_refused, self.wake)
        self.recent: deque[tuple[float, Pod]] = deque(maxlen=_RECENT_WRITES)  # and when written
        self.observers: list[Callable[[Pod], None]] = []
        self.in_sync: Callable[[], bool] = lambda: True
        self.deciding = False
        self.keeping_up = asyncio.Event()  # no pod is ready and undecided
        self._store = store
        self._starvation = Starvation(ledger, self.queue, starvation_seconds)
        self._tentative: dict[str, float] = {}  # when each reservation without a write expires
        self._paused: dict[str, float] = {}  # by node
        self._deferred: dict[str, float] = {}  # when to look at a pod again
        self._tickets = count()
        self._arrivals: dict[str, int] = {}  # orders pods that were created in the same second
        self._work = asyncio.Event()

    def observe(self, pod: Pod) -> None:
        if pod.finished:
            self._note_rejection(pod)
            self.forget(pod.metadata.uid)
            return
        self.pods[pod.metadata.uid] = pod
        self._reconcile(pod, settles_write=self.writes.settle(pod))
        for observer in self.observers:
            observer(pod)

    def forget(self, uid: str) -> None:
        pod = self.pods.pop(uid, None)
        if pod is None:
            return
        booking = self.ledger.release(uid)
        if booking:
            self._starvation.turned_over |= self.ledger.node_index.named(booking.node)
        told = self.waiting.pop(uid, None)
        if self.deciding and (told or (booking and booking.claims)):
            released = outcomes.not_placed(pod, "released", "released", "the pod has ended")
            self._store.report(pod, released)
        self.ledger.set_nominee(uid, None)
        self.writes.forget(uid)
        self._dequeue(uid)
        for table in (self._tentative, self._deferred, self._arrivals):
            table.pop(uid, None)
        self.wake()

    def set_inventory(self, inventory: Inventory) -> None:
        if self.ledger.set_inventory(inventory):
            for uid in list(self.ledger.nodes[inventory.node].bookings):
                self._reconcile(self.pods[uid])
            self.wake()

    def wake(self) -> None:
        """To be called after changing the ledger directly."""
        self._work.set()

    def candidate(self, pod: Pod) -> Candidate:
        """Raises `RefusedError`."""
        arrival = self._arrivals.setdefault(pod.metadata.uid, next(self._tickets))
        return make_candidate(pod, read_supported(pod, self.ledger.names), arrival)

    def decide(self, candidate: Candidate) -> Assignment | Waiting:
        began = time.perf_counter()
        outcome = decide(self.ledger, candidate, self.policies)
        DECISION_SECONDS.observe(time.perf_counter() - began)
        return outcome

    def reserve_tentatively(self, pod: Pod, record: Assignment) -> None:
        self._reserve(pod, record)
        self._tentative[record.uid] = time.monotonic() + RESERVATION_SECONDS

    def drop_tentative(self, uid: str) -> None:
        if self._tentative.pop(uid, None):
            self.ledger.release(uid)
            self.wake()

    def commit(self, pod: Pod, record: Assignment) -> "asyncio.Task[str | None]":
        """Books the record now and writes it. The task gives the error, if the write fails."""
        self._tentative.pop(record.uid, None)
        self._reserve(pod, record)
        self._dequeue(record.uid)
        self.recent.append((time.monotonic(), pod))
        annotations = assignment_annotations(pod, record, self.ledger.names)
        return self.writes.send(pod, record.node, annotations)

    def find(self, key: str) -> Pod | None:
        """By namespace/name."""
        booked = (self.pods[uid] for uid, one in self.ledger.bookings.items() if one.pod == key)
        waiting = (pod for pod in self.pods.unbound.values() if pod.key == key)
        return next(booked, None) or next(waiting, None)

    def unassigned(self) -> list[Pod]:
        """Every pod to which an allocator might be writing."""
        ours = (DIRECT, EXTENDED)
        unbound = [uid for uid, pod in self.pods.unbound.items() if pod.spec.scheduler_name in ours]
        return [self.pods[uid] for uid in {*unbound, *self._deferred, *self.queue.groups}]

    def park(self, candidate: Candidate, waiting: Waiting) -> None:
        if waiting is SEARCH_LIMIT:
            # Too dear to repeat at every change.
            self._defer(self.pods[candidate.uid], waiting, _SEARCH_AGAIN_SECONDS)
            return
        self.queue.add(candidate)
        group = self.queue.park(candidate)
        is_news = group.explain(waiting, time.monotonic(), len(self.queue.groups))
        for uid in group.members if is_news else [candidate.uid]:
            self._tell_as_group(uid, group)
        if group.waiting != waiting:
            self.queue.mark_outdated(group)

    async def run(self) -> NoReturn:
        """Call once every pod has been observed."""
        self.deciding = True
        self.ledger.openings.anywhere = True
        reviewed_at = 0.0
        try:
            while True:
                now = time.monotonic()
                if now >= reviewed_at + _REVIEW_SECONDS and self.in_sync():
                    self._review(reviewed_at := now)
                self._starvation.protect(now)
                self._work.clear()
                if self._decide_until(now + _SLICE_SECONDS):
                    await asyncio.sleep(0)
                    continue
                timer = asyncio.get_running_loop().call_later(_REVIEW_SECONDS, self.wake)
                await self._work.wait()
                timer.cancel()
        finally:
            self.deciding = False

    def _decide_until(self, deadline: float) -> bool:
        """Whether more is ready to be decided."""
        while self.writes.in_flight < MAX_IN_FLIGHT and (candidate := self.queue.first()):
            if not self.in_sync():
                break
            pod = self.pods[candidate.uid]
            outcome = self.decide(candidate)
            if isinstance(outcome, Waiting):
                self.park(candidate, outcome)
            elif candidate.offered is None:
                self.commit(pod, outcome)
            else:
                self._send_back(pod)
            if time.monotonic() > deadline:
                self.keeping_up.clear()
                return True
        if self.writes.in_flight < MAX_IN_FLIGHT:
            self.keeping_up.set()
        else:
            self.keeping_up.clear()
        return False

    def _send_back(self, pod: Pod) -> None:
        """kube-scheduler cannot see our ledger change, but it retries a pod that does."""
        uid = pod.metadata.uid
        self.queue.discard(uid)
        self.writes.nudge(
            pod, lambda: self.pods.get(uid) is pod and uid not in self.ledger.bookings
        )

    def _reconcile(self, pod: Pod, *, settles_write: bool = False) -> None:
        uid = pod.metadata.uid
        if uid in self.writes and not pod.spec.node_name:
            return
        self.wake()
        if pod.spec.node_name:
            self._reconcile_bound(pod, settles_write=settles_write)
            return
        if uid not in self._tentative:
            self.ledger.release(uid)
        self.ledger.set_nominee(uid, self._nominee(pod) if pod.status.nominated_node_name else None)
        if pod.metadata.deletion_timestamp or pod.spec.scheduling_gates:
            self._dequeue(uid)
        elif pod.spec.scheduler_name == DIRECT:
            self._enqueue(pod)

    def _reconcile_bound(self, pod: Pod, *, settles_write: bool) -> None:
        ledger, uid, node = self.ledger, pod.metadata.uid, pod.spec.node_name
        bound = read_bound_devices(pod, ledger.nodes.get(node), ledger.names)
        if uid in self.writes and not bound.assignment:
            return
        self._tentative.pop(uid, None)
        ledger.set_nominee(uid, None)
        ledger.book(uid, make_booking(pod, node, bound.assignment, ledger.names, bound.unreadable))
        inventory = ledger.nodes[node].inventory
        managed = inventory is not None and inventory.delivery.mode != "dra"
        if bound.needs_devices and managed and not pod.metadata.deletion_timestamp:
            self._enqueue(pod)
            return
        self._dequeue(uid)
        if bound.moved or (bound.unreadable and managed):
            self._attend(pod, bound)
            return
        self.waiting.pop(uid, None)
        self._arrivals.pop(uid, None)
        if settles_write and self.deciding:
            self.writes.forget(uid)
            annotations = pod.metadata.annotations
            observe_placement(pod)
            self._store.report(pod, outcomes.placed(pod, node, bound.assignment, annotations))

    def _attend(self, pod: Pod, bound: BoundDevices) -> None:
        uid, node = pod.metadata.uid, pod.spec.node_name
        if self._is_deferred(uid) or uid in self.writes:
            return
        if bound.moved:
            log.info("moving a pod to a replacement card", pod=pod.key, node=node)
            self.commit(pod, bound.moved)
            return
        message = f"blocks the cards of {node} until it ends: {bound.unreadable}"
        if self._is_news(uid, Waiting("unreadable_pod", message)):
            log.warning("pod blocks its node", pod=pod.key, node=node, cause=bound.unreadable)
            self._store.warn(pod, "UnreadableAssignment", message)

    def _enqueue(self, pod: Pod) -> None:
        uid = pod.metadata.uid
        if self._is_deferred(uid):
            return
        try:
            candidate = self.candidate(pod)
        except RefusedError as refusal:
            self._dequeue(uid)
            self._tell(pod, Waiting(refusal.reason, str(refusal)))
            return
        if self.ledger.in_cluster and not pod.spec.node_name and (feature := unchecked_rule(pod)):
            self._dequeue(uid)
            advice = f"uses {feature}, so it needs schedulerName: {EXTENDED}"
            self._tell(pod, Waiting("needs_kube_scheduler", advice))
        elif (group := self.queue.add(candidate)).position is not None:
            self._tell_as_group(uid, group)

    def _is_deferred(self, uid: str) -> bool:
        """Until we decide, pods that need a decision are only noted."""
        if not self.deciding:
            self._deferred[uid] = 0.0
        return uid in self._deferred

    def _dequeue(self, uid: str) -> None:
        if self._deferred.get(uid) == 0:
            del self._deferred[uid]
        self.queue.discard(uid)
        self._starvation.served(uid)

    def _nominee(self, pod: Pod) -> Nominee:
        try:
            request = read_supported(pod, self.ledger.names)
        except RefusedError:
            request = NOTHING
        return Nominee(make_candidate(pod, request), pod.spec.affinity.pod_anti_affinity.required)

    def _reserve(self, pod: Pod, record: Assignment) -> None:
        booking = make_booking(pod, record.node, record.containers, self.ledger.names)
        self.ledger.book(record.uid, booking)

    def _write_refused(self, pod: Pod, cause: str) -> None:
        refused = Waiting("write_refused", f"its assignment was refused: {cause}")
        self._defer(pod, refused, self.writes.backoff_seconds(pod.metadata.uid))

    def _defer(self, pod: Pod, waiting: Waiting, seconds: float) -> None:
        self._deferred[pod.metadata.uid] = time.monotonic() + seconds
        self.queue.discard(pod.metadata.uid)
        self._reconcile(pod)
        self._tell(pod, waiting)

    def _note_rejection(self, pod: Pod) -> None:
        booking = self.ledger.bookings.get(pod.metadata.uid)
        if booking and booking.claims and pod.status.reason == "UnexpectedAdmissionError":
            log.warning("kubelet rejected a pod; pausing its node", pod=pod.key, node=booking.node)
            self._paused[booking.node] = time.monotonic() + REJECTION_PAUSE_SECONDS
            self.ledger.set_paused(booking.node, True)

    def _review(self, now: float) -> None:
        for uid in _due(self._tentative, now):
            self.drop_tentative(uid)
        for node in _due(self._paused, now):
            del self._paused[node]
            self.ledger.set_paused(node, False)
        for uid in _due(self._deferred, now):
            del self._deferred[uid]
            self._reconcile(self.pods[uid])
        self._starvation.expire(now)
        self.queue.refresh()

    def _tell_as_group(self, uid: str, group: Group) -> None:
        self._starvation.waiting(uid, time.monotonic())
        if group.waiting:
            self._tell(self.pods[uid], group.waiting)

    def _tell(self, pod: Pod, waiting: Waiting) -> None:
        if self._is_news(pod.metadata.uid, waiting):
            pending = outcomes.not_placed(pod, "pending", waiting.reason, waiting.message)
            self._store.report(pod, pending)

    def _is_news(self, uid: str, waiting: Waiting) -> bool:
        before, self.waiting[uid] = self.waiting.get(uid), waiting
        return before != waiting


def _due(deadlines: dict[str, float], now: float) -> list[str]:
    return [key for key, deadline in deadlines.items() if deadline <= now]
