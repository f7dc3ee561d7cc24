"""How each kind of event changes a GPU's record. No I/O, and no clock but the event's."""

from collections.abc import Callable
from datetime import timedelta
from typing import NamedTuple

from msgspec.structs import replace

from gpubus.protocol.agent import Event, EventKind
from gpubus.xids import RECOVERY_ACTION_CHANGED, meaning
from gpubus_health import faults
from gpubus_health.checks import judge_reading
from gpubus_health.gpu_state import GpuState
from gpubus_health.policy import ADVICE, GRAVE, Policy, stated_recovery_action
from gpubus_health.scope import given

STRIKES_TO_LOCK = 3
STRIKE_WINDOW = timedelta(hours=24)
JOURNALS_REMEMBERED = 4

# Each of these raises the ECC count and queues a remap. Its own verdict and scope cover both.
_MEMORY_XIDS = frozenset({48, 94, 95})


class Change(NamedTuple):
    """What an event has to tell the devices that it reaches."""

    reason: str
    message: str
    action: str = "none"
    xid: int | None = None
    gi: int | None = None
    ci: int | None = None

    @property
    def summary(self) -> str:
        """The message without its advice."""
        return self.message.partition(". ")[0].rstrip(".") + "."


Step = tuple[GpuState, Change | None]


def is_next(record: GpuState, event: Event) -> bool:
    return event.after <= record.judged.get(event.journal, 0) < event.seq


def step(record: GpuState, event: Event, policy: Policy) -> Step:
    """Judges the event that `is_next`."""
    after = mark_judged(record, event.journal, event.seq)
    if record.node not in (None, event.node) and event.card is None:
        return after, None  # from the node that the card has left
    after = _follow_log(after, event, new_journal=event.journal not in record.judged)
    if event.source == "kernel_log" and event.log_position <= after.log_floor:
        return after, None
    after, news = TRANSITIONS[event.kind](after, event, policy)
    if after.failing and not record.failing:
        recent = (at for at in after.strikes if event.time - at < STRIKE_WINDOW)
        strikes = (*recent, event.time)[-STRIKES_TO_LOCK:]
        after = replace(after, strikes=strikes, locked=len(strikes) == STRIKES_TO_LOCK)
    elif after.locked and not after.failing:
        message = f"The GPU failed {STRIKES_TO_LOCK} times in 24 hours. {ADVICE['support']}"
        news = Change("repeated_faults", message, "support")
        after = _open(after, event, news)
    return after, news


def mark_judged(record: GpuState, journal: str, seq: int) -> GpuState:
    others = [entry for entry in record.judged.items() if entry[0] != journal]
    judged = dict([*others, (journal, seq)][-JOURNALS_REMEMBERED:])
    return replace(record, revision=record.revision + 1, judged=judged)


def _follow_log(record: GpuState, event: Event, new_journal: bool) -> GpuState:
    if event.boot != record.boot:
        return replace(record, log_read=event.log_position, log_floor=-1)
    # An agent that starts empty reads the whole log again.
    floor = record.log_read if new_journal else record.log_floor
    return replace(record, log_read=max(record.log_read, event.log_position), log_floor=floor)


def _open(record: GpuState, event: Event, news: Change) -> GpuState:
    return faults.add(record, faults.caused_by(event, **news._asdict()))


def _xid(record: GpuState, event: Event, policy: Policy) -> Step:
    if event.xid is None:
        return record, None
    action = policy.action(event.xid, event.text, event.recovery_action)
    times = f", {event.count} times" if event.count > 1 else ""
    message = f"Xid {event.xid}{times}: {meaning(event.xid).description}. {ADVICE[action]}"
    news = Change("xid", message, action, event.xid, given(event.gi), given(event.ci))
    if event.xid in _MEMORY_XIDS:
        record = replace(record, memory_xid_at=event.time)
    if event.xid == RECOVERY_ACTION_CHANGED:
        asked = stated_recovery_action(event.xid, event.text, event.recovery_action)
        if asked is not None:
            # The driver speaks of the whole card, whichever instance the line names.
            record = faults.driver_now_asks(record, asked)
            news = news._replace(reason="recovery_action", gi=None, ci=None)
    return (_open(record, event, news) if action in GRAVE else record), news


def _check(record: GpuState, event: Event, policy: Policy) -> Step:
    before = record
    if record.node != event.node and event.card:
        # Another node's boot id is no evidence of anything.
        record = replace(record, node=event.node, arrived=event.time, first_slot=event.card.pci)
    elif record.boot != event.boot:
        record = faults.outlive(record)
    record = replace(record, boot=event.boot, blind=event.blind)
    if event.card:
        record = faults.redescribe(record, event.card, event.time)
    if event.reading is not None:
        record = judge_reading(record, event, event.reading, policy)

    if opened := [fault for fault in record.faults if fault.event_id == event.id]:
        worst = faults.gravest(opened)
        return record, Change(worst.reason, worst.message, worst.action)
    if before.failing and not record.failing:
        return record, Change("recovered", "The fault is gone, and the GPU passes its checks.")
    return record, None


def _reset(record: GpuState, event: Event, _: Policy) -> Step:
    news = Change("reset", f"The GPU was reset: {event.text}.") if record.failing else None
    return replace(faults.outlive(record), log_floor=record.log_read), news


def _gone(record: GpuState, event: Event, _: Policy) -> Step:
    if record.lost or record.node is None:
        return record, None
    message = (
        "The GPU has vanished or no longer answers. Reboot the node; "
        "if the card was removed on purpose, run `gpubus clear`."
    )
    news = Change("gpu_lost", message, "reboot_node")
    return _open(record, event, news), news


def _hold(record: GpuState, event: Event, _: Policy) -> Step:
    message = f"Held by an operator: {event.text.rstrip('.')}. `gpubus clear` ends the hold."
    news = Change("held", message, "clear")
    return replace(record, hold=faults.caused_by(event, **news._asdict())), news


def _clear(record: GpuState, event: Event, _: Policy) -> Step:
    node = None if record.lost else record.node
    record = replace(
        record, node=node, faults=(), hold=None, locked=False, log_floor=record.log_read
    )
    why = f": {event.text.rstrip('.')}" if event.text else ""
    return record, Change("cleared", f"Cleared by an operator{why}.")


TRANSITIONS: dict[EventKind, Callable[[GpuState, Event, Policy], Step]] = {
    "xid": _xid,
    "check": _check,
    "reset": _reset,
    "gone": _gone,
    "hold": _hold,
    "clear": _clear,
}
