"""The CDI spec. All containers share one file, since a runtime rereads every file on a change."""

import time
from collections.abc import Mapping
from pathlib import Path

import msgspec

from gpubus.kube.objects import Part
from gpubus_node_agent.delivery.files import replace_file, stamp

KIND = "gpubus.dev/device"


class DeviceNode(Part, frozen=True):
    """Without major and minor, the runtime reads them from the node as it makes the container."""

    path: str
    host_path: str = ""
    permissions: str = ""


class NumberedNode(DeviceNode, frozen=True, kw_only=True):
    """One that the host need not have. Numbers in the driver's spec are never read: they age."""

    type: str
    major: int
    minor: int


class Mount(Part, frozen=True):
    host_path: str
    container_path: str
    type: str = ""
    options: tuple[str, ...] = ()


class Hook(Part, frozen=True):
    hook_name: str
    path: str
    args: tuple[str, ...] = ()
    env: tuple[str, ...] = ()
    timeout: int | None = None


class Edits(Part, frozen=True):
    env: tuple[str, ...] = ()
    device_nodes: tuple[DeviceNode, ...] = ()
    mounts: tuple[Mount, ...] = ()
    hooks: tuple[Hook, ...] = ()
    additional_gids: tuple[int, ...] = ()

    def __add__(self, other: "Edits") -> "Edits":
        return Edits(
            env=self.env + other.env,
            device_nodes=self.device_nodes + other.device_nodes,
            mounts=self.mounts + other.mounts,
            hooks=self.hooks + other.hooks,
            additional_gids=self.additional_gids + other.additional_gids,
        )


class Device(Part, frozen=True):
    name: str
    container_edits: Edits = Edits()


class Spec(Part, frozen=True):
    cdi_version: str
    kind: str
    devices: tuple[Device, ...]
    container_edits: Edits = Edits()


def variables(**values: object) -> Edits:
    return Edits(env=tuple(f"{name}={value}" for name, value in values.items()))


def qualified(name: str) -> str:
    return f"{KIND}={name}"


class SpecFile:
    def __init__(self, folder: Path, name: str = "gpubus.json") -> None:
        self.changed_at: dict[str, float] = {}  # by device name, on the monotonic clock
        self._path = folder / name
        self._written: tuple[Mapping[str, Edits], Edits] | None = None
        self._stamp: object = None

    @property
    def intact(self) -> bool:
        return self._written is not None and stamp(self._path) == self._stamp

    def write(self, devices: Mapping[str, Edits], shared: Edits) -> None:
        """`shared` is applied once to each container that has any of the devices."""
        before = self._written if self.intact else None
        if before == (devices, shared):
            return
        if devices:
            replace_file(self._path, _encode(devices, shared))
        else:
            self._path.unlink(missing_ok=True)  # A spec without devices is invalid.
        now = time.monotonic()
        self.changed_at = {
            name: self.changed_at[name] if before and before[0].get(name) == edits else now
            for name, edits in devices.items()
        }
        self._written, self._stamp = (devices, shared), stamp(self._path)


def _encode(devices: Mapping[str, Edits], shared: Edits) -> bytes:
    # The lowest version that suffices, since a runtime refuses one that it does not know.
    has_groups = any(edits.additional_gids for edits in (shared, *devices.values()))
    spec = Spec(
        cdi_version="0.7.0" if has_groups else "0.5.0",
        kind=KIND,
        devices=tuple(Device(name=name, container_edits=edits) for name, edits in devices.items()),
        container_edits=shared,
    )
    return msgspec.json.encode(spec)
