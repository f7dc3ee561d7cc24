"""Faults that polling finds and events miss."""

from collections.abc import Iterator
from datetime import timedelta

from msgspec.structs import replace

from gpubus.protocol.agent import Event, Reading
from gpubus.xids import Action
from gpubus_health import faults
from gpubus_health.gpu_state import GpuState
from gpubus_health.policy import ADVICE, GRAVE, Policy, driver_request

# How long the counters may trail the Xid that explains them.
_COUNTER_LAG = timedelta(seconds=60)


def judge_reading(state: GpuState, event: Event, reading: Reading, policy: Policy) -> GpuState:
    """Only a change opens a fault, so that an operator's clear stands until something is new."""
    asked = state.driver_asks
    if state.reading and state.reading.remap_pending and reading.remap_pending is False:
        state, asked = faults.outlive(state), 0  # a remap takes effect only at a reset
    if reading.recovery_action is not None:
        state = faults.driver_now_asks(state, reading.recovery_action)
    before = state.reading or Reading()
    state = replace(state, faults=tuple(f for f in state.faults if not f.outlived))
    if reading.alarm != before.alarm:
        state = faults.close(state, "vendor_alarm")

    xid_at, read_at = state.memory_xid_at, state.read_at
    explained = xid_at is not None and (
        read_at is None or xid_at >= read_at or event.time - xid_at < _COUNTER_LAG
    )
    findings = _findings(replace(before, recovery_action=asked), reading, explained)
    for reason, action, finding in () if policy.disable_all else findings:
        message = f"{finding}. {ADVICE[action]}"
        fault = faults.caused_by(event, reason=reason, action=action, message=message)
        state = faults.add(state, fault)
    return replace(state, reading=reading, read_at=event.time)


def _findings(before: Reading, now: Reading, explained: bool) -> Iterator[tuple[str, Action, str]]:
    if now.recovery_action and now.recovery_action != before.recovery_action:
        request, action = driver_request(now.recovery_action)
        yield "recovery_action", action, f"The driver asks for {request}"
    if now.remap_failed and not before.remap_failed:
        yield "remap_failed", "support", "A bad memory row could not be remapped"
    if now.alarm and now.alarm != before.alarm and now.alarm.action in GRAVE:
        yield "vendor_alarm", now.alarm.action, f"Alarm {now.alarm.code}: {now.alarm.text}"
    if explained:
        return
    if (now.ecc_uncorrectable or 0) > (before.ecc_uncorrectable or 0):
        yield "ecc_errors", "reset_gpu", f"Uncorrectable memory errors: {now.ecc_uncorrectable}"
    if now.remap_pending and not before.remap_pending:
        yield "remap_pending", "reset_gpu", "A bad memory row is waiting to be remapped"
