"""The chips behind the stand-in libdcmi.so, which a test edits while the agent runs."""

import ctypes
import mmap
from pathlib import Path

from tests.standins.builder import build

VNPU_ABSENT, VNPU_UNUSED, VNPU_USED = range(3)
_NUMBERS = "present dropped card device physical_id bus health error_code"


class Chip(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char * 32),
        *((name, ctypes.c_uint32) for name in _NUMBERS.split()),
        ("die", ctypes.c_uint32 * 5),
        ("vnpus", ctypes.c_uint32 * 4),
        ("templates", ctypes.c_char * 16 * 4),
    )

    def make_vnpu(self, template, state):
        """Takes the lowest free id and returns its position."""
        position = self.vnpus[:].index(VNPU_ABSENT)
        self.templates[position].value = template.encode()
        self.vnpus[position] = state
        return position

    @property
    def uuid(self):
        return "-".join(f"{word:08X}" for word in self.die)


class DcmiMachine:
    def __init__(self, folder: Path):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.library_folder = build(Path(__file__).with_suffix(".c"), "libdcmi.so")
        with (folder / "chips").open("w+b") as file:
            file.truncate(ctypes.sizeof(Chip * 16))
            self.chips = (Chip * 16).from_buffer(mmap.mmap(file.fileno(), 0))
        (folder / "kmsg").touch()

    @property
    def env(self):
        """Points an agent at this machine, and away from the real one's kernel log and state."""
        return {
            "LD_LIBRARY_PATH": str(self.library_folder),
            "DCMI_STANDIN": str(self.folder / "chips"),
            "GPUBUS_KERNEL_LOG": str(self.folder / "kmsg"),
            "GPUBUS_STATE_DIR": str(self.folder / "state"),
        }

    def add_chip(self, name="910B3", **fields):
        index, chip = next((i, c) for i, c in enumerate(self.chips) if not c.name)
        chip.name = name.encode()
        chip.die[:] = [0xA5C3D264, index, 0x1B, 0xD8D28485, 0x104301E3]
        defaults = {"card": index, "physical_id": index, "bus": 0x81 + index, "present": 1}
        for field, value in (defaults | fields).items():
            setattr(chip, field, value)
        return chip
