"""Bounds the work of a decision, so that no pod can keep the event loop from other work.

Work is counted, not timed, so the same input always gives the same answer. A unit is about a
microsecond.
"""

from collections.abc import Hashable

ATTEMPT_UNITS = 15_000
SEARCH_UNITS = 1_500_000


class UnfinishedError(Exception):
    """The attempt's budget is spent. Another attempt with the same `Budget` goes on from there."""


class Budget:
    """The work left for one attempt, and what earlier attempts for the same pod found out."""

    __slots__ = (
        "dead_ends",
        "likenesses",
        "limit",
        "postponed",
        "ruled_out",
        "used",
        "used_before",
    )

    def __init__(self) -> None:
        self.limit = ATTEMPT_UNITS
        self.used = 0
        self.used_before = 0  # by earlier attempts
        self.ruled_out: dict[Hashable, int] = {}  # nodes, by the kind of search that failed there
        self.postponed = 0  # nodes on which an attempt ran out; they are tried last
        # States of the search for cards. They describe themselves, so they hold on any node.
        self.dead_ends: set[Hashable] = set()
        self.likenesses: dict[Hashable, int] = {}

    def spend(self, units: int) -> None:
        self.used += units
        if self.used > self.limit:
            raise UnfinishedError

    def renew(self) -> bool:
        """Begins another attempt, unless the whole search has reached its limit."""
        self.used_before += self.used
        self.used, self.limit = 0, ATTEMPT_UNITS
        return self.used_before < SEARCH_UNITS

    def rule_out(self, search: Hashable, nodes: int) -> None:
        self.ruled_out[search] = self.ruled_out.get(search, 0) | nodes

    def reconsider(self, nodes: int) -> None:
        """For nodes that have changed since they were searched."""
        self.ruled_out = {search: mask & ~nodes for search, mask in self.ruled_out.items()}
