"""Compiles a stand-in shared library."""

import hashlib
import os
import subprocess
from pathlib import Path

from gpubus_cli.install.debian import cache_dir


def build(source: Path, soname: str, *appended: Path) -> Path:
    """Return a folder for LD_LIBRARY_PATH that holds the sources, joined, built as `soname`."""
    text = b"".join(part.read_bytes() for part in (source, *appended))
    digest = hashlib.sha256(text).hexdigest()[:16]
    folder = cache_dir() / "standins" / f"{source.stem}-{digest}"
    if not (folder / soname).exists():
        folder.mkdir(parents=True, exist_ok=True)
        draft = folder / f"draft-{os.getpid()}"
        flags = ["-shared", "-fPIC", "-O1", "-Wall", "-Werror", f"-Wl,-soname,{soname}"]
        command = [os.environ.get("CC", "cc"), *flags, "-o", draft, "-x", "c", "-"]
        subprocess.run(command, input=text, check=True)
        draft.rename(folder / soname)
    return folder
