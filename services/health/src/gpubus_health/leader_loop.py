"""Judging, for as long as the lead is held and the bus stays up.

What was judged but not written is judged again in the next sitting, since the agents still hold it.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import NoReturn

import nats.errors
import structlog

from gpubus.bus.connection import Bus
from gpubus.protocol import subjects
from gpubus.protocol.agent import Event, Heartbeat, Hello, Receipt
from gpubus.protocol.health import DeviceHealth, NodeHealth
from gpubus.protocol.messages import encode
from gpubus.runtime.election import Term
from gpubus.runtime.tasks import together
from gpubus_health.fleet_health import FleetHealth
from gpubus_health.gpu_state import GpuState
from gpubus_health.metrics import LATE_WRITES, HealthMetrics
from gpubus_health.store import Store

log = structlog.get_logger()

_TICKS_PER_SILENCE = 30


@dataclass
class LeaderState:
    """What one sitting leaves to the next."""

    forget_after: timedelta
    written: dict[str, GpuState] = field(default_factory=dict)
    misreported: set[str] = field(default_factory=set)  # GPUs of which someone else has spoken


class LeaderLoop:
    """Feeds `FleetHealth` from the bus and writes its batches, for one term as leader."""

    def __init__(
        self, bus: Bus, term: Term, judge: FleetHealth, memory: LeaderState, metrics: HealthMetrics
    ) -> None:
        self._bus = bus
        self._judge = judge
        self._store = Store(bus, term)
        self._memory = memory
        self._metrics = metrics
        self._work = asyncio.Event()
        self._first_heard_at: float | None = None  # of the events that the next write carries
        self._store_changed = False
        self._may_tidy = False

    async def run(self, on_ready: Callable[[], None]) -> None:
        bus, written = self._bus, self._memory.written
        async with AsyncExitStack() as stack:
            enter = stack.enter_async_context
            # The connection has no echo, so whatever comes on these is a deposed leader's.
            await enter(bus.listen(subjects.HEALTH(), DeviceHealth, self._on_late_device))
            await enter(bus.listen(subjects.SUMMARY(), NodeHealth, self._on_late_state))
            await enter(bus.listen(subjects.RECORDS(), GpuState, self._on_late_state))
            await self._store.load(self._judge, written.values(), _now())
            written.update(self._judge.records)
            await enter(bus.listen(subjects.HELLO(), Hello, self._on_hello))
            await enter(bus.listen(subjects.HEARTBEAT(), Heartbeat, self._on_heartbeat))
            await enter(bus.listen(subjects.EVENTS(), Event, self._on_event))
            await bus.client.publish(subjects.ROLL_CALL(), encode(Receipt(ask="hello")))
            self._metrics.judge = self._judge
            on_ready()
            log.info("judging", gpus=len(self._judge.records))
            self._work.set()
            await together(self._write(), self._keep_time())

    def _on_hello(self, hello: Hello) -> None:
        self._judge.on_hello(hello, _now())
        self._work.set()

    def _on_heartbeat(self, heartbeat: Heartbeat) -> None:
        if self._judge.on_heartbeat(heartbeat):
            self._work.set()

    def _on_event(self, event: Event) -> None:
        self._first_heard_at = self._first_heard_at or time.monotonic()
        self._judge.on_event(event, _now())
        self._work.set()

    def _on_late_device(self, health: DeviceHealth) -> None:
        """Nothing keeps a message from a live subscriber, so the truth is sent after it."""
        LATE_WRITES.inc()
        self._memory.misreported.add(health.gpu)
        self._work.set()

    def _on_late_state(self, _: object) -> None:
        LATE_WRITES.inc()
        self._store_changed = True
        self._work.set()

    async def _write(self) -> NoReturn:
        """Whatever arrives during one write shares the next."""
        memory = self._memory
        while True:
            await self._work.wait()
            self._work.clear()
            if self._store_changed:
                raise nats.errors.Error("another health service has written")
            heard_at, self._first_heard_at = self._first_heard_at, None
            misreported, memory.misreported = memory.misreported, set()
            for gpu in misreported:
                self._judge.repeat(gpu)
            batch = self._judge.take()
            try:
                await self._store.write(batch, self._judge.records)
            except BaseException:
                memory.misreported |= misreported
                raise
            memory.written.update(batch.records)
            self._metrics.observe(batch.history, heard_at)
            for news in batch.history:
                if not news.mild:
                    log.info(news.message, node=news.node, gpu=news.gpu, reason=news.reason)
            if self._may_tidy and not self._work.is_set():
                self._may_tidy = False
                await self._forget_a_node()

    async def _forget_a_node(self) -> None:
        await self._store.purge_farewells()
        if forgotten := self._judge.forget_one(_now() - self._memory.forget_after):
            node, gpus = forgotten
            for gpu in gpus:
                self._memory.written.pop(gpu, None)
            await self._store.purge(node, gpus)
            log.info("forgot a node that has long been silent", node=node)

    async def _keep_time(self) -> NoReturn:
        # A tick counts once however long it took, so that neither an outage of the bus nor a pause
        # of this process makes a node silent.
        tick_seconds = self._judge.silence_seconds / _TICKS_PER_SILENCE
        while True:
            await asyncio.sleep(tick_seconds)
            await self._bus.round_trip()
            self._judge.on_time_passed(tick_seconds, _now())
            self._may_tidy = True
            self._work.set()


def _now() -> datetime:
    return datetime.now(UTC)
