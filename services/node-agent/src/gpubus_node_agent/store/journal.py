"""What the agent keeps on disk: unjudged events, and a few named values for each node."""

import asyncio
import sqlite3
import time
from contextlib import suppress
from pathlib import Path

import structlog

from gpubus.base.errors import UserError

log = structlog.get_logger()

FORMAT_VERSION = 1

_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS events (
    node TEXT, gpu TEXT, seq INTEGER, body BLOB, PRIMARY KEY (node, gpu, seq)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS named (
    node TEXT, name TEXT, body BLOB, PRIMARY KEY (node, name)
) WITHOUT ROWID;
PRAGMA user_version = {FORMAT_VERSION};
"""


class Journal:
    """Writes made in one turn of the event loop commit together, or sooner on `commit`.

    A commit survives the agent's death. A power cut may undo the last few, which is why sequence
    numbers come from the clock.
    """

    def __init__(self, path: Path | None) -> None:
        """Without a path, nothing outlives the process."""
        self._failing = False
        try:
            try:
                self._database = _open(path)
            except sqlite3.DatabaseError as error:
                if path is None or error.sqlite_errorname not in (
                    "SQLITE_CORRUPT",
                    "SQLITE_NOTADB",
                ):
                    raise
                damaged = path.rename(path.with_suffix(f".damaged-{int(time.time())}"))
                log.error("journal is damaged; starting empty", kept=str(damaged))
                self._database = _open(path)
        except (sqlite3.Error, OSError) as error:
            busy = getattr(error, "sqlite_errorname", "") == "SQLITE_BUSY"
            why = "another agent is using it" if busy else error
            raise UserError(f"cannot open the journal {path}: {why}; see --state-dir") from error

    def events(self, node: str) -> list[bytes]:
        query = "SELECT body FROM events WHERE node = ? ORDER BY gpu, seq"
        return [body for (body,) in self._database.execute(query, (node,))]

    def named(self, node: str) -> dict[str, bytes]:
        return dict(self._database.execute("SELECT name, body FROM named WHERE node = ?", (node,)))

    def add_event(self, node: str, gpu: str, seq: int, body: bytes) -> None:
        self._write("REPLACE INTO events VALUES (?, ?, ?, ?)", node, gpu, seq, body)

    def drop_events(self, node: str, gpu: str, first: int, last: int) -> None:
        statement = "DELETE FROM events WHERE node = ? AND gpu = ? AND seq BETWEEN ? AND ?"
        self._write(statement, node, gpu, first, last)

    def put(self, node: str, name: str, body: bytes) -> None:
        self._write("REPLACE INTO named VALUES (?, ?, ?)", node, name, body)

    def commit(self) -> None:
        if self._database.in_transaction:
            try:
                self._database.commit()
                self._failing = False
            except sqlite3.Error as error:
                self._complain(error)

    def close(self) -> None:
        self.commit()
        self._database.close()

    def _write(self, statement: str, *values: object) -> None:
        if not self._database.in_transaction:
            asyncio.get_running_loop().call_soon(self._commit_if_open)
        try:
            self._database.execute(statement, values)
        except sqlite3.Error as error:
            self._complain(error)

    def _commit_if_open(self) -> None:
        with suppress(sqlite3.ProgrammingError):
            self.commit()

    def _complain(self, error: sqlite3.Error) -> None:
        # A full disk must not stop faults from being reported.
        if not self._failing:
            log.error("cannot write the journal; events wait in memory only", cause=str(error))
        self._failing = True


def _open(path: Path | None) -> sqlite3.Connection:
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
    database = sqlite3.connect(path or ":memory:", timeout=2)
    try:
        database.execute("PRAGMA locking_mode = EXCLUSIVE")
        if (version := database.execute("PRAGMA user_version").fetchone()[0]) > FORMAT_VERSION:
            raise UserError(f"{path} has format {version}; this gpubus reads {FORMAT_VERSION}")
        database.executescript(f"PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; {_SCHEMA}")
        database.execute("SELECT count(body) FROM events UNION ALL SELECT count(body) FROM named")
    except BaseException:
        database.close()
        raise
    return database
