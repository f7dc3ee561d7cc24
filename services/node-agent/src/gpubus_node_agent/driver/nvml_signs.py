"""The NVML queries that tell of a card's faults and speed. Each may be missing on a given card."""

import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple

import pynvml

from gpubus.protocol.agent import Reading
from gpubus_node_agent.driver.base import LinkEnd, Performance

_NOT_AVAILABLE = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
    pynvml.NVML_ERROR_DEPRECATED,
)
# The power cap and the software's thermal limit are a busy card's normal state.
_CLOCK_LIMITS = {
    "power_brake": pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown,
    "thermal": pynvml.nvmlClocksEventReasonHwThermalSlowdown,
    "slowdown": pynvml.nvmlClocksEventReasonHwSlowdown,
}
_SLOWEST_WORKING_STATE = pynvml.NVML_PSTATE_2  # GeForce cards run CUDA there.


class Signs(NamedTuple):
    reading: Reading
    performance: Performance
    energy_mj: int | None


class _Fabric(NamedTuple):
    registering: bool = False
    error: str | None = None
    limited: bool = False


def optional(function: Callable[..., Any], *arguments: Any) -> Any:
    """None where this card or driver does not have the query."""
    try:
        return function(*arguments)
    except pynvml.NVMLError as error:
        if error.value in _NOT_AVAILABLE:
            return None
        raise


def pci_address(pci: Any) -> str:
    return f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}"


def _lacks_partition(fabric: Any) -> bool:
    misconfiguration = (
        getattr(fabric, "healthMask", 0)
        >> pynvml.NVML_GPU_FABRIC_HEALTH_MASK_SHIFT_INCORRECT_CONFIGURATION
        & pynvml.NVML_GPU_FABRIC_HEALTH_MASK_WIDTH_INCORRECT_CONFIGURATION
    )
    no_partition = pynvml.NVML_GPU_FABRIC_HEALTH_MASK_INCORRECT_CONFIGURATION_NO_PARTITION
    return bool(misconfiguration == no_partition)


