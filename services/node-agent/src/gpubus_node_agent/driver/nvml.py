"""NVIDIA GPUs, through pynvml."""

import ctypes
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pynvml

from gpubus.model.devices import Gpu, MigInstance
from gpubus_node_agent.driver.base import (
    BackendError,
    CardLostError,
    DriverUnavailableError,
    GpuCommand,
    LinkEnd,
    NoAccessError,
    PolledGpu,
    ReadPersistence,
    ResetRequiredError,
    Xid,
)
from gpubus_node_agent.driver.mig import AwaitEvents, DestroyInstances, MakeInstance, SwitchMigOn
from gpubus_node_agent.driver.nvml_library import LIBRARY, preload
from gpubus_node_agent.driver.nvml_mig import MigCard
from gpubus_node_agent.driver.nvml_samples import sample
from gpubus_node_agent.driver.nvml_signs import SignReader, optional, pci_address
from gpubus_node_agent.driver.samples import Sampled

_XID_EVENT = pynvml.nvmlEventTypeXidCriticalError
# These carry no data, and only prompt a poll.
_POLL_EVENTS = (
    pynvml.nvmlEventTypeDoubleBitEccError
    | pynvml.nvmlEventMigConfigChange
    | pynvml.nvmlEventTypeDramRetirementEvent
    | pynvml.nvmlEventTypeDramRetirementFailure
    | pynvml.nvmlEventTypeGpuUnavailableError
    | pynvml.nvmlEventTypeGpuRecoveryAction
)
# Before and after a MIG instance is destroyed, a wait for events must have come back empty.
_SHORT_WAIT_SECONDS = 0.2
_EVENTS_END_SECONDS = 3  # A storm of them may never end.
_MAX_XID = 2**32 - 1
_ARCHITECTURES = {
    value: name.removeprefix("NVML_DEVICE_ARCH_").title()
    for name, value in vars(pynvml).items()
    if name.startswith("NVML_DEVICE_ARCH_") and name != "NVML_DEVICE_ARCH_UNKNOWN"
}
_ERROR_KINDS = {
    pynvml.NVML_ERROR_RESET_REQUIRED: ResetRequiredError,
    pynvml.NVML_ERROR_NO_PERMISSION: NoAccessError,
}
_NO_MIG_RIGHTS = (
    "the agent lacks the rights to see MIG events; run it privileged, "
    "or with NVIDIA_MIG_MONITOR_DEVICES=all"
)


