"""A node's real cards: keeps a worker running, and the kernel log read, unless paused."""

import asyncio
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn, TypeVar

import structlog

from gpubus.base.errors import UserError
from gpubus.kube.client import has_cluster
from gpubus.runtime.tasks import first_of, together
from gpubus_node_agent.driver.base import (
    BackendError,
    DriverUnavailableError,
    GpuCommand,
    PolledGpu,
    Xid,
)
from gpubus_node_agent.driver.mig import MigDemand
from gpubus_node_agent.driver.samples import Sampled
from gpubus_node_agent.driver.worker import Options, Polled, Surveyed
from gpubus_node_agent.driver.worker_client import WorkerClient, start_worker
from gpubus_node_agent.hardware.mig_instances import MigInstances
from gpubus_node_agent.hardware.monitor import Monitor
from gpubus_node_agent.hardware.repair_tools import RealTools
from gpubus_node_agent.kernel_log.parser import Entry
from gpubus_node_agent.kernel_log.reader import LogReader
from gpubus_node_agent.node import OPERATOR, Node, Signal
from gpubus_node_agent.repair.runner import RepairRunner
from gpubus_node_agent.repair.tools import REPAIR
from gpubus_node_agent.settings import AgentSettings, Sharing
from gpubus_node_agent.store.journal import Journal

log = structlog.get_logger()

T = TypeVar("T")

_GPU_OPERATOR_DRIVER_ROOT = Path("/run/nvidia/driver")
_HOST_ROOT = Path("/host")  # In a pod, where the node's own root is mounted.
_RELEASE_SECONDS = 8


