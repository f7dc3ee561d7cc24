"""Resets and tests a node's real cards."""

import asyncio
from collections.abc import Container
from contextlib import suppress
from pathlib import Path
from typing import Protocol, TypeVar

from msgspec.structs import replace

from gpubus.base.errors import UserError
from gpubus.model.devices import Gpu, MigInstance
from gpubus.model.mig_places import Place, read_place, read_places
from gpubus.protocol.repair import Repair
from gpubus_node_agent.driver.base import BackendError, GpuCommand, PolledGpu, ReadPersistence
from gpubus_node_agent.hardware.mig_instances import MigInstances
from gpubus_node_agent.node import Node
from gpubus_node_agent.repair import programs
from gpubus_node_agent.repair.holders import (
    FABRIC_MANAGER,
    OWN_WORKER,
    PERSISTENCED,
    Holder,
    Processes,
)
from gpubus_node_agent.repair.settings import RepairSettings
from gpubus_node_agent.repair.steps import StepError
from gpubus_node_agent.repair.tools import REPAIR, reset_together, why_paused

T = TypeVar("T")

_RETRY_SECONDS = 0.2
_LET_GO_SECONDS = 5  # for persistenced to close a card


class Driver(Protocol):
    """The agent's hold on the driver."""

    paused_by: set[str]
    mig: MigInstances

    @property
    def driver_root(self) -> Path: ...

    @property
    def has_log(self) -> bool: ...

    async def pause(self, by: str, paused: bool) -> None: ...

    async def run_command(self, gpu: str, command: GpuCommand, answer: type[T]) -> T: ...

    async def poll_afresh(self, gpu: str) -> PolledGpu: ...

    def record_reset(self, gpu: str, evidence: str) -> None: ...


