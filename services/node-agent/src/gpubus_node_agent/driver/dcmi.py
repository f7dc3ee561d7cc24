"""Huawei Ascend chips, through DCMI."""

import contextlib
import time
from pathlib import Path
from typing import NamedTuple
from uuid import NAMESPACE_OID, uuid5

from gpubus.model.ascend import Chip, load_chips
from gpubus.model.devices import Gpu, card_replicas
from gpubus.protocol.agent import Alarm, Reading
from gpubus_node_agent.driver.base import BackendError, CardLostError, GpuCommand, PolledGpu
from gpubus_node_agent.driver.dcmi_library import Address, Dcmi
from gpubus_node_agent.driver.dcmi_vnpus import VnpuOwnership
from gpubus_node_agent.driver.samples import Sampled

_CHIPS_PER_HCCS_RING = 4
_NOT_FOUND = 0xFFFFFFFF
_MINOR = 1
_LEVELS = {_MINOR: "minor", 2: "major", 3: "critical"}


class _Attached(NamedTuple):
    address: Address
    chip: Chip
    pci: str
    physical_id: int
    pair: str | None


class DcmiBackend:
    """The `Backend` for Ascend chips."""

    def __init__(
        self, driver_root: Path, ascend_chips: Path | None, vnpu_dir: Path | None = None
    ) -> None:
        """Without `vnpu_dir`, no vNPU is destroyed."""
        self._driver_root = driver_root
        self._vnpu_dir = vnpu_dir
        self._chips = {chip.chip_name: chip for chip in load_chips(ascend_chips).values()}
        self._addresses: list[Address] = []
        self._attached: dict[str, _Attached] = {}
        self._vnpus: dict[str, VnpuOwnership] = {}

    def open(self) -> str:
        self._dcmi = Dcmi(self._driver_root)
        return self._dcmi.driver_version()

    def count(self) -> int:
        addresses: list[Address] = []
        for card in self._dcmi.cards():
            with contextlib.suppress(BackendError):  # A dead card must not hide the others.
                addresses += (Address(card, device) for device in range(self._dcmi.chips_on(card)))
        self._addresses = addresses
        return len(addresses)

    def attach(self, index: int) -> str:
        if index >= len(addresses := self._addresses):
            raise CardLostError("the driver no longer lists it")
        address = addresses[index]
        name = self._dcmi.chip_name(address)
        if name not in self._chips:
            raise BackendError(f"the Ascend chip {name} is unknown; describe it in --ascend-chips")
        chip, uuid = self._chips[name], self._dcmi.die_id(address)
        module = self._dcmi.die_id(Address(address.card, 0)) if chip.paired else None
        self._attached[uuid] = _Attached(
            address,
            chip,
            self._dcmi.pci(address),
            self._dcmi.physical_id(address),
            pair=module and f"pair-{uuid5(NAMESPACE_OID, module)}",
        )
        return uuid

    def poll(self, uuid: str) -> PolledGpu:
        address, chip, pci, _, pair = self._attached[uuid]
        level = self._dcmi.health(address)
        if level == _NOT_FOUND:
            raise CardLostError("the driver cannot find it")
        alarm = self._alarm(address, level) if level else None
        if level <= _MINOR and self._dcmi.die_id(address) != uuid:
            raise CardLostError("another chip answers in its place")
        with contextlib.suppress(BackendError, OSError):  # Not every chip or driver mode has vNPUs.
            self.destroy_left_over_vnpus(uuid, time.time())
        gpu = Gpu(
            uuid=uuid,
            vendor="ascend",
            model=chip.model,
            memory_mib=chip.memory_mib,
            pci=pci,
            peers=self._peers(uuid),
            pair=pair,
            devices=card_replicas(uuid, chip.slots),
        )
        node = f"/dev/davinci{self._dcmi.physical_id(address)}"
        return PolledGpu(gpu=gpu, reading=Reading(alarm=alarm), device_nodes={uuid: (node,)})

    def execute(self, uuid: str, command: GpuCommand) -> object:
        raise BackendError(f"an Ascend chip does not take {type(command).__name__}")

    def sample(self, uuid: str, period_seconds: float) -> Sampled:
        return Sampled(uuid, problem="use is not measured on Ascend chips")

    def wait(self, timeout_seconds: float) -> None:
        time.sleep(timeout_seconds)

    def destroy_left_over_vnpus(self, uuid: str, now: float) -> None:
        if self._vnpu_dir is None:
            return
        if uuid not in self._vnpus:
            self._vnpus[uuid] = VnpuOwnership(self._vnpu_dir, uuid)
        address, ownership = self._attached[uuid].address, self._vnpus[uuid]
        for vnpu in ownership.left_over(self._dcmi.vnpus(address), now):
            self._dcmi.destroy_vnpu(address, vnpu)
            ownership.forget(vnpu)

    def _alarm(self, address: Address, level: int) -> Alarm:
        codes: list[int] = []
        with contextlib.suppress(BackendError):  # The level alone is a fault.
            codes = self._dcmi.error_codes(address)
        listed = ", ".join(f"0x{code:08X}" for code in codes[:8])
        return Alarm(
            code=f"0x{codes[0]:08X}" if codes else f"level-{level}",
            action="ignore" if level == _MINOR else "reset_gpu",
            text=f"The chip reports a {_LEVELS.get(level, 'severe')} alarm ({listed or 'no code'})",
        )

    def _peers(self, uuid: str) -> tuple[str, ...]:
        own = self._attached[uuid]
        if "910" not in own.chip.model or own.chip.paired:
            return ()
        ring = own.physical_id // _CHIPS_PER_HCCS_RING
        return tuple(
            other
            for other, attached in sorted(self._attached.items())
            if other != uuid and attached.physical_id // _CHIPS_PER_HCCS_RING == ring
        )
