"""The process that has the driver open: `python -m gpubus_node_agent.driver.worker OPTIONS`.

A driver call can hang for ever, open handles block a reset, and an upgraded driver needs its new
library. Ending this process answers all three. It reads requests from standard input and writes
reports to standard output, one JSON value a line, and ends when its input does.
"""

import os
import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import msgspec
from msgspec import Struct

from gpubus.base.errors import UserError
from gpubus_node_agent.driver.base import (
    Backend,
    BackendError,
    CardLostError,
    DriverUnavailableError,
    GpuCommand,
    NoAccessError,
    PolledGpu,
    ResetRequiredError,
    Xid,
)
from gpubus_node_agent.driver.samples import Sampled

_WAIT_SECONDS = 1.0
_RETRY_SECONDS = 1.0
_POLL_GAP_SECONDS = 0.05
# A counter can move before the Xid that explains it is heard.
_COUNTER_SETTLE_SECONDS = 0.25
_WAIT_ERRORS_TOLERATED = 2


class Options(Struct, frozen=True, kw_only=True):
    driver_root: str
    capabilities: str
    ascend_chips: str | None
    vnpu_dir: str | None = None
    mig_on_demand: bool = False
    poll_seconds: float
    hang_seconds: float
    sample_seconds: float | None = None


class PollNow(Struct, frozen=True, tag=True):
    gpu: str
    request: int


class Run(Struct, frozen=True, tag=True):
    """A card's commands run in order. A poll follows them."""

    gpu: str
    request: int
    command: GpuCommand


Request = PollNow | Run


class Ran(Struct, frozen=True, tag=True):
    request: int
    answer: Any = None
    error: str | None = None


class Surveyed(Struct, frozen=True, tag=True):
    """Sent once, before any `Polled`: the cards that answer."""

    driver_version: str
    gpus: tuple[str, ...]
    unopened: tuple[str, ...]  # the error of each card that the driver counts but cannot open
    denied: int  # cards that this process may not open


class Polled(Struct, frozen=True, tag=True):
    gpu: str
    request: int  # the last `PollNow` made before this poll began
    card: PolledGpu | None = None
    error: str | None = None
    lost: bool = False
    reset_required: bool = False


class NoDriver(Struct, frozen=True, tag=True):
    why: str


Report = Surveyed | Polled | Ran | Sampled | Xid | NoDriver