class RealTools:
    """The `Tools` of a node with NVIDIA's driver."""

    def __init__(self, node: Node, driver: Driver, settings: RepairSettings) -> None:
        self._node = node
        self._driver = driver
        self._settings = settings
        self._processes = Processes(settings.processes)

    def gpus_to_reset(self, gpu: Gpu) -> tuple[str, ...]:
        programs.find_nvidia_smi(self._driver.driver_root, self._settings.nvidia_smi)
        programs.require_cuda(self._driver.driver_root)
        gpus = self._node.inventory.gpus
        group = reset_together(gpu, gpus, self._processes.has_unmanaged_switches())
        if len(gpus) > len(group) and not self._driver.has_log:
            raise UserError(
                "the agent cannot read the kernel log, so it would miss the other cards' Xids "
                "during the reset; see --kernel-log"
            )
        for card in (one for one in gpus if one.uuid in group and one.mig is not None):
            if not (card.mig or _places(card)):
                raise UserError(f"{card.uuid} is in MIG mode, and has no instance to test")
            if any("c." in part.profile for part in card.mig or ()):
                raise UserError(
                    f"{card.uuid} has a divided GPU instance, which could not be made again"
                )
        return group

    async def obstacle(self, repair: Repair) -> str | None:
        if paused := why_paused(self._driver.paused_by):
            return paused
        return await self._why_busy(repair, (OWN_WORKER, PERSISTENCED))

    async def with_settings(self, repair: Repair) -> Repair:
        cards = self._cards(repair)
        persistent = [card.uuid for card in cards if await self._is_persistent(card)]
        profiles = tuple((card.uuid, part.profile) for card in cards for part in _fixed(card))
        return replace(
            repair,
            # An earlier attempt may have changed both.
            persistent=tuple(dict.fromkeys((*repair.persistent, *persistent))),
            mig_profiles=repair.mig_profiles or profiles,
        )

    async def reset(self, repair: Repair) -> None:
        try:
            await self._driver.pause(REPAIR, True)
        except UserError as error:
            raise StepError("failed", f"The agent cannot let go of the GPU: {error}") from error
        for gpu in repair.persistent:
            # If this fails and matters, persistenced is named below.
            await self._nvidia_smi("-i", gpu, "--persistence-mode=0")
        deadline = asyncio.get_running_loop().time() + _LET_GO_SECONDS
        while busy := why_paused(self._driver.paused_by) or await self._why_busy(repair, ()):
            if asyncio.get_running_loop().time() > deadline:
                raise StepError("retry", busy)
            await asyncio.sleep(_RETRY_SECONDS)
        gpus = ",".join(repair.gpus)
        programs.check_reset(await self._nvidia_smi("--gpu-reset", "-i", gpus))
        for gpu in repair.gpus:
            self._driver.record_reset(gpu, "a repair did it")

    async def restore(self, repair: Repair) -> None:
        turned_on = {
            gpu: await self._nvidia_smi("-i", gpu, "--persistence-mode=1")
            for gpu in repair.persistent
        }
        with suppress(UserError):  # That is the wait for somebody else's pause.
            await self._driver.pause(REPAIR, False)
        for gpu, ended in turned_on.items():
            # Where nvidia-smi cannot run at all, the mode was never turned off.
            if ended.status != 0 and not await self._is_persistent(await self._ready_card(gpu)):
                raise StepError("failed", f"Persistence mode of {gpu} stays off: {ended}")

    async def test(self, repair: Repair) -> str:
        settings, tested = self._settings, []
        for gpu in repair.gpus:
            card = await self._ready_card(gpu)
            if card.mig == () and gpu in dict(repair.mig_profiles):
                card = await self._make_instances(repair, gpu)
            elif card.mig == ():
                card = await self._make_largest_instance(card)
            for uuid in [part.uuid for part in card.mig] if card.mig else [gpu]:
                root, seconds = self._driver.driver_root, settings.repair_step_seconds
                tested.append(await programs.run_self_test(uuid, root, seconds))
        report = f"The CUDA self-test covered {' and '.join(tested)}"
        if settings.dcgm_diag_level and any(card.mig for card in self._cards(repair)):
            report += "; dcgmi diag does not take a card with MIG instances"
        elif settings.dcgm_diag_level:
            await programs.run_diag(repair.gpus, settings)
            report += f"; dcgmi diag passed at level {settings.dcgm_diag_level}"
        for gpu in repair.gpus:
            await self._ready_card(gpu)
        return report

    async def _ready_card(self, gpu: str) -> Gpu:
        """The driver takes a while to open, and the card to join its fabric again."""
        loop, seconds = asyncio.get_running_loop(), self._settings.repair_step_seconds
        deadline = loop.time() + seconds
        while True:
            try:
                card = await self._driver.poll_afresh(gpu)
                if not card.reading.fabric_registering:
                    return card.gpu
                why = "it has not joined its NVLink fabric"
            except BackendError as error:
                why = str(error)
            if self._driver.paused_by:  # Somebody else's pause is no fault of the card's.
                deadline = loop.time() + seconds
            if loop.time() > deadline:
                raise StepError("failed", f"{gpu} cannot be tested: {why}")
            await asyncio.sleep(_RETRY_SECONDS)

    async def _make_instances(self, repair: Repair, gpu: str) -> Gpu:
        """A reset destroys them. The largest go first, since they have the fewest positions."""
        profiles = [profile for owner, profile in repair.mig_profiles if owner == gpu]
        profiles.sort(key=lambda profile: (profile[0], len(profile), profile), reverse=True)
        create = ("--create-gpu-instance", ",".join(profiles), "--default-compute-instance")
        ended = await self._nvidia_smi("mig", "-i", gpu, *create)
        card = await self._ready_card(gpu)
        if not card.mig or len(card.mig) != len(profiles):
            raise StepError("failed", f"The MIG instances of {gpu} were not made again: {ended}")
        return card

    async def _make_largest_instance(self, card: Gpu) -> Gpu:
        """On an on-demand card. Like any idle instance, it goes when its slices are needed."""
        try:
            async with asyncio.timeout(self._settings.repair_step_seconds):
                while not (places := _places(card)):  # MIG mode may have to be switched on again.
                    await asyncio.sleep(_RETRY_SECONDS)
                    card = await self._ready_card(card.uuid)
            await self._driver.mig.make(max(places, key=lambda place: place.size))
        except (BackendError, TimeoutError) as error:
            why = str(error) or "it offers no MIG profile"
            raise StepError("failed", f"{card.uuid} has no instance to test: {why}") from error
        return await self._ready_card(card.uuid)

    def _cards(self, repair: Repair) -> list[Gpu]:
        return [gpu for gpu in self._node.inventory.gpus if gpu.uuid in repair.gpus]

    async def _holders(self, cards: list[Gpu]) -> list[Holder]:
        return await asyncio.to_thread(self._processes.holders, [card.pci for card in cards])

    async def _why_busy(self, repair: Repair, tolerated: Container[str]) -> str | None:
        cards = self._cards(repair)
        if lost := set(repair.gpus).difference(card.uuid for card in cards):
            return f"{min(lost)} no longer answers"
        try:
            holders = await self._holders(cards)
        except OSError as error:
            return f"The agent cannot tell who has the GPU open ({error})"
        # Fabric Manager stays: it retrains the links, and the driver tells it of a reset.
        others = [h for h in holders if h.program != FABRIC_MANAGER and h.program not in tolerated]
        return f"It is open in {', '.join(map(str, others))}" if others else None

    async def _is_persistent(self, card: Gpu) -> bool:
        with suppress(BackendError):
            return await self._driver.run_command(card.uuid, ReadPersistence(), bool)
        with suppress(OSError):  # A card that needs a reset may not answer.
            return any(holder.program == PERSISTENCED for holder in await self._holders([card]))
        return False

    async def _nvidia_smi(self, *arguments: str) -> programs.Ended:
        try:
            command = programs.find_nvidia_smi(self._driver.driver_root, self._settings.nvidia_smi)
        except UserError as error:
            return programs.Ended(programs.NOT_FOUND, str(error))
        return await programs.run((*command, *arguments), self._settings.repair_step_seconds)


def _places(card: Gpu) -> list[Place]:
    return read_places(device.id for device in card.devices)


def _fixed(card: Gpu) -> list[MigInstance]:
    """The instances that nobody would make again, unlike those that were made on demand."""
    on_demand = {device.gi for device in card.devices if read_place(device.id)}
    return [part for part in card.mig or () if part.gi not in on_demand]