class SignReader:
    """Makes one poll's queries, and notes whether any was refused for want of a reset."""

    def __init__(self, handle: Any, link_ends: dict[int, LinkEnd]) -> None:
        """`link_ends` is the card's cache: cables do not move while the driver is open."""
        self._handle = handle
        self._link_ends = link_ends
        self._reset_required = False

    def read(self) -> Signs:
        fabric = self._fabric()
        performance = self._performance(fabric)
        energy_mj = self._ask_leniently(pynvml.nvmlDeviceGetTotalEnergyConsumption)
        return Signs(self._reading(fabric), performance, energy_mj)

    def _ask(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return optional(function, self._handle, *arguments)
        except pynvml.NVMLError_ResetRequired:
            self._reset_required = True
        except pynvml.NVMLError_NoPermission:  # Some queries are for root only.
            pass
        return None

    def _ask_leniently(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """For what is no sign of a fault, so that an error here leaves the card monitored."""
        try:
            return self._ask(function, *arguments)
        except pynvml.NVMLError:
            return None

    def _field(self, fields: Any) -> int | None:
        status = fields[0].nvmlReturn if fields else None
        self._reset_required |= status == pynvml.NVML_ERROR_RESET_REQUIRED
        return int(fields[0].value.uiVal) if status == pynvml.NVML_SUCCESS else None

    def _link_field(self, field: int, link: int) -> int | None:
        return self._field(self._ask_leniently(pynvml.nvmlDeviceGetFieldValues, [(field, link)]))

    def _fill(self, function: Callable[..., Any], struct: Any) -> Any:
        return None if self._ask(function, ctypes.byref(struct)) is None else struct

    def _reading(self, fabric: _Fabric) -> Reading:
        action = [pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION]
        uncorrectable = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
        rows = self._ask(pynvml.nvmlDeviceGetRemappedRows)
        retiring = self._ask(pynvml.nvmlDeviceGetRetiredPagesPendingStatus)
        sram = self._fill(
            pynvml.nvmlDeviceGetSramEccErrorStatus, pynvml.c_nvmlEccSramErrorStatus_v1_t()
        )
        compute_mode = self._ask(pynvml.nvmlDeviceGetComputeMode)
        return Reading(
            recovery_action=self._field(self._ask(pynvml.nvmlDeviceGetFieldValues, action)),
            ecc_uncorrectable=self._ask(pynvml.nvmlDeviceGetTotalEccErrors, *uncorrectable),
            remap_pending=bool(rows[2]) if rows else None,
            remap_failed=bool(rows[3]) if rows else None,
            retirement_pending=None if retiring is None else bool(retiring),
            sram_failed=bool(sram.bThresholdExceeded) if sram else None,
            compute_prohibited=compute_mode == pynvml.NVML_COMPUTEMODE_PROHIBITED,
            fabric_registering=fabric.registering,
            fabric_error=fabric.error,
            reset_required=self._reset_required,  # last, after every query
        )

    def _fabric(self) -> _Fabric:
        info = self._fill(
            pynvml.nvmlDeviceGetGpuFabricInfoV, pynvml.c_nvmlGpuFabricInfo_v3_t()
        ) or self._fill(pynvml.nvmlDeviceGetGpuFabricInfo, pynvml.c_nvmlGpuFabricInfo_t())
        if info is None or info.state == pynvml.NVML_GPU_FABRIC_STATE_NOT_SUPPORTED:
            return _Fabric()
        # The other fields mean nothing before this. In shared-NVSwitch mode it comes only when the
        # card's partition is activated, so no length of wait is a fault.
        if info.state != pynvml.NVML_GPU_FABRIC_STATE_COMPLETED or _lacks_partition(info):
            return _Fabric(registering=True)
        if info.status != pynvml.NVML_SUCCESS:
            why = pynvml.NVMLError(info.status)
            return _Fabric(error=f"The GPU failed to join its NVLink fabric ({why})")
        summary = getattr(info, "healthSummary", None)  # not in the older call's answer
        if summary == pynvml.NVML_GPU_FABRIC_HEALTH_SUMMARY_UNHEALTHY:
            return _Fabric(error="The driver calls the GPU's NVLink fabric unhealthy")
        return _Fabric(limited=summary == pynvml.NVML_GPU_FABRIC_HEALTH_SUMMARY_LIMITED_CAPACITY)

    def _performance(self, fabric: _Fabric) -> Performance:
        reasons = self._ask_leniently(pynvml.nvmlDeviceGetCurrentClocksEventReasons)
        if reasons is None:  # the call's name in older drivers
            reasons = self._ask_leniently(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons)
        limits = frozenset(name for name, bit in _CLOCK_LIMITS.items() if (reasons or 0) & bit)
        state = self._ask_leniently(pynvml.nvmlDeviceGetPerformanceState)
        return Performance(
            clock_limits=None if reasons is None else limits,
            pcie_lanes=self._ask_leniently(pynvml.nvmlDeviceGetCurrPcieLinkWidth) or None,
            saving_power=state is None or state > _SLOWEST_WORKING_STATE,
            nvlinks_up=self._nvlinks_up(),
            fabric_limited=fabric.limited,
        )

    def _nvlinks_up(self) -> dict[int, LinkEnd] | None:
        states = {
            link: self._ask_leniently(pynvml.nvmlDeviceGetNvLinkState, link)
            for link in range(pynvml.NVML_NVLINK_MAX_LINKS)
        }
        if all(active is None for active in states.values()):
            return None
        up = (n for n, active in states.items() if active or (active == 0 and self._sleeps(n)))
        return {link: self._link_end(link) for link in up}

    def _sleeps(self, link: int) -> bool:
        state = self._link_field(pynvml.NVML_FI_DEV_NVLINK_GET_STATE, link)
        return bool(state == pynvml.NVML_NVLINK_STATE_SLEEP)

    def _link_end(self, link: int) -> LinkEnd:
        if link not in self._link_ends:
            pci = self._ask_leniently(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, link)
            if pci is None:
                return LinkEnd()
            port = self._link_field(pynvml.NVML_FI_DEV_NVLINK_REMOTE_NVLINK_ID, link)
            self._link_ends[link] = LinkEnd(pci_address(pci), port)
        return self._link_ends[link]
