"""The driver's files and hooks, from the spec that `nvidia-ctk cdi generate` writes."""

import re
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from gpubus.base.errors import UserError
from gpubus.base.yaml_files import read_one
from gpubus_node_agent.delivery.cdi.spec import DeviceNode, Edits, NumberedNode, Spec

_KIND = "nvidia.com/gpu"
_REMEDY = "run `nvidia-ctk cdi generate --output=/var/run/cdi/nvidia.yaml`"
_CARD_NODE = re.compile(r"/dev/(nvidia\d+|nvidia-caps/.*)")
_CAPABILITY_NODE = "/dev/nvidia-caps/nvidia-cap"
_DRIVER_LIBRARY = re.compile(r".*/libcuda\.so\.(\d{3,}\.[\d.]+)")


def find_spec(cdi_dir: Path) -> Path:
    folders, names = (cdi_dir, Path("/etc/cdi")), ("nvidia.yaml", "nvidia.json")
    usual = [folder / name for folder in folders for name in names]
    return next((path for path in usual if path.exists()), usual[0])


def read_spec(path: Path) -> Spec | str:
    """The spec, or why there is none."""
    try:
        spec = read_one(path, Spec)
    except UserError as error:
        return f"the driver's CDI spec is unusable ({error}); {_REMEDY}"
    return spec if spec.kind == _KIND else f"{path} describes {spec.kind}, not {_KIND}; {_REMEDY}"


def why_outdated(spec: Spec, driver_version: str | None) -> str | None:
    for mount in spec.container_edits.mounts:
        library = _DRIVER_LIBRARY.fullmatch(mount.host_path)
        if library and driver_version and library[1] != driver_version:
            return f"the driver's CDI spec is for {library[1]}, not {driver_version}; {_REMEDY}"
    return None


def shared_edits(spec: Spec) -> Edits:
    edits = spec.container_edits
    control_nodes = (node for node in edits.device_nodes if not _CARD_NODE.fullmatch(node.path))
    return replace(edits, device_nodes=tuple(control_nodes))


def card_edits(spec: Spec, uuid: str, nodes: Sequence[str]) -> Edits:
    """`nodes` are the card's own as the driver has them now.

    The spec adds graphics nodes and their hooks, unless its numbers are from an earlier boot.
    """
    for device in spec.devices:
        listed = [node.path for node in device.container_edits.device_nodes]
        if device.name == uuid and set(filter(_CARD_NODE.fullmatch, listed)) == set(nodes):
            return device.container_edits
    root = device_root(spec)
    return Edits(device_nodes=tuple(DeviceNode(path=n, host_path=root and root + n) for n in nodes))


def read_capabilities_major(devices: Path = Path("/proc/devices")) -> int | None:
    match = re.search(r"^ *(\d+) nvidia-caps$", devices.read_text(), re.MULTILINE)
    return int(match[1]) if match else None


def with_numbers(edits: Edits, capabilities_major: int | None) -> Edits:
    """Nothing gives the host the device nodes of a MIG instance that has just been made."""

    def numbered(node: DeviceNode) -> DeviceNode:
        if capabilities_major is None or not node.path.startswith(_CAPABILITY_NODE):
            return node
        minor = int(node.path.removeprefix(_CAPABILITY_NODE))
        return NumberedNode(path=node.path, type="c", major=capabilities_major, minor=minor)

    return replace(edits, device_nodes=tuple(map(numbered, edits.device_nodes)))


def device_root(spec: Spec) -> str:
    """Not empty where the driver runs in a container."""
    for node in spec.container_edits.device_nodes:
        if node.path == "/dev/nvidiactl":
            return node.host_path.removesuffix(node.path)
    return ""
