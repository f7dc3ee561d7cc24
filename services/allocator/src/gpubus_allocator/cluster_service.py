"""The allocator in a cluster. Every replica keeps a ledger and admits pods; the leader decides."""

import asyncio
import time
from contextlib import AsyncExitStack

import aiohttp
import structlog
from yarl import URL

from gpubus.base.errors import UserError
from gpubus.bus.connection import connect
from gpubus.kube.client import Kube
from gpubus.kube.lease import LeaseLock, own_namespace
from gpubus.kube.objects import Node
from gpubus.kube.status_writer import StatusWriter
from gpubus.protocol import subjects
from gpubus.protocol.health import Judgement
from gpubus.protocol.messages import Message
from gpubus.runtime.election import Election, Term
from gpubus.runtime.tasks import first_of, together
from gpubus_allocator.admission.hiding import review_hiding
from gpubus_allocator.admission.webhook import review
from gpubus_allocator.bus.announcer import Announcer
from gpubus_allocator.bus.fleet_feed import fleet_view
from gpubus_allocator.cluster.extender import Extender
from gpubus_allocator.cluster.failover import as_leader, on_the_leader
from gpubus_allocator.cluster.pod_store import ClusterPods
from gpubus_allocator.cluster.watches import ClusterWatches
from gpubus_allocator.faults.conditions import NodeConditions, PodWarnings
from gpubus_allocator.faults.deleted_nodes import DeletedNodes
from gpubus_allocator.faults.eviction import Evictor
from gpubus_allocator.faults.repair_nodes import ClientLabels, Escalations
from gpubus_allocator.faults.repairs import Repairs
from gpubus_allocator.http.server import Handler, serve
from gpubus_allocator.http.tls import Credentials
from gpubus_allocator.ledger.ledger import Ledger
from gpubus_allocator.metrics import ADMISSION_SECONDS
from gpubus_allocator.queries.handlers import QueryHandlers
from gpubus_allocator.scheduling.loop import SchedulerLoop
from gpubus_allocator.scheduling.scheduler import Scheduler
from gpubus_allocator.settings import AllocatorSettings
from gpubus_allocator.stand_ins.keeper import StandIns

log = structlog.get_logger()

LEASE = "gpubus-allocator"

_CHECK_SECONDS = 0.5
_CUT_OFF_CHECKS = 4
_OFFER_AGAIN_SECONDS = 10.0


