"""Keeps a stream of small pods from starving a large one. No I/O.

Once a pod has waited long, and a node that could hold it turns over, that node is kept for it:
pods behind it in the queue go elsewhere while the node drains. Tenants may never leave, so a hold
lapses and rests. Each next one lasts twice as long, and so outlasts any jobs that do end.
"""

import math
from dataclasses import dataclass

from gpubus_allocator.ledger.entries import Candidate
from gpubus_allocator.ledger.ledger import Ledger
from gpubus_allocator.placement.card_search import SearchLimitError, fit
from gpubus_allocator.scheduling.queue import Group, WaitQueue

FIRST_HOLD_SECONDS = 600.0
_NODES_PER_HOLD = 20
_MOST_HOLDS = 16
_PROTECT_SECONDS = 1.0  # a look at every waiting group is too dear for each release


@dataclass
class _Turn:
    due_at: float
    hold_seconds: float = FIRST_HOLD_SECONDS
    node: str | None = None


class Starvation:
    def __init__(self, ledger: Ledger, queue: WaitQueue, patience_seconds: float) -> None:
        self._ledger = ledger
        self._queue = queue
        self._patience_seconds = patience_seconds
        self.turned_over = 0  # nodes that pods have left
        self._protected_at = -math.inf
        self._turns: dict[str, _Turn] = {}
        self._holding: dict[str, _Turn] = {}

    def waiting(self, uid: str, now: float) -> None:
        self._turns.setdefault(uid, _Turn(now + self._patience_seconds))

    def served(self, uid: str) -> None:
        self._turns.pop(uid, None)
        self._end_hold(uid)

    def expire(self, now: float) -> None:
        ledger = self._ledger
        for uid, turn in list(self._holding.items()):
            group = self._queue.groups.get(uid)
            useless = group and not group.potential & ledger.node_index.named(turn.node or "")
            if useless or now >= turn.due_at:
                self._end_hold(uid)
                turn.due_at = now if useless else now + turn.hold_seconds
                turn.hold_seconds *= 1 if useless else 2

    def protect(self, now: float) -> None:
        """Call before deciding, so that the room just freed is already part of the hold."""
        if not self.turned_over or now < self._protected_at + _PROTECT_SECONDS:
            return
        turned_over, self.turned_over, self._protected_at = self.turned_over, 0, now
        nodes = self._ledger.node_index.flags["managed"].bit_count()
        most = max(1, min(_MOST_HOLDS, nodes // _NODES_PER_HOLD))
        if len(self._holding) >= most:
            return
        parked = self._queue.parked_for(turned_over)
        starving = [group for group in parked if self._is_due(group, now)]
        for group in sorted(starving, key=lambda group: group.head.rank):
            if len(self._holding) < most:
                self._begin_hold(group.head, group.potential & turned_over, now)

    def _is_due(self, group: Group, now: float) -> bool:
        turn = self._turns.get(group.head.uid)
        by_quota = group.waiting is not None and group.waiting.reason == "quota_exceeded"
        return turn is not None and turn.node is None and now >= turn.due_at and not by_quota

    def _begin_hold(self, candidate: Candidate, nodes: int, now: float) -> None:
        ledger, turn = self._ledger, self._turns[candidate.uid]
        for name in ledger.holds:
            nodes &= ~ledger.node_index.named(name)
        if not nodes:
            return
        node = ledger.members.first(ledger.node_index.fullness.lowest(nodes))
        empty = [card.emptied() for card in node.cards]
        allowance = ledger.quotas.allowance(candidate.scope)
        try:
            would_fit = (
                fit(empty, candidate.request, "binpack", allowance, ledger.names) is not None
            )
        except SearchLimitError:
            would_fit = False
        turn.due_at = now + (turn.hold_seconds if would_fit else self._patience_seconds)
        if would_fit:
            turn.node = node.name
            self._holding[candidate.uid] = turn
            ledger.holds[node.name] = candidate.rank

    def _end_hold(self, uid: str) -> None:
        turn = self._holding.pop(uid, None)
        if turn and turn.node:
            del self._ledger.holds[turn.node]
            self._ledger.openings.released |= self._ledger.node_index.named(turn.node)
            turn.node = None
