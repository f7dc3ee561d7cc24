"""What this process has seen on the bus, for its metrics."""

import re
from dataclasses import dataclass, field

from nats.aio.client import Client

from gpubus.base.logs import library_log as log

_COMPLAINTS_REMEMBERED = 1024


@dataclass
class BusCounts:
    clients: set[Client] = field(default_factory=set)
    reconnects: int = 0
    refused: dict[str, int] = field(
        default_factory=lambda: {"malformed": 0, "oversized": 0, "newer_version": 0}
    )
    _complaints: dict[tuple[str, str], None] = field(default_factory=dict)

    def refuse(self, subject: str, cause: str, detail: str) -> None:
        """Counts a bad message, and logs it unless its like has been logged before."""
        self.refused[cause] += 1
        subject, detail = subject[:200], detail[:200]
        complaint = subject, re.sub(r"\d+", "", detail)
        if complaint not in self._complaints:
            if len(self._complaints) >= _COMPLAINTS_REMEMBERED:
                del self._complaints[next(iter(self._complaints))]
            self._complaints[complaint] = None
            log.warning("message refused", subject=subject, cause=detail)


COUNTS = BusCounts()
