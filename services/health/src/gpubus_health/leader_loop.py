"""Judging, for as long as the lead is held and the bus stays up.

What was judged but not written is judged again by the next loop, since the agents still hold it.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import NoReturn

import nats.errors
import structlog
from nats.aio.subscription import Subscription

from gpubus.base.errors import UserError
from gpubus.bus.connection import BUS_ERRORS, Bus
from gpubus.protocol import subjects
from gpubus.protocol.agent import Event, Heartbeat, Hello, Receipt
from gpubus.protocol.health import Confirmation, DeviceHealth, Forget, Forgotten, NodeHealth
from gpubus.protocol.messages import encode
from gpubus.runtime.election import Term
from gpubus.runtime.tasks import together
from gpubus_health.fleet_health import FleetHealth
from gpubus_health.gpu_state import GpuState
from gpubus_health.metrics import LATE_WRITES, HealthMetrics
from gpubus_health.store import Store

log = structlog.get_logger()

_TICKS_PER_SILENCE = 30
_STORED_CONFIRMATIONS_PER_SILENCE = 10
_CONFIRMATION_SECONDS = 0.5  # A subscriber that has just started waits for one.


@dataclass
class LeaderState:
    """What one `LeaderLoop` leaves to the next, after an error or a reconnect."""

    forget_after: timedelta
    written: dict[str, GpuState] = field(default_factory=dict)
    misreported: set[str] = field(default_factory=set)  # GPUs in a former leader's late messages


class LeaderLoop:
    """Feeds `FleetHealth` from the bus and writes its batches, for one term as leader."""

    def __init__(
        self, bus: Bus, term: Term, fleet: FleetHealth, state: LeaderState, metrics: HealthMetrics
    ) -> None:
        self._bus = bus
        self._fleet = fleet
        self._store = Store(bus, term)
        self._state = state
        self._metrics = metrics
        self._work = asyncio.Event()
        self._first_heard_at: float | None = None  # of the events that the next write carries
        self._store_changed = False
        self._may_tidy = False
        self._to_forget: list[tuple[Forget, asyncio.Future[Forgotten]]] = []

    async def run(self, on_ready: Callable[[], None]) -> None:
        bus, written = self._bus, self._state.written
        async with AsyncExitStack() as stack:
            enter = stack.enter_async_context
            # The connection has no echo, so whatever comes on these is a deposed leader's.
            await enter(bus.listen(subjects.HEALTH(), DeviceHealth, self._on_late_device))
            await enter(bus.listen(subjects.SUMMARY(), NodeHealth, self._on_late_state))
            await enter(bus.listen(subjects.RECORDS(), GpuState, self._on_late_state))
            await self._store.load(self._fleet, written.values(), _now())
            written.update(self._fleet.records)
            await enter(bus.listen(subjects.HELLO(), Hello, self._on_hello))
            await enter(bus.listen(subjects.HEARTBEAT(), Heartbeat, self._on_heartbeat))
            await enter(bus.listen(subjects.EVENTS(), Event, self._on_event))
            stack.push_async_callback(
                _end, await bus.answer(subjects.FORGET(), Forget, self._forget)
            )
            await bus.client.publish(subjects.ROLL_CALL(), encode(Receipt(ask="hello")))
            self._metrics.fleet = self._fleet
            on_ready()
            log.info("judging", gpus=len(self._fleet.records))
            self._work.set()
            await together(self._write(), self._keep_time(), self._send_confirmations())

    def _on_hello(self, hello: Hello) -> None:
        self._fleet.on_hello(hello, _now())
        self._work.set()

    def _on_heartbeat(self, heartbeat: Heartbeat) -> None:
        if self._fleet.on_heartbeat(heartbeat, _now()):
            self._work.set()

    def _on_event(self, event: Event) -> None:
        self._first_heard_at = self._first_heard_at or time.monotonic()
        self._fleet.on_event(event, _now())
        self._work.set()

    async def _forget(self, request: Forget) -> Forgotten:
        """Left to the writer, so that no batch is written between a node's end and its purge."""
        answer: asyncio.Future[Forgotten] = asyncio.get_running_loop().create_future()
        self._to_forget.append((request, answer))
        self._work.set()
        return await asyncio.shield(answer)

    def _on_late_device(self, health: DeviceHealth) -> None:
        """Nothing keeps a message from a live subscriber, so the truth is sent after it."""
        LATE_WRITES.inc()
        self._state.misreported.add(health.gpu)
        self._work.set()

    def _on_late_state(self, _: object) -> None:
        LATE_WRITES.inc()
        self._store_changed = True
        self._work.set()

    async def _write(self) -> NoReturn:
        """Whatever arrives during one write shares the next."""
        state = self._state
        while True:
            await self._work.wait()
            self._work.clear()
            if self._store_changed:
                raise nats.errors.Error("another health service has written")
            heard_at, self._first_heard_at = self._first_heard_at, None
            misreported, state.misreported = state.misreported, set()
            for gpu in misreported:
                self._fleet.repeat(gpu)
            retired = self._retire_nodes()
            taken_at, batch = time.monotonic(), self._fleet.take()
            confirm = self._confirmation_is_due() and self._fleet.is_current()
            try:
                await self._store.write(batch, self._fleet.records)
            except BaseException:
                state.misreported |= misreported
                raise
            state.written.update(batch.records)
            self._metrics.observe(batch.history, heard_at)
            for judgement in batch.history:
                if not judgement.mild:
                    log.info(
                        judgement.message,
                        node=judgement.node,
                        gpu=judgement.gpu,
                        reason=judgement.reason,
                    )
            if confirm:
                await self._store.confirm(taken_at + self._fleet.silence_seconds)
            for forgotten, gpus, answer in retired:
                await self._purge(forgotten.node, gpus)
                answer.set_result(forgotten)
            if self._may_tidy and not self._work.is_set():
                self._may_tidy = False
                await self._tidy()

    def _confirmation_is_due(self) -> bool:
        silence = self._fleet.silence_seconds
        used_seconds = silence - self._store.confirmed_seconds()
        return used_seconds >= silence / _STORED_CONFIRMATIONS_PER_SILENCE

    async def _send_confirmations(self) -> NoReturn:
        """Subscribers hear what is left of the stored one, so they too learn of a full disk."""
        shortest = self._fleet.silence_seconds / _STORED_CONFIRMATIONS_PER_SILENCE
        while True:
            self._bus.require_connection()
            if (seconds := round(self._store.confirmed_seconds(), 3)) > 0:
                data = encode(Confirmation(valid_seconds=seconds))
                await self._bus.client.publish(subjects.CONFIRMATIONS(), data)
            await asyncio.sleep(min(_CONFIRMATION_SECONDS, shortest))

    def _retire_nodes(self) -> list[tuple[Forgotten, set[str], asyncio.Future[Forgotten]]]:
        """For each: the answer, the GPUs to purge, and who waits for that."""
        requests, self._to_forget, retired = self._to_forget, [], []
        for request, answer in requests:
            name, forced = request.node, request.even_if_running
            try:
                dropped, kept = self._fleet.retire(name, _now(), even_if_running=forced)
            except UserError as refusal:
                answer.set_exception(refusal)
            else:
                retired.append((Forgotten(node=name, remembered=(*sorted(kept),)), dropped, answer))
        return retired

    async def _tidy(self) -> None:
        await self._store.purge_forgotten_summaries()
        long_ago = _now() - self._state.forget_after
        if forgotten := self._fleet.forget_one(long_ago):
            await self._purge(*forgotten)
        elif gpu := self._fleet.drop_spare_record(long_ago):
            self._state.written.pop(gpu, None)
            await self._store.purge_gpu(gpu)

    async def _purge(self, node: str, gpus: set[str]) -> None:
        for gpu in gpus:
            self._state.written.pop(gpu, None)
        self._metrics.forget(node)
        await self._store.purge(node, gpus)
        self._fleet.greet_if_back(node)
        log.info("forgot a node", node=node)

    async def _keep_time(self) -> NoReturn:
        # A tick counts once however long it took, so that neither an outage of the bus nor a pause
        # of this process makes a node silent.
        tick_seconds = self._fleet.silence_seconds / _TICKS_PER_SILENCE
        while True:
            await asyncio.sleep(tick_seconds)
            await self._bus.round_trip()
            self._fleet.on_time_passed(tick_seconds, _now())
            self._may_tidy = True
            self._work.set()


async def _end(subscription: Subscription) -> None:
    with suppress(*BUS_ERRORS):
        await subscription.unsubscribe()


def _now() -> datetime:
    return datetime.now(UTC)
