"""The hardware behind the stand-in libnvidia-ml.so.1, which a test edits while the agent runs.

machine = NvmlMachine(tmp_path / "machine")
card = machine.add_card("GPU-a")
# start `gpubus node-agent` with `machine.env` added to its environment, then:
machine.raise_xid("GPU-a", 79)
card.ecc_uncorrectable = 1
"""

import ctypes
import mmap
import os
import struct
import sys
import uuid
from pathlib import Path

from tests.standins.builder import build

NOT_GIVEN = 0xFFFFFFFF
UNSUPPORTED = -1
XID_EVENT, MIG_CHANGE_EVENT = 0x8, 0x100
NO_PERMISSION, TIMEOUT, GPU_IS_LOST, RESET_REQUIRED, UNKNOWN_ERROR = 4, 10, 15, 16, 999
TURING, AMPERE = 6, 7
LINK_DOWN, LINK_ACTIVE, LINK_ASLEEP = 0, 1, 2
FABRIC_NOT_STARTED, FABRIC_IN_PROGRESS, FABRIC_COMPLETED = 1, 2, 3
FABRIC_NO_PARTITION = 0x400
FABRIC_HEALTHY, FABRIC_UNHEALTHY, FABRIC_LIMITED = 1, 2, 3


def _numbers(names):
    return [(name, ctypes.c_int64) for name in names.split()]


_NAMES = [("uuid", ctypes.c_char * 96), ("name", ctypes.c_char * 96)]


class Instance(ctypes.Structure):
    _fields_ = _NAMES + _numbers(
        "present error gi ci memory_mib profile_id start size serial in_use last_xid"
    )


class Profile(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char * 32),
        *_numbers("id compute_slices size starts most memory_mib"),
    )


class Link(ctypes.Structure):
    _fields_ = _numbers("state remote_bus remote_port")


class Card(ctypes.Structure):
    _fields_ = (
        *_NAMES,
        *_numbers("present error hung bus minor numa memory_mib architecture nvlink_group"),
        *_numbers("mig_enabled supported_events recovery_action ecc_uncorrectable"),
        *_numbers("used_mib remap_pending remap_failed energy_mj"),
        *_numbers("reserved_mib reset_required retirement_pending sram_failed compute_mode"),
        *_numbers("fabric_state fabric_status fabric_summary fabric_mask"),
        *_numbers("clock_reasons pcie_lanes performance_state link_count persistence"),
        *_numbers("registered_events registrations"),
        *_numbers("instances_made compute_instance_error compute_instances_hang"),
        *_numbers("mig_switches mig_switch_error"),
        ("profiles", Profile * 10),
        ("links", Link * 18),
        ("instances", Instance * 8),
    )

    @property
    def pci(self):
        return f"0000:{self.bus:02x}:00"

    def partition(self, *instances, profile="1g.10gb", memory_mib=9728):
        """Replace the card's MIG instances with these (uuid, gi, ci); None leaves a hole."""
        self.mig_enabled = 1
        for index, slot in enumerate(self.instances):
            slot.present = 0
            if index < len(instances) and instances[index]:
                name, slot.gi, slot.ci = instances[index]
                slot.uuid, slot.name = name.encode(), self.name + f" MIG {profile}".encode()
                slot.memory_mib, slot.present = memory_mib, 1

    def link_to(self, *ends):
        """Bring up an NVLink to each (bus, port) of a switch or another card."""
        for link, (bus, port) in zip(self.links, ends, strict=False):
            link.state, link.remote_bus, link.remote_port = LINK_ACTIVE, bus, port
        self.link_count = len(ends)

    def reopen(self):
        """What is left when the last client lets go, with persistence mode off. It is no reset."""
        self.energy_mj = self.ecc_uncorrectable = self.retirement_pending = 0

    def reset(self):
        """What `nvidia-smi --gpu-reset` leaves behind, but for MIG instances: a test sets those."""
        self.reopen()
        self.remap_pending = self.reset_required = 0
        self.recovery_action = min(self.recovery_action, 0)


class Driver(ctypes.Structure):
    _fields_ = (
        ("driver_version", ctypes.c_char * 80),
        *_numbers("driver_loaded privileged wait_error initialized waits newest_fabric_version"),
        ("cards", Card * 16),
    )


