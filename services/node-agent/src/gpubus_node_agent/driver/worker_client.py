"""The agent's end of the worker process."""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

import msgspec

from gpubus.protocol.messages import encode
from gpubus_node_agent.driver.base import BackendError, DriverUnavailableError, GpuCommand, Xid
from gpubus_node_agent.driver.samples import Sampled
from gpubus_node_agent.driver.worker import (
    NoDriver,
    Options,
    Polled,
    PollNow,
    Ran,
    Report,
    Run,
    Surveyed,
)

T = TypeVar("T")

_decode = msgspec.json.Decoder(Report).decode


class WorkerClient:
    """Sends the worker process requests, and reads its reports."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin and process.stdout
        self._input, self._output = process.stdin, process.stdout
        self._wanted: dict[str, int] = {}
        self._sent: dict[str, int] = {}  # not yet answered
        self._requests = 0
        self._running: dict[int, asyncio.Future[Ran]] = {}

    async def run(self, gpu: str, command: GpuCommand, answer: type[T], seconds: float) -> T:
        """Somebody must be calling `receive`. After a timeout the command may still take effect."""
        self._requests += 1
        request = self._requests
        self._running[request] = asyncio.get_running_loop().create_future()
        try:
            if not self._input.is_closing():
                self._input.write(encode(Run(gpu, request, command)) + b"\n")
            ran = await asyncio.wait_for(self._running[request], seconds)
        except TimeoutError:
            raise BackendError("calls to the driver hang") from None
        finally:
            del self._running[request]
        if ran.error:
            raise BackendError(ran.error)
        return msgspec.convert(ran.answer, answer)

    def poll_now(self, gpu: str) -> int:
        """Returns a number that the `request` of any poll begun from now on will reach."""
        self._requests += 1
        self._wanted[gpu] = self._requests
        if gpu not in self._sent:
            self._sent[gpu] = 0
            # Later, so that the event which prompted this has the processor first.
            asyncio.get_running_loop().call_later(0.005, self._ask, gpu)
        return self._requests

    def _ask(self, gpu: str) -> None:
        self._sent[gpu] = self._wanted[gpu]
        if not self._input.is_closing():
            self._input.write(encode(PollNow(gpu, self._wanted[gpu])) + b"\n")

    async def receive(self) -> Surveyed | Polled | Sampled | Xid:
        while isinstance(report := await self._read(), Ran):
            if (waiting := self._running.get(report.request)) and not waiting.done():
                waiting.set_result(report)
        if isinstance(report, NoDriver):
            raise DriverUnavailableError(report.why)
        # One request at a time for each card, however many Xids ask for one.
        if isinstance(report, Polled) and 0 < self._sent.get(report.gpu, 0) <= report.request:
            del self._sent[report.gpu]
            if self._wanted[report.gpu] > report.request:
                self._ask(report.gpu)
        return report

    async def _read(self) -> Report:
        line = await self._output.readline()
        report: Report = _decode(line) if line.endswith(b"\n") else NoDriver("the worker died")
        return report


@asynccontextmanager
async def start_worker(options: Options) -> AsyncIterator[WorkerClient]:
    """The block ends only when the process has, and so has let go of the driver."""
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "gpubus_node_agent.driver.worker", encode(options).decode()),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        limit=2**22,
        start_new_session=True,  # Ctrl-C is the agent's to handle.
    )
    try:
        yield WorkerClient(process)
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.communicate()
