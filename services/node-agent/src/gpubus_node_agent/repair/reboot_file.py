"""The file by which kured is asked to reboot the node."""

import asyncio
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import structlog

from gpubus_node_agent.node import Node

log = structlog.get_logger()

_CONTENT = b"gpubus: a GPU needs a reboot\n"
EXPIRY_SECONDS = 15.0
_BETWEEN_REBOOTS_SECONDS = 24 * 3600


class RebootFile:
    """Exists while the allocator keeps asking for it, so no crash leaves it behind. The same file
    made by another program, such as a package manager, is left alone."""

    def __init__(self, path: Path, node: Node) -> None:
        self._path = path
        self._node = node
        self._wanted_until = 0.0
        self._problem = ""

    def request(self) -> None:
        boot, asked_at = self._node.stored("reboot_asked", tuple[str, float]) or ("", 0.0)
        if boot != self._node.boot and time.time() - asked_at < _BETWEEN_REBOOTS_SECONDS:
            return  # The last reboot did not help, and a loop of them would not either.
        self._wanted_until = time.monotonic() + EXPIRY_SECONDS
        try:
            if not self._path.exists():
                self._node.store("reboot_asked", (self._node.boot, time.time()))
                self._path.write_bytes(_CONTENT)
        except OSError as error:
            if self._problem != str(error):
                self._problem = str(error)
                log.error("cannot ask for a reboot; see --reboot-file", cause=self._problem)

    async def run(self) -> NoReturn:
        while True:
            with suppress(OSError):
                if time.monotonic() > self._wanted_until and self._path.read_bytes() == _CONTENT:
                    self._path.unlink()
            await asyncio.sleep(EXPIRY_SECONDS / 5)
