"""Small files that others write or read at any moment."""

from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

import msgspec
import structlog

from gpubus.base.errors import UserError

log = structlog.get_logger()

T = TypeVar("T")

FORMAT_VERSION = 1


def stamp(path: Path) -> tuple[object, ...] | None:
    """Changes whenever the file does. None if there is no file."""
    try:
        status = path.stat()
    except OSError:
        return None
    return path, status.st_ino, status.st_ctime_ns, status.st_size


def replace_file(path: Path, data: bytes) -> None:
    """Runtimes notice a rename only within the folder, and ignore the draft for its suffix."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.tmp")
    draft.write_bytes(data)
    draft.chmod(0o644)
    draft.replace(path)


class Parsed(Generic[T]):
    """Parses a file again only when it has changed."""

    def __init__(self, parse: Callable[[Path], T]) -> None:
        self._parse = parse
        self._last: tuple[object, T] | None = None

    def read(self, path: Path) -> T:
        current = stamp(path)
        if self._last is None or self._last[0] != current:
            self._last = current, self._parse(path)
        return self._last[1]


class _Versioned(msgspec.Struct):
    version: int


class _Stored(_Versioned, Generic[T]):
    by_uid: dict[str, T]


class StateFile(Generic[T]):
    """Values by UID that outlive the agent. A reboot ends their containers, so there is no sync."""

    def __init__(self, path: Path, kind: type[T]) -> None:
        self._path = path
        self.by_uid: dict[str, T] = {}
        try:
            data = path.read_bytes()
            # Ignoring it would forget which cards running containers have.
            if (version := msgspec.json.decode(data, type=_Versioned).version) > FORMAT_VERSION:
                raise UserError(f"{path} has format {version}; this gpubus reads {FORMAT_VERSION}")
            self.by_uid = msgspec.json.decode(data, type=_Stored[kind]).by_uid  # type: ignore[valid-type]
        except FileNotFoundError:
            pass
        except (OSError, UnicodeDecodeError, msgspec.DecodeError) as error:
            log.warning("file ignored", path=str(path), cause=str(error))

    def save(self, by_uid: dict[str, T]) -> None:
        if by_uid != self.by_uid or (by_uid and not self._path.exists()):
            replace_file(self._path, msgspec.json.encode(_Stored(FORMAT_VERSION, by_uid)))
            self.by_uid = by_uid
