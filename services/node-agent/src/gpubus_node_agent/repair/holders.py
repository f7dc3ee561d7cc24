"""Which of the node's processes have a card open, read from the node's /proc."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gpubus_node_agent.driver import worker
from gpubus_node_agent.driver.cgroups import pod_uids

PERSISTENCED = "nvidia-persistenced"
FABRIC_MANAGER = "nv-fabricmanager"
OWN_WORKER = "gpubus's worker"

_HOST_PROCESSES = Path("/host/proc")  # In a pod, where the node's own root is mounted.


class Holder(NamedTuple):
    pid: int
    program: str
    pod_uid: str | None

    def __str__(self) -> str:
        pod = f" of the pod with UID {self.pod_uid}" if self.pod_uid else ""
        return f"{self.program} (pid {self.pid}{pod})"


class Processes:
    """The node's /proc. It lists a process that only has NVML open too, which NVML does not."""

    def __init__(self, root: Path | None) -> None:
        self._root = root or (_HOST_PROCESSES if _HOST_PROCESSES.is_dir() else Path("/proc"))

    def holders(self, pci_addresses: Iterable[str]) -> list[Holder]:
        """Raises `OSError` if it cannot tell."""
        names = {f"nvidia{self._minor(pci)}" for pci in pci_addresses}
        found = []
        for process in self._all():
            with suppress(FileNotFoundError, ProcessLookupError):  # It has ended.
                if not names.isdisjoint(_open_files(process)):
                    uids = pod_uids((process / "cgroup").read_text(errors="replace"))
                    uid = uids[0] if uids else None
                    found.append(Holder(int(process.name), _program(process), uid))
        return sorted(found)

    def has_unmanaged_switches(self) -> bool:
        if not any(self._root.glob("driver/nvidia-nvswitch/devices/*")):
            return False
        for process in self._all():
            with suppress(OSError):
                if _program(process) == FABRIC_MANAGER:
                    return False
        return True

    def _all(self) -> Iterable[Path]:
        return self._root.glob("[0-9]*")

    def _minor(self, pci: str) -> int:
        """Not from NVML, whose calls may hang on a card that needs a reset."""
        path = self._root / f"driver/nvidia/gpus/{pci}.0/information"
        if match := re.search(r"^Device Minor:\s*(\d+)", path.read_text(), re.MULTILINE):
            return int(match[1])
        raise OSError(f"{path} names no minor")


def _open_files(process: Path) -> Iterator[str]:
    """The names of its open device files, in whichever root's /dev they are."""
    for descriptor in (process / "fd").iterdir():
        with suppress(FileNotFoundError):
            target = descriptor.readlink()
            if target.parent.name == "dev":
                yield target.name.removesuffix(" (deleted)")


def _program(process: Path) -> str:
    words = os.fsdecode((process / "cmdline").read_bytes()).split("\0")
    if worker.__name__ in words:
        return OWN_WORKER
    return "".join(filter(str.isprintable, Path(words[0]).name))[:40]
