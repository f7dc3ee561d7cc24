"""Whether the node's MPS control daemon can limit containers.

A client that cannot reach the daemon runs without limits, and says nothing.
"""

import errno
import os
import re
import socket
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gpubus_node_agent.delivery.files import Parsed

DEFAULT_PIPE_DIR = "/tmp/nvidia-mps"

_PROGRAM = "nvidia-cuda-mps-control"
_MULTI_USER = re.compile(r"-M|--?multiuser-server")
_HOST_PROCESSES = Path("/host/proc")  # In a pod, where the node's own root is mounted.


class _Daemon(NamedTuple):
    root: Path  # the file system as it sees it
    multi_user: bool


def why_unusable(pipe_dir: Path, shm_dir: Path) -> str | None:
    control = pipe_dir / "control"
    if not _is_bound(control):
        return f"no MPS daemon listens in {pipe_dir}"
    if not shm_dir.is_dir():
        return f"{shm_dir}, which the MPS daemon must have as /dev/shm, is missing"
    daemon = _daemons.read(control)
    if daemon and not daemon.multi_user:
        return "the MPS daemon serves one user at a time; start it with -multiuser-server"
    with suppress(OSError):
        if daemon and not shm_dir.samefile(daemon.root / "dev/shm"):
            return f"the MPS daemon's /dev/shm is not {shm_dir}; see --mps-shm-dir"
    return None


def _is_bound(control: Path) -> bool:
    """A datagram socket is turned away by the kernel, so the daemon has nothing to log. The error
    tells a live socket of another type from a file that a dead daemon left."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect(str(control))
        except OSError as error:
            return error.errno == errno.EPROTOTYPE
    return True


def _find_daemon(control: Path) -> _Daemon | None:
    """None where its process is hidden from us."""
    processes = _HOST_PROCESSES if _HOST_PROCESSES.is_dir() else Path("/proc")
    for process in processes.glob("[0-9]*"):
        with suppress(OSError):
            program, *flags = _words(process / "cmdline")
            if Path(program).name != _PROGRAM or not {"-d", "-f"}.intersection(flags):
                continue
            variables = dict(word.partition("=")[::2] for word in _words(process / "environ"))
            pipe_dir = variables.get("CUDA_MPS_PIPE_DIRECTORY", DEFAULT_PIPE_DIR)
            if control.samefile(f"{process}/root/{pipe_dir}/control"):
                return _Daemon(process / "root", any(map(_MULTI_USER.fullmatch, flags)))
    return None


def _words(path: Path) -> list[str]:
    return os.fsdecode(path.read_bytes()).split("\0")


_daemons = Parsed(_find_daemon)  # A new daemon makes a new socket.