class NvmlMachine:
    """A node's cards, driver, boot id and kernel log, all in `folder`."""

    def __init__(self, folder: Path):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.library_folder = build(
            Path(__file__).with_suffix(".c"),
            "libnvidia-ml.so.1",
            Path(__file__).with_name("nvml_processes.c"),
            Path(__file__).with_name("nvml_mig.c"),
        )
        self.cuda_folder = build(Path(__file__).with_name("cuda.c"), "libcuda.so.1")
        with (folder / "machine").open("w+b") as file:
            file.truncate(ctypes.sizeof(Driver))
            self.driver = Driver.from_buffer(mmap.mmap(file.fileno(), 0))
        self.driver.driver_version = b"580.65.06"
        self.driver.driver_loaded = self.driver.privileged = 1
        self.driver.newest_fabric_version = 3
        os.mkfifo(folder / "events")
        self._events = (folder / "events").open("r+b", buffering=0)
        (folder / "proc").mkdir()
        smi = Path(__file__).with_name("nvidia_smi.py")
        run = f'PYTHONPATH="{smi.parents[2]}" exec "{sys.executable}" -P "{smi}" "$@"'
        (folder / "nvidia-smi").write_text(f"#!/bin/sh\n{run}\n")
        (folder / "nvidia-smi").chmod(0o755)
        self.reboot()

    @property
    def env(self):
        """Points an agent at this machine, and away from the real one's kernel log and state."""
        return {
            "LD_LIBRARY_PATH": f"{self.library_folder}:{self.cuda_folder}",
            "GPUBUS_NVIDIA_SMI": str(self.folder / "nvidia-smi"),
            "GPUBUS_PROCESSES": str(self.folder / "proc"),
            "NVML_STANDIN": str(self.folder),
            "GPUBUS_KERNEL_LOG": str(self.folder / "kmsg"),
            "GPUBUS_BOOT_ID_FILE": str(self.folder / "boot_id"),
            "GPUBUS_PCI_DEVICES": str(self.folder / "pci"),
            "GPUBUS_STATE_DIR": str(self.folder / "state"),
        }

    def add_card(self, uuid, name="NVIDIA H100 80GB HBM3", **fields):
        index, card = next((i, c) for i, c in enumerate(self.driver.cards) if not c.uuid)
        card.uuid, card.name = uuid.encode(), name.encode()
        defaults = {
            "bus": 0x1A + 0x10 * index,
            "minor": index,
            "memory_mib": 81559,
            "architecture": 9,
            "supported_events": 0x11F,
            "recovery_action": UNSUPPORTED,
            "pcie_lanes": 16,
            "energy_mj": 5_000_000,
            "present": 1,
        }
        for field, value in (defaults | fields).items():
            setattr(card, field, value)
        self.add_pci_device(card.pci)
        information = self.folder / f"proc/driver/nvidia/gpus/{card.pci}.0/information"
        information.parent.mkdir(parents=True, exist_ok=True)
        information.write_text(f"Model: \t\t {name}\nDevice Minor: \t {card.minor}\n")
        return card

    def add_process(self, pid, program, *cards, cgroup="0::/system.slice"):
        """Lists a process that has these cards open. Returns its folder, whose removal ends it."""
        process = self.folder / "proc" / str(pid)
        (process / "fd").mkdir(parents=True)
        (process / "cmdline").write_text(f"/usr/bin/{program}\0--flag\0")
        (process / "cgroup").write_text(f"{cgroup}\n")
        for card in cards:
            name = f"{program.removeprefix('nvidia-')}-{card.minor}"
            (process / "fd" / name).symlink_to(f"/dev/nvidia{card.minor}")
        return process

    def lines(self, name):
        """Of one of the files in which stand-ins note their calls."""
        path = self.folder / name
        return path.read_text().splitlines() if path.exists() else []

    def add_pci_device(self, pci, driver="nvidia"):
        """A card as /sys/bus/pci/devices lists it, whether or not NVML does."""
        device = self.folder / "pci" / f"{pci}.0"
        if not device.exists():
            device.mkdir(parents=True)
            (device / "class").write_text("0x030200\n")
            (device / "driver").symlink_to(f"../../drivers/{driver}")

    def raise_xid(self, gpu, xid, gi=None, ci=None):
        """Lost, as on a real card, unless the agent has registered: wait for `healthy` first."""
        self.raise_event(gpu, XID_EVENT, xid, gi, ci)

    def raise_event(self, gpu, event_type, data=0, gi=None, ci=None):
        index = [card.uuid.decode() for card in self.driver.cards].index(gpu)
        ids = [NOT_GIVEN if value is None else value for value in (gi, ci)]
        self._events.write(struct.pack("5q", index, event_type, data, *ids))

    def log(self, text, priority=4):
        """Append a record to this machine's kernel log, in the format of /dev/kmsg."""
        self._sequence += 1
        with (self.folder / "kmsg").open("a") as log:
            log.write(f"{priority},{self._sequence},{self._sequence * 1000},-;{text}\n")

    def reboot(self):
        """Call it while no agent runs."""
        (self.folder / "boot_id").write_text(f"{uuid.uuid4()}\n")
        (self.folder / "kmsg").write_text("")
        self._sequence = 0
        for card in self.driver.cards:
            card.reset()
