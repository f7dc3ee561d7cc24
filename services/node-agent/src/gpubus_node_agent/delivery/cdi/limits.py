"""What keeps a container to its part of a card: HAMi-core or MPS."""

from collections.abc import Sequence
from pathlib import PurePosixPath

from gpubus.cards import Card
from gpubus.model.devices import ALL_CORES
from gpubus.protocol.allocations import AssignedDevice
from gpubus.protocol.inventory import Enforcement
from gpubus_node_agent.delivery.cdi import mps
from gpubus_node_agent.delivery.cdi.spec import Edits, Mount, variables
from gpubus_node_agent.delivery.files import replace_file
from gpubus_node_agent.delivery.settings import DeliverySettings

CardDevice = tuple[Card, AssignedDevice]

_HAMI_HOME = "/usr/local/vgpu"
_HAMI_LIBRARY = f"{_HAMI_HOME}/libvgpu.so"
USAGE_FILE = PurePosixPath(_HAMI_HOME, "usage.cache")
_READ_ONLY = ("ro", "nosuid", "nodev", "bind")
_WRITABLE = ("rw", "nosuid", "nodev", "bind")


def enforcement_in_force(settings: DeliverySettings) -> Enforcement | None:
    return None if why_not_in_force(settings) else settings.enforcement


def why_not_in_force(settings: DeliverySettings) -> str | None:
    if settings.enforcement == "mps":
        return mps.why_unusable(settings.mps_pipe_dir, settings.mps_shm_dir)
    if settings.enforcement == "hami-core" and not settings.hami_core_library.is_file():
        return f"HAMi-core's library is not at {settings.hami_core_library}"
    return None


def prepare_hami_core(settings: DeliverySettings) -> None:
    """Makes the node's files that `enforcing_edits` mounts."""
    preload, lock = settings.work_dir / "ld.so.preload", settings.work_dir / "vgpulock"
    if not preload.exists():
        replace_file(preload, f"{_HAMI_LIBRARY}\n".encode())
    lock.mkdir(exist_ok=True)
    lock.chmod(0o777)


def limit_variables(given: Sequence[CardDevice]) -> Edits:
    """HAMi's variables. They are set whatever enforces them, so that programs can read them."""
    memory = _memory_by_ordinal(given)
    edits = variables(
        **{f"CUDA_DEVICE_MEMORY_LIMIT_{n}": f"{mib}m" for n, mib in memory.items()},
        CUDA_DEVICE_SM_LIMIT=given[0][1].cores,
    )
    # By default CUDA numbers the fastest card first.
    differ = len(set(memory.values())) > 1
    return edits + variables(CUDA_DEVICE_ORDER="PCI_BUS_ID") if differ else edits


def enforcing_edits(
    given: Sequence[CardDevice], enforcement: Enforcement | None, settings: DeliverySettings
) -> Edits:
    if enforcement == "mps":
        return _mps(given, settings)
    oversubscribed = any((card.memory_mib or 0) > (card.gpu.memory_mib or 0) for card, _ in given)
    limited = oversubscribed or any(card.is_part(device) for card, device in given)
    return (
        _hami_core(oversubscribed, settings) if enforcement == "hami-core" and limited else Edits()
    )


def _hami_core(oversubscribed: bool, settings: DeliverySettings) -> Edits:
    # Not sticky: under fs.protected_regular, a second user could then not open the usage file.
    scratch = ("nosuid", "nodev", "mode=0777", "size=16m")
    mounts = (
        Mount(host_path="tmpfs", container_path=_HAMI_HOME, type="tmpfs", options=scratch),
        _bind(settings.hami_core_library.resolve(), _HAMI_LIBRARY, _READ_ONLY),
        _bind(settings.work_dir / "ld.so.preload", "/etc/ld.so.preload", _READ_ONLY),
        _bind(settings.work_dir / "vgpulock", "/tmp/vgpulock", _WRITABLE),
    )
    return Edits(mounts=mounts) + variables(
        CUDA_DEVICE_MEMORY_SHARED_CACHE=USAGE_FILE,
        CUDA_OVERSUBSCRIBE=str(oversubscribed).lower(),
    )


def _mps(given: Sequence[CardDevice], settings: DeliverySettings) -> Edits:
    """Also for a whole card: in exclusive mode, only the daemon can open it."""
    mounts = (
        _bind(settings.mps_pipe_dir.absolute(), mps.DEFAULT_PIPE_DIR, _WRITABLE),
        _bind(settings.mps_shm_dir.absolute(), "/dev/shm", _WRITABLE),
    )
    edits = Edits(mounts=mounts) + variables(
        CUDA_MPS_PIPE_DIRECTORY=mps.DEFAULT_PIPE_DIR,
        CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=given[0][1].cores or ALL_CORES,
    )
    memory = ",".join(f"{n}={mib}M" for n, mib in _memory_by_ordinal(given).items() if mib)
    return edits + variables(CUDA_MPS_PINNED_DEVICE_MEM_LIMIT=memory) if memory else edits


def _memory_by_ordinal(given: Sequence[CardDevice]) -> dict[int, int]:
    """A container numbers its cards by PCI address, whatever order they were assigned in."""
    ordered = sorted(given, key=lambda pair: pair[0].gpu.pci)
    return {ordinal: device.memory_mib for ordinal, (_, device) in enumerate(ordered)}


def _bind(source: object, target: str, options: tuple[str, ...]) -> Mount:
    return Mount(host_path=str(source), container_path=target, options=options)
