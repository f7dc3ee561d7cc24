"""What the agent keeps on disk: unjudged events, and a few named values for each node."""

import asyncio
import errno
import fcntl
import os
import sqlite3
import time
from collections import defaultdict
from pathlib import Path

import structlog

from gpubus.base.errors import UserError
from gpubus_node_agent.store.journal_file import Contents, JournalFile, Key, Seal, checksum

log = structlog.get_logger()

RETRY_SECONDS = 0.5
_DISK_TROUBLE = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO)


class Journal:
    """Keeps its rows in memory, and in two files so that damage to one loses nothing.

    Writes made in one turn of the event loop commit together, or sooner on `commit`. After a failed
    commit the whole file is written anew, so a file always shows the rows as they once were: never
    a log position without the events before it.

    A commit survives the agent's death. A power cut may undo the last few, which is why sequence
    numbers come from the clock.
    """

    def __init__(self, path: Path | None) -> None:
        """Without a path, nothing outlives the process."""
        self.problem: str | None = None  # why the disk takes no writes
        self.was_damaged = False  # No copy was whole: rows may be missing or wrong.
        self._rows: defaultdict[str, dict[Key, bytes]] = defaultdict(dict)  # by node
        self._changes: dict[Key, bytes | None] = {}
        self._checksum = self._commits = 0
        self._files: list[JournalFile] = []
        self._lock = _lock(path) if path else None
        self._retry: asyncio.TimerHandle | None = None
        if path:
            self._files = [JournalFile(path.with_name(f"{path.name}.copy")), JournalFile(path)]
            try:
                self._load(*self._files)
            except UserError:
                self.close()
                raise

    @property
    def nodes(self) -> list[str]:
        return list(self._rows)

    def events(self, node: str) -> list[bytes]:
        rows = self._rows[node]
        return [rows[key] for key in sorted(key for key in rows if key.seq is not None)]

    def named(self, node: str) -> dict[str, bytes]:
        return {key.name: body for key, body in self._rows[node].items() if key.seq is None}

    def add_event(self, node: str, gpu: str, seq: int, body: bytes) -> None:
        self._set(Key(node, gpu, seq), body)

    def drop_event(self, node: str, gpu: str, seq: int) -> None:
        self._set(Key(node, gpu, seq), None)

    def put(self, node: str, name: str, body: bytes) -> None:
        self._set(Key(node, name), body)

    def forget(self, node: str) -> None:
        """Only before the first commit, which writes the files anew."""
        self._checksum ^= checksum(self._rows.pop(node).items())

    def commit(self) -> None:
        if self._changes and not self._retry:
            self._write_or_retry()

    def close(self) -> None:
        if self._retry:
            self._retry.cancel()
        if self._changes or self.problem:
            self._write()
        for file in self._files:
            file.close()
        if self._lock is not None:
            os.close(self._lock)
        self._files, self._lock = [], None

    def _load(self, copy_file: JournalFile, main_file: JournalFile) -> None:
        main, copy = main_file.read(), copy_file.read()
        found = [contents for contents in (main, copy) if contents]
        if main and not main.damage and main.commits is None:
            best = main  # The first release wrote it last, and keeps no copy.
        elif sealed := [contents for contents in found if contents.commits is not None]:
            best = max(sealed, key=lambda contents: contents.commits or 0)
        else:
            best = Contents(
                {key: body for one in reversed(found) for key, body in one.rows.items()}
            )
            self.was_damaged = bool(found)
        for file, contents in ((main_file, main), (copy_file, copy)):
            if contents and contents.damage:
                _report_damage(file.path, contents.damage, self.was_damaged)
        for key, body in best.rows.items():
            self._rows[key.node][key] = body
        self._checksum = checksum(best.rows.items())
        self._commits = max((contents.commits or 0 for contents in found), default=0)

    def _set(self, key: Key, body: bytes | None) -> None:
        rows = self._rows[key.node]
        before = rows.pop(key, None)
        if body is not None:
            rows[key] = body
        if self._files:
            self._checksum ^= checksum((key, one) for one in (before, body) if one is not None)
            if not self._changes:
                asyncio.get_running_loop().call_soon(self.commit)
            self._changes[key] = body

    def _write_or_retry(self) -> None:
        self._retry = None
        self._write()
        if self.problem:
            self._retry = asyncio.get_running_loop().call_later(RETRY_SECONDS, self._write_or_retry)

    def _write(self) -> None:
        """Never raises: a full disk must not stop faults from being reported."""
        self._commits += 1
        seal, problem = Seal.of(self._commits, self._checksum), None
        for file in self._files:
            try:
                if file.is_open:
                    file.update(self._changes, seal)
                else:
                    file.replace({k: v for n in self._rows.values() for k, v in n.items()}, seal)
            except (sqlite3.Error, OSError) as error:
                file.close()
                problem = f"{file.path}: {error}"
        self._changes = {}
        if problem and not self.problem:
            log.error("cannot write the journal; events wait in memory only", cause=problem)
        elif self.problem and not problem:
            log.info("the journal is written again")
        self.problem = problem


def _lock(journal: Path) -> int | None:
    """Keeps a second agent out while the descriptor is open. None if the disk allows no lock."""
    descriptor = None
    try:
        journal.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(f"{journal}.lock", os.O_RDONLY | os.O_CREAT, 0o644)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if descriptor is not None:
            os.close(descriptor)
        if error.errno in _DISK_TROUBLE:
            return None
        why = "another agent is using it" if isinstance(error, BlockingIOError) else error
        raise UserError(f"cannot open the journal {journal}: {why}; see --state-dir") from error
    return descriptor


def _report_damage(path: Path, cause: str, lost: bool) -> None:
    kept: Path | None = path.with_suffix(f".damaged-{int(time.time())}")
    try:
        os.link(path, str(kept))
    except OSError:
        kept = None
    outcome = "keeping what can be read" if lost else "its other copy is whole"
    log.error(f"journal is damaged; {outcome}", cause=cause, kept=kept and str(kept))
