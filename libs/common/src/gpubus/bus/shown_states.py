"""What a subscriber has been told, so that it can be told when that no longer holds. No I/O."""

from collections.abc import Iterable
from datetime import datetime
from sys import intern
from typing import NamedTuple

from msgspec.structs import replace

from gpubus.protocol.health import UNCONFIRMED, DeviceHealth, expired


class _Device(NamedTuple):
    node: str
    gpu: str
    device: str
    gi: int | None
    ci: int | None


def _device(health: DeviceHealth) -> _Device:
    return _Device(intern(health.node), intern(health.gpu), health.device, health.gi, health.ci)


class ShownStates:
    """Each method returns the messages to give the subscriber.

    After a gap in what was heard, the caller compares with the stream: `begin_comparing`, then
    `note_stored` for each device's last message, then `finish_comparing`.
    """

    def __init__(self, *, live_only: bool) -> None:
        self.problem = ""  # why no device can be called healthy now
        self._live_only = live_only  # Otherwise what was missed comes from the stream by itself.
        self._healthy: set[_Device] = set()
        self._expired: set[_Device] = set()  # healthy by health's last word, but shown as unknown
        self._term = 0
        self._compared_before = False
        # While comparing: the devices heard of since, and what the stream has. Of a message that
        # tells the subscriber nothing new, only whether it says healthy is kept.
        self._heard: set[_Device] | None = None
        self._stored: dict[_Device, DeviceHealth | bool] = {}

    def start_over(self) -> None:
        """The messages that follow may be from an earlier point of the stream."""
        self._term = 0

    def receive(self, health: DeviceHealth) -> list[DeviceHealth]:
        if 0 < health.term < self._term:
            return []  # from a leader that had been replaced
        self._term = max(self._term, health.term)
        device = _device(health)
        if self._heard is not None:
            self._heard.add(device)
        return [self._show(device, health)]

    def expire(self, problem: str, now: datetime) -> list[DeviceHealth]:
        self.problem = problem
        return self._turn_unknown(list(self._healthy), problem, now)

    def begin_comparing(self) -> None:
        self._heard, self._stored = set(), {}

    def note_stored(self, health: DeviceHealth) -> None:
        device, healthy = _device(health), health.state == "healthy"
        differs = device in self._expired or (device in self._healthy and not healthy)
        self._stored[device] = health if differs else healthy

    def finish_comparing(self, now: datetime) -> list[DeviceHealth]:
        heard, stored = self._heard or set(), self._stored
        self._heard, self._stored = None, {}
        lost = self._healthy - stored.keys() - heard
        messages = self._turn_unknown(lost, "NATS has lost this device's state.", now)
        for device, last in stored.items():
            if device in heard:
                continue
            if isinstance(last, bool):
                # Healthy from before this subscriber started, which may have been told so earlier.
                if last and not self._compared_before and device not in self._expired:
                    self._healthy.add(device)
            elif last.state != "healthy":
                messages += [self._show(device, last)] if self._live_only else []
            elif not self.problem:
                messages.append(self._show(device, _without_event(last)))
        self._compared_before = True
        return messages + (self.expire(self.problem, now) if self.problem else [])

    def _show(self, device: _Device, health: DeviceHealth) -> DeviceHealth:
        self._healthy.discard(device)
        self._expired.discard(device)
        if health.state == "healthy":
            (self._expired if self.problem else self._healthy).add(device)
        return expired(health, self.problem) if self.problem else health

    def _turn_unknown(
        self, devices: Iterable[_Device], problem: str, now: datetime
    ) -> list[DeviceHealth]:
        ordered = sorted(devices, key=lambda device: device[:3])
        self._healthy.difference_update(ordered)
        self._expired.update(ordered)
        return [
            DeviceHealth(
                **device._asdict(),
                state="unknown",
                action="none",
                reason=UNCONFIRMED,
                message=problem,
                time=now,
            )
            for device in ordered
        ]


def _without_event(health: DeviceHealth) -> DeviceHealth:
    """A mild Xid must not seem to have happened again."""
    if health.reason == "xid":
        health = replace(health, reason="ok", message="In service.")
    return replace(health, xid=None, event_id=None, action="none")
