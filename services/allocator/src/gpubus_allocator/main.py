"""Starts the allocator, in a cluster or without one."""

import asyncio
import gc
from contextlib import AsyncExitStack, suppress

import structlog
from prometheus_client import REGISTRY

from gpubus.base.errors import UserError
from gpubus.bus.connection import Bus, NobodyAnsweredError, connect
from gpubus.http.probes import monitored
from gpubus.kube.client import connect_kube, has_cluster
from gpubus.protocol import subjects
from gpubus.protocol.allocator import WHO, WaitingPods
from gpubus.protocol.messages import Message
from gpubus.runtime.tasks import together
from gpubus_allocator.bus.announcer import Announcer
from gpubus_allocator.bus.fleet_feed import fleet_view
from gpubus_allocator.cluster_service import ClusterService
from gpubus_allocator.faults.breaker import Breaker
from gpubus_allocator.faults.repairs import Repairs
from gpubus_allocator.ledger.ledger import Ledger
from gpubus_allocator.metrics import LedgerMetrics
from gpubus_allocator.queries.handlers import QueryHandlers
from gpubus_allocator.scheduling.scheduler import Scheduler
from gpubus_allocator.settings import AllocatorSettings
from gpubus_allocator.standalone.pod_store import StandalonePods

log = structlog.get_logger()


async def run(settings: AllocatorSettings) -> None:
    """Place pods and write their annotations.

    With no cluster, pods come from `gpubus submit`.
    """
    # A full collection of a large ledger stalls decisions, and finds next to nothing.
    gc.set_threshold(20_000, 20, 1000)
    in_cluster = has_cluster(settings.kubeconfig)
    ledger = Ledger(settings.placement.names(), in_cluster=in_cluster)
    if not in_cluster:
        await _without_cluster(settings, ledger)
        return
    async with connect_kube(settings.kubeconfig) as kube:
        service = ClusterService(settings, ledger, kube)
        _export_metrics(service.scheduler)
        async with monitored(settings.monitoring, service.not_ready):
            await service.run()


async def _without_cluster(settings: AllocatorSettings, ledger: Ledger) -> None:
    not_ready: str | None = "waiting for the bus"
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(monitored(settings.monitoring, lambda: not_ready))
        bus = await stack.enter_async_context(connect(settings.bus, "allocator", wait=True))
        announcer = Announcer()
        scheduler = Scheduler(ledger, settings.placement.policies, settings.starvation_seconds)
        pods = StandalonePods(bus, announcer, scheduler)
        _export_metrics(scheduler)
        breaker = Breaker(ledger, settings.eviction_breaker_percent)
        repairs = Repairs(pods.loop, breaker, settings.repair)
        view = fleet_view(pods.loop, breaker.update, repairs.update)

        async def decide() -> None:
            nonlocal not_ready
            await view.caught_up.wait()
            await _refuse_a_rival(bus)
            await pods.load()
            await QueryHandlers(scheduler).serve(bus)
            await bus.round_trip()  # so that the server knows of our subscriptions
            not_ready = None
            log.info("ready", pods_from="bus")
            await together(pods.loop.run(), announcer.run(bus), pods.run(), repairs.run(bus))

        await together(view.follow(bus), decide())


async def _refuse_a_rival(bus: Bus) -> None:
    """Without a cluster the bookings' only other copy is in one allocator's memory, so there can
    be no standby."""
    with suppress(NobodyAnsweredError, TimeoutError):
        # Silence is no rival: anyone who listens to all subjects makes a request time out.
        async with asyncio.timeout(1):
            await bus.ask(subjects.WAITING(), Message(), WaitingPods, WHO)
        raise UserError("another allocator is already running on this bus")


def _export_metrics(scheduler: Scheduler) -> None:
    def reasons() -> list[str]:
        return [why.reason for _, why in scheduler.states.waiting()]

    REGISTRY.register(LedgerMetrics(scheduler.ledger, reasons, lambda: scheduler.leading))
