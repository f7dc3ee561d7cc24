"""Debian packages unpacked into the user's cache folder: no root, and nothing installed."""

import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from gpubus.base.errors import UserError

# The machine's hooks would clean and refresh the machine's own apt state.
_PRIVATE_APT_CONFIG = """\
Dir::State::Lists "{work}/lists";
Dir::Cache "{work}/cache";
Acquire::Languages "none";
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
"""


def cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gpubus"


def unpack(
    packages: Sequence[str], target: Path, *, source: str | None = None, dependencies: bool = False
) -> Path:
    """Unpack `packages` into `target` unless it exists already.

    `source` is a sources.list line to use instead of the machine's own sources. With
    `dependencies`, those that the machine lacks are unpacked too.
    """
    if target.exists():
        return target
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        work = Path(folder)
        apt = _private_apt(work, source)
        _run([*apt, "update"], work)
        if dependencies:
            trial = _run(
                [*apt, "install", "--simulate", "--no-install-recommends", *packages], work
            )
            needed = (line.split()[1] for line in trial.splitlines() if line.startswith("Inst "))
            packages = sorted({*packages, *needed})
        _run([*apt, "download", *packages], work)
        for archive in work.glob("*.deb"):
            _run(["dpkg-deb", "--extract", archive.name, "root"], work)
        try:
            (work / "root").rename(target)
        except OSError:
            if not target.exists():  # Otherwise another process got there first.
                raise
    return target


def _private_apt(work: Path, source: str | None) -> list[str]:
    (work / "lists/partial").mkdir(parents=True)
    (work / "cache/archives/partial").mkdir(parents=True)
    config = _PRIVATE_APT_CONFIG.format(work=work)
    if source:
        (work / "sources.list").write_text(source + "\n")
        config += f'Dir::Etc::SourceList "{work}/sources.list";\nDir::Etc::SourceParts "-";\n'
    (work / "apt.conf").write_text(config)
    return ["apt-get", "--quiet", "--config-file", str(work / "apt.conf")]


def _run(command: Sequence[str], folder: Path) -> str:
    try:
        return subprocess.run(
            command, cwd=folder, check=True, capture_output=True, text=True
        ).stdout
    except FileNotFoundError:
        raise UserError(f"this machine has no {command[0]}") from None
    except subprocess.CalledProcessError as error:
        last_line = error.stderr.strip().rpartition("\n")[2]
        raise UserError(f"{command[0]} failed: {last_line}") from None
