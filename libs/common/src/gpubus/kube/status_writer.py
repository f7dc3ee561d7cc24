"""Writes that inform but decide nothing: conditions and Events."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from http import HTTPStatus
from typing import NoReturn

import structlog

from gpubus.kube.client import ApiError
from gpubus.runtime.tasks import together

log = structlog.get_logger()

Job = Callable[[], Awaitable[object]]

MAX_JOBS = 200_000
_WORKERS = 4
_MAX_DELAY_SECONDS = 10.0
_RETRY_SECONDS = 1.0


class StatusWriter:
    """A later job replaces a waiting one with the same key. One with no answer is retried."""

    def __init__(self) -> None:
        self._jobs: OrderedDict[Hashable, tuple[Job, float]] = OrderedDict()
        self._running: set[Hashable] = set()
        self._next: dict[Hashable, Job] = {}  # these wait for the running job with their key
        self._ready = asyncio.Event()

    def put(self, key: Hashable, job: Job) -> None:
        if key in self._running:
            self._next[key] = job
            return
        self._jobs[key] = job, self._jobs.get(key, (job, time.monotonic()))[1]
        if len(self._jobs) > MAX_JOBS:
            self._jobs.popitem(last=False)
        self._ready.set()

    async def run(self, after: asyncio.Event | None = None) -> None:
        """Jobs give way until `after` is set, but not for long."""
        await together(*(self._work(after) for _ in range(_WORKERS)))

    async def _work(self, after: asyncio.Event | None) -> NoReturn:
        while True:
            await self._ready.wait()
            if after and not after.is_set() and self._jobs:
                _, queued_at = next(iter(self._jobs.values()))
                with suppress(TimeoutError):
                    async with asyncio.timeout(queued_at + _MAX_DELAY_SECONDS - time.monotonic()):
                        await after.wait()
            if not self._jobs:
                self._ready.clear()
                continue
            key, (job, _) = self._jobs.popitem(last=False)
            self._running.add(key)
            if not await self._attempt(job):
                self._next.setdefault(key, job)
                await asyncio.sleep(_RETRY_SECONDS)
            self._running.remove(key)
            if key in self._next:
                self.put(key, self._next.pop(key))

    async def _attempt(self, job: Job) -> bool:
        try:
            await job()
        except ApiError as error:
            if error.outcome_unknown or error.status == HTTPStatus.TOO_MANY_REQUESTS:
                return False
            if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
                log.warning("write refused", cause=str(error))
        return True
