"""Every subject on the bus, and the streams that keep them."""

import re
from dataclasses import dataclass
from urllib.parse import quote

_is_plain = re.compile(r"[A-Za-z0-9_.:-]+").fullmatch  # as nearly all are; `quote` is slow


def token(text: str) -> str:
    """Text as one subject token: `.` becomes `_`; wildcards and spaces are percent-encoded."""
    return (text if _is_plain(text) else quote(text, safe=":")).replace(".", "_") or "%"


@dataclass(frozen=True)
class Subject:
    prefix: str
    parameters: tuple[str, ...] = ()

    def __call__(self, *values: str | None) -> str:
        """The subject for these parameters. One that is None or left out is a wildcard."""
        tokens = ["*" if value is None else token(value) for value in values]
        return ".".join((self.prefix, *tokens, *"*" * (len(self.parameters) - len(values))))


# Public
INVENTORY = Subject("gpubus.inventory", ("node",))
EVENTS = Subject("gpubus.events", ("node",))
HEALTH = Subject("gpubus.health", ("node", "gpu", "device"))
CONFIRMATIONS = Subject("gpubus.confirmations")
ALLOCATIONS = Subject("gpubus.allocations", ("namespace", "pod"))

# Internal
SUMMARY = Subject("gpubus.summary", ("node",))
STORED_CONFIRMATION = SUMMARY("")  # No node has this name.
DISK_FULL = Subject("gpubus.disk-full")
HISTORY = Subject("gpubus.history", ("gpu", "gravity"))
RECORDS = Subject("gpubus.records", ("gpu",))
CHECKPOINT = Subject("gpubus.checkpoint", ("of",))
HELLO = Subject("gpubus.hello", ("node",))
HEARTBEAT = Subject("gpubus.heartbeat", ("node",))
RECEIPTS = Subject("gpubus.receipts", ("node",))
ROLL_CALL = Subject("gpubus.roll-call")
COMMANDS = Subject("gpubus.commands", ("node",))
USAGE = Subject("gpubus.usage", ("node",))
USAGE_CALL = Subject("gpubus.usage-call")
REPAIR_ORDERS = Subject("gpubus.repair-orders", ("node",))
FORGET = Subject("gpubus.forget")
LOCKS = Subject("gpubus.locks", ("service",))
PODS = Subject("gpubus.pods", ("namespace", "pod"))
SUBMIT = Subject("gpubus.allocator.submit")
RELEASE = Subject("gpubus.allocator.release")
HOLDERS = Subject("gpubus.allocator.holders")
EXPLAIN = Subject("gpubus.allocator.explain")
PLAN = Subject("gpubus.allocator.plan")
WAITING = Subject("gpubus.allocator.waiting")
QUOTAS = Subject("gpubus.allocator.quotas")


@dataclass(frozen=True)
class Stream:
    name: str
    subjects: tuple[Subject, ...]
    messages_per_subject: int = -1
    max_bytes: int = -1
    max_age_seconds: float = 0
    description: str | None = None  # set only by health


FLEET_STREAM = Stream("GPUBUS_FLEET", (INVENTORY, SUMMARY), messages_per_subject=1)
POD_STREAM = Stream("GPUBUS_PODS", (PODS,), messages_per_subject=1)
ALLOCATION_STREAM = Stream(
    "GPUBUS_ALLOCATIONS", (ALLOCATIONS,), max_bytes=256 * 2**20, max_age_seconds=24 * 3600
)

EVENT_STREAM = Stream(
    "GPUBUS_EVENTS", (EVENTS,), max_bytes=256 * 2**20, max_age_seconds=7 * 24 * 3600
)
# These are bounded by subject, so that a storm on one device never pushes out another's state,
# nor a GPU's mild events its grave ones.
HEALTH_STREAM = Stream(
    "GPUBUS_HEALTH",
    (HEALTH,),
    messages_per_subject=1000,
    # Tells subscribers that the leading health service is of a release that sends confirmations.
    description="A healthy state holds only while gpubus.confirmations is heard.",
)
HISTORY_STREAM = Stream("GPUBUS_HISTORY", (HISTORY,), messages_per_subject=200)
RECORD_STREAM = Stream("GPUBUS_RECORDS", (RECORDS, CHECKPOINT), messages_per_subject=1)
LOCK_STREAM = Stream("GPUBUS_LOCKS", (LOCKS,), messages_per_subject=1)

STREAMS = (
    FLEET_STREAM,
    POD_STREAM,
    ALLOCATION_STREAM,
    EVENT_STREAM,
    HEALTH_STREAM,
    HISTORY_STREAM,
    RECORD_STREAM,
    LOCK_STREAM,
)
