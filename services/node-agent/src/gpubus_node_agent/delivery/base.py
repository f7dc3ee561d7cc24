"""What both ways of serving kubelet share: follow the node, and write the spec from what is so."""

import asyncio
import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Iterable
from typing import Any, NoReturn

import structlog
from msgspec.structs import replace

from gpubus.base.errors import UserError
from gpubus.cards import read_cards
from gpubus.kube.client import Kube
from gpubus.kube.objects import Pod
from gpubus.kube.watch import Watch
from gpubus.pods.assignment import ContainerDevices
from gpubus.pods.resource_names import ResourceNames
from gpubus.pods.tenants import Tenant
from gpubus.protocol.inventory import Delivery, Enforcement
from gpubus_node_agent.delivery.cdi import extras, limits, nvidia_spec
from gpubus_node_agent.delivery.cdi.edits import NodeDevices, WithheldError
from gpubus_node_agent.delivery.cdi.spec import SpecFile
from gpubus_node_agent.delivery.files import Parsed
from gpubus_node_agent.delivery.foreign import counts_cards
from gpubus_node_agent.delivery.host import Host
from gpubus_node_agent.delivery.kubelet import checkpoint
from gpubus_node_agent.delivery.kubelet.runtime import cdi_problem
from gpubus_node_agent.delivery.settings import DeliverySettings

log = structlog.get_logger()

_IDLE_SECONDS = 5  # for files that change without telling us
# The runtime parses the whole spec after each write, so a larger one is written less often.
_BATCH_SECONDS, _BATCH_SECONDS_PER_CONTAINER = 0.05, 0.004
_RUNTIME_CHECK_SECONDS = 10
# A runtime learns of a new spec through inotify. One that is asked too early waits for a retry.
_RUNTIME_LAG_SECONDS = 0.1


