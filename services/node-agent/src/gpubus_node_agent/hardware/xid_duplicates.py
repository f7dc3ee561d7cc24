"""Tells a new fault from one that another source has already reported."""

from collections import defaultdict, deque
from typing import Literal, get_args

# The kernel log reports a lost bus twice: with its Xid, and in words alone.
XidSource = Literal["driver", "log", "log_words"]
XidKey = tuple[str, int, int | None, int | None]  # GPU, Xid, GI, CI

WINDOW_SECONDS = 5.0
_MAX_UNMATCHED = 10_000


class XidDuplicates:
    """Pairs reports one to one: two Xids in each of two sources are two faults."""

    def __init__(self) -> None:
        self._unseen: defaultdict[tuple[XidKey, XidSource], deque[float]] = defaultdict(
            lambda: deque(maxlen=_MAX_UNMATCHED)
        )

    def is_new(self, key: XidKey, origin: XidSource, now: float) -> bool:
        unseen = self._unseen[key, origin]
        while unseen:
            if now - unseen.popleft() <= WINDOW_SECONDS:
                return False
        for other in get_args(XidSource):
            if other != origin:
                self._unseen[key, other].append(now)
        return True

    def forget(self, gpu: str) -> None:
        for entry in [entry for entry in self._unseen if entry[0][0] == gpu]:
            del self._unseen[entry]
