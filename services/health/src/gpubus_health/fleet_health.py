"""The whole fleet's health, without I/O: messages go in, and a batch of writes comes out."""

from dataclasses import dataclass, field
from datetime import datetime
from itertools import filterfalse, takewhile
from typing import Literal

from msgspec.structs import replace

from gpubus.protocol.agent import Event, Heartbeat, Hello, Progress
from gpubus.protocol.health import DeviceGroup, Judgement, NodeHealth
from gpubus.protocol.messages import BadMessageError, decode
from gpubus_health import verdicts
from gpubus_health.faults import DegradedOut
from gpubus_health.gpu_state import Fault, GpuState, UnknownCause
from gpubus_health.policy import Policy
from gpubus_health.transitions import Change, is_next, mark_judged, step
from gpubus_health.verdicts import CATCHING_UP, Groups

# A stored time is not enough to forget a node: this process must itself see it silent this long.
_TIMEOUTS_BEFORE_FORGETTING = 10


@dataclass(slots=True)
class Reply:
    journal: str = ""
    gpus: set[str] = field(default_factory=set)
    ask: Literal["hello", "resend"] | None = None


@dataclass(slots=True)
class Batch:
    """What to write, in this order. An event counts as judged once its reply is sent."""

    summaries: dict[str, NodeHealth] = field(default_factory=dict)
    notices: list[tuple[str, GpuState, DeviceGroup]] = field(default_factory=list)
    history: list[Judgement] = field(default_factory=list)
    records: dict[str, GpuState] = field(default_factory=dict)
    replies: dict[str, Reply] = field(default_factory=dict)


@dataclass(slots=True)
class _Node:
    session: str | None = None  # None until its agent has said hello
    journal: str = ""
    awaited: dict[str, int] = field(default_factory=dict)  # by GPU, the `seq` that catches up
    silent_seconds: float = 0
    gpus: set[str] = field(default_factory=set)
    published: dict[str, Groups] = field(default_factory=dict)
    # Where a crash came between a summary and its device messages: what those last said.
    half_published: dict[str, Groups] = field(default_factory=dict)

    def caught_up(self, record: GpuState) -> bool:
        # A card that the agent's journal has never named may no longer be there.
        judged = record.judged.get(self.journal, 0)
        checked = record.reading is not None or record.unmonitored is not None
        return checked and judged >= self.awaited.get(record.gpu, 1)


