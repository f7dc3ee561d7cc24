"""The records of cards that are on no node: replaced, written off, or of a forgotten node."""

from datetime import datetime

from gpubus_health.gpu_state import GpuState

MAX_SPARE_RECORDS = 10_000


class SpareRecords:
    """Keeps them for a while, or for good if they hold a fault, but never more than a limit."""

    def __init__(self) -> None:
        self._records: dict[str, GpuState] = {}
        self._oldest_harmless: datetime | None = None  # spares most looks a pass over them all

    def note(self, record: GpuState) -> None:
        self.discard(record.gpu)
        if record.node is None and (left_at := _left_at(record)):
            self._records[record.gpu] = record
            if _is_harmless(record):
                self._oldest_harmless = min(left_at, self._oldest_harmless or left_at)

    def discard(self, gpu: str) -> None:
        self._records.pop(gpu, None)

    def due(self, left_before: datetime) -> str | None:
        """A GPU to discard. Over the limit, those without a fault go first, the oldest first."""
        overdue = self._oldest_harmless is not None and self._oldest_harmless < left_before
        if not overdue and len(self._records) <= MAX_SPARE_RECORDS:
            return None
        first = min(self._records.values(), key=_order, default=None)
        self._oldest_harmless = _left_at(first) if first and _is_harmless(first) else None
        overdue = self._oldest_harmless is not None and self._oldest_harmless < left_before
        if first and (overdue or len(self._records) > MAX_SPARE_RECORDS):
            return first.gpu
        return None


def _left_at(record: GpuState) -> datetime | None:
    """Records of earlier releases do not say. None for a card that has never been checked."""
    return record.left_at or record.last_seen


def _is_harmless(record: GpuState) -> bool:
    """Whether the card would be put into service if it came back: being found ends `gpu_lost`."""
    return not (record.hold or record.locked) and all(f.reason == "gpu_lost" for f in record.faults)


def _order(record: GpuState) -> tuple[bool, datetime | None]:
    return not _is_harmless(record), _left_at(record)
