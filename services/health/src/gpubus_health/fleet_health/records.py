"""Every GPU's record, and what must change with it."""

from collections.abc import Mapping
from datetime import datetime

from gpubus.protocol.messages import BadMessageError
from gpubus_health.faults import DegradedOut
from gpubus_health.fleet_health.spare_records import SpareRecords
from gpubus_health.gpu_state import Fault, GpuState


class Records:
    """Keeps the records and their indexes in step."""

    def __init__(self, max_degraded_out: int) -> None:
        self.by_gpu: dict[str, GpuState] = {}
        self.degraded_out = DegradedOut(self.by_gpu, max_degraded_out)
        self.spares = SpareRecords()
        self.reported_elsewhere: dict[str, set[str]] = {}  # by node: GPUs with it in `other_nodes`

    def put(self, record: GpuState) -> None:
        before, self.by_gpu[record.gpu] = self.by_gpu.get(record.gpu), record
        self.degraded_out.note(record)
        self.spares.note(record)
        self._index_other_nodes(
            record.gpu, before.other_nodes if before else {}, record.other_nodes
        )

    def drop(self, gpu: str) -> None:
        self._index_other_nodes(gpu, self.by_gpu.pop(gpu).other_nodes, {})
        self.spares.discard(gpu)

    def _index_other_nodes(
        self, gpu: str, before: Mapping[str, str], now: Mapping[str, str]
    ) -> None:
        for name in now:
            self.reported_elsewhere.setdefault(name, set()).add(gpu)
        for name in before.keys() - now.keys():
            self.reported_elsewhere[name].discard(gpu)
            if not self.reported_elsewhere[name]:
                del self.reported_elsewhere[name]


def replaces(newcomer: GpuState, lost: GpuState) -> bool:
    if newcomer.lost or not (newcomer.arrived and lost.card and lost.last_seen):
        return False
    return newcomer.first_slot == lost.card.pci and newcomer.arrived > lost.last_seen


def unreadable(gpu: str, error: BadMessageError, now: datetime) -> GpuState:
    message = f"Its record may hold a fault, and cannot be read ({error}). Run `gpubus clear`."
    fault = Fault(
        reason="record_unreadable", action="clear", message=message, event_id="", time=now
    )
    return GpuState(gpu=gpu, revision=1, hold=fault)
