"""One copy of the journal: a SQLite file, sealed with a checksum of all its rows.

SQLite notices neither a changed byte inside a value nor a lost end of its write-ahead log.
"""

import hashlib
import sqlite3
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from gpubus.base.errors import UserError

FORMAT_VERSION = 1

# The first release knows nothing of the seal. It writes to `named` whenever it starts, so after a
# rollback the trigger leaves a file without a seal rather than one with a wrong seal.
_SCHEMA = f"""
CREATE TABLE events (
    node TEXT, gpu TEXT, seq INTEGER, body BLOB, PRIMARY KEY (node, gpu, seq)
) WITHOUT ROWID;
CREATE TABLE named (node TEXT, name TEXT, body BLOB, PRIMARY KEY (node, name)) WITHOUT ROWID;
CREATE TABLE seal (commits INTEGER, checksum INTEGER);
CREATE TRIGGER unseal AFTER INSERT ON named BEGIN DELETE FROM seal; END;
PRAGMA user_version = {FORMAT_VERSION};
"""
# The casts keep a damaged value from changing its type.
_SELECT = "SELECT CAST(node AS BLOB), CAST({} AS BLOB), CAST({} AS INTEGER), CAST(body AS BLOB)"
_READS = (
    _SELECT.format("name", "NULL") + " FROM named ORDER BY node {0}, name {0}",
    _SELECT.format("gpu", "seq") + " FROM events ORDER BY node {0}, gpu {0}, seq {0}",
)
# A damaged length ends in MemoryError, and an error that quotes damaged text cannot be decoded.
_UNREADABLE = (sqlite3.Error, OSError, MemoryError, UnicodeDecodeError)


class Key(NamedTuple):
    node: str
    name: str  # of the value, or of an event's GPU
    seq: int | None = None  # only for an event


class Seal(NamedTuple):
    """Of two copies, the one with more commits is the later."""

    commits: int
    checksum: int

    @classmethod
    def of(cls, commits: int, rows_checksum: int) -> "Seal":
        """It covers the version, which tells a later format from a damaged version number."""
        return cls(commits, rows_checksum ^ commits ^ FORMAT_VERSION << 56)


def checksum(rows: Iterable[tuple[Key, bytes]]) -> int:
    """An exclusive-or over the rows, so that a write updates it without reading the others."""
    total = 0
    for key, body in rows:
        digest = hashlib.blake2b(f"{key.node} {key.name} {key.seq} ".encode() + body, digest_size=7)
        total ^= int.from_bytes(digest.digest())
    return total


@dataclass
class Contents:
    rows: dict[Key, bytes] = field(default_factory=dict)  # those that could be read
    commits: int | None = None  # None without a seal
    damage: str | None = None


class JournalFile:
    """Read once, without changing it. The first write replaces it with a new file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._log = path.with_name(f"{path.name}-wal")
        self._database: sqlite3.Connection | None = None

    @property
    def is_open(self) -> bool:
        return self._database is not None

    def read(self) -> Contents | None:
        """None if there is no file. It works on a full or read-only disk."""
        contents, version = Contents(), 0
        try:
            if not self.path.exists():
                return None
            how = "mode=ro&vfs=unix-none" if self._log.exists() else "immutable=1"
            uri = f"{self.path.absolute().as_uri()}?{how}"
            with closing(sqlite3.connect(uri, uri=True)) as database:
                database.execute("PRAGMA locking_mode = EXCLUSIVE")
                (version,) = database.execute("PRAGMA user_version").fetchone()
                _read_rows(database, contents)
                _check_seal(database, contents)
        except _UNREADABLE as error:
            contents.damage = str(error) or repr(error)
        if version > FORMAT_VERSION and contents.commits is None:
            raise UserError(f"{self.path} has format {version}; this gpubus reads {FORMAT_VERSION}")
        return contents

    def replace(self, rows: Mapping[Key, bytes], seal: Seal) -> None:
        """The old file stays until the new one is whole."""
        draft = self.path.with_name(f"{self.path.name}.tmp")
        try:
            draft.unlink(missing_ok=True)
            with closing(sqlite3.connect(draft)) as database:
                database.executescript(f"PRAGMA journal_mode = MEMORY; BEGIN; {_SCHEMA}")
                _write(database, rows, seal)
            self._log.unlink(missing_ok=True)
            draft.replace(self.path)
        finally:
            draft.unlink(missing_ok=True)
        self._database = sqlite3.connect(self.path)
        for setting in ("locking_mode = EXCLUSIVE", "journal_mode = WAL", "synchronous = NORMAL"):
            self._database.execute(f"PRAGMA {setting}")

    def update(self, changes: Mapping[Key, bytes | None], seal: Seal) -> None:
        """None deletes an event."""
        assert self._database
        _write(self._database, changes, seal)

    def close(self) -> None:
        if self._database:
            self._database.close()
            self._database = None


def _read_rows(database: sqlite3.Connection, contents: Contents) -> None:
    for query in _READS:
        # A damaged page ends a scan, so the rows behind it are read from the other end.
        for order in ("ASC", "DESC"):
            try:
                for node, name, seq, body in database.execute(query.format(order)):
                    names = ((text or b"").decode(errors="replace") for text in (node, name))
                    contents.rows[Key(next(names), next(names), seq)] = body or b""
                break
            except _UNREADABLE as error:
                contents.damage = str(error) or repr(error)


def _check_seal(database: sqlite3.Connection, contents: Contents) -> None:
    if not database.execute("SELECT 1 FROM sqlite_master WHERE name = 'seal'").fetchone():
        return
    if found := database.execute("SELECT commits, checksum FROM seal").fetchone():
        commits = found[0] if isinstance(found[0], int) else 0
        if found == Seal.of(commits, checksum(contents.rows.items())):
            contents.commits = commits
        else:
            contents.damage = contents.damage or "its checksum is wrong"


def _write(database: sqlite3.Connection, rows: Mapping[Key, bytes | None], seal: Seal) -> None:
    with database:
        for key, body in rows.items():
            if key.seq is None:
                database.execute("REPLACE INTO named VALUES (?, ?, ?)", (*key[:2], body))
            elif body is None:
                database.execute("DELETE FROM events WHERE node = ? AND gpu = ? AND seq = ?", key)
            else:
                database.execute("REPLACE INTO events VALUES (?, ?, ?, ?)", (*key, body))
        database.execute("REPLACE INTO seal (rowid, commits, checksum) VALUES (1, ?, ?)", seal)
