"""From a GPU's state to the state of each of its logical devices."""

from collections.abc import Iterator
from datetime import datetime

from msgspec.structs import replace

from gpubus.protocol.agent import Event
from gpubus.protocol.health import DeviceGroup, Judgement
from gpubus_health.faults import gravest
from gpubus_health.gpu_state import Fault, GpuState, UnknownCause
from gpubus_health.repairs import shown_for_repair
from gpubus_health.scope import reaches
from gpubus_health.transitions import Change

Groups = tuple[DeviceGroup, ...]

CATCHING_UP = UnknownCause("catching_up", "Health has not judged all of this GPU's events yet.")


def standing(state: GpuState, unknown: UnknownCause | None, now: datetime) -> Groups:
    """The devices, grouped by the gravest thing that is true of each."""
    card = state.card
    if card is None:
        return ()
    open_faults = (*state.faults, state.hold) if state.hold else state.faults
    unheard = unknown not in (None, CATCHING_UP)
    if repair := shown_for_repair(state):
        return (_failed(state, repair, tuple(device.id for device in card.devices), unheard),)
    if not card.devices:  # in MIG mode with no instance
        whole = [fault for fault in open_faults if fault.whole_card]
        return (_failed(state, gravest(whole), (), unheard),) if whole else ()
    if unknown is None and state.unmonitored:
        unknown = UnknownCause("unmonitored", f"Faults would go unseen: {state.unmonitored}.")
    unknown = unknown or state.not_ready
    if not open_faults:
        return (_without_fault(state, unknown, now, tuple([device.id for device in card.devices])),)
    causes: dict[str, Fault] = {}
    for fault in open_faults:
        for device in fault.reached(card):
            causes[device.id] = gravest((causes.get(device.id, fault), fault))
    members: dict[Fault | None, list[str]] = {}
    for device in card.devices:
        members.setdefault(causes.get(device.id), []).append(device.id)
    return tuple(
        _failed(state, cause, tuple(ids), unheard)
        if cause
        else _without_fault(state, unknown, now, tuple(ids))
        for cause, ids in members.items()
    )


def _failed(state: GpuState, fault: Fault, devices: tuple[str, ...], unheard: bool) -> DeviceGroup:
    message = fault.message
    if state.locked and fault.reason != "repeated_faults":
        message += " After repeated failures, it stays out until `gpubus clear`."
    if state.hold and fault is not state.hold:
        message += f" {state.hold.message}"
    return DeviceGroup(
        gpu=state.gpu,
        devices=devices,
        state="unhealthy",
        xid=fault.xid,
        action=fault.action,
        reason=fault.reason,
        message=message,
        event_id=fault.event_id,
        time=fault.time,
        repair=state.repair,
        held=state.hold is not None,
        unheard=unheard,
    )


def _without_fault(
    state: GpuState, unknown: UnknownCause | None, now: datetime, devices: tuple[str, ...]
) -> DeviceGroup:
    reason, message = ("degraded", state.degraded) if state.degraded else ("ok", "In service.")
    return DeviceGroup(
        gpu=state.gpu,
        devices=devices,
        state="unknown" if unknown else "healthy",
        action="none",
        reason=unknown.reason if unknown else reason,
        message=unknown.message if unknown else message,
        time=now,
    )


def told(state: GpuState, groups: Groups, event: Event, change: Change) -> Iterator[DeviceGroup]:
    """The messages for the devices that an event reaches."""
    reached = None
    if state.card and (change.gi is not None or change.ci is not None):
        reached = {d.id for d in state.card.devices if reaches(change.gi, change.ci, d)}
    for group in groups:
        devices = group.devices
        if reached is not None and not (devices := tuple(d for d in devices if d in reached)):
            continue
        if group.state == "healthy":
            group = replace(group, action=change.action)
        if group.reason == "ok":
            group = replace(group, reason=change.reason, message=change.message)
        elif group.event_id != event.id and not group.message.startswith(change.message):
            # A mild event must not hide why the device is out or degraded, nor what to do about it.
            group = replace(group, message=f"{group.message} Also: {change.summary}")
        yield replace(group, devices=devices, xid=change.xid, event_id=event.id, time=event.time)


def _verdict(group: DeviceGroup) -> tuple[object, ...]:
    return group.state, group.xid, group.action, group.reason, group.message


def same(before: Groups, after: Groups) -> bool:
    def summarised(groups: Groups) -> list[object]:
        return [(g.devices, _verdict(g), g.repair, g.held, g.unheard) for g in groups]

    return summarised(before) == summarised(after)


def changed(before: Groups, after: Groups, already_told: set[str]) -> Iterator[DeviceGroup]:
    old = {device: _verdict(group) for group in before for device in group.devices}
    for group in after:
        verdict = _verdict(group)
        if ids := [d for d in group.devices if old.get(d) != verdict and d not in already_told]:
            yield replace(group, devices=tuple(ids))


def removed(before: Groups, after: Groups, now: datetime) -> Iterator[DeviceGroup]:
    """A last message for each device that no longer exists."""
    remaining = {device for group in after for device in group.devices}
    for group in before:
        if gone := tuple(device for device in group.devices if device not in remaining):
            yield DeviceGroup(
                gpu=group.gpu,
                devices=gone,
                state="unhealthy" if group.state == "unhealthy" else "unknown",
                action="none",
                reason="removed",
                message="The device no longer exists on this node.",
                time=now,
            )


def judgement(event: Event, change: Change, messages: Groups) -> Judgement:
    states = {group.state for group in messages}
    return Judgement(
        node=event.node,
        gpu=event.gpu,
        devices=tuple(device for group in messages for device in group.devices),
        state="unhealthy" if "unhealthy" in states else min(states, default="unknown"),
        xid=change.xid,
        gi=change.gi,
        ci=change.ci,
        action=change.action,
        reason=change.reason,
        message=change.message,
        detail=event.text if event.kind in ("xid", "fault") else "",
        event_id=event.id,
        time=event.time,
        repair=event.repair,
    )
