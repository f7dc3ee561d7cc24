"""Tells a new fault from one that another source has already reported."""

from collections import defaultdict, deque
from typing import Literal, get_args

# The kernel log reports a lost bus twice: with its Xid, and in words alone.
XidSource = Literal["driver", "log", "log_words"]
Fault = tuple[str, int, int | None, int | None]  # GPU, Xid, GI, CI

WINDOW_SECONDS = 5.0
_MAX_UNMATCHED = 10_000


class XidDuplicates:
    """Pairs reports one to one: two Xids in each of two sources are two faults."""

    def __init__(self) -> None:
        self._unseen: defaultdict[tuple[Fault, XidSource], deque[float]] = defaultdict(
            lambda: deque(maxlen=_MAX_UNMATCHED)
        )

    def is_new(self, fault: Fault, witness: XidSource, now: float) -> bool:
        unseen = self._unseen[fault, witness]
        while unseen:
            if now - unseen.popleft() <= WINDOW_SECONDS:
                return False
        for other in get_args(XidSource):
            if other != witness:
                self._unseen[fault, other].append(now)
        return True

    def forget(self, gpu: str) -> None:
        for key in [key for key in self._unseen if key[0][0] == gpu]:
            del self._unseen[key]
