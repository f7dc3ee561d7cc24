"""Runs the scheduler on the event loop, and carries out its actions."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, NoReturn, Protocol

import structlog

from gpubus.kube.objects import Pod
from gpubus_allocator.metrics import (
    DECISION_SECONDS,
    PREEMPTIONS,
    WRITE_FAILURES,
    observe_placement,
)
from gpubus_allocator.scheduling.actions import Assign, Evict, Report, Touch, Warn
from gpubus_allocator.scheduling.scheduler import REVIEW_SECONDS, Scheduler, Step
from gpubus_allocator.scheduling.writes import (
    MAX_IN_FLIGHT,
    Failure,
    backoff_seconds,
    is_still_needed,
)

log = structlog.get_logger()

_SLICE_SECONDS = 0.002


class WriteError(Exception):
    def __init__(self, message: str, failure: Failure) -> None:
        super().__init__(message)
        self.failure = failure


class PodStore(Protocol):
    """Where the pods live. A write applies only to the given version, or raises `WriteError`."""

    async def assign(self, write: Assign) -> None: ...

    async def touch(self, touch: Touch) -> None: ...

    async def evict(self, pod: Pod, *, dry_run: bool = False) -> None:
        """Within the pod's disruption budget."""

    def report(self, report: Report) -> None: ...

    def warn(self, pod: Pod, reason: str, message: str) -> None: ...


