"""The health service: one replica judges, and the others stand by."""

import asyncio
import os
from contextlib import suppress
from datetime import timedelta
from typing import Annotated, NoReturn

import structlog
from nats.js.errors import NotFoundError
from prometheus_client import REGISTRY

from gpubus.base.settings import BusSettings, about
from gpubus.bus.connection import BUS_ERRORS, RETRY_SECONDS, Bus, connect
from gpubus.bus.lock import BusLock
from gpubus.http.probes import MonitoringSettings, monitored
from gpubus.protocol import subjects
from gpubus.protocol.health import DEFAULT_SILENCE_SECONDS, DiskFull
from gpubus.protocol.messages import encode
from gpubus.runtime.election import Election, Term
from gpubus.runtime.tasks import together
from gpubus_health.fleet_health import FleetHealth
from gpubus_health.leader_loop import LeaderLoop, LeaderState
from gpubus_health.metrics import HealthMetrics
from gpubus_health.policy import Policy, PolicySettings

log = structlog.get_logger()

_DISK_REPORT_SECONDS = 0.5


class HealthSettings(BusSettings, frozen=True, kw_only=True):
    policy: PolicySettings = PolicySettings()
    silence_seconds: Annotated[
        float,
        about(
            "Devices turn unknown after this long without their agent or health.", gt=0, le=86400
        ),
    ] = DEFAULT_SILENCE_SECONDS
    forget_days: Annotated[
        float,
        about(
            "Drop a silent node, or a removed card, without a fault after this long.",
            gt=0,
            le=36500,
        ),
    ] = 7
    monitoring: MonitoringSettings = MonitoringSettings()


async def run(settings: HealthSettings) -> None:
    """Turn hardware events into the state of each logical device.

    Of several, one judges at a time. DP_DISABLE_HEALTHCHECKS and DP_ENABLE_HEALTHCHECKS mean what
    they do to NVIDIA's device plugin.
    """
    service = _Service(settings)
    REGISTRY.register(service.metrics)
    async with (
        monitored(settings.monitoring, service.not_ready),
        connect(settings, "gpubus-health", wait=True, echo=False) as bus,
    ):
        await service.run(bus)


class _Service:
    """One replica: it stands by until it wins the election, and then runs a `LeaderLoop`."""

    def __init__(self, settings: HealthSettings) -> None:
        self.metrics = HealthMetrics()
        self._policy = Policy.from_settings(settings.policy, os.environ)
        self._settings = settings
        self._ready = False
        self._streams_exist = False

    def not_ready(self) -> str | None:
        """Once ready, always: a restart would not mend the bus."""
        return None if self._ready else "neither judging nor standing by"

    async def run(self, bus: Bus) -> None:
        election = Election(BusLock(bus, "health", eager=True))
        await together(
            election.run(lambda term: self._lead(bus, term)),
            self._stand_by(election),
            self._report_full_disk(bus),
        )

    async def _report_full_disk(self, bus: Bus) -> NoReturn:
        """Those who only read cannot tell a full disk from a dead health service."""
        while True:
            await asyncio.sleep(_DISK_REPORT_SECONDS)
            self.metrics.disk_full = bool(cause := bus.disk_full())
            if cause:
                with suppress(*BUS_ERRORS):
                    bus.require_connection()
                    await bus.client.publish(subjects.DISK_FULL(), encode(DiskFull(cause=cause)))

    async def _stand_by(self, election: Election) -> None:
        while not self._ready:
            if election.follows():
                self._become_ready()
            await asyncio.sleep(RETRY_SECONDS / 2)

    def _become_ready(self) -> None:
        if not self._ready:
            self._ready = True
            log.info("ready")

    async def _lead(self, bus: Bus, term: Term) -> NoReturn:
        term.handover_note = ""  # The next leader needs nothing from us.
        state = LeaderState(timedelta(days=self._settings.forget_days))
        try:
            while True:
                fleet = FleetHealth(self._policy, self._settings.silence_seconds)
                loop = LeaderLoop(bus, term, fleet, state, self.metrics)
                try:
                    if not self._streams_exist:  # After a wipe, renewing the lock makes them.
                        await bus.create_streams(update=True)
                        self._streams_exist = True
                    await bus.until_reconnect(loop.run(self._become_ready))
                except BUS_ERRORS as error:
                    self._streams_exist &= not isinstance(error, NotFoundError)
                    log.warning(
                        "starting over from what is stored", cause=str(error) or repr(error)
                    )
                await term.confirmed()
        finally:
            self.metrics.fleet = None
