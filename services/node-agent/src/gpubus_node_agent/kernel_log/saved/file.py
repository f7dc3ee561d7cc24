"""Reads a saved log from a file or a pipe, within limits."""

import os
import stat
import sys
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path

from gpubus.base.errors import UserError
from gpubus_node_agent.kernel_log.saved.finder import MessageFinder
from gpubus_node_agent.kernel_log.saved.messages import Found

MAX_LINE_BYTES = 64 * 2**20
# A file ends, so it may have any size. A pipe may never end.
MAX_PIPED_BYTES = 512 * 2**20
MAX_PIPED_GPU_LINES = 250_000

_BLOCK_BYTES = 2**20
_KMSG_DEVICE = os.makedev(1, 11)
_NOT_TEXT = {
    (b"\x1f\x8b", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"BZh", b"PK\x03\x04", b"\x04\x22\x4d\x18"): (
        "is compressed; unpack it, as in `zcat LOG | gpubus scan -`"
    ),
    (b"LPKSHHRH",): "is a binary journal; use `journalctl -k --file LOG | gpubus scan -`",
    (b"%PDF", b"\x89PNG", b"\xff\xd8\xff"): "is a PDF or a picture; save the log as text",
}


def read_log(path: Path) -> Iterator[tuple[int, Found]]:
    """The driver's messages with their line numbers. The path `-` is standard input."""
    name = "standard input" if str(path) == "-" else str(path)
    try:
        with open(sys.stdin.fileno() if str(path) == "-" else path, "rb") as file:  # noqa: PTH123
            yield from _messages(file, name)
    except OSError as error:
        raise UserError(f"{name}: {error.strerror}") from error


def _messages(file: BufferedReader, name: str) -> Iterator[tuple[int, Found]]:
    status = os.fstat(file.fileno())
    if stat.S_ISCHR(status.st_mode) and status.st_rdev == _KMSG_DEVICE:
        raise UserError(f"{name} never ends; use `dmesg | gpubus scan -`")
    for signatures, problem in _NOT_TEXT.items():
        if file.peek(8).startswith(signatures):
            raise UserError(f"{name} {problem}")
    piped = not stat.S_ISREG(status.st_mode)
    finder, size, count = MessageFinder(), 0, 0
    while block := file.read(_BLOCK_BYTES):
        rest = file.readline(MAX_LINE_BYTES)
        if len(rest) == MAX_LINE_BYTES:
            raise UserError(f"{name}: a line is over the limit of {MAX_LINE_BYTES >> 20} MiB")
        # A crash leaves runs of zero bytes in a log, and UTF-16 has one beside each letter.
        text = (block + rest).replace(b"\0", b"").decode(errors="replace")
        if not size and text.count("\N{REPLACEMENT CHARACTER}") > max(len(text) // 3, 100):
            raise UserError(f"{name} is not text")
        size += len(block) + len(rest)
        if piped and size > MAX_PIPED_BYTES:
            raise _too_long(name, f"{MAX_PIPED_BYTES >> 20} MiB")
        for found in finder.feed(text):
            count += 1
            yield found
        if piped and max(count, finder.lines_examined) > MAX_PIPED_GPU_LINES:
            raise _too_long(name, f"{MAX_PIPED_GPU_LINES:,} lines about GPUs")
    yield from finder.feed("", last=True)


def _too_long(name: str, limit: str) -> UserError:
    return UserError(f"{name}: over a pipe's limit of {limit}; save it, and scan the file")
