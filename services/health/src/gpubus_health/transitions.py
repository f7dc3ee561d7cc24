"""How each kind of event changes a GPU's state. No I/O, and no clock but the event's."""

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
from gpubus_health.repairs import judge_step
from gpubus_health.scope import given

STRIKES_TO_LOCK = 3
STRIKE_WINDOW = timedelta(hours=24)
JOURNALS_REMEMBERED = 4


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


def is_next(state: GpuState, event: Event) -> bool:
    return event.after <= state.judged.get(event.journal, 0) < event.seq


def step(state: GpuState, event: Event, policy: Policy, may_take_out: bool = False) -> Step:
    """Judges the event that `is_next`. `may_take_out`: if the GPU is degraded, the cap has room."""
    after = mark_judged(state, event.journal, event.seq)
    if state.node not in (None, event.node) and event.card is None:
        return after, None  # from the node that the card has left
    after = _follow_log(after, event, new_journal=event.journal not in state.judged)
    if event.source == "kernel_log" and event.log_position <= after.log_floor:
        return after, None
    after = replace(after, boot=after.boot or event.boot)  # A log line may precede any check.
    after, change = TRANSITIONS[event.kind](after, event, policy)
    if event.reading is not None:
        after, about_speed = _follow_degradation(state, after, event, may_take_out)
        change = change or about_speed
    if after.failing and not state.failing:
        recent = (at for at in after.strikes if event.time - at < STRIKE_WINDOW)
        strikes = (*recent, event.time)[-STRIKES_TO_LOCK:]
        after = replace(after, strikes=strikes, locked=len(strikes) == STRIKES_TO_LOCK)
    elif after.locked and not after.failing:
        message = f"The GPU failed {STRIKES_TO_LOCK} times in 24 hours. {ADVICE['support']}"
        change = Change("repeated_faults", message, "support")
        after = _open(after, event, change)
    return after, change


def _follow_degradation(
    before: GpuState, state: GpuState, event: Event, may_take_out: bool
) -> Step:
    take_out = may_take_out and state.degraded is not None
    if (state.degraded, take_out) == (before.degraded, state.has("degraded")):
        return state, None
    state = faults.close(state, "degraded")
    if state.degraded is None:
        return state, Change("recovered", "The GPU is no longer degraded.")
    if not take_out:
        return state, Change("degraded", state.degraded)
    change = Change(
        "degraded", f"{state.degraded} It is out of service until that ends.", "inspect"
    )
    return _open(state, event, change), change


def mark_judged(state: GpuState, journal: str, seq: int) -> GpuState:
    others = [entry for entry in state.judged.items() if entry[0] != journal]
    judged = dict([*others, (journal, seq)][-JOURNALS_REMEMBERED:])
    return replace(state, revision=state.revision + 1, judged=judged)


def _follow_log(state: GpuState, event: Event, new_journal: bool) -> GpuState:
    if event.boot != state.boot:
        return replace(state, log_read=event.log_position, log_floor=-1)
    # An agent that starts empty reads the whole log again.
    floor = state.log_read if new_journal else state.log_floor
    return replace(state, log_read=max(state.log_read, event.log_position), log_floor=floor)


def _open(state: GpuState, event: Event, change: Change) -> GpuState:
    return faults.add(state, faults.caused_by(event, **change._asdict()))


def _xid(state: GpuState, event: Event, policy: Policy) -> Step:
    if event.xid is None:
        return state, None
    action = policy.action(event.xid, event.text, event.recovery_action)
    times = f", {event.count} times" if event.count > 1 else ""
    message = f"Xid {event.xid}{times}: {meaning(event.xid).description}. {ADVICE[action]}"
    change = Change("xid", message, action, event.xid, given(event.gi), given(event.ci))
    if event.xid in faults.MEMORY_XIDS:
        state = replace(state, memory_xid_at=event.time)
    if event.xid == RECOVERY_ACTION_CHANGED:
        asked = stated_recovery_action(event.xid, event.text, event.recovery_action)
        if asked is not None:
            # The driver speaks of the whole card, whichever instance the line names.
            state = faults.driver_now_asks(state, asked)
            change = change._replace(reason="recovery_action", gi=None, ci=None)
    return (_open(state, event, change) if action in GRAVE else state), change


def _fault(state: GpuState, event: Event, policy: Policy) -> Step:
    alarm = event.alarm
    if alarm is None or not policy.heeds(alarm.code):
        return state, None
    change = Change(alarm.code, f"{alarm.text}. {ADVICE[alarm.action]}", alarm.action)
    return (_open(state, event, change) if alarm.grave else state), change


def _check(state: GpuState, event: Event, policy: Policy) -> Step:
    before = state
    # Another node's boot id is no evidence of anything.
    moved = event.card is not None and state.card is not None and state.node != event.node
    if state.boot != event.boot and not moved:
        state = faults.outlive(state)
    if state.node != event.node and event.card:
        state = replace(state, node=event.node, arrived=event.time, first_slot=event.card.pci)
    state = replace(state, boot=event.boot, unmonitored=event.unmonitored)
    if event.reading is not None or (event.card and event.unmonitored is None):
        state = faults.close(state, "gpu_lost")
    if event.card:
        state = faults.redescribe(state, event.card, event.time)
    if event.reading is not None:
        state = judge_reading(state, event, event.reading, policy)

    if opened := [fault for fault in state.faults if fault.event_id == event.id]:
        worst = faults.gravest(opened)
        return state, Change(worst.reason, worst.message, worst.action)
    was_out, is_out = (one.failing or one.has("fabric_failed") for one in (before, state))
    if was_out and not is_out:
        return state, Change("recovered", "The fault is gone, and the GPU passes its checks.")
    return state, None


def _reset(state: GpuState, event: Event, _: Policy) -> Step:
    change = Change("reset", f"The GPU was reset: {event.text}.") if state.failing else None
    return replace(faults.outlive(state), log_floor=state.log_read), change


def _gone(state: GpuState, event: Event, _: Policy) -> Step:
    if state.lost or state.node is None:
        return state, None
    message = (
        f"{event.text or 'The GPU has vanished or no longer answers'}. Reboot the node; "
        "if the card was removed on purpose, run `gpubus clear`."
    )
    change = Change("gpu_lost", message, "reboot_node")
    return _open(state, event, change), change


def _hold(state: GpuState, event: Event, _: Policy) -> Step:
    message = f"Held by an operator: {event.text.rstrip('.')}. `gpubus clear` ends the hold."
    change = Change("held", message, "clear")
    return replace(state, hold=faults.caused_by(event, **change._asdict())), change


def _clear(state: GpuState, event: Event, _: Policy) -> Step:
    node = None if state.lost else state.node
    state = replace(state, node=node, faults=(), hold=None, locked=False, log_floor=state.log_read)
    state = replace(state, repair=None, repair_hold=None)
    why = f": {event.text.rstrip('.')}" if event.text else ""
    return state, Change("cleared", f"Cleared by an operator{why}.")


def _repair(state: GpuState, event: Event, _: Policy) -> Step:
    if event.repair is None:
        return state, None
    state, said = judge_step(state, event, event.repair)
    return state, Change(said.reason, said.message, said.action)


TRANSITIONS: dict[EventKind, Callable[[GpuState, Event, Policy], Step]] = {
    "xid": _xid,
    "fault": _fault,
    "check": _check,
    "reset": _reset,
    "gone": _gone,
    "hold": _hold,
    "clear": _clear,
    "repair": _repair,
}