class ClusterService:
    """Wires the scheduler to the API server, the bus, its ports and the election."""

    def __init__(self, settings: AllocatorSettings, ledger: Ledger, kube: Kube) -> None:
        self._settings = settings
        self._announcer, self._notices, self._urgent = Announcer(), StatusWriter(), StatusWriter()
        self.scheduler = Scheduler(ledger, settings.placement.policies, settings.starvation_seconds)
        self._pods = pods = ClusterPods(kube, self._notices, self._announcer, self.scheduler.states)
        self._loop = loop = SchedulerLoop(self.scheduler, pods, self._may_decide)
        namespace = settings.lease_namespace or own_namespace()
        self._stand_ins = StandIns(kube, loop, namespace)
        pods.make_way = self._stand_ins.make_way
        self._warnings = PodWarnings(self.scheduler, pods)
        conditions = NodeConditions(kube, ledger, self._urgent)
        labels = ClientLabels(kube, ledger, settings.repair.client_labels)
        escalations = Escalations(
            kube, ledger, self._urgent, settings.repair.escalation_condition, self._may_escalate
        )

        def on_node(node: Node) -> None:
            for observer in (conditions, labels, escalations):
                observer.observe(node)

        self._watches = ClusterWatches(kube, loop, self._stand_ins, on_node)
        self._evictor = Evictor(
            self.scheduler,
            pods,
            kube,
            running_too=settings.evict_running,
            breaker_percent=settings.eviction_breaker_percent,
        )
        self._repairs = Repairs(loop, self._evictor.breaker, settings.repair, labels, escalations)
        self._view = fleet_view(
            loop,
            conditions.update,
            self._warnings.update,
            self._evictor.update,
            self._repairs.update,
        )
        lock = LeaseLock(kube, namespace, LEASE)
        self._election = Election(lock, self._extender_url())
        self._ready = False
        loop.observers.append(self._evictor.observe)

    def not_ready(self) -> str | None:
        """Once ready, always: an outage of the bus must not take the webhook away."""
        return None if self._ready else "catching up with the bus and the cluster"

    async def run(self) -> None:
        async with AsyncExitStack() as stack:
            await self._open_ports(stack)
            bus = await stack.enter_async_context(
                connect(self._settings.bus, "allocator", wait=True)
            )
            # The watches outlive the election: a clean handover needs to see its last writes.
            await first_of(self._campaign(), together(self._view.follow(bus), self._watch()))

    async def _watch(self) -> None:
        await self._view.caught_up.wait()  # With the inventories known, each pod is read once.
        await together(*(watch.run() for watch in self._watches.all))

    async def _campaign(self) -> None:
        for watch in self._watches.all:
            await watch.synced.wait()
        self._ready = True
        log.info("ready", pods_from="cluster")
        await self._election.run(self._lead, is_fit=lambda: self._view.following)

    async def _lead(self, term: Term) -> None:
        async with as_leader(term, self._loop, self._watches.pods):
            work = together(
                self._loop.run(),
                self._speak(),
                self._urgent.run(),
                self._notices.run(after=self._loop.keeping_up),
                self._evictor.run(),
                self._stand_ins.run(self._pods.set_beyond_quota),
            )
            await first_of(work, self._until_cut_off())

    async def _until_cut_off(self) -> None:
        """A standby may still reach the bus. If none takes over, we lead again, to say why pods
        wait, and make the offer anew now and then."""
        if not self._view.following:
            await asyncio.sleep(_OFFER_AGAIN_SECONDS)
        checks_failed = 0
        while checks_failed < _CUT_OFF_CHECKS:
            await asyncio.sleep(_CHECK_SECONDS)
            checks_failed = 0 if self._view.following else checks_failed + 1
        log.warning("offering the lead to a standby", cause="cut off from the bus")

    async def _speak(self) -> None:
        """On a connection of its own, so that all its subscriptions end with the term."""
        for name in self._view.health:
            self._warnings.update(name)
        async with (
            connect(self._settings.bus, "allocator", wait=True) as bus,
            bus.listen(subjects.HISTORY(), Judgement, self._warnings.judge),
        ):
            await QueryHandlers(self.scheduler).serve(bus)
            for subject in (subjects.SUBMIT, subjects.RELEASE):
                await bus.answer(subject(), Message, _refuse_local_pods)
            log.info("deciding")
            await together(
                self._announcer.run(bus),
                DeletedNodes(self.scheduler.ledger).run(bus),
                self._repairs.run(bus),
            )

    def _may_decide(self) -> bool:
        term = self._election.term
        return term is not None and term.valid() and self._watches.in_sync()

    def _may_escalate(self) -> bool:
        return self._may_decide() and not self._evictor.breaker.why_open()

    async def _open_ports(self, stack: AsyncExitStack) -> None:
        settings, address = self._settings, self._settings.monitoring.listen_address
        cert, key = settings.tls_cert, settings.tls_key
        if settings.webhook_port and cert and key:
            routes: dict[str, Handler] = {"/mutate": self._mutate, "/hide": _hide}
            tls = Credentials(cert, key).server()
            await stack.enter_async_context(serve(address, settings.webhook_port, routes, tls))
        if settings.extender_port:
            peers = (
                Credentials(cert, key, settings.client_ca)
                if cert and key and settings.client_ca
                else None
            )
            session = await stack.enter_async_context(aiohttp.ClientSession())
            routes = {}
            for path, handler in Extender(self._loop).routes().items():
                routes[f"/leader{path}"] = handler
                routes[path] = on_the_leader(path, handler, self._election, session, peers)
            await stack.enter_async_context(
                serve(address, settings.extender_port, routes, peers.server() if peers else None)
            )

    async def _mutate(self, body: bytes) -> object:
        began = time.perf_counter()
        response = review(self.scheduler.ledger, body)
        ADMISSION_SECONDS.observe(time.perf_counter() - began)
        return response

    def _extender_url(self) -> str:
        settings = self._settings
        if not settings.extender_port:
            return ""
        scheme = "https" if settings.client_ca else "http"
        host = settings.advertise_address or settings.monitoring.listen_address
        return str(URL.build(scheme=scheme, host=host, port=settings.extender_port))


async def _hide(body: bytes) -> object:
    return review_hiding(body)


async def _refuse_local_pods(_: Message) -> Message:
    raise UserError("this allocator takes its pods from Kubernetes; use kubectl")