class SchedulerLoop:
    """Gives the scheduler the time and short slices of the event loop."""

    def __init__(
        self, scheduler: Scheduler, store: PodStore, may_decide: Callable[[], bool] = lambda: True
    ) -> None:
        self.scheduler = scheduler
        self.store = store
        self.may_decide = may_decide
        self.stalled_by: Callable[[], str] = lambda: ""  # why no verdict can be trusted now
        self.observers: list[Callable[[Pod], None]] = []
        self.keeping_up = asyncio.Event()  # no pod is ready and undecided
        self.writes: dict[str, asyncio.Task[str | None]] = {}  # by UID; each gives its error
        self._work = asyncio.Event()
        self._progress: asyncio.Future[None] | None = None
        self._assigning = asyncio.Semaphore(MAX_IN_FLIGHT)
        self._others = asyncio.Semaphore(MAX_IN_FLIGHT)
        self._tasks: set[asyncio.Task[Any]] = set()

    def observe(self, pod: Pod) -> None:
        self.scheduler.observe(pod, time.monotonic())
        self._work.set()
        for observer in () if pod.finished else self.observers:
            observer(pod)

    def forget(self, uid: str) -> None:
        self.scheduler.forget(uid, time.monotonic())
        self._work.set()

    def wake(self) -> None:
        """To be called after any other change to the scheduler or its ledger."""
        self._work.set()

    async def progress(self) -> None:
        """Returns after the scheduler's next slice."""
        self._progress = self._progress or asyncio.get_running_loop().create_future()
        await asyncio.shield(self._progress)

    async def run(self) -> NoReturn:
        """Call once every pod has been observed."""
        scheduler, loop = self.scheduler, asyncio.get_running_loop()
        scheduler.lead()
        try:
            while True:
                self._work.clear()
                scheduler.stall(self.stalled_by())
                deciding = self.may_decide()
                busy = deciding and self._slice()
                self.act()
                if progress := self._progress:
                    self._progress = None
                    progress.set_result(None)
                if busy or scheduler.writes.backed_up:
                    self.keeping_up.clear()
                else:
                    self.keeping_up.set()
                if busy:
                    await asyncio.sleep(0)
                    continue
                seconds = scheduler.due_at - time.monotonic() if deciding else REVIEW_SECONDS
                timer = loop.call_later(max(0.001, seconds), self.wake)
                await self._work.wait()
                timer.cancel()
        finally:
            scheduler.stand_by()

    def act(self) -> None:
        """Begins all that the scheduler has asked for."""
        states = self.scheduler.states
        actions, states.actions = states.actions, []
        for action in actions:
            match action:
                case Assign():
                    self.writes[action.pod.metadata.uid] = self._spawn(self._assign(action))
                case Report():
                    if action.allocation.status == "placed":
                        observe_placement(action.pod)
                    self.store.report(action)
                case Touch():
                    self._spawn(self._touch(action))
                case Evict():
                    self._spawn(self._evict(action))
                case Warn():
                    log.warning(action.message, pod=action.pod.key, reason=action.reason)
                    self.store.warn(action.pod, action.reason, action.message)

    def _slice(self) -> bool:
        """Returns whether there is more to do."""
        now = time.monotonic()
        deadline = now + _SLICE_SECONDS
        while now < deadline:
            step = self.scheduler.step(began := now)
            if step is Step.IDLE:
                return False
            now = time.monotonic()
            if step is Step.DECIDED:
                DECISION_SECONDS.observe(now - began)
        return True

    async def _assign(self, write: Assign) -> str | None:
        writes, uid = self.scheduler.writes, write.pod.metadata.uid
        try:
            async with self._assigning:
                if (write.annotations and self.stalled_by()) or not writes.is_sound(write):
                    raise WriteError("its cards are no longer in service", Failure.WITHDRAWN)
                await self.store.assign(write)
        except WriteError as error:
            if error.failure is not Failure.WITHDRAWN:
                unsettled = error.failure is Failure.UNKNOWN
                WRITE_FAILURES.labels("unsettled" if unsettled else "refused").inc()
                log.warning("write failed", pod=write.pod.key, cause=str(error))
            self.scheduler.attempts.abandon_gang()
            writes.failed(write, error.failure, str(error), time.monotonic())
            self.act()
            return str(error)
        finally:
            if self.writes.get(uid) is asyncio.current_task():
                del self.writes[uid]
            writes.done()
            self.wake()
        return None

    async def _touch(self, touch: Touch) -> None:
        failures = 0
        await asyncio.sleep(touch.delay_seconds)
        while True:
            async with self._others:
                entry = self.scheduler.states.entries.get(touch.pod.metadata.uid)
                if entry is None or not is_still_needed(touch, entry):
                    return
                entry.touched = True
                with suppress(WriteError):
                    await self.store.touch(touch)
                    return
                entry.touched = False
            await asyncio.sleep(backoff_seconds(failures := failures + 1))

    async def _evict(self, action: Evict) -> None:
        """Several are first tried without effect, so that a refusal of one spares them all."""
        unsent = {pod.metadata.uid for pod in action.pods}
        refused: list[Pod] = []

        async def evict(pod: Pod, dry_run: bool) -> None:
            async with self._others:
                try:
                    if refused and action.reason == "Preempted":
                        return
                    if not self.may_decide():  # A paused leader wakes with its tasks still running.
                        raise WriteError("no longer deciding", Failure.WITHDRAWN)
                    await self.store.evict(pod, dry_run=dry_run)
                except WriteError as error:
                    log.warning("eviction refused", pod=pod.key, cause=str(error))
                    refused.append(pod)
                    return
            if not dry_run:
                unsent.remove(pod.metadata.uid)
                PREEMPTIONS.labels(action.reason).inc()
                self.store.warn(pod, action.reason, action.message)

        for dry_run in (
            (True, False) if action.reason == "Preempted" and action.pods[1:] else (False,)
        ):
            await asyncio.gather(*(evict(pod, dry_run) for pod in action.pods))
        if refused:
            self.scheduler.attempts.abandon_gang()
            uid, now = refused[0].metadata.uid, time.monotonic()
            self.scheduler.reservations.eviction_refused(action, uid, list(unsent), now)
            self.wake()

    def _spawn(self, job: Coroutine[Any, Any, Any]) -> "asyncio.Task[Any]":
        task = asyncio.create_task(job)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
