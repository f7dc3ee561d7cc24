"""Writes of assignments, from when they are sent until their outcome is certain.

A write names the pod's version. Once another version has been seen, it has either landed or never
can; until then it is unsettled, and its reservation stands.
"""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, Protocol, TypeVar

import structlog

from gpubus.kube.objects import Pod
from gpubus.protocol.allocations import Allocation
from gpubus_allocator.metrics import WRITE_FAILURES

log = structlog.get_logger()

T = TypeVar("T")

MAX_IN_FLIGHT = 32
_FIRST_BACKOFF_SECONDS = 0.1
_MAX_BACKOFF_SECONDS = 10.0


class WriteError(Exception):
    def __init__(self, message: str, *, refused: bool) -> None:
        super().__init__(message)
        self.refused = refused  # certainly not applied, though the pod's version has not moved


class PodStore(Protocol):
    """Where the pods live. A write applies only to the given version, or raises `WriteError`."""

    async def assign(self, pod: Pod, node: str, annotations: dict[str, str]) -> None: ...

    async def touch(self, pod: Pod) -> None:
        """Moves the pod's version, so that no earlier write can land."""

    def report(self, pod: Pod, allocation: Allocation) -> None: ...

    def warn(self, pod: Pod, reason: str, message: str) -> None: ...


class Writes:
    def __init__(
        self, store: PodStore, on_refused: Callable[[Pod, str], None], on_done: Callable[[], None]
    ) -> None:
        self.in_flight = 0
        self._store = store
        self._on_refused = on_refused
        self._on_done = on_done
        self._versions: dict[str, str] = {}
        self._failures: dict[str, int] = {}
        self._touching = asyncio.Semaphore(MAX_IN_FLIGHT)
        self._tasks: set[asyncio.Task[Any]] = set()

    def __contains__(self, uid: str) -> bool:
        """Whether the pod has an unsettled write."""
        return uid in self._versions

    def __len__(self) -> int:
        return len(self._versions)

    def send(self, pod: Pod, node: str, annotations: dict[str, str]) -> "asyncio.Task[str | None]":
        """The task gives the error, if the write fails."""
        self._versions[pod.metadata.uid] = pod.metadata.resource_version
        self.in_flight += 1
        return self._spawn(self._write(pod, node, annotations))

    def fence(self, pod: Pod) -> None:
        """Settles whatever an earlier leader may have sent for this version of the pod."""
        self._versions[pod.metadata.uid] = pod.metadata.resource_version
        self._spawn(self._touch(pod, lambda: self._awaits(pod)))

    def settle(self, pod: Pod) -> bool:
        """Whether this version of the pod has settled a write."""
        uid = pod.metadata.uid
        if uid not in self._versions or self._awaits(pod):
            return False
        del self._versions[uid]
        return True

    def forget(self, uid: str) -> None:
        self._versions.pop(uid, None)
        self._failures.pop(uid, None)

    def nudge(self, pod: Pod, still_current: Callable[[], bool]) -> None:
        self._spawn(self._touch(pod, still_current))

    def backoff_seconds(self, uid: str) -> float:
        doublings = min(self._failures.get(uid, 0), 10)
        return min(_MAX_BACKOFF_SECONDS, _FIRST_BACKOFF_SECONDS * 2.0**doublings)

    async def _write(self, pod: Pod, node: str, annotations: dict[str, str]) -> str | None:
        uid = pod.metadata.uid
        try:
            await self._store.assign(pod, node, annotations)
        except WriteError as error:
            if self._awaits(pod):
                WRITE_FAILURES.labels("refused" if error.refused else "unsettled").inc()
                log.warning("write failed", pod=pod.key, cause=str(error))
                self._failures[uid] = self._failures.get(uid, 0) + 1
                if error.refused:
                    del self._versions[uid]
                    self._on_refused(pod, str(error))
                else:
                    # Not sent again: by then the card may have failed. The next decision is fresh.
                    self._spawn(self._touch(pod, lambda: self._awaits(pod)))
            return str(error)
        finally:
            self.in_flight -= 1
            self._on_done()
        return None

    async def _touch(self, pod: Pod, needed: Callable[[], bool]) -> None:
        pause_seconds = self.backoff_seconds(pod.metadata.uid)
        while True:
            await asyncio.sleep(pause_seconds)
            try:
                async with self._touching:
                    if needed():
                        await self._store.touch(pod)
                return
            except WriteError:
                pause_seconds = min(2 * pause_seconds, _MAX_BACKOFF_SECONDS)

    def _awaits(self, pod: Pod) -> bool:
        return self._versions.get(pod.metadata.uid) == pod.metadata.resource_version

    def _spawn(self, job: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        task = asyncio.create_task(job)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
