"""Reads a card's MIG profiles, and makes and destroys its instances, through pynvml."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import pynvml

from gpubus.model.mig_places import MigProfile, Place
from gpubus_node_agent.driver.base import BackendError
from gpubus_node_agent.driver.mig import GpuInstance, MigLayout
from gpubus_node_agent.driver.nvml_signs import optional

# NVML answers with either for a profile that the card or the driver lacks.
_NO_SUCH_PROFILE = (pynvml.NVMLError_NotSupported, pynvml.NVMLError_InvalidArgument)
_MOST_PLACEMENTS = 64


class MigCard:
    """One card's MIG calls. They raise pynvml's errors."""

    def __init__(self, uuid: str, handle: Any) -> None:
        self._uuid, self._handle = uuid, handle
        self._infos: dict[str, Any] = {}  # by profile name
        self._profiles: tuple[MigProfile, ...] = ()

    def layout(self) -> MigLayout | None:
        """None if the card has no MIG."""
        mode = optional(pynvml.nvmlDeviceGetMigMode, self._handle)
        if mode is None:
            return None
        if not mode[0]:
            # Ampere needs a reset for it, and some virtual machines lose the card in that.
            architecture = optional(pynvml.nvmlDeviceGetArchitecture, self._handle) or 0
            return MigLayout(can_switch_on=architecture > pynvml.NVML_DEVICE_ARCH_AMPERE)
        try:
            instances = tuple(instance for instance, _ in self._instances())
        except (pynvml.NVMLError_NoPermission, pynvml.NVMLError_FunctionNotFound) as error:
            return MigLayout(problem=f"NVML does not list its GPU instances: {error}")
        return MigLayout(profiles=self._profiles, instances=instances)

    def switch_on(self) -> bool:
        lists = (
            pynvml.nvmlDeviceGetComputeRunningProcesses,
            pynvml.nvmlDeviceGetGraphicsRunningProcesses,
        )
        # Asked of a busy card, the driver would keep the wish for its next reset.
        if any(processes(self._handle) for processes in lists):
            return False
        # pynvml returns this failure, where it raises all others.
        if status := pynvml.nvmlDeviceSetMigMode(self._handle, pynvml.NVML_DEVICE_MIG_ENABLE):
            raise pynvml.NVMLError(status)
        return True

    def make(self, place: Place) -> bool:
        info = self._read_profiles().get(place.profile)
        if info is None:
            raise BackendError(f"the card has no profile {place.profile}")
        placement = pynvml.c_nvmlGpuInstancePlacement_t(place.start, place.size)
        try:
            made = pynvml.nvmlDeviceCreateGpuInstanceWithPlacement(
                self._handle, info.id, ctypes.byref(placement)
            )
        except pynvml.NVMLError_InsufficientResources:
            return False
        try:
            largest = max(_compute_profiles(made), key=lambda one: one.multiprocessorCount)
            pynvml.nvmlGpuInstanceCreateComputeInstance(made, largest.id)
        except pynvml.NVMLError:
            with suppress(pynvml.NVMLError):  # If it stays, the next poll finds it half made.
                pynvml.nvmlGpuInstanceDestroy(made)
            raise
        return True

    def destroy(self, unwanted: tuple[GpuInstance, ...]) -> None:
        """The driver refuses while a process uses the instance."""
        for instance, handle in list(self._instances()):
            if instance in unwanted:
                for info in _compute_profiles(handle):
                    call = pynvml.nvmlGpuInstanceGetComputeInstances
                    for part in _listed(call, handle, info, pynvml.c_nvmlComputeInstance_t):
                        pynvml.nvmlComputeInstanceDestroy(part)
                pynvml.nvmlGpuInstanceDestroy(handle)

    def _instances(self) -> Iterator[tuple[GpuInstance, Any]]:
        """By profile, since a GPU instance with no compute instance has no MIG device handle."""
        for name, info in self._read_profiles().items():
            call = pynvml.nvmlDeviceGetGpuInstances
            for handle in _listed(call, self._handle, info, pynvml.c_nvmlGpuInstance_t):
                found = pynvml.nvmlGpuInstanceGetInfo(handle)
                place = Place(self._uuid, name, found.placement.start, found.placement.size)
                yield GpuInstance(found.id, place), handle

    def _read_profiles(self) -> dict[str, Any]:
        if not self._infos:
            infos = {}
            for number in range(pynvml.NVML_GPU_INSTANCE_PROFILE_COUNT):
                with suppress(*_NO_SUCH_PROFILE):
                    info = pynvml.nvmlDeviceGetGpuInstanceProfileInfo(self._handle, number)
                    infos[info.name.removeprefix("MIG ")] = info
            profiles = (self._with_positions(name, info) for name, info in infos.items())
            self._profiles, self._infos = tuple(one for one in profiles if one.starts), infos
        return self._infos

    def _with_positions(self, name: str, info: Any) -> MigProfile:
        room = (pynvml.c_nvmlGpuInstancePlacement_t * _MOST_PLACEMENTS)()
        count = ctypes.c_uint(len(room))
        with suppress(pynvml.NVMLError_NotSupported):
            pynvml.nvmlDeviceGetGpuInstancePossiblePlacements(
                self._handle, info.id, room, ctypes.byref(count)
            )
        starts = tuple(one.start for one in room[: count.value] if one.size)
        return MigProfile(name, info.memorySizeMB, room[0].size, starts)


def _compute_profiles(gpu_instance: Any) -> list[Any]:
    found, shared = [], pynvml.NVML_COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED
    for number in range(pynvml.NVML_COMPUTE_INSTANCE_PROFILE_COUNT):
        with suppress(*_NO_SUCH_PROFILE):
            found.append(
                pynvml.nvmlGpuInstanceGetComputeInstanceProfileInfo(gpu_instance, number, shared)
            )
    if not found:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    return found


def _listed(call: Callable[..., object], parent: Any, profile: Any, kind: Any) -> list[Any]:
    """The parent's instances of one profile."""
    room, count = (kind * profile.instanceCount)(), ctypes.c_uint(profile.instanceCount)
    call(parent, profile.id, room, ctypes.byref(count))
    return list(room[: count.value])
