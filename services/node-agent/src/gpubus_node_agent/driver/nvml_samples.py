"""Asks NVML for a GPU's processes and their use."""

import time
from statistics import fmean
from typing import Any

import pynvml

from gpubus.model.devices import ALL_CORES
from gpubus_node_agent.driver.nvml_signs import optional
from gpubus_node_agent.driver.samples import GpuProcess, Sampled


def sample(uuid: str, handle: Any, period_seconds: float) -> Sampled:
    """Raises `NVMLError`."""
    memory = optional(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    rates = optional(pynvml.nvmlDeviceGetUtilizationRates, handle)
    used_mib = memory.used >> 20 if memory else None
    used_cores = rates.gpu if rates and rates.gpu <= ALL_CORES else None
    compute = optional(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
    if compute is None:
        return Sampled(uuid, used_mib, used_cores, problem="the driver does not list processes")
    graphics = optional(pynvml.nvmlDeviceGetGraphicsRunningProcesses, handle) or []
    mps_clients = optional(pynvml.nvmlDeviceGetMPSComputeRunningProcesses, handle) or []
    # Under MPS the server is charged for all of its clients' work.
    cores = None if mps_clients else _cores_by_pid(handle, period_seconds)
    # A process that both computes and draws is in two lists, with all of its memory in each.
    listed = {(p.pid, *_instance(p)): p.usedGpuMemory for p in (*graphics, *compute, *mps_clients)}
    processes = tuple(
        GpuProcess(
            pid,
            None if used_bytes is None else used_bytes >> 20,
            None if cores is None else cores.get(pid, 0),  # Idle processes have no sample.
            gi,
            ci,
        )
        for (pid, gi, ci), used_bytes in listed.items()
    )
    return Sampled(uuid, used_mib, used_cores, processes, tells_cores=cores is not None)


def _instance(process: Any) -> tuple[int | None, int | None]:
    if process.gpuInstanceId == pynvml.NVML_GPU_INSTANCE_ID_ANY:
        return None, None
    return process.gpuInstanceId, process.computeInstanceId


def _cores_by_pid(handle: Any, period_seconds: float) -> dict[int, float | None] | None:
    """None where the driver does not tell, as in MIG mode."""
    since_microseconds = int((time.time() - period_seconds) * 1e6)
    try:
        samples = pynvml.nvmlDeviceGetProcessUtilization(handle, since_microseconds)
    except pynvml.NVMLError as error:
        nothing_ran = error.value in (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_SUCCESS)
        return {} if nothing_ran else None
    percents: dict[int, list[int]] = {}
    for one in samples:
        plausible = percents.setdefault(one.pid, [])
        if one.smUtil <= ALL_CORES:  # Some drivers give garbage.
            plausible.append(one.smUtil)
    return {pid: fmean(some) if some else None for pid, some in percents.items()}
