"""Evicts pods that a failed device would otherwise leave hanging."""

import asyncio
from typing import NoReturn

import structlog

from gpubus.kube.objects import Pod
from gpubus.model.devices import owner_uuid
from gpubus.pods.assignment import ContainerDevices
from gpubus.protocol.allocations import AssignedDevice
from gpubus.protocol.health import DeviceGroup
from gpubus_allocator.ledger.bound_pods import read_bound_devices
from gpubus_allocator.ledger.node import NodeState
from gpubus_allocator.metrics import BREAKER_OPEN, EVICTIONS
from gpubus_allocator.scheduling.loop import PodStore, WriteError
from gpubus_allocator.scheduling.scheduler import Scheduler

log = structlog.get_logger()

# One or two dead cards are an ordinary day, even where they are much of a small fleet.
BREAKER_FLOOR_GPUS = 2
_ROUND_SECONDS = 1.0
_RETRY_SECONDS = 10.0
_REFUSED_BY_AGENT = ("CreateContainerConfigError", "CreateContainerError")


class Evictor:
    """Finds pods that are stuck on failed devices, and evicts them unless too many have failed."""

    def __init__(
        self,
        scheduler: Scheduler,
        store: PodStore,
        *,
        running_too: bool,
        breaker_percent: float,
    ) -> None:
        self._ledger = scheduler.ledger
        self._pods = scheduler.states.pods
        self._store = store
        self._running_too = running_too
        self._breaker_percent = breaker_percent
        self._suspects: dict[str, float] = {}  # by pod UID: when to look
        self._reported: dict[str, str] = {}
        self._gpus: dict[str, tuple[int, int]] = {}  # by node: failed, and all
        self._troubled: set[str] = set()  # nodes with a fault or a hold

    def observe(self, pod: Pod) -> None:
        refused = any(
            status.state.waiting and status.state.waiting.reason in _REFUSED_BY_AGENT
            for status in pod.all_statuses
        )
        if refused or pod.spec.node_name in self._troubled:
            self._suspects.setdefault(pod.metadata.uid, 0)

    def update(self, name: str) -> None:
        node = self._ledger.nodes.get(name)
        self._troubled.discard(name)
        if node is None or node.health is None:
            self._gpus.pop(name, None)
            return
        groups = node.health.groups
        out = [group for group in groups if group.state == "unhealthy"]
        failed = {group.gpu for group in out if group.reason != "held"}
        self._gpus[name] = len(failed), len({group.gpu for group in groups})
        if out:
            self._troubled.add(name)
        for uid in node.bookings:
            self.observe(self._pods[uid])

    async def run(self) -> NoReturn:
        loop = asyncio.get_running_loop()
        while True:
            await asyncio.sleep(_ROUND_SECONDS)
            BREAKER_OPEN.set(bool(self._troubled and self._breaker()))
            for uid in [uid for uid, due_at in self._suspects.items() if due_at <= loop.time()]:
                del self._suspects[uid]
                pod = self._pods.get(uid)
                if pod and not await self._handle(pod):
                    self._suspects[uid] = loop.time() + _RETRY_SECONDS
            self._reported = {u: r for u, r in self._reported.items() if u in self._pods}

    async def _handle(self, pod: Pod) -> bool:
        """False if the pod needs another look later."""
        ledger = self._ledger
        node = ledger.nodes.get(pod.spec.node_name)
        if node is None or pod.metadata.deletion_timestamp:
            return True
        assignment = read_bound_devices(pod, node, ledger.names).devices
        cause = stranded(pod, assignment, node, running_too=self._running_too)
        if cause is None:
            return True
        if pod.metadata.controller is None:
            advice = "No controller would replace this pod: delete it and create it again."
            self._report(pod, "DeviceUnavailable", f"{cause}. {advice}")
            return True
        if tripped := self._breaker():
            self._report(pod, "EvictionPaused", f"{cause}. Not evicted, because {tripped}.")
            return False
        return await self._evict(pod, cause)

    def _breaker(self) -> str | None:
        nodes = self._ledger.nodes
        counts = [count for name, count in self._gpus.items() if nodes[name].facts]
        failed, total = sum(count[0] for count in counts), sum(count[1] for count in counts)
        if failed <= max(BREAKER_FLOOR_GPUS, total * self._breaker_percent / 100):
            return None
        return f"{failed} of {total} GPUs have failed, more than {self._breaker_percent:g}%"

    async def _evict(self, pod: Pod, cause: str) -> bool:
        try:
            await self._store.evict(pod)
        except WriteError as error:
            self._report(pod, "EvictionBlocked", f"{cause}. Its eviction failed: {error}")
            return False
        EVICTIONS.inc()
        self._report(pod, "Evicted", f"{cause}. Evicted, so that a replacement lands elsewhere.")
        return True

    def _report(self, pod: Pod, reason: str, message: str) -> None:
        if self._reported.get(pod.metadata.uid) != reason:
            self._reported[pod.metadata.uid] = reason
            log.warning(message, pod=pod.key, reason=reason)
            self._store.warn(pod, reason, message)


def stranded(
    pod: Pod, assignment: ContainerDevices, node: NodeState, *, running_too: bool
) -> str | None:
    """Why one of the pod's containers cannot go on with the devices that it was given."""
    for status in pod.all_statuses:
        waiting = status.state.waiting
        stuck = waiting is not None and waiting.reason != "PodInitializing"
        for device in assignment.get(status.name, ()):
            fault = _fault(node, device)
            if fault and (
                stuck or (running_too and status.state.running and fault.reason != "held")
            ):
                return f"Container {status.name} holds {device.device}: {fault.message.rstrip('.')}"
            if waiting and waiting.reason in _REFUSED_BY_AGENT and _is_gone(node, device):
                return f"Container {status.name} holds {device.device}, which no longer exists"
    return None


def _fault(node: NodeState, device: AssignedDevice) -> DeviceGroup | None:
    card = owner_uuid(device.device)
    groups = node.health.groups if node.health else ()
    return next(
        (one for one in groups if one.state == "unhealthy" and one.reaches(device.gpu, card)), None
    )


def _is_gone(node: NodeState, device: AssignedDevice) -> bool:
    serving = node.inventory is not None and node.inventory.delivery.serving
    known = any(device.device in (*card.devices, card.uuid, card.gpu.uuid) for card in node.cards)
    return serving and bool(node.cards) and not known
