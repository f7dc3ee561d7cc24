"""Follows /dev/kmsg, or a file or FIFO in its format."""

import asyncio
import os
import select
from collections.abc import Iterator
from pathlib import Path

import structlog

from gpubus_node_agent.kernel_log.assembler import ErrorAssembler
from gpubus_node_agent.kernel_log.parser import Entry, parse_kmsg

log = structlog.get_logger()

_READ_BYTES = 16384  # /dev/kmsg refuses a buffer smaller than its next record.
_FILE_POLL_SECONDS = 0.1


class LogReader:
    """Yields the driver's entries from the kernel log, from a remembered position on."""

    def __init__(self, path: Path) -> None:
        self.position = -1  # Records up to this sequence number are skipped.
        self._path = path
        self._file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self._assembler = ErrorAssembler()
        self._partial = b""
        self._at_end = True
        self._warned = False

    def entries(self) -> Iterator[tuple[int, Entry]]:
        """What can be read without waiting, with sequence numbers."""
        while data := self._read():
            *lines, partial = (self._partial + data).split(b"\n")
            self._partial = partial[:_READ_BYTES]
            # Lines that begin with a space hold the key-value pairs of the record before.
            for line in (line for line in lines if line[:1] not in b" "):
                parsed = parse_kmsg(line.decode(errors="replace"))
                if parsed is None:
                    self._warn_once("kernel log is not in the format of /dev/kmsg")
                    continue
                position, entry = parsed
                # Skipped records are assembled too: an error may have begun in one of them.
                entry = entry and self._assembler.add(entry)
                if position > self.position:
                    self.position = position
                    if entry:
                        yield position, entry

    def _warn_once(self, problem: str, **details: str) -> None:
        if not self._warned:
            self._warned = True
            log.warning(problem, path=str(self._path), **details)

    def _read(self) -> bytes:
        while True:
            try:
                data = os.read(self._file, _READ_BYTES)
            except BlockingIOError:
                self._at_end = False
                return b""
            except BrokenPipeError:
                log.warning("the kernel overwrote log records before they were read")
            except OSError as error:
                self._warn_once("cannot read the kernel log", cause=str(error))
                self._at_end = True
                return b""
            else:
                self._at_end = not data
                return data

    async def readable(self) -> None:
        if self._at_end:  # A plain file, or a FIFO without a writer, is always readable.
            await asyncio.sleep(_FILE_POLL_SECONDS)
            return
        loop, ready = asyncio.get_running_loop(), asyncio.Event()
        # An overrun raises POLLERR on /dev/kmsg, at which libuv would drop the descriptor for
        # good. Through an epoll of its own, it is just readable.
        with select.epoll() as poller:
            poller.register(self._file, select.EPOLLIN)
            loop.add_reader(poller.fileno(), ready.set)
            try:
                await ready.wait()
            finally:
                loop.remove_reader(poller.fileno())
