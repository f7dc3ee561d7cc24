"""Cards that are in the node but do not answer."""

from collections.abc import Container
from contextlib import suppress
from pathlib import Path

import structlog

from gpubus.model.devices import Gpu, LogicalDevice
from gpubus.protocol.agent import MAX_TEXT_LENGTH
from gpubus.xids import FELL_OFF_THE_BUS
from gpubus_node_agent.kernel_log.parser import Entry
from gpubus_node_agent.node import Node

log = structlog.get_logger()

_DISPLAY_CLASS = "0x03"  # Data-centre cards too. A card's audio function is of another class.
_MAX_NODE_IN_NAME = 200  # A GPU's name may be no longer than a node's.


class MissingCards:
    """Learns why a slot's card does not answer, and reports by address one that has no known UUID.

    A card that NVML merely does not list is left alone: it may be a virtual machine's, or hidden
    from this container.
    """

    def __init__(self, node: Node, reported: set[str], pci_devices: Path) -> None:
        """`reported` has the addresses that health knows of in this boot. The caller stores it."""
        self._node = node
        self._reported = reported
        self._pci_devices = pci_devices
        self._causes: dict[str, str] = {}
        self._unstarted: set[str] = set()  # NVML does not count these.

    def explanation(self, pci: str) -> str:
        if pci not in self._causes:
            return ""
        return f"The GPU at {pci} does not answer: {self._causes[pci]}"[:MAX_TEXT_LENGTH]

    def on_answer(self, pci: str) -> None:
        """An old cause must not explain the next loss."""
        self._causes.pop(pci, None)

    def on_log(self, entry: Entry, known_slots: Container[str]) -> None:
        if entry.kind == "init_failed":
            self._unstarted.add(entry.pci)
        if cause := _logged_cause(entry):
            self._causes[entry.pci] = cause
            if entry.pci not in known_slots:
                self._report(entry.pci)

    def on_unopened(
        self, errors: list[str], answering_slots: set[str], known_slots: Container[str]
    ) -> None:
        """NVML gives no address with these errors, so the kernel's list of devices must."""
        for error in errors:
            log.warning("a card cannot be opened", cause=error)
        slots = _driver_slots(self._pci_devices) - answering_slots - self._unstarted
        if len(slots) <= len(errors):  # or else some are sound, and nothing says which
            for pci in sorted(slots):
                self._causes.setdefault(pci, "; ".join(dict.fromkeys(errors)))
                if pci not in known_slots:
                    self._report(pci)

    def _report(self, pci: str) -> None:
        """As a card that was seen and lost. Health drops it when a real one answers in its slot."""
        if pci not in self._reported:
            self._reported.add(pci)
            name, why = f"{pci}@{self._node.name[:_MAX_NODE_IN_NAME]}", self.explanation(pci)
            card = Gpu(
                uuid=name, model="", memory_mib=None, pci=pci, devices=(LogicalDevice(name),)
            )
            self._node.record(name, "check", card=card, unmonitored=why)
            self._node.record(name, "gone", text=why)


def _logged_cause(entry: Entry) -> str | None:
    if entry.kind == "init_failed":
        return f"the driver cannot start it ({entry.text})"
    if entry.kind == "pcie_failed":
        return "the kernel could not recover it from a PCIe error"
    fell_off = entry.kind in ("xid", "fallen_off_bus") and entry.code == FELL_OFF_THE_BUS
    return "it has fallen off the bus" if fell_off else None


def _driver_slots(pci_devices: Path) -> set[str]:
    """The addresses of the cards that NVIDIA's kernel driver has taken."""
    slots = set()
    for device in pci_devices.glob("*"):
        with suppress(OSError):
            is_card = (device / "class").read_text().startswith(_DISPLAY_CLASS)
            if is_card and (device / "driver").readlink().name == "nvidia":
                slots.add(device.name.rpartition(".")[0])
    return slots