class NvmlBackend:
    """The `Backend` for NVIDIA GPUs."""

    def __init__(self, driver_root: Path, capabilities: Path, mig_on_demand: bool = False) -> None:
        """`capabilities` is /proc/driver/nvidia/capabilities."""
        self._driver_root = driver_root
        self._capabilities = capabilities
        self._mig_on_demand = mig_on_demand
        self._mig_cards: dict[str, MigCard] = {}
        self._no_more_events = threading.Condition()
        self._handles: dict[str, Any] = {}
        self._uuids: dict[int | None, str] = {}  # by address: handles never compare equal
        self._no_events: dict[str, str] = {}
        self._linked: dict[tuple[str, str], bool] = {}
        self._link_ends: dict[str, dict[int, LinkEnd]] = {}

    def open(self) -> str:
        load_errors = preload(self._driver_root)
        try:
            pynvml.nvmlInit()
            self._events = pynvml.nvmlEventSetCreate()
            return str(pynvml.nvmlSystemGetDriverVersion())
        except pynvml.NVMLError as error:
            why = f"NVML does not start: {error}"
            if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
                why = "; ".join(load_errors) or f"{LIBRARY} was not found"
            raise DriverUnavailableError(why) from error

    def count(self) -> int:
        with _translated("counting GPUs"):
            return int(pynvml.nvmlDeviceGetCount())

    def attach(self, index: int) -> str:
        with _translated("opening a GPU"):
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            uuid = str(pynvml.nvmlDeviceGetUUID(handle))
        if self._uuids.get(_address(handle)) != uuid:
            self._uuids[_address(handle)], self._handles[uuid] = uuid, handle
            self._mig_cards[uuid] = MigCard(uuid, handle)
            self._register(uuid)
        return uuid

    def _register(self, uuid: str) -> None:
        handle = self._handles[uuid]
        try:
            # One unsupported bit would register nothing.
            supported = pynvml.nvmlDeviceGetSupportedEventTypes(handle)
            wanted = _XID_EVENT | supported & _POLL_EVENTS
            pynvml.nvmlDeviceRegisterEvents(handle, wanted, self._events)
            self._no_events.pop(uuid, None)
        except pynvml.NVMLError as error:
            self._no_events[uuid] = f"NVML sends no Xid events for this GPU ({error})"

    def poll(self, uuid: str) -> PolledGpu:
        if uuid in self._no_events:
            self._register(uuid)
        try:
            with _translated("reading the GPU"):
                return self._poll(uuid, self._handles[uuid])
        except CardLostError:
            # Should it return, it must be registered again.
            self._uuids.pop(_address(self._handles[uuid]), None)
            raise

    def execute(self, uuid: str, command: GpuCommand) -> object:
        handle = self._handles[uuid]
        with _translated(f"in {type(command).__name__}"):
            match command:
                case ReadPersistence():
                    return bool(optional(pynvml.nvmlDeviceGetPersistenceMode, handle))
                case MakeInstance(place):
                    return self._mig_cards[uuid].make(place)
                case DestroyInstances(instances):
                    try:
                        self._mig_cards[uuid].destroy(instances)
                    finally:
                        self._await_events()
                    return True
                case AwaitEvents():
                    return self._await_events()
                case SwitchMigOn():
                    return self._mig_cards[uuid].switch_on()

    def _await_events(self) -> bool:
        with self._no_more_events:
            return self._no_more_events.wait(_EVENTS_END_SECONDS)

    def _poll(self, uuid: str, handle: Any) -> PolledGpu:
        address = pci_address(pynvml.nvmlDeviceGetPciInfo(handle))
        on_mig = (optional(pynvml.nvmlDeviceGetMigMode, handle) or [0])[0]
        unmonitored = memory = None
        try:
            memory = optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
        except pynvml.NVMLError_NoPermission:
            # NVML gives no other sign: it just withholds the instances' events.
            unmonitored = _NO_MIG_RIGHTS if on_mig else None
        numa = optional(pynvml.nvmlDeviceGetNumaNodeId, handle)
        gpu = Gpu(
            uuid=uuid,
            model=pynvml.nvmlDeviceGetName(handle),
            memory_mib=memory.total >> 20 if memory else None,
            reserved_mib=_reserved_mib(handle, memory.total >> 20) if memory else 0,
            pci=address,
            numa=_numa_of_slot(address) if numa is None else numa,
            architecture=_ARCHITECTURES.get(optional(pynvml.nvmlDeviceGetArchitecture, handle)),
            peers=tuple(peer for peer in sorted(self._handles) if self._is_linked(uuid, peer)),
            mig=tuple(_mig_instances(handle)) if on_mig else None,
            devices=(),
        )
        signs = SignReader(handle, self._link_ends.setdefault(uuid, {})).read()
        return PolledGpu(
            gpu=gpu,
            reading=signs.reading,
            device_nodes=self._device_nodes(gpu, optional(pynvml.nvmlDeviceGetMinorNumber, handle)),
            performance=signs.performance,
            mig_layout=self._mig_cards[uuid].layout() if self._mig_on_demand else None,
            energy_mj=signs.energy_mj,
            unmonitored=unmonitored,
            no_events=self._no_events.get(uuid),
        )

    def _is_linked(self, uuid: str, peer: str) -> bool:
        """Directly or through NVSwitch. Asked once, so that a hung peer does not hang this card."""
        if uuid != peer and (uuid, peer) not in self._linked:
            pair = self._handles[uuid], self._handles[peer]
            with suppress(pynvml.NVMLError):
                status = pynvml.nvmlDeviceGetP2PStatus(*pair, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
                self._linked[uuid, peer] = status == pynvml.NVML_P2P_STATUS_OK
        return self._linked.setdefault((uuid, peer), False)

    def _device_nodes(self, gpu: Gpu, minor: int | None) -> dict[str, tuple[str, ...]]:
        if minor is None:
            return {}
        nodes: dict[str, tuple[str, ...]] = {gpu.uuid: (f"/dev/nvidia{minor}",)}
        for part in gpu.mig or ():
            gi = self._capabilities / f"gpu{minor}/mig/gi{part.gi}"
            with suppress(OSError):
                caps = map(_capability_node, (gi / "access", gi / f"ci{part.ci}/access"))
                nodes[part.uuid] = (*nodes[gpu.uuid], *caps)
        return nodes

    def sample(self, uuid: str, period_seconds: float) -> Sampled:
        with _translated("listing processes"):
            return sample(uuid, self._handles[uuid], period_seconds)

    def wait(self, timeout_seconds: float) -> Xid | str | None:
        if self._mig_on_demand:
            timeout_seconds = min(timeout_seconds, _SHORT_WAIT_SECONDS)
        with _translated("waiting for events"):
            try:
                event = pynvml.nvmlEventSetWait_v2(self._events, int(timeout_seconds * 1000))
            except pynvml.NVMLError_Timeout:
                with self._no_more_events:
                    self._no_more_events.notify_all()
                return None
        uuid = self._uuids.get(_address(event.device))
        if uuid is None or event.eventType != _XID_EVENT:
            return uuid
        ids = (event.gpuInstanceId, event.computeInstanceId)
        gi, ci = (None if value == pynvml.NVML_GPU_INSTANCE_ID_ANY else value for value in ids)
        return Xid(uuid, min(event.eventData, _MAX_XID), gi, ci)


@contextmanager
def _translated(doing: str) -> Iterator[None]:
    try:
        yield
    except (pynvml.NVMLError_GpuIsLost, pynvml.NVMLError_GpuNotFound) as error:
        raise CardLostError(str(error)) from error
    except (pynvml.NVMLError_DriverNotLoaded, pynvml.NVMLError_Uninitialized) as error:
        raise DriverUnavailableError(f"NVML lost the driver: {error}") from error
    except pynvml.NVMLError as error:
        kind = _ERROR_KINDS.get(error.value, BackendError)
        raise kind(f"NVML failed {doing}: {error}") from error


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


def _mig_instances(parent: Any) -> Iterator[MigInstance]:
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(parent)):
        try:
            handle = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(parent, index)
        except pynvml.NVMLError_NotFound:
            continue
        yield MigInstance(
            pynvml.nvmlDeviceGetUUID(handle),
            pynvml.nvmlDeviceGetName(handle).rpartition(" MIG ")[2],
            pynvml.nvmlDeviceGetGpuInstanceId(handle),
            pynvml.nvmlDeviceGetComputeInstanceId(handle),
            pynvml.nvmlDeviceGetMemoryInfo(handle).total >> 20,
        )


def _reserved_mib(handle: Any, total_mib: int) -> int:
    """What the first version of the call counts in its total, though no program can have it."""
    memory = optional(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    return max(0, total_mib - ((memory.total - memory.reserved) >> 20)) if memory else 0


def _numa_of_slot(pci: str) -> int | None:
    """NVML knows a NUMA node only where the GPU's memory is one."""
    with suppress(OSError, ValueError):
        node = int(Path(f"/sys/bus/pci/devices/{pci}.0/numa_node").read_text())
        return node if node >= 0 else None
    return None


def _capability_node(access_file: Path) -> str:
    match = re.search(r"^DeviceFileMinor: (\d+)", access_file.read_text(), re.MULTILINE)
    if match is None:
        raise OSError(f"{access_file} names no minor")
    return f"/dev/nvidia-caps/nvidia-cap{match[1]}"
