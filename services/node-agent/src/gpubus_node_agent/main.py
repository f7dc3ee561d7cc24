"""The node agent: wiring."""

import asyncio
import re
import socket
from contextlib import closing, suppress
from functools import partial

import structlog
from msgspec.structs import replace
from prometheus_client import REGISTRY

from gpubus.base.errors import UserError, suggest
from gpubus.bus.connection import connect
from gpubus.cards import read_cards
from gpubus.http.probes import monitored
from gpubus.kube.client import has_cluster
from gpubus.model.ascend import load_chips
from gpubus.protocol.inventory import Inventory
from gpubus.runtime.tasks import together
from gpubus.simulation.fleet_file import load_fleet
from gpubus_node_agent.delivery import deliver, initial_delivery
from gpubus_node_agent.hardware import simulation
from gpubus_node_agent.hardware.gpu_operator import follow_gpu_operator
from gpubus_node_agent.hardware.monitor import MonitorState
from gpubus_node_agent.hardware.supervisor import RealHardware
from gpubus_node_agent.metrics import AgentMetrics, not_ready
from gpubus_node_agent.node import Node
from gpubus_node_agent.settings import AgentSettings
from gpubus_node_agent.store.journal import Journal
from gpubus_node_agent.store.recovery import recover
from gpubus_node_agent.uplink import Uplink
from gpubus_node_agent.usage.metrics import UsageMetrics
from gpubus_node_agent.usage.service import UsageService

log = structlog.get_logger()

_HEALTH_WAIT_SECONDS = 2  # Containers must still start while the bus is away.
_ON_DEMAND_NEEDS_PLUGIN = (
    "MIG instances are made on demand only for a kubelet's pods, with --delivery device-plugin"
)


async def run(settings: AgentSettings) -> None:
    """Report a node's GPUs and their faults, and give containers their devices.

    It reads real hardware unless --fleet names a file of nodes to simulate.
    """
    name = settings.node or (None if settings.fleet else socket.gethostname().lower())
    if name and not re.fullmatch(r"[a-z0-9][a-z0-9.-]{0,252}", name):
        raise UserError(f"node name {name!r}: use lower-case letters, digits, '-' and '.' (--node)")
    folder = settings.state_folder
    # The simulated never share a file with the real, whose cards would seem to have vanished.
    file_name = f"simulated-{name or 'fleet'}.journal" if settings.fleet else "agent.journal"
    with closing(Journal(folder and folder / file_name)) as journal:
        recover(journal, MonitorState)
        if name and not settings.fleet:
            nodes = [_real_node(name, settings, journal)]
        else:
            nodes = _simulated_nodes(settings, journal)
        REGISTRY.register(AgentMetrics(nodes, journal))
        async with monitored(settings.monitoring, lambda: not_ready(nodes)):
            await _serve(nodes, settings)


async def _serve(nodes: list[Node], settings: AgentSettings) -> None:
    """When cancelled, delivery finishes first, while the hardware and the bus are still there."""
    stop = asyncio.Event()
    usage = UsageService(nodes, settings.usage, scraped=bool(settings.monitoring.metrics_port))
    REGISTRY.register(UsageMetrics(usage.histories, settings.usage.hami_metrics))

    async def surveyed() -> None:
        for node in nodes:
            await node.surveyed.wait()

    async def report() -> None:
        await surveyed()
        async with connect(settings.bus, "gpubus-node-agent", wait=True) as bus:
            await together(Uplink(bus, nodes, settings.heartbeat_seconds).run(), usage.serve(bus))

    async def serve_kubelet(node: Node) -> None:
        if node.inventory.delivery.mode != "none":
            await surveyed()
            with suppress(TimeoutError):
                async with asyncio.timeout(_HEALTH_WAIT_SECONDS):
                    await node.knows_health.wait()
            await deliver(settings.delivering, node, stop)

    jobs = [report(), usage.measure(), *(node.hardware.run() for node in nodes)]
    if not settings.fleet and has_cluster(settings.delivering.kubeconfig):
        jobs.append(follow_gpu_operator(nodes[0], settings.delivering.kubeconfig))
    reporting = asyncio.create_task(together(*jobs))
    delivering = asyncio.create_task(serve_kubelet(nodes[0]))
    try:
        await together(_outcome(reporting), _outcome(delivering))
    finally:
        stop.set()
        if reporting.done() or not nodes[0].surveyed.is_set():
            delivering.cancel()
        try:
            await asyncio.wait([delivering])
        finally:
            reporting.cancel()
            await asyncio.wait([reporting])


async def _outcome(task: asyncio.Task[None]) -> None:
    await asyncio.shield(task)


def _real_node(name: str, settings: AgentSettings, journal: Journal) -> Node:
    sharing = settings.sharing.on_node(name)
    if sharing.mig == "on-demand" and settings.delivering.mode != "device-plugin":
        raise UserError(_ON_DEMAND_NEEDS_PLUGIN)
    try:
        boot = settings.hardware.boot_id_file.read_text().strip()
    except OSError as error:
        raise UserError(f"real GPUs need Linux and its boot id ({error}); try --fleet") from error
    inventory = Inventory(
        node=name,
        gpus=(),
        memory_scaling=sharing.memory_scaling,
        core_scaling=sharing.core_scaling,
        delivery=initial_delivery(settings.delivering, False),
    )
    return Node(
        inventory,
        journal,
        boot,
        load_chips(settings.ascend_chips),
        lambda node: RealHardware(node, journal, boot, sharing, settings),
    )


def _simulated_nodes(settings: AgentSettings, journal: Journal) -> list[Node]:
    assert settings.fleet
    chips = load_chips(settings.ascend_chips)
    fleet = load_fleet(settings.fleet, chips)
    chosen = [inventory for inventory in fleet if settings.node in (None, inventory.node)]
    if not chosen:
        hint = suggest(settings.node or "", (inventory.node for inventory in fleet))
        raise UserError(f"{settings.fleet} has no node {settings.node or 'at all'}{hint}")
    log.warning(
        "simulating GPUs: no hardware is read", fleet=str(settings.fleet), nodes=len(chosen)
    )
    if len(chosen) == 1:
        has_places = any(card.slices for card in read_cards(chosen[0]).values())
        if has_places and settings.delivering.mode == "dra":
            raise UserError(_ON_DEMAND_NEEDS_PLUGIN)
        delivery = initial_delivery(settings.delivering, True)
        delivery = replace(delivery, enforcement=chosen[0].delivery.enforcement)
        chosen = [replace(chosen[0], delivery=delivery)]
    elif settings.delivering.delivery in ("device-plugin", "dra"):
        raise UserError("a kubelet is one node; name it with --node")
    hardware = partial(simulation.Simulation, settings=settings)
    return [Node(each, journal, simulation.BOOT, chips, hardware) for each in chosen]