class _Worker:
    """Polls the cards and waits for Xids, and reports both to the agent."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._output = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)  # Whatever a vendor's library prints stays out of the reports.
        self._lock = threading.Lock()
        self._wake: dict[str, threading.Event] = {}  # for each card that is being polled
        self._requests: dict[str, int] = {}
        self._commands: defaultdict[str, deque[Run]] = defaultdict(deque)
        self._attaching: dict[int, threading.Thread] = {}
        self._attach_errors: dict[int, str] = {}
        self._denied: set[int] = set()
        self._surveyed = threading.Event()
        self._wait_problem: str | None = None
        self._last_wait = time.monotonic()

    def run(self) -> NoReturn:
        self._start(self._survey)
        for line in sys.stdin.buffer:
            request = msgspec.json.decode(line, type=Request)
            if isinstance(request, PollNow):
                self._requests[request.gpu] = request.request
            elif request.gpu in self._wake:
                self._commands[request.gpu].append(request)
            else:
                self._send(Ran(request.request, error=f"{request.gpu} does not answer"))
            self._poll_soon(request.gpu)
        os._exit(0)

    def _send(self, report: Report) -> None:
        with self._lock:
            self._output.write(msgspec.json.encode(report) + b"\n")
            self._output.flush()

    def _start(self, job: Callable[..., None], *arguments: object) -> threading.Thread:
        def guarded() -> None:
            try:
                job(*arguments)
            except Exception as error:
                expected = isinstance(error, BackendError | UserError)
                with suppress(OSError):
                    self._send(
                        NoDriver(str(error) if expected else f"the worker failed: {error!r}")
                    )
                os._exit(1)

        thread = threading.Thread(target=guarded, daemon=True)
        thread.start()
        return thread

    def _poll_soon(self, *gpus: str) -> None:
        for gpu in gpus:
            if wake := self._wake.get(gpu):
                wake.set()

    def _survey(self) -> NoReturn:
        self._backend, driver_version = _open_backend(self._options)
        self._attach_all(self._backend.count())
        errors = tuple(self._attach_errors.values())
        self._send(Surveyed(driver_version, tuple(self._wake), errors, len(self._denied)))
        self._surveyed.set()
        self._start(self._wait)
        while True:
            time.sleep(self._options.poll_seconds)
            if (count := self._backend.count()) > len(self._wake):
                self._attach_all(count)

    def _attach_all(self, count: int) -> None:
        for index in range(count):
            if index not in self._attaching or not self._attaching[index].is_alive():
                self._attaching[index] = self._start(self._attach, index)
        deadline = time.monotonic() + self._options.hang_seconds
        for thread in self._attaching.values():
            thread.join(max(0, deadline - time.monotonic()))

    def _attach(self, index: int) -> None:
        try:
            gpu = self._backend.attach(index)
        except DriverUnavailableError:
            raise
        except NoAccessError:  # The driver also counts cards that a container was not given.
            self._denied.add(index)
            return
        except BackendError as error:
            # It has no name, so it stays out of the inventory until it answers.
            self._attach_errors[index] = str(error)
            return
        wake = threading.Event()
        if self._wake.setdefault(gpu, wake) is wake:
            self._start(self._poll, gpu, wake)
            if self._options.sample_seconds:
                self._start(self._sample, gpu, wake, self._options.sample_seconds)

    def _sample(self, gpu: str, wake: threading.Event, period_seconds: float) -> None:
        """Apart from the polls: whatever goes wrong here says nothing of the card's health."""
        self._surveyed.wait()
        while self._wake.get(gpu) is wake:
            try:
                sampled = self._backend.sample(gpu, period_seconds)
            except Exception as error:
                sampled = Sampled(gpu, problem=str(error) or repr(error))
            self._send(sampled)
            time.sleep(period_seconds - time.monotonic() % period_seconds)

    def _poll(self, gpu: str, wake: threading.Event) -> None:
        self._surveyed.wait()
        last: PolledGpu | None = None
        while True:
            wake.clear()
            request = self._requests.get(gpu, 0)
            pause = self._options.poll_seconds
            try:
                while self._commands[gpu]:
                    self._execute(self._commands[gpu].popleft())
                card = self._backend.poll(gpu)
                if last and _counters(card) != _counters(last):
                    time.sleep(_COUNTER_SETTLE_SECONDS)
                last = card
                self._send(Polled(gpu, request, self._with_wait_problem(card)))
            except DriverUnavailableError:
                raise
            except CardLostError as error:
                self._send(Polled(gpu, request, error=str(error), lost=True))
                del self._wake[gpu]
                return
            except BackendError as error:
                needs_reset = isinstance(error, ResetRequiredError)
                self._send(Polled(gpu, request, error=str(error), reset_required=needs_reset))
                pause = min(pause, _RETRY_SECONDS)
            time.sleep(_POLL_GAP_SECONDS)
            wake.wait(pause)

    def _execute(self, run: Run) -> None:
        try:
            self._send(Ran(run.request, self._backend.execute(run.gpu, run.command)))
        except BackendError as error:  # If the card or the driver is gone, the poll finds out.
            self._send(Ran(run.request, error=str(error)))

    def _with_wait_problem(self, card: PolledGpu) -> PolledGpu:
        stuck = time.monotonic() - self._last_wait > self._options.hang_seconds + 2 * _WAIT_SECONDS
        why = card.no_events or (
            "the wait for driver events hangs" if stuck else self._wait_problem
        )
        return msgspec.structs.replace(card, no_events=why)

    def _wait(self) -> NoReturn:
        errors = 0
        while True:
            self._last_wait = time.monotonic()
            try:
                event = self._backend.wait(_WAIT_SECONDS)
            except DriverUnavailableError:
                raise
            except BackendError as error:
                errors += 1
                self._wait_problem = str(error) if errors > _WAIT_ERRORS_TOLERATED else None
                self._poll_soon(*self._wake)  # "GPU is lost" does not say which.
                time.sleep(min(_RETRY_SECONDS, 0.05 * 2 ** min(errors, 10)))
                continue
            errors, self._wait_problem = 0, None
            if isinstance(event, Xid):
                self._send(event)
            elif event:
                self._poll_soon(event)


def _counters(card: PolledGpu) -> tuple[object, ...]:
    reading = card.reading
    return reading.ecc_uncorrectable, reading.remap_pending, reading.retirement_pending


def _open_backend(options: Options) -> tuple[Backend, str]:
    # Imported here, so that the agent's own process loads neither.
    from gpubus_node_agent.driver.dcmi import DcmiBackend
    from gpubus_node_agent.driver.nvml import NvmlBackend

    root = Path(options.driver_root)
    backend: Backend = NvmlBackend(root, Path(options.capabilities), options.mig_on_demand)
    try:
        return backend, backend.open()
    except DriverUnavailableError as no_nvidia:
        chips, vnpus = (Path(p) if p else None for p in (options.ascend_chips, options.vnpu_dir))
        backend = DcmiBackend(root, chips, vnpus)
        try:
            return backend, backend.open()
        except DriverUnavailableError as no_ascend:
            raise DriverUnavailableError(f"{no_nvidia}; {no_ascend}") from None


if __name__ == "__main__":
    _Worker(msgspec.json.decode(sys.argv[1], type=Options)).run()
