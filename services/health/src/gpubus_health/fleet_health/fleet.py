"""Judges what the agents send, node by node."""

from datetime import datetime
from functools import partial
from itertools import filterfalse, takewhile

from msgspec.structs import replace

from gpubus.base.errors import UserError, suggest
from gpubus.protocol.agent import Event, Heartbeat, Hello, Progress
from gpubus.protocol.health import NodeHealth
from gpubus.protocol.messages import BadMessageError, decode
from gpubus_health import verdicts
from gpubus_health.fleet_health.batch import Batch, Reply
from gpubus_health.fleet_health.clashes import (
    NAME_CLASH,
    Session,
    hand_over,
    overlap,
    step_from_any_node,
    uuid_clash,
)
from gpubus_health.fleet_health.node import NodeState, by_gpu
from gpubus_health.fleet_health.records import Records, replaces, unreadable
from gpubus_health.gpu_state import GpuState, UnknownCause
from gpubus_health.policy import Policy
from gpubus_health.transitions import Change, is_next, mark_judged, step
from gpubus_health.verdicts import CATCHING_UP, Groups

# A stored time is not enough to forget a node: this process must itself see it silent this long.
_TIMEOUTS_BEFORE_FORGETTING = 10


class FleetHealth:
    """Every node's and GPU's state. It takes agents' messages, and collects what to publish."""

    def __init__(self, policy: Policy, silence_seconds: float) -> None:
        self._records = Records(policy.max_degraded_out)
        self.records = self._records.by_gpu
        self._policy = policy
        self.silence_seconds = silence_seconds
        self._silent = UnknownCause(
            "agent_silent", f"The node's agent has been silent for {silence_seconds:g} seconds."
        )
        self._nodes: dict[str, NodeState] = {}
        self._batch = Batch()
        self._summarise: set[str] = set()
        self._clock = 0.0  # seconds in which the bus was known to work
        self._uuid_clashes: dict[str, set[str]] = {}  # by GPU, two or more nodes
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
        node.published = by_gpu(summary.groups)
        if devices is not None:
            node.half_published = dict.fromkeys(node.published, ()) | by_gpu(devices)
        if any(group.state == "healthy" for group in (*summary.groups, *(devices or ()))):
            self._inherited.add(summary.node)
        for group in summary.groups:  # A clash is taken to last until it is seen to have ended.
            node.name_clash |= group.reason == NAME_CLASH.reason
            record = self.records.get(group.gpu)
            if record and record.node and summary.node in record.other_nodes:
                self._uuid_clashes.setdefault(group.gpu, {record.node}).add(summary.node)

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
        node.sessions.setdefault(hello.session, Session(hello.journal, self._clock, self._clock))
        node.awaited = {progress.gpu: progress.last for progress in hello.gpus}
        for progress in hello.gpus:
            self._adopt(hello, progress, now)
        reply = self._reply(hello.node)
        reply.gpus |= node.awaited.keys() & self.records.keys()
        reply.ask = "resend"
        node.has_unnamed = not node.gpus <= node.awaited.keys()
        self._publish_node(hello.node, now)

    def on_heartbeat(self, heartbeat: Heartbeat, now: datetime) -> bool:
        """Returns whether there is anything to write."""
        name = heartbeat.node
        node = self._nodes.get(name)
        session = node.sessions.get(heartbeat.session) if node else None
        if node and session:
            session.heard_at = self._clock
            self._look_for_name_clash(name, now)
        if not (node and session and node.takes_events_of(session.journal)) or (
            node.session != heartbeat.session and not node.name_clash
        ):
            self._reply(name).ask = "hello"
        elif heartbeat.stalled:  # An agent whose events do not get through is as good as silent.
            self._reply(name, session.journal).ask = "resend"
        else:
            node.silent_seconds = 0
            if not node.name_clash:  # In one, it is not known which cards are the node's.
                self._ask_about_unnamed(name, session)
                self._look_for_uuid_clashes(name, now)
        return bool(self._batch.replies or self._summarise)

    def on_event(self, event: Event, now: datetime) -> None:
        node = self._nodes.get(event.node)
        if node is None or not node.takes_events_of(event.journal):
            return  # The agent sends it again after its hello.
        before = self.records.get(event.gpu) or GpuState(gpu=event.gpu)
        if is_next(before, event):
            clashing = self._uuid_clashes.get(event.gpu, set())
            if clashing and event.kind == "gone" and before.node == event.node:
                before = hand_over(before, min(clashing - {event.node}))
            has_room = self._records.degraded_out.has_room(event.gpu)
            judge = partial(step, policy=self._policy, may_take_out=has_room)
            record, change = step_from_any_node(before, event, bool(clashing), judge)
            self._keep(record, now)
            if clashing:
                self._review_uuid_clash(event.gpu, clashing, now)
            told: Groups = ()
            if record.node and event.node in (record.node, *record.other_nodes):
                told = self._publish(record.node, record, now, (event, change) if change else None)
            if change:
                self._batch.history.append(verdicts.judgement(event, change, told))
            if event.kind in ("check", "gone"):
                self._write_off_replaced(node, now)
        if event.gpu in self.records:
            self._reply(event.node, event.journal).gpus.add(event.gpu)

    def on_time_passed(self, seconds: float, now: datetime) -> None:
        """Count only time in which the bus was known to work."""
        self._clock += seconds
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
        node.sessions, node.name_clash, node.silent_since = {}, False, now
        self._inherited.discard(name)
        for gpu in node.published.keys() & self._uuid_clashes.keys():
            self._review_uuid_clash(gpu, self._uuid_clashes[gpu], now)
        self._publish_node(name, now)

    def _ask_about_unnamed(self, name: str, session: Session) -> None:
        """The agent reports these as gone. It is asked only once it is known to be the node's only
        agent, since they might be another's."""
        node = self._nodes[name]
        waited = self._clock >= session.hello_at + self.silence_seconds / 3
        if node.has_unnamed and waited:
            node.has_unnamed = False
            self._reply(name).gpus |= node.gpus

    def _look_for_name_clash(self, name: str, now: datetime) -> None:
        node = self._nodes[name]
        if len(node.sessions) == 1 and not node.name_clash:
            return
        since = self._clock - self.silence_seconds
        node.sessions = {key: one for key, one in node.sessions.items() if one.heard_at > since}
        clash = overlap(node.sessions.values(), self.silence_seconds / 15)
        if clash and not node.name_clash:
            node.name_clash = True
            self._publish_node(name, now)
        elif node.name_clash and not clash and since > 0:  # A new leader first listens for both.
            # The agent that remains is asked for its hello, and sends its inventory with it.
            node.name_clash, node.session = False, None

    def _look_for_uuid_clashes(self, name: str, now: datetime) -> None:
        """The node is running, so any GPU that it has not reported gone is still there."""
        node = self._nodes[name]
        for gpu in list(self._records.reported_elsewhere.get(name, ())):
            record, clashing = self.records[gpu], self._uuid_clashes.get(gpu, set())
            judged = record.judged.get(node.journal, -1)
            if name not in clashing and judged >= node.awaited.get(gpu, 0):
                self._review_uuid_clash(gpu, {*clashing, name, record.node or name}, now)

    def _review_uuid_clash(self, gpu: str, nodes: set[str], now: datetime) -> None:
        """Of `nodes`, those that still run and report the GPU clash, or the only one gets it."""
        record = self.records[gpu]
        running = {
            name
            for name in nodes
            if name in (record.node, *record.other_nodes)
            and self._node(name).silent_seconds < self.silence_seconds
        }
        if running and record.node not in running:
            self._keep(record := hand_over(record, min(running)), now)
        self._uuid_clashes[gpu] = running
        if len(running) < 2:
            del self._uuid_clashes[gpu]
        for name in nodes - running - {record.node}:
            self._show(name, record, (), now)
        if record.node:
            self._publish(record.node, record, now)

    def forget_one(self, silent_since: datetime) -> tuple[str, set[str]] | None:
        """Drops a node that has been silent that long, and returns it with its GPUs. One with an
        open fault or a hold is kept. Call it when there is nothing left to `take`."""
        timeouts_seconds = _TIMEOUTS_BEFORE_FORGETTING * self.silence_seconds
        for name, node in self._nodes.items():
            if node.silent_seconds >= timeouts_seconds and node.only_silent_before(silent_since):
                del self._nodes[name]
                for gpu in node.gpus:
                    self._drop_record(gpu)
                return name, node.gpus
        return None

    def retire(
        self, name: str, now: datetime, *, even_if_running: bool
    ) -> tuple[set[str], set[str]]:
        """Drops a node at once. Returns its GPUs that are dropped too, and those whose records are
        kept for their faults. Raises `UserError`."""
        node = self._nodes.get(name)
        if node is None:
            raise UserError(f"no node is named {name}{suggest(name, self._nodes)}")
        quiet_seconds = self.silence_seconds / 3  # two heartbeats
        if node.silent_seconds < quiet_seconds and not even_if_running:
            raise UserError(
                f"the agent of {name} may be running, and would bring the node back; "
                f"stop it, and try again {quiet_seconds:g} seconds later"
            )
        self._fall_silent(name, now)  # A card that another node reports too becomes that one's.
        records = [self.records[gpu] for gpu in node.gpus]
        kept = {one.gpu for one in records if one.faults or one.hold or one.locked}
        for one in records:
            left = replace(one, node=None, left_at=now, left_with=name, revision=one.revision + 1)
            self._keep(left, now)
        dropped = {one.gpu for one in records} - kept
        for gpu in dropped:
            self._drop_record(gpu)
        del self._nodes[name]
        self._summarise.discard(name)
        self._batch.summaries[name] = NodeHealth(node=name, groups=())
        self._batch.replies = {k: one for k, one in self._batch.replies.items() if k[0] != name}
        return dropped, kept

    def greet_if_back(self, name: str) -> None:
        """An agent that came back while its node was being purged sends its inventory again."""
        if name in self._nodes:
            self._reply(name).ask = "hello"

    def drop_spare_record(self, left_before: datetime) -> str | None:
        """Returns the GPU, if one that is on no node need no longer be remembered."""
        if gpu := self._records.spares.due(left_before):
            self._drop_record(gpu)
        return gpu

    def _drop_record(self, gpu: str) -> None:
        self._records.drop(gpu)
        self._uuid_clashes.pop(gpu, None)
        self._batch.records.pop(gpu, None)
        for reply in self._batch.replies.values():
            reply.gpus.discard(gpu)

    def _node(self, name: str) -> NodeState:
        return self._nodes.get(name) or self._nodes.setdefault(name, NodeState())

    def _reply(self, name: str, journal: str = "") -> Reply:
        journal = journal or (self._nodes[name].journal if name in self._nodes else "")
        return self._batch.replies.setdefault((name, journal), Reply())

    def _keep(self, record: GpuState, now: datetime, *, write: bool = True) -> None:
        before = self.records.get(record.gpu)
        if before and before.node and not record.node and record.left_at == before.left_at:
            record = replace(record, left_at=now, left_with="")
        self._records.put(record)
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
                copy = known if known.revision else unreadable(progress.gpu, error, now)
            elsewhere = known.node not in (None, hello.node) and not known.lost
            if copy.gpu == known.gpu and copy.revision > known.revision and not elsewhere:
                record = copy
        if record.node is None and record.left_with == hello.node:
            record = replace(record, node=hello.node, left_with="", revision=record.revision + 1)
        if progress.judged > record.judged.get(hello.journal, 0):
            record = mark_judged(record, hello.journal, progress.judged)
        if record is not known:
            self._keep(record, now)

    def _write_off_replaced(self, node: NodeState, now: datetime) -> None:
        """A lost card is no longer missed once a newcomer has taken its slot."""
        records = [self.records[gpu] for gpu in node.gpus]
        for lost in (record for record in records if record.lost):
            if any(replaces(other, lost) for other in records):
                self._keep(replace(lost, node=None, revision=lost.revision + 1), now)

    def _publish_node(self, name: str, now: datetime) -> None:
        node = self._nodes[name]
        records = (self.records[gpu] for gpu in node.gpus)
        for record in sorted(records, key=lambda r: (not r.is_out, r.gpu)):
            self._publish(name, record, now)
        for gpu in (node.published.keys() | node.half_published.keys()) - node.gpus:
            if name not in self._uuid_clashes.get(gpu, ()):
                self._show(name, self.records.get(gpu) or GpuState(gpu=gpu), (), now)

    def _publish(
        self, name: str, record: GpuState, now: datetime, cause: tuple[Event, Change] | None = None
    ) -> Groups:
        """Returns what the cause told the devices."""
        node = self._nodes[name]
        clashing = self._uuid_clashes.get(record.gpu, set())
        unknown = uuid_clash(clashing) if clashing else None
        if node.name_clash:
            unknown = NAME_CLASH
        elif node.session is None and not clashing:
            unknown = self._silent
        if unknown is None and not node.caught_up(record):
            if not (cause or record.is_out):
                return ()  # No flicker for the moment that a restart takes.
            unknown = CATCHING_UP
        groups = verdicts.standing(record, unknown, now)
        told = tuple(verdicts.told(record, groups, *cause)) if cause else ()
        for each in clashing | {name}:
            self._show(each, record, groups, now, told)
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
