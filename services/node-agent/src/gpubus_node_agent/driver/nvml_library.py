"""Finds the driver's files under a driver root that is not the agent's own root."""

import ctypes
import platform
from pathlib import Path

LIBRARY = "libnvidia-ml.so.1"
# Only this architecture's: a driver's 32-bit libraries lie in i386-linux-gnu, or in usr/lib.
_MULTIARCH = f"{platform.machine()}-linux-gnu"
_FOLDERS = ("usr/lib64", f"usr/lib/{_MULTIARCH}", "lib64", f"lib/{_MULTIARCH}", "usr/lib")
_MAX_LINKS = 40  # as in Linux


def preload(root: Path, library: str = LIBRARY) -> list[str]:
    """Loads the first copy that works, or returns why none did.

    Callers ask for the bare name, which the loader then finds already loaded.
    """
    errors = []
    for path in copies_under(root, library):
        try:
            ctypes.CDLL(str(path))
        except OSError as error:
            errors.append(f"{library} does not load: {error}")
        else:
            return []
    return errors


def copies_under(root: Path, library: str) -> list[Path]:
    """None under the agent's own root, where the loader knows best."""
    folders = () if root == Path("/") else _FOLDERS
    paths = dict.fromkeys(resolve(root, f"{folder}/{library}") for folder in folders)
    return [path for path in paths if path and path.exists()]


def resolve(root: Path, path: str) -> Path | None:
    """Follows links as a process inside `root` would: Debian's are absolute."""
    resolved, remaining, links = root, path.split("/"), 0
    while remaining:
        part = remaining.pop(0)
        if part == "..":
            resolved = resolved if resolved == root else resolved.parent
        elif not (resolved / part).is_symlink():
            resolved /= part
        elif (links := links + 1) > _MAX_LINKS:
            return None
        else:
            target = str((resolved / part).readlink())
            remaining[:0] = target.split("/")
            resolved = root if target.startswith("/") else resolved
    return resolved
