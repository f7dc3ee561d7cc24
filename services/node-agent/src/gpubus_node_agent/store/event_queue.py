"""A node's events, from the moment they happen until health has judged them."""

import secrets
import time
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import islice
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from gpubus.protocol.agent import Event, EventKind, Progress, Source
from gpubus.protocol.messages import VERSION, decode, encode
from gpubus.xids import meaning
from gpubus_node_agent.store.journal import Journal
from gpubus_node_agent.store.suspects import LastReading, find_suspects

# Each GPU has its own window and backlog, so a noisy one neither delays nor crowds out another.
WINDOW = 32
BACKLOG = 2000

# The journal's names for a GPU's values start with these.
PROGRESS = "gpu/"
READING = "reading/"


@dataclass(slots=True)
class _Chain:
    progress: Progress
    window: deque[Event] = field(default_factory=deque)
    sent: int = 0  # of the window
    backlog: OrderedDict[int, Event] = field(default_factory=OrderedDict)
    latest: dict[Hashable, int] = field(default_factory=dict)  # in the backlog, by `_likeness`
    last_seq: int = 0
    head_at_last_beat: int = 0
    judged_reading: LastReading | None = None
    suspects: list[Event] | None = None  # None until asked for after a change

    def append(self, event: Event) -> None:
        self.suspects = None
        self.last_seq = event.seq
        if len(self.window) < WINDOW:
            self.window.append(event)
        else:
            self.backlog[event.seq] = event
            self.latest[_likeness(event)] = event.seq


class EventQueue:
    """Keeps each GPU's events in order, in the journal, until a receipt covers them."""

    def __init__(self, node: str, journal: Journal, boot: str) -> None:
        self.node = node
        self.log_position = -1
        self._journal = journal
        self._boot = boot
        self._chains: dict[str, _Chain] = {}
        self._seq = 0
        named = journal.named(node)
        self.id = named.get("id", b"").decode() or secrets.token_hex(6)
        journal.put(node, "id", self.id.encode())
        for name, body in named.items():
            if name.startswith(PROGRESS):
                progress = msgspec.json.decode(body, type=Progress)
                self._chains[progress.gpu] = _Chain(progress, last_seq=progress.judged)
        for gpu, chain in self._chains.items():
            if reading := named.get(READING + gpu):
                chain.judged_reading = msgspec.json.decode(reading, type=LastReading)
        for body in journal.events(node):
            event = decode(body, Event)
            self._chain(event.gpu).append(event)

    @property
    def gpus(self) -> list[str]:
        """Every GPU that this node has had."""
        return list(self._chains)

    def add(self, gpu: str, kind: EventKind, source: Source, **fields: Any) -> Event:
        chain = self._chain(gpu)
        fields.setdefault("log_position", self.log_position)
        self._seq = max(self._seq + 1, chain.last_seq + 1, time.time_ns() // 1000)
        event = Event(
            version=VERSION,
            id=f"{self.id}-{self._seq}",
            node=self.node,
            gpu=gpu,
            time=datetime.now(UTC),
            kind=kind,
            source=source,
            journal=self.id,
            seq=self._seq,
            after=0,
            boot=self._boot,
            **fields,
        )
        # When full, the newer of two alike stands for both: no kind of event is ever lost.
        if len(chain.backlog) >= BACKLOG and (
            older := chain.backlog.pop(chain.latest.get(_likeness(event), 0), None)
        ):
            self._journal.drop_event(self.node, gpu, older.seq)
            event = replace(event, count=older.count + 1)
        chain.append(event)
        self._journal.add_event(self.node, gpu, event.seq, encode(event))
        return event

    def is_overfull(self, gpu: str) -> bool:
        return len(self._chain(gpu).backlog) >= 2 * BACKLOG

    def is_judged(self, event: Event) -> bool:
        return self._chains[event.gpu].progress.judged >= event.seq

    def has_unjudged(self, gpu: str) -> bool:
        return gpu in self._chains and bool(self._chains[gpu].window)

    def suspects(self, gpu: str) -> list[Event]:
        """Unjudged events that may take the GPU, or some of its MIG instances, out of service."""
        if (chain := self._chains.get(gpu)) is None:
            return []
        if chain.suspects is None:
            events = (*chain.window, *chain.backlog.values())
            chain.suspects = find_suspects(events, chain.judged_reading)
        return chain.suspects

    def last_verdicts(self, gpu: str) -> dict[str, str]:
        """What the GPU's last receipt called unhealthy, by card or MIG instance."""
        return self._chains[gpu].progress.unhealthy if gpu in self._chains else {}

    def waiting(self) -> tuple[int, datetime | None]:
        """How many events are unjudged, and the time of the oldest. Safe from another thread."""
        chains = list(self._chains.values())
        times = (event.time for chain in chains for event in chain.window.copy())
        return sum(len(c.window) + len(c.backlog) for c in chains), min(times, default=None)

    def progress(self) -> tuple[Progress, ...]:
        return tuple(
            replace(c.progress, last=c.last_seq, unhealthy={}) for c in self._chains.values()
        )

    def unsent(self) -> Iterator[Event]:
        """Each event linked to the one before, and now counted as sent."""
        self._journal.commit()
        for chain in self._chains.values():
            if chain.sent < len(chain.window):
                after = chain.window[chain.sent - 1].seq if chain.sent else chain.progress.judged
                for event in islice(chain.window, chain.sent, None):
                    yield replace(event, after=after)
                    after = event.seq
                chain.sent = len(chain.window)

    def rewind(self) -> None:
        for chain in self._chains.values():
            chain.sent = 0

    def stalled(self) -> bool:
        """Whether some GPU's oldest event is the same as at the last call."""
        stalled = False
        for chain in self._chains.values():
            head = chain.window[0].seq if chain.window else 0
            stalled |= head != 0 and head == chain.head_at_last_beat
            chain.head_at_last_beat = head
        return stalled

    def acknowledge(self, progress: Progress) -> None:
        """Swaps the judged events for health's record, in one commit."""
        chain = self._chain(progress.gpu)
        if progress.judged < chain.progress.judged:
            return
        chain.progress = replace(progress, record=Raw(bytes(progress.record)))
        chain.last_seq = max(chain.last_seq, progress.judged)
        while chain.window and chain.window[0].seq <= progress.judged:
            self._forget(chain, chain.window.popleft())
            chain.sent = max(0, chain.sent - 1)
            if chain.backlog:
                chain.window.append(chain.backlog.popitem(last=False)[1])
        if not chain.backlog:
            chain.latest.clear()
        self._journal.put(self.node, PROGRESS + progress.gpu, encode(chain.progress))

    def _forget(self, chain: _Chain, judged: Event) -> None:
        self._journal.drop_event(self.node, judged.gpu, judged.seq)
        chain.suspects = None
        if judged.reading:
            chain.judged_reading = judged.boot, judged.reading
            self._journal.put(self.node, READING + judged.gpu, encode(chain.judged_reading))

    def _chain(self, gpu: str) -> _Chain:
        if gpu not in self._chains:
            self._chains[gpu] = _Chain(Progress(gpu=gpu, judged=0))
        return self._chains[gpu]


def _likeness(event: Event) -> Hashable:
    """Equal for two events when the later alone tells health all but a count."""
    reading = event.reading and replace(event.reading, ecc_uncorrectable=None)
    text = event.text if event.xid and meaning(event.xid).decided_by == "text" else ""
    xid = event.xid, event.gi, event.ci, event.recovery_action, text
    return (
        event.kind,
        event.boot,
        xid,
        event.card,
        reading,
        event.alarm,
        event.unmonitored,
        event.repair,
    )
