"""Keeps hard pods from holding up the others, and one namespace from using all the time.

A search that one attempt does not finish goes on in the background. Such searches share half of
the time, in turns by namespace.
"""

import math
from collections import OrderedDict, deque

from gpubus_allocator.ledger.entries import Candidate
from gpubus_allocator.ledger.pod_rules import NO_RULES
from gpubus_allocator.placement.budget import Budget
from gpubus_allocator.scheduling.queue import PodClass, WaitQueue

SEARCH_AGAIN_SECONDS = 30.0
_SECONDS_PER_UNIT = 2e-6  # the work, and as much rest
_CHEAP_UNITS = 5000
_CREDIT_SECONDS = 0.1  # of costly attempts that a namespace may make ahead of other pods


class LongSearches:
    def __init__(self, queue: WaitQueue) -> None:
        self._queue = queue
        self._searching: OrderedDict[str, deque[tuple[PodClass, Budget]]] = OrderedDict()
        self._given_up: deque[tuple[float, PodClass, Budget]] = deque()
        self._rested_at = 0.0
        self._paid_up_at: dict[str, float] = {}  # by namespace

    @property
    def due_at(self) -> float:
        return self._rested_at if self._searching else math.inf

    def must_wait(self, candidate: Candidate, now: float) -> bool:
        """Whether the pod may be hard, and its namespace has had its share for now."""
        paid_up_at = self._paid_up_at.get(candidate.pod.scope.namespace, now)
        simple = len(candidate.request.asks) <= 1 and candidate.pod.rules is NO_RULES
        return paid_up_at > now + _CREDIT_SECONDS and not simple

    def charge(self, candidate: Candidate, units: int, now: float) -> None:
        if units > _CHEAP_UNITS:
            namespace = candidate.pod.scope.namespace
            since = max(now, self._paid_up_at.get(namespace, now))
            self._paid_up_at[namespace] = since + units * _SECONDS_PER_UNIT

    def add(self, waiting: PodClass, budget: Budget) -> None:
        """One that was begun goes first, so that few searches are kept in memory at a time."""
        self._queue.put_aside(waiting, budget)
        searches = self._searching.setdefault(waiting.head.pod.scope.namespace, deque())
        (searches.appendleft if budget.dead_ends else searches.append)((waiting, budget))

    def give_up(self, waiting: PodClass, now: float) -> None:
        """The search is too costly to repeat at every change, so it is repeated on a timer."""
        self._queue.put_aside(waiting, budget := Budget())
        self._given_up.append((now + SEARCH_AGAIN_SECONDS, waiting, budget))

    def next(self, now: float) -> tuple[PodClass, Budget] | None:
        """Follow with `rest`."""
        while self._searching and now >= self._rested_at:
            namespace, searches = self._searching.popitem(last=False)
            waiting, budget = searches.popleft()
            if searches:
                self._searching[namespace] = searches
            if waiting.budget is budget:
                return waiting, budget
        return None

    def rest(self, units: int, now: float) -> None:
        self._rested_at = now + units * _SECONDS_PER_UNIT

    def review(self, now: float) -> None:
        while self._given_up and self._given_up[0][0] <= now:
            _, waiting, budget = self._given_up.popleft()
            if waiting.budget is budget:
                self.add(waiting, budget)
        self._paid_up_at = {name: at for name, at in self._paid_up_at.items() if at > now}
