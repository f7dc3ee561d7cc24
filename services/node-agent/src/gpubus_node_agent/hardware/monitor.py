"""Turns the worker's reports and the kernel log's entries into a node's events and inventory."""

import time
from collections.abc import Callable, Iterable

import msgspec
import structlog
from msgspec import Struct

from gpubus.model.devices import Gpu
from gpubus.protocol.agent import Reading, Source
from gpubus.protocol.messages import encode
from gpubus_node_agent.driver.base import PolledGpu, Xid
from gpubus_node_agent.driver.worker import Polled
from gpubus_node_agent.hardware.xid_duplicates import XidKey
from gpubus_node_agent.hardware.xid_feed import XidFeed
from gpubus_node_agent.kernel_log.parser import Entry
from gpubus_node_agent.node import Node
from gpubus_node_agent.settings import Sharing
from gpubus_node_agent.store.journal import Journal

log = structlog.get_logger()

LogEntries = Iterable[tuple[int, Entry]]  # each with its position

_SAVE_COUNTERS_SECONDS = 300


class MonitorState(Struct, kw_only=True):
    """What the agent must know of its hardware after a restart."""

    boot: str
    log_position: int = -1
    paused: bool = False  # by an operator
    driver_version: str | None = None
    present: dict[str, Gpu] = {}
    slots: dict[str, str] = {}  # the UUID last seen at each PCI address
    since_reset: dict[str, dict[str, int]] = {}


