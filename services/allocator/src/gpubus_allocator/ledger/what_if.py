"""Trying changes on the ledger and taking them back."""

from collections.abc import Callable
from types import TracebackType
from typing import Any, Protocol

from gpubus_allocator.ledger.openings import Openings

# A setter that returns what it replaced, a pod's UID, and a value.
Change = tuple[Callable[[str, Any], Any], str, Any]


class Logged(Protocol):
    undo_log: list[Change] | None
    openings: Openings


class WhatIf:
    """Within `with`, bookings, reservations and evictions are only supposed: they wake nobody, and
    are undone at its end. Entering it again makes the same changes again, so that long work can
    give way to other work and go on later. What-ifs nest."""

    def __init__(self, ledger: Logged) -> None:
        self._ledger = ledger
        self._redo: list[Change] = []

    def __enter__(self) -> "WhatIf":
        ledger = self._ledger
        self._outer = ledger.undo_log, ledger.openings
        ledger.undo_log, ledger.openings = None, Openings()
        ledger.undo_log = _apply(self._redo)
        return self

    def __exit__(
        self, _: type[BaseException] | None, __: BaseException | None, ___: TracebackType | None
    ) -> None:
        ledger = self._ledger
        undo_log, ledger.undo_log = ledger.undo_log or [], None
        self._redo = _apply(undo_log)
        ledger.undo_log, ledger.openings = self._outer


def _apply(log: list[Change]) -> list[Change]:
    """Plays a log from its end, and returns the log that reverses that."""
    return [(setter, uid, setter(uid, value)) for setter, uid, value in reversed(log)]
