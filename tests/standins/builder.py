"""Compiles a stand-in shared library."""

import hashlib
import os
import subprocess
from pathlib import Path

from gpubus_cli.install.debian import cache_dir


def build(source: Path, soname: str, *others: Path) -> Path:
    """Return a folder for LD_LIBRARY_PATH that holds the sources built as `soname`."""
    sources = source, *others
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:16]
    folder = cache_dir() / "standins" / f"{source.stem}-{digest}"
    if not (folder / soname).exists():
        folder.mkdir(parents=True, exist_ok=True)
        draft = folder / f"draft-{os.getpid()}"
        flags = ["-shared", "-fPIC", "-O1", "-Wall", "-Werror", f"-Wl,-soname,{soname}"]
        subprocess.run([os.environ.get("CC", "cc"), *flags, "-o", draft, *sources], check=True)
        draft.rename(folder / soname)
    return folder