class Mode(ABC):
    """Follows the node's pods, cards and kubelet's files, and keeps the CDI spec true to them."""

    devices: NodeDevices

    def __init__(self, settings: DeliverySettings, host: Host, kube: Kube) -> None:
        self.settings = settings
        self.host = host
        self.kube = kube
        self.node = host.inventory.node
        self.names = ResourceNames(settings.resources, host.chips)
        self.spec = SpecFile(settings.cdi_dir)
        self.pods: dict[str, Pod] = {}  # the node's unfinished pods, by UID
        self.entries: list[checkpoint.Entry] = []
        self.checkpoint_problem: str | None = None
        self.runtime_problem: str | None = None
        self.write_problem: str | None = None
        on_node = {"fieldSelector": f"spec.nodeName={self.node}"}
        self.pod_watch = Watch(kube, "/api/v1/pods", Pod, self._on_pod, self._on_pod_gone, on_node)
        self._checkpoint = Parsed(checkpoint.read_checkpoint)
        self._driver = Parsed(nvidia_spec.read_spec)
        self._tasks = asyncio.TaskGroup()
        self._running: list[asyncio.Task[None]] = []
        self._woken = asyncio.Event()
        self._refreshing = asyncio.Lock()
        self._reviewed: object = None
        self._why_unenforced: str | None = None
        self._chosen_enforcement = settings.enforcement

    @abstractmethod
    def review(self) -> None:
        """Writes the spec from the pods, the checkpoint and the devices."""

    @abstractmethod
    def report(self) -> Delivery:
        """What the allocator should know. It is asked after every refresh."""

    @abstractmethod
    def given_to(self, pod: Pod) -> ContainerDevices: ...

    def tenants(self) -> list[Tenant] | None:
        if not self.pod_watch.synced.is_set():
            return None
        return [Tenant(pod, self.given_to(pod)) for pod in self.pods.values()]

    @abstractmethod
    async def serve(self, stop: asyncio.Event) -> None: ...

    async def run(self, stop: asyncio.Event) -> None:
        self.host.on_inventory(self.wake)
        self.host.on_health(self.wake)
        async with self._tasks:
            self.spawn(self.pod_watch.run())
            await self.check_runtime()
            await self.refresh()
            self.host.tenants = self.tenants
            self.spawn(self._keep_fresh())
            self.spawn(self._wake_when_synced())
            self.spawn(self._follow_runtime())
            await self.serve(stop)
            for task in self._running:
                task.cancel()

    def spawn(self, job: Coroutine[Any, Any, None]) -> None:
        self._running.append(self._tasks.create_task(job))

    def wake(self) -> None:
        self._woken.set()

    def invalidate(self) -> None:
        self._reviewed = None
        self.wake()

    @property
    def problem(self) -> str | None:
        """Why no container can be served."""
        if not self.pod_watch.synced.is_set():
            return "the agent has not read the node's pods from the API server yet"
        return self.runtime_problem or self.write_problem or self.devices.problem

    async def check_runtime(self) -> None:
        problem = await cdi_problem(self.settings.runtime_socket)
        if problem != self.runtime_problem:
            self.runtime_problem = problem
            self.wake()

    async def refresh(self) -> None:
        async with self._refreshing:
            self.devices = await self._read_devices()
            found = self._checkpoint.read(self.settings.plugin_dir / checkpoint.FILE_NAME)
            self.checkpoint_problem = found if isinstance(found, str) else None
            if not isinstance(found, str):
                self.entries = [e for e in found if counts_cards(e.resource, self.names)]
            inputs = self.devices, found
            if self.pod_watch.synced.is_set() and (
                inputs != self._reviewed or not self.spec.intact
            ):
                self._review(inputs)
            if (delivery := self.report()) != self.host.inventory.delivery:
                log.info("delivery", serving=delivery.serving, problem=delivery.problem or None)
                self.host.set_delivery(delivery)

    async def runtime_has_read(self, names: Iterable[str], spec: SpecFile | None = None) -> None:
        """Raises `WithheldError` if the spec no longer has one of these devices by then."""
        names, spec = list(names), spec or self.spec
        while True:
            if not spec.changed_at.keys() >= set(names):
                raise WithheldError("its devices have just been withdrawn")
            newest = max((spec.changed_at[name] for name in names), default=0.0)
            if (wait := newest + _RUNTIME_LAG_SECONDS - time.monotonic()) <= 0:
                return
            await asyncio.sleep(wait)

    def _review(self, inputs: object) -> None:
        try:
            if self.devices.enforcement == "hami-core" and not self.devices.simulated:
                limits.prepare_hami_core(self.settings)
            self.review()
            self._reviewed, self.write_problem = inputs, None
        except OSError as error:
            self._reviewed, self.write_problem = None, f"the CDI spec cannot be written: {error}"

    async def _read_devices(self) -> NodeDevices:
        inventory = self.host.inventory
        cards, nodes, unusable = read_cards(inventory), {}, {}
        for uuid, card in cards.items():
            try:
                nodes[uuid] = tuple(await self.host.device_nodes(card.gpu, card.devices[0]))
            except UserError as error:
                unusable[uuid] = f"{uuid} cannot be reached: {error}"
            if why := self.host.why_withheld(card):
                unusable[uuid] = why
        driver = problem = None
        enforcement = inventory.delivery.enforcement
        if not inventory.simulated:
            enforcement = self._enforcement()
        if not inventory.simulated and any(gpu.vendor == "nvidia" for gpu in inventory.gpus):
            path = self.settings.nvidia_cdi_spec or nvidia_spec.find_spec(self.settings.cdi_dir)
            if not isinstance(found := self._driver.read(path), str):
                found = extras.with_extras(found, self.settings.extras)
            if isinstance(found, str):
                problem = found
            else:
                driver, problem = found, nvidia_spec.why_outdated(found, inventory.driver_version)
        major = nvidia_spec.read_capabilities_major() if self.host.makes_mig_instances else None
        return NodeDevices(
            simulated=inventory.simulated,
            cards=cards,
            nodes=nodes,
            unusable=unusable,
            enforcement=enforcement,
            driver=driver,
            capabilities_major=major,
            problem=problem,
        )

    def _enforcement(self) -> Enforcement | None:
        mps = self.host.inventory.nvidia_plugin.mps
        wanted: Enforcement = "mps" if mps else self._chosen_enforcement
        if self.settings.enforcement != wanted:
            self.settings = replace(self.settings, enforcement=wanted)
        why_not = limits.why_not_in_force(self.settings)
        if why_not and why_not != self._why_unenforced:
            log.warning("parts of cards are not offered", cause=why_not)
        self._why_unenforced = why_not
        return None if why_not else self.settings.enforcement

    def _on_pod(self, pod: Pod) -> None:
        uid = pod.metadata.uid
        if pod.finished:
            self._on_pod_gone(uid)
            return
        before, self.pods[uid] = self.pods.get(uid), pod
        if before is None or before.metadata.annotations != pod.metadata.annotations:
            self.invalidate()

    def _on_pod_gone(self, uid: str) -> None:
        if self.pods.pop(uid, None):
            self.invalidate()

    async def _keep_fresh(self) -> NoReturn:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_IDLE_SECONDS):
                    await self._woken.wait()
            self._woken.clear()
            await self.refresh()
            await asyncio.sleep(_BATCH_SECONDS + _BATCH_SECONDS_PER_CONTAINER * len(self.entries))

    async def _wake_when_synced(self) -> None:
        await self.pod_watch.synced.wait()
        self.wake()

    async def _follow_runtime(self) -> NoReturn:
        while True:
            await asyncio.sleep(1 if self.runtime_problem else _RUNTIME_CHECK_SECONDS)
            await self.check_runtime()
