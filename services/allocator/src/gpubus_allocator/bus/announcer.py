"""Publishes allocations as they happen."""

import asyncio
from collections import deque
from contextlib import suppress
from typing import NoReturn

from gpubus.bus.connection import BUS_ERRORS, RETRY_SECONDS, Bus
from gpubus.protocol import subjects
from gpubus.protocol.allocations import Allocation
from gpubus.protocol.messages import encode

_MAX_BACKLOG = 100_000
_BATCH_SECONDS = 0.05  # in a burst, allocations share a write to the socket


class Announcer:
    """Keeps allocations through a bus outage, up to a limit."""

    def __init__(self) -> None:
        self._backlog: deque[Allocation] = deque(maxlen=_MAX_BACKLOG)
        self._ready = asyncio.Event()

    def announce(self, allocation: Allocation) -> None:
        self._backlog.append(allocation)
        self._ready.set()

    async def run(self, bus: Bus) -> NoReturn:
        while True:
            await self._ready.wait()
            self._ready.clear()
            while self._backlog:
                allocation = self._backlog.popleft()
                subject = subjects.ALLOCATIONS(allocation.namespace, allocation.name)
                while not bus.client.is_connected:
                    await asyncio.sleep(RETRY_SECONDS)
                with suppress(*BUS_ERRORS):
                    await bus.client.publish(subject, encode(allocation))
            await asyncio.sleep(_BATCH_SECONDS)
