"""The file that HAMi-core shares between a container's processes: its `shared_region_t`.

The tenant can write, cut or replace it at any moment. So it is never read through a mapping, which
could raise SIGBUS, and nothing in it serves as an offset, a count, a name or a priority.
"""

import fcntl
import os
import stat
import struct
from contextlib import ExitStack, suppress
from pathlib import PurePosixPath
from typing import NamedTuple

_MAGIC = 19920718
_HEADER = struct.Struct("=iII")  # initialized_flag, major_version, minor_version
_CONTROLS = struct.Struct("=ii4xQ")  # utilization_switch, recent_kernel, last_kernel_time
_INTEGER = struct.Struct("=i")
# Where the controls lie, by major version, minor version and the file's size. The version alone
# does not tell: for a month, 1.1 had a second semaphore in front of them.
_CONTROLS_OFFSETS = {
    (1, 1, 2_008_953): 2_008_900,
    (1, 1, 2_008_985): 2_008_932,
    (1, 2, 2_008_953): 2_008_900,
}


class UnusableFileError(Exception):
    """Why the file is left alone, for people."""


class Controls(NamedTuple):
    offset: int
    limit_on: int
    recent_kernel: int  # While it is negative, HAMi-core launches no kernel.
    last_kernel_time: int

    @property
    def recent_kernel_offset(self) -> int:
        return self.offset + _INTEGER.size


class UsageFile:
    """One container's file, held open. Its methods may raise `OSError`."""

    def __init__(self, root: str, path: PurePosixPath) -> None:
        """Follows no link below `root`: an absolute one would lead to the agent's own files."""
        with ExitStack() as stack:
            found = os.open(root, os.O_PATH)
            stack.callback(os.close, found)
            for name in path.parts[1:]:
                found = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=found)
                stack.callback(os.close, found)
            if not stat.S_ISREG(os.fstat(found).st_mode):
                raise UnusableFileError("it is not a plain file")
            self._file = open(f"/proc/self/fd/{found}", "r+b", 0, opener=_open_at_once)  # noqa: SIM115
        try:
            fcntl.fcntl(self._file, fcntl.F_GET_SEALS)  # Only tmpfs answers, and it never stalls.
        except OSError:
            self.close()
            raise UnusableFileError("it is not on the tmpfs that gpubus mounted") from None

    def fileno(self) -> int:
        return self._file.fileno()

    def close(self) -> None:
        self._file.close()

    def read(self) -> Controls:
        """Raises `FileNotFoundError` until HAMi-core has set it up, and once it is deleted."""
        status = os.fstat(self.fileno())
        magic, major, minor = self._unpack(_HEADER, 0)
        if not magic or not status.st_nlink:
            raise FileNotFoundError
        if magic != _MAGIC:
            raise UnusableFileError("it does not begin as HAMi-core's do")
        offset = _CONTROLS_OFFSETS.get((major, minor, status.st_size))
        if offset is None:
            layout = f"version {major}.{minor}, {status.st_size} bytes"
            raise UnusableFileError(f"its layout is not known ({layout})")
        return Controls(offset, *self._unpack(_CONTROLS, offset))

    def set_limit(self, controls: Controls, on: bool) -> None:
        if controls.limit_on != on:
            os.pwrite(self.fileno(), _INTEGER.pack(on), controls.offset)

    def set_paused(self, controls: Controls, paused: bool) -> None:
        if (controls.recent_kernel < 0) != paused:
            os.pwrite(self.fileno(), _INTEGER.pack(-paused), controls.recent_kernel_offset)

    def restore(self) -> None:
        """As HAMi-core starts: limited, and not paused."""
        with suppress(OSError, UnusableFileError):
            controls = self.read()
            self.set_limit(controls, True)
            self.set_paused(controls, False)

    def _unpack(self, fields: struct.Struct, offset: int) -> tuple[int, ...]:
        return fields.unpack(os.pread(self.fileno(), fields.size, offset).ljust(fields.size, b"\0"))


def _open_at_once(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)  # A tenant's lease would hold it up.