class Monitor:
    """Compares each poll with the last, and records what changed as events."""

    def __init__(
        self,
        node: Node,
        journal: Journal,
        boot: str,
        sharing: Sharing,
        poll_now: Callable[[str], int],
        has_log: bool,
    ) -> None:
        self._node = node
        self._journal = journal
        self._sharing = sharing
        self._has_log = has_log
        self._xids = XidFeed(node, poll_now, has_log)
        self._poll_now = poll_now
        self._checked: dict[str, tuple[Gpu | None, Reading | None, str | None]] = {}
        self._no_driver: str | None = None
        self._saved_at = 0.0
        self.cards: dict[str, PolledGpu] = {}  # as the running worker last saw them
        saved = journal.named(node.name).get("hardware")
        state = msgspec.json.decode(saved, type=MonitorState) if saved else MonitorState(boot=boot)
        if state.boot != boot:
            state = MonitorState(boot=boot, present=state.present, slots=state.slots)
        self.state = state
        node.outbox.log_position = state.log_position

    def save(self) -> None:
        if not self._xids.has_delayed:
            self.state.log_position = self._node.outbox.log_position
        self._journal.put(self._node.name, "hardware", encode(self.state))
        self._saved_at = time.monotonic()

    def begin(self, driver_version: str, polls: list[Polled], missed: LogEntries) -> None:
        """A worker has started. `missed` is what was logged before it did."""
        self._no_driver = None
        self.state.driver_version = driver_version
        self._checked.clear()
        answering = {poll.gpu for poll in polls if not poll.lost}
        for poll in polls:
            if poll.card:
                self._take(poll.card)
        # Cards first, so that each line finds its devices. Readings last: they are newer than the
        # lines, and tell whether a card has been reset since.
        if missed := list(missed):
            for uuid, card in self.cards.items():
                self._check(
                    uuid, self._sharing.with_devices(card.gpu), None, self._why_unmonitored(card)
                )
            self._read(missed)
        for gpu in {*self._node.outbox.gpus, *self.state.present} - answering:
            self._lose(gpu)
        for poll in polls:
            if not poll.lost:
                self._report(poll)
        for gpu in self._node.outbox.gpus:
            self._xids.flush(gpu)
        self._publish()

    def end(self, why: str) -> None:
        """No worker runs. The inventory stays as it was, but nobody watches it."""
        self._no_driver = why
        self.cards.clear()
        for gpu in {*self._node.outbox.gpus, *self.state.present}:
            self._xids.flush(gpu)
            self._check(gpu, None, None, why)
        self._xids.recovery_actions.clear()
        self._publish()

    def on_poll(self, poll: Polled) -> None:
        if poll.lost:
            self._lose(poll.gpu)
            self._publish()
            return
        changed = poll.card is not None and self._take(poll.card)
        self._report(poll)
        if changed:
            self._publish()
        elif time.monotonic() - self._saved_at > _SAVE_COUNTERS_SECONDS:
            self.save()

    def on_xid(self, xid: Xid) -> None:
        self._xids.add(self._xid_key(xid.gpu, xid.xid, xid.gi, xid.ci), "driver")

    def on_log(self, entries: LogEntries) -> None:
        position = self._node.outbox.log_position
        self._read(entries)
        if position != self._node.outbox.log_position:
            self.save()

    def before_clear(self, gpu: str) -> None:
        self._xids.flush(gpu)

    def account_for(self, gpu: str) -> None:
        if self._no_driver:
            self._check(gpu, None, None, self._no_driver)
        else:
            self._lose(gpu)

    def _take(self, card: PolledGpu) -> bool:
        """Returns whether there is anything new to save and publish."""
        uuid, state = card.gpu.uuid, self.state
        before = state.since_reset.get(uuid, {})
        restarted = [name for name, n in card.since_reset.items() if n < before.get(name, 0)]
        if restarted:
            self._reset(uuid, f"its {restarted[0]} counter has started again")
        gpu, known = self._sharing.with_devices(card.gpu), state.present.get(uuid)
        self.cards[uuid], state.present[uuid], state.slots[gpu.pci] = card, gpu, uuid
        state.since_reset[uuid] = card.since_reset
        self._xids.recovery_actions[uuid] = card.reading.recovery_action
        return gpu != known or bool(restarted) or before.keys() != card.since_reset.keys()

    def _reset(self, gpu: str, evidence: str, source: Source = "driver") -> None:
        self._xids.flush(gpu)
        self._node.record(gpu, "reset", source, text=evidence)
        self._checked.pop(gpu, None)  # Health waits for the checks that follow a reset.

    def _report(self, poll: Polled) -> None:
        if card := poll.card:
            self._xids.polled(poll.gpu, poll.request, card.reading.recovery_action)
            self._check(
                poll.gpu, self.state.present[poll.gpu], card.reading, self._why_unmonitored(card)
            )
        else:
            self._check(poll.gpu, None, None, poll.error)

    def _why_unmonitored(self, card: PolledGpu) -> str | None:
        if card.no_events and not self._has_log:
            return card.unmonitored or f"{card.no_events}, and the kernel log cannot be read"
        return card.unmonitored

    def _check(
        self, gpu: str, card: Gpu | None, reading: Reading | None, unmonitored: str | None
    ) -> None:
        if self._checked.get(gpu) != (card, reading, unmonitored):
            self._checked[gpu] = card, reading, unmonitored
            self._node.record(gpu, "check", card=card, reading=reading, unmonitored=unmonitored)
            if unmonitored:
                log.warning("GPU is not monitored", gpu=gpu, cause=unmonitored)

    def _lose(self, gpu: str) -> None:
        for known in (self.cards, self.state.present, self._checked):
            known.pop(gpu, None)
        self._node.record(gpu, "gone")

    def _publish(self) -> None:
        self.save()
        gpus = tuple(sorted(self.state.present.values(), key=lambda gpu: gpu.pci))
        self._node.set_gpus(gpus, self.state.driver_version)

    def _xid_key(self, gpu: str, xid: int, gi: int | None, ci: int | None) -> XidKey:
        known = self.state.present.get(gpu)
        off_mig = known is not None and known.mig is None
        return (gpu, xid, None, None) if off_mig else (gpu, xid, gi, ci)

    def _read(self, entries: LogEntries) -> None:
        logged_slots: dict[str, str] = {}  # An old line may be of a card since swapped.
        for position, entry in entries:
            self._node.outbox.log_position = position
            gpu = logged_slots.get(entry.pci) or self.state.slots.get(entry.pci)
            if entry.kind == "uuid":
                logged_slots[entry.pci] = entry.text
            elif entry.kind == "driver_loaded":
                logged_slots.clear()
                for uuid in self._node.outbox.gpus:
                    self._reset(uuid, "the driver was loaded again", source="kernel_log")
                    self._poll_now(uuid)
            elif entry.kind == "sxid":
                log.warning("NVSwitch error", pci=entry.pci, sxid=entry.code, text=entry.text)
            elif gpu is None:
                log.warning("Xid of a GPU that was never seen", pci=entry.pci, xid=entry.code)
            else:
                self._on_logged_xid(gpu, entry)

    def _on_logged_xid(self, gpu: str, entry: Entry) -> None:
        if self._no_driver:
            # Should its counters start again, nothing tells whether before this Xid or after.
            self.state.since_reset.pop(gpu, None)
        key = self._xid_key(gpu, entry.code, entry.gi, entry.ci)
        self._xids.add(key, "log" if entry.kind == "xid" else "log_words", entry.text)
