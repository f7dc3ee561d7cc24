"""Turns the worker's reports and the kernel log's entries into a node's events and inventory."""

import time
from collections.abc import Callable, Iterable

import msgspec
import structlog
from msgspec import Struct
from msgspec.structs import replace

from gpubus.model.devices import Gpu
from gpubus.protocol.agent import Alarm, Reading, Source
from gpubus.protocol.messages import encode
from gpubus_node_agent.driver.base import PolledGpu, Xid
from gpubus_node_agent.driver.worker import Polled, Surveyed
from gpubus_node_agent.hardware.degradation import SpeedHistory, Speeds
from gpubus_node_agent.hardware.missing_cards import MissingCards
from gpubus_node_agent.hardware.xid_duplicates import XidKey
from gpubus_node_agent.hardware.xid_feed import XidFeed
from gpubus_node_agent.kernel_log.parser import Entry
from gpubus_node_agent.node import Node
from gpubus_node_agent.settings import HardwareSettings, Sharing
from gpubus_node_agent.store.journal import Journal

log = structlog.get_logger()

LogEntries = Iterable[tuple[int, Entry]]  # each with its position

_Check = tuple[Gpu | None, Reading | None, str | None]

_REPEAT_POLLS = 6  # between two equal checks, while `_is_repeated`


class MonitorState(Struct, kw_only=True):
    """What the agent must know of its hardware after a restart."""

    boot: str
    log_position: int = -1
    paused: bool = False  # by an operator
    driver_version: str | None = None
    present: dict[str, Gpu] = {}
    slots: dict[str, str] = {}  # the UUID last seen at each PCI address
    speeds: dict[str, SpeedHistory] = {}
    missing_slots: set[str] = set()  # reported in this boot, by address alone
    mig_places: set[str] = set()  # where the agent has made a MIG instance in this boot


