"""From a GPU's record to the state of each of its logical devices."""

from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from msgspec.structs import replace

from gpubus.protocol.agent import Event
from gpubus.protocol.health import DeviceGroup, Judgement
from gpubus_health.faults import gravest
from gpubus_health.gpu_state import Fault, GpuState
from gpubus_health.scope import reaches
from gpubus_health.transitions import Change

Groups = tuple[DeviceGroup, ...]


class UnknownCause(NamedTuple):
    """Why a device without a fault cannot be called healthy."""

    reason: str
    message: str


CATCHING_UP = UnknownCause("catching_up", "Health has not judged all of this GPU's events yet.")


def standing(record: GpuState, doubt: UnknownCause | None, now: datetime) -> Groups:
    """The devices, grouped by the gravest thing that holds for each."""
    card = record.card
    if card is None or not card.devices:
        return ()
    if doubt is None and record.blind:
        doubt = UnknownCause("unmonitored", f"Faults would go unseen: {record.blind}.")
    if not (record.faults or record.hold):
        return (_sound(record, doubt, now, tuple([device.id for device in card.devices])),)
    causes: dict[str, Fault] = {}
    for fault in (*record.faults, record.hold) if record.hold else record.faults:
        for device in fault.reached(card):
            causes[device.id] = gravest((causes.get(device.id, fault), fault))
    members: dict[Fault | None, list[str]] = {}
    for device in card.devices:
        members.setdefault(causes.get(device.id), []).append(device.id)
    return tuple(
        _failed(record, cause, tuple(ids)) if cause else _sound(record, doubt, now, tuple(ids))
        for cause, ids in members.items()
    )


def _failed(record: GpuState, fault: Fault, devices: tuple[str, ...]) -> DeviceGroup:
    message = fault.message
    if record.locked and fault.reason != "repeated_faults":
        message += " After repeated failures, it stays out until `gpubus clear`."
    if record.hold and fault is not record.hold:
        message += f" {record.hold.message}"
    return DeviceGroup(
        gpu=record.gpu,
        devices=devices,
        state="unhealthy",
        xid=fault.xid,
        action=fault.action,
        reason=fault.reason,
        message=message,
        event_id=fault.event_id,
        time=fault.time,
    )


def _sound(
    record: GpuState, doubt: UnknownCause | None, now: datetime, devices: tuple[str, ...]
) -> DeviceGroup:
    return DeviceGroup(
        gpu=record.gpu,
        devices=devices,
        state="unknown" if doubt else "healthy",
        action="none",
        reason=doubt.reason if doubt else "ok",
        message=doubt.message if doubt else "In service.",
        time=now,
    )


def told(record: GpuState, groups: Groups, event: Event, news: Change) -> Iterator[DeviceGroup]:
    """The messages for the devices that an event reaches."""
    reached = None
    if record.card and (news.gi is not None or news.ci is not None):
        reached = {d.id for d in record.card.devices if reaches(news.gi, news.ci, d)}
    for group in groups:
        devices = group.devices
        if reached is not None and not (devices := tuple(d for d in devices if d in reached)):
            continue
        if group.state == "healthy":
            group = replace(group, action=news.action, reason=news.reason, message=news.message)
        elif group.event_id != event.id and not group.message.startswith(news.message):
            # A mild event must not hide why the device is out, nor what to do about it.
            group = replace(group, message=f"{group.message} Also: {news.summary}")
        yield replace(group, devices=devices, xid=news.xid, event_id=event.id, time=event.time)


def _gist(group: DeviceGroup) -> tuple[object, ...]:
    return group.state, group.xid, group.action, group.reason, group.message


def same(before: Groups, after: Groups) -> bool:
    return [(g.devices, _gist(g)) for g in before] == [(g.devices, _gist(g)) for g in after]


def changed(before: Groups, after: Groups, already_told: set[str]) -> Iterator[DeviceGroup]:
    old = {device: _gist(group) for group in before for device in group.devices}
    for group in after:
        gist = _gist(group)
        if ids := [d for d in group.devices if old.get(d) != gist and d not in already_told]:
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


def judgement(event: Event, news: Change, messages: Groups) -> Judgement:
    states = {group.state for group in messages}
    return Judgement(
        node=event.node,
        gpu=event.gpu,
        devices=tuple(device for group in messages for device in group.devices),
        state="unhealthy" if "unhealthy" in states else min(states, default="unknown"),
        xid=news.xid,
        gi=news.gi,
        ci=news.ci,
        action=news.action,
        reason=news.reason,
        message=news.message,
        detail=event.text if event.kind == "xid" else "",
        event_id=event.id,
        time=event.time,
    )
