"""Keeps a stream of small pods from starving a large workload.

Once a workload has waited long, and pods leave a node that could hold it, the cards that it needs
are reserved for it while their pods end. Nobody waits for pods that a controller restarts for
ever. Others may never end either, so a reservation lapses when none of its pods has left for a
while, and those pods are not waited for again until one of them does end.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from gpubus_allocator.ledger.entries import Booking
from gpubus_allocator.ledger.ledger import Ledger
from gpubus_allocator.scheduling.queue import PodClass, WaitQueue

FIRST_RESERVATION_SECONDS = 600.0
_NODES_PER_WORKLOAD = 20
_MOST_WORKLOADS = 16
_PROTECT_SECONDS = 1.0  # a look at every waiting class costs too much for each release


@dataclass
class _Wait:
    due_at: float
    reservation_seconds: float = FIRST_RESERVATION_SECONDS
    nodes: int = 0  # where it may reserve at its next attempt


class Starvation:
    """Says which waiting pods may reserve room that is still in use, and behind whom."""

    def __init__(self, ledger: Ledger, queue: WaitQueue, patience_seconds: float) -> None:
        self._ledger = ledger
        self._queue = queue
        self._patience_seconds = patience_seconds
        self._turned_over = 0  # nodes that pods have left
        self._protected_at = -math.inf
        self._waits: dict[str, _Wait] = {}  # by pod UID
        self._outlasting: dict[str, list[str]] = {}  # by namespace/name: all that did so together

    def waiting(self, uid: str, now: float) -> None:
        if uid not in self._waits:
            self._waits[uid] = _Wait(now + self._patience_seconds)

    def served(self, uid: str) -> None:
        self._waits.pop(uid, None)

    def ended(self, booking: Booking) -> None:
        self._turned_over |= self._ledger.node_index.named(booking.node)
        for key in self._outlasting.get(booking.pod.key, ()):
            self._outlasting.pop(key, None)

    def protect(self, now: float) -> None:
        """Call before deciding, so that the room just freed can be part of a reservation."""
        if not self._turned_over or now < self._protected_at + _PROTECT_SECONDS:
            return
        nodes, self._turned_over, self._protected_at = self._turned_over, 0, now
        ledger = self._ledger
        managed = ledger.node_index.flags["managed"].bit_count()
        served = {one.workload for one in ledger.reservations.values() if one.cause == "starvation"}
        places = max(1, min(_MOST_WORKLOADS, managed // _NODES_PER_WORKLOAD)) - len(served)
        if places <= 0:
            return
        hoping = self._queue.parking.hoping_for(nodes)
        starving = [(one, some) for one, some in hoping if self._is_due(one, now)]
        for one, some in sorted(starving, key=lambda pair: pair[0].head.rank)[:places]:
            wait = self._waits[one.head.uid]
            wait.nodes, wait.due_at = some, now + self._patience_seconds
            self._queue.make_ready(one)

    def turn(self, uid: str) -> tuple[int, Callable[[Booking], bool]] | None:
        """If the pod may reserve now: on which nodes, and which pods are expected to end."""
        wait = self._waits.get(uid)
        if wait is None or not wait.nodes:
            return None
        nodes, wait.nodes = wait.nodes, 0
        return nodes, lambda one: not (one.pod.endless or one.pod.key in self._outlasting)

    def reservation_seconds(self, uid: str) -> float:
        wait = self._waits.get(uid)
        return wait.reservation_seconds if wait else FIRST_RESERVATION_SECONDS

    def lapsed(self, uids: Iterable[str], remaining: Iterable[Booking]) -> None:
        """The next reservation lasts twice as long, and so outlasts any jobs that do end."""
        keys = [booking.pod.key for booking in remaining]
        self._outlasting |= dict.fromkeys(keys, keys)
        for uid in uids:
            if wait := self._waits.get(uid):
                wait.reservation_seconds *= 2

    def _is_due(self, waiting: PodClass, now: float) -> bool:
        uid = waiting.head.uid
        by_quota = waiting.waiting is not None and waiting.waiting.reason == "quota_exceeded"
        wait = self._waits.get(uid)
        reserved = uid in self._ledger.reservations
        return wait is not None and now >= wait.due_at and not (by_quota or reserved)