class Monitor:
    """Compares each poll with the last, and records what changed as events."""

    def __init__(
        self,
        node: Node,
        journal: Journal,
        boot: str,
        sharing: Sharing,
        settings: HardwareSettings,
        poll_now: Callable[[str], int],
        has_log: bool,
    ) -> None:
        self._node = node
        self._journal = journal
        self._sharing = sharing
        self._settings = settings
        self._has_log = has_log
        self._xids = XidFeed(node, poll_now, has_log)
        self._poll_now = poll_now
        self._checked: dict[str, tuple[_Check, float]] = {}  # with the time it was recorded
        self._energy_mj: dict[str, int] = {}
        self._no_driver: str | None = None
        self.cards: dict[str, PolledGpu] = {}  # as the running worker last saw them
        saved = journal.named(node.name).get("hardware")
        state = msgspec.json.decode(saved, type=MonitorState) if saved else MonitorState(boot=boot)
        if state.boot != boot:
            state = MonitorState(
                boot=boot, present=state.present, slots=state.slots, speeds=state.speeds
            )
        self.state = state
        self._speeds = Speeds(state.speeds, settings.poll_seconds)
        self._missing = MissingCards(node, state.missing_slots, settings.pci_devices)
        node.events.log_position = state.log_position

    def save(self) -> None:
        if not self._xids.has_delayed:
            self.state.log_position = self._node.events.log_position
        self._journal.put(self._node.name, "hardware", encode(self.state))

    def begin(self, survey: Surveyed, polls: list[Polled], missed: LogEntries) -> None:
        """A worker has started. `missed` is what was logged before it did."""
        self._no_driver = None
        self.state.driver_version = survey.driver_version
        self._checked.clear()
        self._energy_mj.clear()
        if survey.denied:
            log.warning("the agent may not open every card", left_out=survey.denied)
        answering = {poll.gpu for poll in polls if not poll.lost}
        for poll in polls:
            if poll.card:
                self._take(poll.card)
        # Cards first, so that each line finds its devices. Readings last: they are newer than the
        # lines, and tell whether a card has been reset since.
        if missed := list(missed):
            for uuid, card in self.cards.items():
                self._check(uuid, self._with_devices(card.gpu), None, self._why_unmonitored(card))
            self._read(missed)
        errors = [*survey.unopened, *(poll.error for poll in polls if poll.error)]
        described = {card.gpu.pci for card in self.cards.values()}
        self._missing.on_unopened(errors, described, self.state.slots)
        for gpu in {*self._node.events.gpus, *self.state.present} - answering:
            self._lose(gpu)
        for poll in polls:
            if not poll.lost:
                self._report(poll)
        for gpu in self._node.events.gpus:
            self._xids.flush(gpu)
        self._publish()

    def end(self, why: str) -> None:
        """No worker runs. The inventory stays as it was, but nobody watches it."""
        if why != self._no_driver:
            log.warning("the driver is not open", cause=why)
        self._no_driver = why
        self.cards.clear()
        for gpu in {*self._node.events.gpus, *self.state.present}:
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

    def on_xid(self, xid: Xid) -> None:
        self._xids.add(self._xid_key(xid.gpu, xid.xid, xid.gi, xid.ci), "driver")

    def on_log(self, entries: LogEntries) -> None:
        position = self._node.events.log_position
        self._read(entries)
        if position != self._node.events.log_position:
            self.save()

    def report_missing(self, entries: LogEntries) -> None:
        """Reports the cards that these lines call dead, and leaves the lines to be read later."""
        for _, entry in entries:
            self._missing.on_log(entry, self.state.slots)

    def before_clear(self, gpu: str) -> None:
        self._xids.flush(gpu)
        self._speeds.forget(gpu)  # The operator accepts its links as they are now.
        if gpu not in self.state.present:
            self._free_slot_of(gpu)
        self.save()
        self._poll_now(gpu)

    def record_reset(self, gpu: str, evidence: str) -> None:
        self._reset(gpu, evidence, "operator")
        self._poll_now(gpu)

    def flush_xids(self, gpu: str) -> None:
        self._xids.flush(gpu)

    def account_for(self, gpu: str) -> None:
        if self._no_driver:
            self._check(gpu, None, None, self._no_driver)
        else:
            self._lose(gpu)

    def _take(self, card: PolledGpu) -> bool:
        """Returns whether there is anything new to save and publish."""
        uuid, state = card.gpu.uuid, self.state
        if card.energy_mj is not None:
            # Only while the worker has the driver open. Between two workers the counter also starts
            # again, with no reset, if persistence mode was off for a moment.
            if card.energy_mj < self._energy_mj.get(uuid, 0) / 2:
                self._reset(uuid, "its energy counter has started again")
            self._energy_mj[uuid] = card.energy_mj
        gpu, known = self._with_devices(card.gpu), state.present.get(uuid)
        if known and gpu.architecture == "Ampere" and (known.mig is None) != (gpu.mig is None):
            self._reset(uuid, "its MIG mode has changed")  # Later cards need no reset for that.
        if state.slots.get(gpu.pci) != uuid:
            self._free_slot_of(uuid)
        self.cards[uuid], state.present[uuid], state.slots[gpu.pci] = card, gpu, uuid
        self._missing.on_answer(gpu.pci)
        self._xids.recovery_actions[uuid] = card.reading.recovery_action
        mig_slots = {other.pci for other in state.present.values() if other.mig is not None}
        speed_changed = self._speeds.observe(card, mig_slots, time.monotonic())
        return gpu != known or speed_changed

    def _with_devices(self, gpu: Gpu) -> Gpu:
        return self._sharing.with_devices(gpu, self._node.inventory.nvidia_plugin)

    def _free_slot_of(self, gpu: str) -> None:
        self.state.slots = {pci: uuid for pci, uuid in self.state.slots.items() if uuid != gpu}

    def _reset(self, gpu: str, evidence: str, source: Source = "driver") -> None:
        self._xids.flush(gpu)
        self._node.record(gpu, "reset", source, text=evidence)
        self._checked.pop(gpu, None)  # Health waits for the checks that follow a reset.

    def _report(self, poll: Polled) -> None:
        gpu = self.state.present.get(poll.gpu)
        if card := poll.card:
            self._xids.polled(poll.gpu, poll.request, card.reading.recovery_action)
            reading = replace(card.reading, degraded=self._speeds.causes(poll.gpu))
            self._check(poll.gpu, gpu, reading, self._why_unmonitored(card))
        elif poll.reset_required:
            self._check(poll.gpu, gpu, Reading(reset_required=True), poll.error)
        else:
            self._check(poll.gpu, None, None, poll.error)

    def _why_unmonitored(self, card: PolledGpu) -> str | None:
        if card.no_events and not self._has_log:
            return card.unmonitored or f"{card.no_events}, and the kernel log cannot be read"
        return card.unmonitored

    def _check(
        self, gpu: str, card: Gpu | None, reading: Reading | None, unmonitored: str | None
    ) -> None:
        check, now = (card, reading, unmonitored), time.monotonic()
        last, recorded_at = self._checked.get(gpu, (None, 0.0))
        is_due = now - recorded_at > _REPEAT_POLLS * self._settings.poll_seconds
        if check != last or (is_due and reading and _is_repeated(reading)):
            self._checked[gpu] = check, now
            self._node.record(gpu, "check", card=card, reading=reading, unmonitored=unmonitored)
            if unmonitored and check != last:
                log.warning("GPU is not monitored", gpu=gpu, cause=unmonitored)

    def _lose(self, gpu: str) -> None:
        for known in (self.cards, self.state.present, self._checked):
            known.pop(gpu, None)
        slot = next((pci for pci, uuid in self.state.slots.items() if uuid == gpu), "")
        self._node.record(gpu, "gone", text=self._missing.explanation(slot))

    def _publish(self) -> None:
        self.save()
        gpus = tuple(sorted(self.state.present.values(), key=lambda gpu: gpu.pci))
        self._node.inventory = replace(self._node.inventory, driver_problem=self._no_driver or "")
        self._node.set_gpus(gpus, self.state.driver_version)

    def _xid_key(self, gpu: str, xid: int, gi: int | None, ci: int | None) -> XidKey:
        known = self.state.present.get(gpu)
        off_mig = known is not None and known.mig is None
        return (gpu, xid, None, None) if off_mig else (gpu, xid, gi, ci)

    def _read(self, entries: LogEntries) -> None:
        logged_slots: dict[str, str] = {}  # An old line may be of a card since swapped.
        for position, entry in entries:
            self._node.events.log_position = position
            gpu = logged_slots.get(entry.pci) or self.state.slots.get(entry.pci)
            if entry.kind == "uuid":
                logged_slots[entry.pci] = entry.text
            elif entry.kind == "driver_loaded":
                logged_slots.clear()
                for uuid in self._node.events.gpus:
                    self._reset(uuid, "the driver was loaded again", source="kernel_log")
                    self._poll_now(uuid)
            elif entry.kind == "sxid":
                self._on_switch_error(entry)
            else:
                self._missing.on_log(entry, self.state.slots)
                if gpu is None:
                    log.warning("error of a GPU never seen", pci=entry.pci, text=entry.text)
                elif entry.kind == "pcie_failed":
                    text = "The kernel could not recover the GPU from a PCIe error"
                    self._record_fault(gpu, Alarm("pcie_failed", "reboot_node", text), entry)
                elif entry.kind != "init_failed":  # That card is lost, unless it has started since.
                    key = self._xid_key(gpu, entry.code, entry.gi, entry.ci)
                    self._xids.add(key, "log" if entry.kind == "xid" else "log_words", entry.text)

    def _on_switch_error(self, entry: Entry) -> None:
        log.warning("NVSwitch error", pci=entry.pci, sxid=entry.code, text=entry.text)
        if not entry.fatal:
            return
        port = "" if entry.link is None else f", port {entry.link}"
        text = f"SXid {entry.code}: fatal error of the NVSwitch at {entry.pci}{port}"
        # A port with no known GPU may join two switches, and so carry every GPU's traffic.
        behind = self._speeds.gpus_behind(entry.pci, entry.link) & self.state.present.keys()
        alarm = Alarm("sxid", "reset_gpu" if behind else "reboot_node", text)
        for gpu in behind or self.state.present:
            self._record_fault(gpu, alarm, entry)

    def _record_fault(self, gpu: str, alarm: Alarm, entry: Entry) -> None:
        self._node.record(gpu, "fault", "kernel_log", alarm=alarm, text=entry.text)
        self._poll_now(gpu)


def _is_repeated(reading: Reading) -> bool:
    """What health makes of these can change while they last: with its settings, with the room under
    its cap on degraded cards, and with an upgrade from a version that did not know them."""
    slow = reading.degraded, reading.alarm
    unusable = reading.fabric_registering, reading.fabric_error, reading.compute_prohibited
    faulty = reading.reset_required, reading.retirement_pending, reading.sram_failed
    return any((*slow, *unusable, *faulty))
