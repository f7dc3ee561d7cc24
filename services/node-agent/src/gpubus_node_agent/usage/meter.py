"""Measures a real node every few seconds."""

import asyncio
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

import structlog
from msgspec.structs import replace

from gpubus.cards import read_cards
from gpubus.pods.tenants import Tenant
from gpubus.protocol.inventory import Inventory
from gpubus.protocol.usage import GpuUse, NodeUsage, PodUse, Throttle, UnassignedProcess
from gpubus_node_agent.driver.samples import Sampled
from gpubus_node_agent.node import Node
from gpubus_node_agent.usage import bookings
from gpubus_node_agent.usage.attribution import Located, attribute, card_of
from gpubus_node_agent.usage.history import History
from gpubus_node_agent.usage.processes import Owners, command_of, sees_only_own_pod
from gpubus_node_agent.usage.steering import Steering
from gpubus_node_agent.usage_settings import UsageSettings

log = structlog.get_logger()

_DRIVER_SECONDS = 0.5  # The worker samples at each multiple of the period; we follow by this much.
_UNTRACED = "the driver lists processes that are not in the agent's /proc"
_MAX_UNASSIGNED = 200  # the largest; they must fit one message


class Meter:
    """Joins the worker's samples to the node's pods, and steers HAMi-core by the result."""

    def __init__(self, node: Node, history: History, settings: UsageSettings) -> None:
        self._node = node
        self._history = history
        self._settings = settings
        self._steering = Steering(settings)
        self._blind = sees_only_own_pod()
        self._untraced: set[int] = set()
        self._problems: tuple[str, ...] = ()

    async def run(self) -> NoReturn:
        period = self._settings.usage_seconds
        # Reading /proc can stall, and a fault must not wait for that.
        thread = ThreadPoolExecutor(1, "usage")
        try:
            while True:
                await asyncio.sleep(
                    period - time.monotonic() % period + min(_DRIVER_SECONDS, period / 2)
                )
                oldest = time.monotonic() - self._settings.stale_seconds
                samples = {gpu: one for gpu, (at, one) in self._node.samples.items() if at > oldest}
                inputs = self._node.inventory, samples, self._node.tenants()
                await asyncio.wrap_future(thread.submit(self._record, *inputs))
        finally:
            thread.submit(self._steering.close)
            thread.shutdown(wait=False)  # The process waits for it as it exits.

    def _record(
        self, inventory: Inventory, samples: Mapping[str, Sampled], tenants: list[Tenant] | None
    ) -> None:
        try:
            usage = self._measure(inventory, samples, tenants)
        except Exception:  # Faults are still reported, and containers still served.
            log.exception("use could not be measured")
            self._steering.close()
            return
        self._history.record(usage, time.monotonic())
        for problem in set(usage.problems).difference(self._problems):
            log.warning("use is not fully measured or steered", cause=problem)
        self._problems = usage.problems

    def _measure(
        self, inventory: Inventory, samples: Mapping[str, Sampled], tenants: list[Tenant] | None
    ) -> NodeUsage:
        cards = read_cards(inventory)
        by_uid = {tenant.pod.metadata.uid: tenant for tenant in tenants or ()}
        problems = self._why_unknown(inventory, samples, tenants)
        known = {gpu.uuid: samples[gpu.uuid] for gpu in inventory.gpus if gpu.uuid not in problems}
        if inventory.delivery.enforcement == "mps":  # also while it has no client
            known = {gpu: replace(sample, tells_cores=False) for gpu, sample in known.items()}
        owners = Owners(tenant.pod for tenant in by_uid.values())
        processes = []
        for gpu, sample in known.items():
            for process in sample.processes:
                owner = owners.of_process(process.pid)
                pod = by_uid[owner.pod_uid].pod.key if owner and owner.pod_uid else ""
                processes.append(Located(process, card_of(gpu, process, cards), owner, pod))
        by_card = {uuid: known[c.gpu.uuid] for uuid, c in cards.items() if c.gpu.uuid in known}
        pods, unassigned = attribute(
            bookings.of_tenants(by_uid.values(), cards), processes, by_card
        )
        steered = processes if inventory.delivery.enforcement == "hami-core" else []
        told = self._steering.steer(steered, by_uid, cards, cards.keys() - by_card.keys())
        # One that has just ended is untraced once, which is no problem.
        before, self._untraced = self._untraced, {p.process.pid for p in processes if not p.owner}
        untraced = [_UNTRACED] if before & self._untraced else []
        unassigned.sort(key=lambda one: -(one.process.used_mib or 0))
        return NodeUsage(
            node=inventory.node,
            knows_pods=tenants is not None,
            problems=(*sorted(set(problems.values())), *untraced, *self._steering.problems()),
            gpus=tuple(
                GpuUse(uuid=gpu.uuid, used_mib=one.used_mib, used_cores=one.used_cores)
                for gpu in inventory.gpus
                if (one := samples.get(gpu.uuid))
            ),
            pods=tuple(_with_throttles(pod, told) for pod in pods),
            unassigned=tuple(map(_unassigned, unassigned[:_MAX_UNASSIGNED])),
        )

    def _why_unknown(
        self, inventory: Inventory, samples: Mapping[str, Sampled], tenants: list[Tenant] | None
    ) -> dict[str, str]:
        """By GPU, for those whose processes cannot be told."""
        everywhere = ""
        if self._blind:
            everywhere = "the agent cannot see other pods' processes; it needs hostPID"
        elif tenants is None and inventory.delivery.mode != "none":
            everywhere = "the agent has not read the node's pods yet"
        silent = Sampled("", problem="the driver has not answered")
        causes = {g.uuid: everywhere or samples.get(g.uuid, silent).problem for g in inventory.gpus}
        return {gpu: cause for gpu, cause in causes.items() if cause}


def _with_throttles(pod: PodUse, told: Mapping[tuple[str, str], Throttle | None]) -> PodUse:
    key = f"{pod.namespace}/{pod.name}"
    containers = (replace(one, throttle=told.get((key, one.name))) for one in pod.containers)
    return replace(pod, containers=tuple(containers))


def _unassigned(one: Located) -> UnassignedProcess:
    return UnassignedProcess(
        card=one.card,
        pid=one.process.pid,
        command=command_of(one.process.pid),
        pod=one.pod,
        container=one.owner.container if one.owner else "",
        used_mib=one.process.used_mib,
        used_cores=one.process.used_cores,
    )
