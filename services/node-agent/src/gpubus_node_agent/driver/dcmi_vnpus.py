"""Tells the vNPUs that our containers caused from those that somebody else made.

Huawei's runtime makes a container's vNPU, and leaves no word of whom it was for. So delivery
announces each start that will need one, and the worker matches new vNPUs with the announcements.
Both go through files in one folder, which outlive either process but not a reboot.
"""

import secrets
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

# A vNPU looks unused between its making and its container's start.
UNUSED_SECONDS = 60.0
# Kubelet gives the runtime two minutes to make a container, and as long to start it.
ANNOUNCEMENT_SECONDS = 240.0


class Vnpu(Struct, frozen=True):
    id: int
    template: str
    in_use: bool


class _Known(Struct):
    template: str
    ours: bool
    unused_since: float | None = None


def announce(folder: Path, chip: str, template: str) -> None:
    """A container that needs this vNPU is about to start. Raises `OSError`."""
    (folder / chip).mkdir(parents=True, exist_ok=True)
    (folder / chip / f"{template}.{secrets.token_hex(8)}.{time.time():.0f}").touch()


class VnpuOwnership:
    """Follows one chip's vNPUs. Where it cannot tell whose one is, it is somebody else's."""

    def __init__(self, folder: Path, chip: str) -> None:
        self._announcements = folder / chip
        self._file = folder / f"{chip}.json"
        self._known: dict[int, _Known] | None = None  # by id; None before the first look
        with suppress(OSError, msgspec.DecodeError):
            self._known = msgspec.json.decode(self._file.read_bytes(), type=dict[int, _Known])

    def left_over(self, vnpus: Sequence[Vnpu], now: float) -> list[int]:
        """Takes in the chip's vNPUs, and returns those of ours that have long been unused."""
        before = self._known or {}
        known = {v.id: k for v in vnpus if (k := before.get(v.id)) and k.template == v.template}
        new = [vnpu for vnpu in vnpus if vnpu.id not in known]
        ours = self._announced(new if self._known is not None else [], now)
        known |= {vnpu.id: _Known(vnpu.template, ours=vnpu in ours) for vnpu in new}
        left_over = []
        for vnpu in vnpus:
            one = known[vnpu.id]
            if vnpu.in_use or one.unused_since is None:
                one.unused_since = None if vnpu.in_use else now
            elif one.ours and now - one.unused_since >= UNUSED_SECONDS:
                left_over.append(vnpu.id)
        self._known = known
        self._save()
        return left_over

    def forget(self, vnpu: int) -> None:
        """It was destroyed, and the next vNPU may get the same id."""
        if self._known and self._known.pop(vnpu, None):
            self._save()

    def _announced(self, new: list[Vnpu], now: float) -> list[Vnpu]:
        """Uses up one announcement for each vNPU returned, and drops those that have expired."""
        by_template: defaultdict[str, list[Path]] = defaultdict(list)
        for path in self._announcements.glob("*.*.*"):
            by_template[path.name.rsplit(".", 2)[0]].append(path)
        ours: list[Vnpu] = []
        for template, paths in by_template.items():
            alike = [vnpu for vnpu in new if vnpu.template == template]
            if len(alike) > len(paths):  # Not all are ours, and ours would have a container.
                alike = [vnpu for vnpu in alike if vnpu.in_use]
            if len(alike) <= len(paths):
                ours += alike
            for position, path in enumerate(sorted(paths, key=_time_of)):
                if position < len(alike) or now - _time_of(path) > ANNOUNCEMENT_SECONDS:
                    path.unlink(missing_ok=True)
        return ours

    def _save(self) -> None:
        with suppress(OSError):  # Then a restart takes them all for somebody else's.
            self._file.parent.mkdir(parents=True, exist_ok=True)
            self._file.write_bytes(msgspec.json.encode(self._known))


def _time_of(announcement: Path) -> int:
    return int(announcement.suffix[1:])
