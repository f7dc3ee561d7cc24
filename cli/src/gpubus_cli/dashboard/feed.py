"""The latest events of GPUs and pods. No I/O."""

from collections import OrderedDict
from datetime import datetime

from msgspec import Struct

from gpubus.model.devices import owner_uuid
from gpubus.protocol.allocations import Allocation
from gpubus.protocol.health import Judgement
from gpubus_cli.output.card_status import verdict_label

FEED_LENGTH = 200  # of GPUs' events, and as many of pods'
_REMEMBERED = 100_000


class Entry(Struct, gc=False):
    time: datetime
    label: str
    reason: str
    message: str
    node: str | None
    card: str | None = None
    pod: str | None = None
    times: int = 1


class Feed:
    """An event that repeats is one entry, as is a repair. One that is told twice counts once."""

    def __init__(self) -> None:
        # Apart, so that busy pods do not push faults out of sight.
        self._faults: dict[object, Entry] = {}
        self._pods: OrderedDict[str, Entry] = OrderedDict()
        self._seen: OrderedDict[int, None] = OrderedDict()

    def note_fault(self, event: Judgement) -> None:
        if _identity(event) in self._seen:
            return
        self._seen[_identity(event)] = None
        if len(self._seen) > _REMEMBERED:
            self._seen.popitem(last=False)
        reached = set(map(owner_uuid, event.devices))
        card = reached.pop() if len(reached) == 1 else event.gpu
        entry = Entry(event.time, event_label(event), event.reason, event.message, event.node, card)
        key: object = event.node, card, entry.label, event.message
        if event.repair and event.reason.startswith("repair"):
            key = card, event.repair.id
        elif before := self._faults.get(key):
            entry.times = before.times = before.times + 1
        if key not in self._faults or self._faults[key].time <= entry.time:
            self._faults[key] = entry
        if len(self._faults) > FEED_LENGTH:
            del self._faults[min(self._faults, key=lambda key: self._faults[key].time)]

    def note_pod(self, pod: Allocation, now: datetime) -> None:
        key = f"{pod.namespace}/{pod.name}"
        self._pods[key] = Entry(now, pod.status, pod.reason, pod.message, pod.node, pod=key)
        self._pods.move_to_end(key)
        if len(self._pods) > FEED_LENGTH:
            self._pods.popitem(last=False)

    def entries(self, search: str = "", *, with_pods: bool = True) -> list[Entry]:
        """The latest first."""
        found = (
            one
            for one in (*self._faults.values(), *(self._pods.values() if with_pods else ()))
            if search in f"{one.node or ''}\n{one.card or one.pod}\n{one.message}".lower()
        )
        return sorted(found, key=lambda entry: entry.time, reverse=True)


def event_label(event: Judgement) -> str:
    """A mild Xid changes no state, so the one that comes with it is of something else."""
    if event.repair and event.repair.active and event.reason.startswith("repair"):
        return "repairing"
    return "mild" if event.xid is not None and event.mild else verdict_label(event)


def concerns(event: Judgement, card: str) -> bool:
    """Whether an event of a GPU belongs in the history of this card or MIG instance of it."""
    return event.reaches(event.gpu, card) or (event.gi, event.ci) == (None, None)


def _identity(event: Judgement) -> int:
    return hash((event.gpu, event.event_id or event.time, event.reason))
