"""Faults that polling finds and events miss."""

from collections.abc import Iterator
from datetime import timedelta
from typing import NamedTuple

from msgspec.structs import replace

from gpubus.protocol.agent import Event, Reading
from gpubus.xids import Action
from gpubus_health import faults
from gpubus_health.gpu_state import GpuState, UnknownCause
from gpubus_health.policy import ADVICE, Policy, driver_request

# How long the counters may trail the Xid that explains them.
_COUNTER_LAG = timedelta(seconds=60)

_FABRIC_NOT_READY = UnknownCause(
    "fabric_not_ready",
    "The GPU has not joined its NVLink fabric, so CUDA would fail. Start Fabric Manager; in "
    "shared-NVSwitch mode, activate the GPU's partition.",
)
_COMPUTE_PROHIBITED = UnknownCause(
    "compute_prohibited",
    "The GPU's compute mode is Prohibited, so CUDA would fail. `nvidia-smi -c 0` ends that.",
)


class _Finding(NamedTuple):
    reason: str
    action: str
    message: str


def _advised(reason: str, action: Action, what: str) -> _Finding:
    return _Finding(reason, action, f"{what}. {ADVICE[action]}")


def judge_reading(state: GpuState, event: Event, reading: Reading, policy: Policy) -> GpuState:
    """Only a change opens a fault, so that an operator's clear stands until something is new."""
    asked = state.driver_asks
    if state.reading and _shows_reset(state.reading, reading):
        state, asked = faults.outlive(state), 0
    if reading.recovery_action is not None:
        state = faults.driver_now_asks(state, reading.recovery_action)
    before = state.reading or Reading()
    state = _close_ended(state, before, reading)

    xid_at, read_at = state.memory_xid_at, state.read_at
    explained = xid_at is not None and (
        read_at is None or xid_at >= read_at or event.time - xid_at < _COUNTER_LAG
    )
    for finding in _findings(replace(before, recovery_action=asked), reading, explained):
        if policy.heeds(finding.reason):
            state = faults.add(state, faults.caused_by(event, **finding._asdict()))
    if before.remap_pending and reading.remap_pending is None:
        # MIG instances hide it. It is still pending, and its end will still show a reset.
        reading = replace(reading, remap_pending=True)
    return replace(
        state,
        reading=reading,
        read_at=event.time,
        not_ready=_not_ready(reading, policy),
        degraded=_degraded(reading) if policy.heeds("degraded") else None,
    )


def _shows_reset(before: Reading, now: Reading) -> bool:
    """Only a reset changes these. Counters also restart when the driver reopens a card."""
    remapped = bool(before.remap_pending) and now.remap_pending is False
    return remapped or (before.reset_required and not now.reset_required)


def _close_ended(state: GpuState, before: Reading, now: Reading) -> GpuState:
    kept = [fault for fault in state.faults if not fault.outlived]
    if before.retirement_pending and now.retirement_pending is False:
        # The page is out of use. That needs no reset, so it says nothing of other faults.
        kept = [f for f in kept if f.xid not in faults.MEMORY_XIDS and f.reason != "ecc_errors"]
    state = replace(state, faults=tuple(kept))
    pending = {now.remap_pending, now.retirement_pending}
    ended = {
        "remap_pending": False in pending and True not in pending,
        "vendor_alarm": now.alarm != before.alarm,
        "fabric_failed": now.fabric_error is None,
    }
    for reason, has_ended in ended.items():
        if has_ended:
            state = faults.close(state, reason)
    return state


def _findings(before: Reading, now: Reading, explained: bool) -> Iterator[_Finding]:
    if now.recovery_action and now.recovery_action != before.recovery_action:
        request, action = driver_request(now.recovery_action)
        yield _advised("recovery_action", action, f"The driver asks for {request}")
    if now.reset_required and not before.reset_required:
        yield _advised("recovery_action", "reset_gpu", "The driver says that a reset is required")
    if now.remap_failed and not before.remap_failed:
        yield _advised("remap_failed", "support", "A bad memory row could not be remapped")
    if now.sram_failed and not before.sram_failed:
        yield _advised("sram_errors", "support", "Errors in SRAM have passed NVIDIA's threshold")
    if now.alarm and now.alarm != before.alarm and now.alarm.grave:
        what = f"Alarm {now.alarm.code}: {now.alarm.text}"
        yield _advised("vendor_alarm", now.alarm.action, what)
    if now.fabric_error and not before.fabric_error:
        advice = "Check Fabric Manager and the switches; the GPU returns when the fabric does."
        yield _Finding("fabric_failed", "inspect", f"{now.fabric_error}. {advice}")
    if explained:
        return
    if (now.ecc_uncorrectable or 0) > (before.ecc_uncorrectable or 0):
        what = f"Uncorrectable memory errors: {now.ecc_uncorrectable}"
        yield _advised("ecc_errors", "reset_gpu", what)
    if now.remap_pending and not before.remap_pending:
        yield _advised("remap_pending", "reset_gpu", "A bad memory row is waiting to be remapped")
    if now.retirement_pending and not before.retirement_pending:
        yield _advised("remap_pending", "reset_gpu", "A bad memory page is waiting to be retired")


def _not_ready(reading: Reading, policy: Policy) -> UnknownCause | None:
    causes = (
        (reading.fabric_registering, _FABRIC_NOT_READY),
        (reading.compute_prohibited, _COMPUTE_PROHIBITED),
    )
    return next((cause for found, cause in causes if found and policy.heeds(cause.reason)), None)


def _degraded(reading: Reading) -> str | None:
    causes = list(reading.degraded)
    if reading.alarm and not reading.alarm.grave:
        causes.append(f"alarm {reading.alarm.code}: {reading.alarm.text}")
    return f"Degraded: {'; '.join(causes)}." if causes else None