class FleetHealth:
    """Every node's and GPU's state. It takes agents' messages, and collects what to publish."""

    def __init__(self, policy: Policy, silence_seconds: float) -> None:
        self.records: dict[str, GpuState] = {}
        self._policy = policy
        self._degraded_out = DegradedOut(self.records, policy.max_degraded_out)
        self.silence_seconds = silence_seconds
        self._silent = UnknownCause(
            "agent_silent", f"The node's agent has been silent for {silence_seconds:g} seconds."
        )
        self._nodes: dict[str, _Node] = {}
        self._batch = Batch()
        self._summarise: set[str] = set()
        # Nodes that are healthy only by an earlier leader's word, and the time left to hear them.
        self._inherited: set[str] = set()
        self._roll_call_seconds = silence_seconds

    def restore(self, record: GpuState, now: datetime, *, stored: bool) -> None:
        known = self.records.get(record.gpu)
        if known is None or record.revision > known.revision:
            self._keep(record, now, write=not stored)

    def restore_summary(self, summary: NodeHealth, devices: Groups | None) -> None:
        """Give the `devices` as last published if they may lag behind the summary."""
        node = self._node(summary.node)
        node.published = _by_gpu(summary.groups)
        if devices is not None:
            node.half_published = dict.fromkeys(node.published, ()) | _by_gpu(devices)
        if any(group.state == "healthy" for group in (*summary.groups, *(devices or ()))):
            self._inherited.add(summary.node)

    def restore_confirmation(self, remaining_seconds: float) -> None:
        """Sets the time for agents to answer the roll call. It ends before the last confirmation
        does, so that one dead node does not turn the whole fleet unknown, unless that would leave
        the agents too little."""
        silence = self.silence_seconds
        self._roll_call_seconds = max(min(remaining_seconds, silence) - silence / 6, silence / 3)

    def is_current(self) -> bool:
        """Whether this leader knows for itself that what it calls healthy is. If so, the verdicts
        may be confirmed once the next batch is written."""
        answered = list(takewhile(self._has_answered, self._inherited))
        self._inherited.difference_update(answered)
        return not self._inherited

    def _has_answered(self, name: str) -> bool:
        node = self._nodes[name]
        return node.session is not None and all(
            node.caught_up(self.records[gpu])
            for gpu in node.gpus
            if any(group.state == "healthy" for group in node.published.get(gpu, ()))
        )

    def take(self) -> Batch:
        batch, self._batch = self._batch, Batch()
        for name in self._summarise:
            groups = (g for groups in self._nodes[name].published.values() for g in groups)
            batch.summaries[name] = NodeHealth(node=name, groups=tuple(groups))
        self._summarise.clear()
        return batch

    def repeat(self, gpu: str) -> None:
        """Tells each of the GPU's devices its standing verdict again."""
        if (record := self.records.get(gpu)) and record.node:
            groups = self._nodes[record.node].published.get(gpu, ())
            self._batch.notices += ((record.node, record, group) for group in groups)

    def published(self) -> dict[tuple[str, str], Groups]:
        """By node and GPU. Like `count_silent`, safe to call from another thread."""
        nodes = self._nodes.copy().items()
        return {(name, gpu): g for name, node in nodes for gpu, g in node.published.copy().items()}

    def count_silent(self) -> int:
        nodes = self._nodes.copy().values()
        return sum(n.silent_seconds >= self.silence_seconds for n in nodes if n.published)

    def on_hello(self, hello: Hello, now: datetime) -> None:
        node = self._node(hello.node)
        node.session, node.journal, node.silent_seconds = hello.session, hello.journal, 0
        node.awaited = {progress.gpu: progress.last for progress in hello.gpus}
        for progress in hello.gpus:
            self._adopt(hello, progress, now)
        reply = self._reply(hello.node)
        reply.gpus |= node.gpus | (node.awaited.keys() & self.records.keys())
        reply.ask = "resend"
        self._publish_node(hello.node, now)

    def on_heartbeat(self, heartbeat: Heartbeat) -> bool:
        """Returns whether there is anything to write."""
        node = self._nodes.get(heartbeat.node)
        if node is None or node.session != heartbeat.session:
            self._reply(heartbeat.node).ask = "hello"
            return True
        if heartbeat.stalled:  # An agent whose events do not get through is as good as silent.
            self._reply(heartbeat.node).ask = "resend"
        else:
            node.silent_seconds = 0
        return heartbeat.stalled

    def on_event(self, event: Event, now: datetime) -> None:
        node = self._nodes.get(event.node)
        if node is None or node.session is None or node.journal != event.journal:
            return  # The agent sends it again after its hello.
        before = self.records.get(event.gpu) or GpuState(gpu=event.gpu)
        if is_next(before, event):
            record, change = step(
                before, event, self._policy, self._degraded_out.has_room(event.gpu)
            )
            self._keep(record, now)
            told: Groups = ()
            if record.node == event.node:
                told = self._publish(event.node, record, now, (event, change) if change else None)
            if change:
                self._batch.history.append(verdicts.judgement(event, change, told))
            if event.kind in ("check", "gone"):
                self._write_off_replaced(node, now)
        if event.gpu in self.records:
            self._reply(event.node).gpus.add(event.gpu)

    def on_time_passed(self, seconds: float, now: datetime) -> None:
        """Count only time in which the bus was known to work."""
        for name, node in self._nodes.items():
            node.silent_seconds += seconds
            if 0 <= node.silent_seconds - self.silence_seconds < seconds:
                self._fall_silent(name, now)
        self._roll_call_seconds -= seconds
        if self._roll_call_seconds <= 0:
            for name in list(filterfalse(self._has_answered, self._inherited)):
                self._fall_silent(name, now)

    def _fall_silent(self, name: str, now: datetime) -> None:
        node = self._nodes[name]
        node.session, node.silent_seconds = None, max(node.silent_seconds, self.silence_seconds)
        self._inherited.discard(name)
        self._publish_node(name, now)

    def forget_one(self, silent_since: datetime) -> tuple[str, set[str]] | None:
        """Drops a node that has been silent that long, and returns it with its GPUs. One with an
        open fault or a hold is kept. Call it when there is nothing left to `take`."""
        for name, node in self._nodes.items():
            if (
                node.session is None
                and node.silent_seconds >= _TIMEOUTS_BEFORE_FORGETTING * self.silence_seconds
            ):
                groups = [group for groups in node.published.values() for group in groups]
                if groups and all(
                    g.reason == "agent_silent" and g.time < silent_since for g in groups
                ):
                    del self._nodes[name]
                    for gpu in node.gpus:
                        del self.records[gpu]
                    return name, node.gpus
        return None

    def _node(self, name: str) -> _Node:
        return self._nodes.get(name) or self._nodes.setdefault(name, _Node())

    def _reply(self, name: str) -> Reply:
        reply = self._batch.replies.setdefault(name, Reply())
        reply.journal = self._nodes[name].journal if name in self._nodes else ""
        return reply

    def _keep(self, record: GpuState, now: datetime, *, write: bool = True) -> None:
        before = self.records.get(record.gpu)
        self.records[record.gpu] = record
        self._degraded_out.note(record)
        if write:
            self._batch.records[record.gpu] = record
        if before and before.node and before.node != record.node:
            self._nodes[before.node].gpus.discard(record.gpu)
            self._reply(before.node).gpus.add(record.gpu)
            self._show(before.node, before, (), now)
        if record.node:
            self._node(record.node).gpus.add(record.gpu)

    def _adopt(self, hello: Hello, progress: Progress, now: datetime) -> None:
        """Takes the agent's copy of a record where the bus has lost or fallen behind it."""
        record = known = self.records.get(progress.gpu) or GpuState(gpu=progress.gpu)
        if (data := bytes(progress.record)) != b"null":
            try:
                copy = decode(data, GpuState)
            except BadMessageError as error:
                copy = known if known.revision else _unreadable(progress.gpu, error, now)
            elsewhere = known.node not in (None, hello.node) and not known.lost
            if copy.gpu == known.gpu and copy.revision > known.revision and not elsewhere:
                record = copy
        if progress.judged > record.judged.get(hello.journal, 0):
            record = mark_judged(record, hello.journal, progress.judged)
        if record is not known:
            self._keep(record, now)

    def _write_off_replaced(self, node: _Node, now: datetime) -> None:
        """A lost card is no longer missed once a newcomer has taken its slot."""
        records = [self.records[gpu] for gpu in node.gpus]
        for lost in (record for record in records if record.lost):
            if any(_replaces(other, lost) for other in records):
                self._keep(replace(lost, node=None, revision=lost.revision + 1), now)

    def _publish_node(self, name: str, now: datetime) -> None:
        node = self._nodes[name]
        records = (self.records[gpu] for gpu in node.gpus)
        for record in sorted(records, key=lambda r: (not (r.faults or r.hold), r.gpu)):
            self._publish(name, record, now)
        for gpu in (node.published.keys() | node.half_published.keys()) - node.gpus:
            self._show(name, self.records.get(gpu) or GpuState(gpu=gpu), (), now)

    def _publish(
        self, name: str, record: GpuState, now: datetime, cause: tuple[Event, Change] | None = None
    ) -> Groups:
        """Returns what the cause told the devices."""
        node = self._nodes[name]
        unknown = self._silent if node.session is None else None
        if unknown is None and not node.caught_up(record):
            if not (cause or record.faults or record.hold):
                return ()  # No flicker for the moment that a restart takes.
            unknown = CATCHING_UP
        groups = verdicts.standing(record, unknown, now)
        told = tuple(verdicts.told(record, groups, *cause)) if cause else ()
        self._show(name, record, groups, now, told)
        return told

    def _show(
        self, name: str, record: GpuState, groups: Groups, now: datetime, told: Groups = ()
    ) -> None:
        node = self._nodes[name]
        lagging = node.half_published.pop(record.gpu, None)
        before = node.published.get(record.gpu, ()) if lagging is None else lagging
        notices = list(told)
        if lagging is not None or not verdicts.same(before, groups):
            notices += verdicts.changed(before, groups, {d for g in told for d in g.devices})
            notices += verdicts.removed(before, groups, now)
            self._summarise.add(name)
            node.published[record.gpu] = groups
            if not groups:
                del node.published[record.gpu]
        self._batch.notices += ((name, record, group) for group in notices)


def _by_gpu(groups: Groups) -> dict[str, Groups]:
    by_gpu: dict[str, Groups] = {}
    for group in groups:
        by_gpu[group.gpu] = (*by_gpu.get(group.gpu, ()), group)
    return by_gpu


def _replaces(newcomer: GpuState, lost: GpuState) -> bool:
    if newcomer.lost or not (newcomer.arrived and lost.card and lost.last_seen):
        return False
    return newcomer.first_slot == lost.card.pci and newcomer.arrived > lost.last_seen


def _unreadable(gpu: str, error: BadMessageError, now: datetime) -> GpuState:
    message = f"Its record may hold a fault, and cannot be read ({error}). Run `gpubus clear`."
    fault = Fault(
        reason="record_unreadable", action="clear", message=message, event_id="", time=now
    )
    return GpuState(gpu=gpu, revision=1, hold=fault)
