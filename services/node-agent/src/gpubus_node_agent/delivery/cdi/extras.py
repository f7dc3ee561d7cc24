"""The devices that NVIDIA's plugin can add to every container with a card: IMEX channels,
GPUDirect Storage, GDRCopy and MOFED."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from gpubus_node_agent.delivery.cdi.nvidia_spec import device_root
from gpubus_node_agent.delivery.cdi.spec import DeviceNode, Edits, Mount, Spec, variables
from gpubus_node_agent.delivery.settings import ExtraDevices

_HOST_ROOT = Path("/host")  # In a pod, where the node's own root is mounted.
_READ_ONLY = ("ro", "nosuid", "nodev", "rbind", "rprivate")


def with_extras(spec: Spec, wanted: ExtraDevices, host_root: Path | None = None) -> Spec | str:
    """The driver's spec with those of the wanted devices that the node has, or why it is of no use
    without one."""
    node = _Node(host_root or (_HOST_ROOT if _HOST_ROOT.is_dir() else Path("/")), device_root(spec))
    edits = Edits()
    for channel in wanted.imex_channel_ids:
        path = f"/dev/nvidia-caps-imex-channels/channel{channel}"
        edits += (found := node.devices(path))
        if wanted.imex_required and not found.device_nodes:
            return f"{path} does not exist; create that IMEX channel, or drop --imex-required"
    if wanted.gds_enabled:
        edits += variables(NVIDIA_GDS="enabled") + (found := node.devices("/dev/nvidia-fs*"))
        if found.device_nodes:
            edits += node.mounts("/run/udev", "/etc/cufile.json")
    if wanted.gdrcopy_enabled:
        edits += variables(NVIDIA_GDRCOPY="enabled") + node.devices("/dev/gdrdrv")
    if wanted.mofed_enabled:
        edits += variables(NVIDIA_MOFED="enabled")
        edits += node.devices("/dev/infiniband/uverbs*", "/dev/infiniband/rdma_cm")
    return replace(spec, container_edits=spec.container_edits + edits)


class _Node:
    """The node's files: those of a driver that runs in a container, or else its own."""

    def __init__(self, seen_at: Path, driver_root: str) -> None:
        self._seen_at = seen_at
        self._roots = driver_root, ""

    def devices(self, *patterns: str) -> Edits:
        found = (pair for pair in self._find(patterns) if self._seen(pair[1]).is_char_device())
        return Edits(device_nodes=tuple(DeviceNode(path=to, host_path=at) for to, at in found))

    def mounts(self, *paths: str) -> Edits:
        mounts = (
            Mount(host_path=at, container_path=to, options=_READ_ONLY)
            for to, at in self._find(paths)
        )
        return Edits(mounts=tuple(mounts))

    def _find(self, patterns: Sequence[str]) -> Iterator[tuple[str, str]]:
        """Each path in the container, with its path on the node."""
        for pattern in patterns:
            for root in self._roots:
                folder = self._seen(root)
                paths = sorted(f"/{one.relative_to(folder)}" for one in folder.glob(pattern[1:]))
                yield from ((path, root + path) for path in paths)
                if paths:
                    break

    def _seen(self, path: str) -> Path:
        return self._seen_at / path.lstrip("/")