class RealHardware:
    """Starts and restarts the worker process, and passes its reports to a `Monitor`."""

    def __init__(
        self, node: Node, journal: Journal, boot: str, sharing: Sharing, settings: AgentSettings
    ) -> None:
        self._node = node
        self._journal = journal
        self._settings = settings.hardware
        self._sample_seconds = settings.usage.usage_seconds
        self._ascend_chips = settings.ascend_chips
        self._vnpu_dir = settings.delivering.vnpu_dir
        # In a cluster the driver may still be being built, and exiting would only be a crash loop.
        self._waits_for_driver = has_cluster(settings.delivering.kubeconfig)
        self._worker: WorkerClient | None = None  # once it has surveyed the cards
        self._driver_open = False
        self._changed = Signal()
        # At the start and in a pause the log waits, so that its lines are judged after whatever
        # evidence of a reset the next survey finds.
        self._log_live = False
        self._missed: list[tuple[int, Entry]] = []
        self._polled_at: dict[str, float] = {}
        self._log: LogReader | None = None
        try:
            self._log = LogReader(settings.hardware.kernel_log)
        except OSError as error:
            log.warning("faults during the agent's downtime will be missed", cause=str(error))
        self._monitor = Monitor(
            node, journal, boot, sharing, settings.hardware, self._poll_now, bool(self._log)
        )
        if self._log:
            self._log.position = self._monitor.state.log_position
        self.paused_by = {OPERATOR} if self._monitor.state.paused else set()
        self._last_polls: dict[str, Polled] = {}
        self.makes_mig_instances = sharing.mig == "on-demand"
        self.mig = MigInstances(node, self, sharing, self._monitor.state.mig_places, self._save)
        tools = RealTools(node, self, settings.repair)
        self.repairs = RepairRunner(node, tools, settings.repair, settings.delivering)

    @property
    def driver_root(self) -> Path:
        return self._settings.driver_root or find_driver_root()

    @property
    def has_log(self) -> bool:
        return self._log is not None

    async def run(self) -> None:
        await together(
            self._keep_worker_running(), self._follow_log(), self.repairs.run(), self.mig.run()
        )

    async def _keep_worker_running(self) -> NoReturn:
        failures = 0
        while True:
            while paused_by := self.paused_by:
                # A repair says when it resets, so the other cards' Xids need not wait for it.
                self._set_log_live(paused_by == {REPAIR})
                self._monitor.end(f"the agent was paused by {' and '.join(sorted(paused_by))}")
                await self._changed.until(lambda: self.paused_by != paused_by)
            started = time.monotonic()
            await first_of(self._watch(), self._changed.until(lambda: self.paused_by))
            failures = failures + 1 if time.monotonic() - started < 60 else 0
            if not self.paused_by:
                await asyncio.sleep(min(2 ** min(failures, 10) / 4, self._settings.poll_seconds))

    async def pause(self, by: str, paused: bool) -> None:
        self.paused_by = self.paused_by | {by} if paused else self.paused_by - {by}
        self._monitor.state.paused = OPERATOR in self.paused_by
        self._monitor.save()
        self._changed.notify()
        try:
            async with asyncio.timeout(_RELEASE_SECONDS):
                await self._changed.until(lambda: not (self.paused_by and self._driver_open))
        except TimeoutError:
            raise UserError("the worker is stuck inside the driver; reboot the node") from None

    def before_clear(self, gpu: str) -> None:
        self._monitor.on_log(self._take_log())
        self._monitor.before_clear(gpu)

    def record_reset(self, gpu: str, evidence: str) -> None:
        self._monitor.on_log(self._take_log())
        self._monitor.record_reset(gpu, evidence)

    def poll_all(self) -> None:
        for gpu in self._polled_at:
            self._poll_now(gpu)

    def account_for(self, gpu: str) -> None:
        self._monitor.account_for(gpu)

    def want_mig_instances(self, demand: MigDemand | None) -> None:
        self.mig.want(demand)

    def device_nodes(self, uuid: str) -> list[str]:
        if problem := self.mig.problems.get(uuid):
            raise UserError(f"its MIG instance cannot be made: {problem}")
        for card in self._monitor.cards.values() if self._worker else ():
            if uuid in card.device_nodes:
                return list(card.device_nodes[uuid])
        why = "the driver lists none" if self._worker else "the agent is paused or has no driver"
        raise UserError(f"no device node for {uuid}: {why}")

    async def run_command(self, gpu: str, command: GpuCommand, answer: type[T]) -> T:
        """Raises `BackendError`."""
        if self._worker is None:
            raise DriverUnavailableError("the agent is paused or has no driver")
        return await self._worker.run(gpu, command, answer, self._settings.hang_seconds)

    async def poll_afresh(self, gpu: str) -> PolledGpu:
        """Returns once all that has happened to the card is recorded. Raises `BackendError`."""
        worker, request = self._worker, self._poll_now(gpu)
        if not request:
            raise BackendError("it does not answer" if worker else "the driver is not open")

        def is_answered() -> bool:
            poll = self._last_polls.get(gpu)
            return self._worker is not worker or bool(poll and poll.request >= request)

        with suppress(TimeoutError):
            async with asyncio.timeout(self._settings.hang_seconds):
                await self._changed.until(is_answered)
        poll = self._last_polls[gpu] if self._worker is worker and is_answered() else _hung(gpu)
        if poll.card is None:
            raise BackendError(poll.error)
        self._monitor.on_log(self._take_log())
        self._monitor.flush_xids(gpu)
        return poll.card

    def _save(self) -> bool:
        self._monitor.save()
        self._journal.commit()
        return self._journal.problem is None

    def _poll_now(self, gpu: str) -> int:
        return self._worker.poll_now(gpu) if self._worker and gpu in self._polled_at else 0

    def _take_log(self) -> list[tuple[int, Entry]]:
        entries, self._missed = self._missed, []
        return [*entries, *self._log.entries()] if self._log else entries

    def _set_log_live(self, live: bool) -> None:
        self._log_live = live
        if live:
            self._monitor.on_log(self._take_log())
        self._changed.notify()

    async def _watch(self) -> None:
        """Returns when a worker has failed and ended."""
        settings = self._settings
        self._missed = [] if self._log_live else self._take_log()
        options = Options(
            driver_root=str(self.driver_root),
            capabilities=str(settings.mig_capabilities),
            ascend_chips=str(self._ascend_chips) if self._ascend_chips else None,
            vnpu_dir=str(self._vnpu_dir),
            mig_on_demand=self.makes_mig_instances,
            poll_seconds=settings.poll_seconds,
            hang_seconds=settings.hang_seconds,
            sample_seconds=self._sample_seconds,
        )
        self._driver_open = True
        try:
            async with start_worker(options) as worker:
                try:
                    await self._survey(worker)
                    await together(self._follow_worker(worker), self._watchdog())
                except DriverUnavailableError as error:
                    # Inside the block, since a worker that is stuck in the kernel never ends.
                    self._lose_driver(str(error))
                finally:
                    self._worker = None
        finally:
            self._driver_open = False
            self._changed.notify()

    def _lose_driver(self, why: str) -> None:
        first_start = not (self._node.surveyed.is_set() or self._node.events.gpus)
        if first_start and not self._waits_for_driver:
            raise UserError(
                f"no GPU driver: {why}. Install the driver and give the agent access to it, "
                "or simulate GPUs with --fleet FILE"
            )
        self._worker = None
        self._monitor.end(why)
        if self._log_live or self._monitor.state.slots:
            self._set_log_live(True)
        else:  # No line can be matched to a card yet.
            self._missed = self._take_log()
            self._monitor.report_missing(self._missed)

    async def _survey(self, worker: WorkerClient) -> None:
        try:
            async with asyncio.timeout(30 + 2 * self._settings.hang_seconds):
                survey = await worker.receive()
        except TimeoutError:
            raise DriverUnavailableError("the driver hangs when it is opened") from None
        assert isinstance(survey, Surveyed)
        polls: dict[str, Polled] = {}
        xids: list[Xid] = []
        with suppress(TimeoutError):
            async with asyncio.timeout(self._settings.hang_seconds):
                while not polls.keys() >= set(survey.gpus):
                    report = await worker.receive()
                    if isinstance(report, Polled):
                        polls[report.gpu] = self.mig.describe(report)
                    elif isinstance(report, Xid):
                        xids.append(report)
        polls = {gpu: _hung(gpu) for gpu in survey.gpus} | polls
        missed, self._missed = self._missed, []
        self._monitor.begin(survey, list(polls.values()), missed)
        self._polled_at = {gpu: time.monotonic() for gpu, poll in polls.items() if not poll.lost}
        self._worker, self._last_polls = worker, {}
        for xid in xids:
            self._monitor.on_xid(xid)
        self._set_log_live(True)

    async def _follow_worker(self, worker: WorkerClient) -> NoReturn:
        while True:
            report = await worker.receive()
            if isinstance(report, Xid):
                self._monitor.on_xid(report)
            elif isinstance(report, Sampled):
                self._node.samples[report.gpu] = time.monotonic(), report
            elif isinstance(report, Polled):
                self._polled_at[report.gpu] = time.monotonic()
                if report.lost:
                    del self._polled_at[report.gpu]
                if self._ends_instance(report):  # Its last Xids must be recorded before that.
                    self._monitor.on_log(self._take_log())
                    self._monitor.flush_xids(report.gpu)
                report = self.mig.describe(report)
                self._monitor.on_poll(report)
                self._last_polls[report.gpu] = report
                self._changed.notify()

    def _ends_instance(self, poll: Polled) -> bool:
        before = self._monitor.cards.get(poll.gpu)
        return bool(
            poll.card and before and {*(before.gpu.mig or ())} - {*(poll.card.gpu.mig or ())}
        )

    async def _follow_log(self) -> None:
        while self._log:
            await self._changed.until(lambda: self._log_live)
            await self._log.readable()
            if self._log_live:
                self._monitor.on_log(self._log.entries())

    async def _watchdog(self) -> NoReturn:
        limit = self._settings.poll_seconds + self._settings.hang_seconds
        while True:
            await asyncio.sleep(limit / 4)
            hung = [gpu for gpu, at in self._polled_at.items() if time.monotonic() - at > limit]
            if hung and len(hung) == len(self._polled_at):
                raise DriverUnavailableError("calls to the driver hang")
            for gpu in hung:
                self._monitor.on_poll(_hung(gpu))


def _hung(gpu: str) -> Polled:
    return Polled(gpu, 0, error="calls to the driver hang")


def find_driver_root() -> Path:
    # The GPU Operator mounts its driver container's root there; without one the folder is empty.
    if (_GPU_OPERATOR_DRIVER_ROOT / "usr/bin/nvidia-smi").exists():
        return _GPU_OPERATOR_DRIVER_ROOT
    return _HOST_ROOT if _HOST_ROOT.is_dir() else Path("/")
