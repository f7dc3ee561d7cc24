"""Device plugin mode: from kubelet's checkpoint and the pods' annotations to the CDI spec."""

import asyncio
import contextlib
import time
from collections.abc import Iterable, Iterator

import structlog

from gpubus.kube.client import Kube
from gpubus.kube.objects import Pod
from gpubus.pods.assignment import (
    DEVICES_ANNOTATION,
    ContainerDevices,
    UnreadableError,
    read_assignment,
)
from gpubus.pods.resource_names import STAND_IN_LABEL
from gpubus.protocol.inventory import Delivery, ForeignContainer
from gpubus_node_agent.delivery.base import Mode
from gpubus_node_agent.delivery.cdi.edits import (
    NO_FURTHER_CARDS,
    NotYetError,
    WithheldError,
    container_edits,
)
from gpubus_node_agent.delivery.cdi.spec import Edits, SpecFile, variables
from gpubus_node_agent.delivery.claims import prepared_claims
from gpubus_node_agent.delivery.device_plugin import guard
from gpubus_node_agent.delivery.device_plugin.mig_demand import read_demand, why_not_ours
from gpubus_node_agent.delivery.device_plugin.nvidia_sharing import NvidiaSharing
from gpubus_node_agent.delivery.device_plugin.plugin import Plugin
from gpubus_node_agent.delivery.device_plugin.sizes import limits_of
from gpubus_node_agent.delivery.device_plugin.tokens import RecentCounts, advertised, token_counts
from gpubus_node_agent.delivery.files import StateFile
from gpubus_node_agent.delivery.foreign import foreign_devices
from gpubus_node_agent.delivery.host import Host
from gpubus_node_agent.delivery.kubelet.checkpoint import Entry
from gpubus_node_agent.delivery.settings import DeliverySettings
from gpubus_node_agent.driver.dcmi_vnpus import announce
from gpubus_node_agent.driver.mig import MigDemand

log = structlog.get_logger()

_BARRIER_SECONDS = 5  # Kubelet allows 30, and asks again about 10 s after a refusal.
_CHECKPOINT_SECONDS = 2
_DRAIN_SECONDS = 20  # within a pod's default grace period
_BINDINGS_IN_FLIGHT_SECONDS = 1
_POLL_SECONDS = 0.05
# The allocator hears of a lower count first, so a pod that it is binding still finds its token.
_WITHDRAW_SECONDS = 3


class PluginMode(Mode):
    """Advertises tokens, and gives each container the devices that its pod's annotation names."""

    def __init__(self, settings: DeliverySettings, host: Host, kube: Kube) -> None:
        super().__init__(settings, host, kube)
        self._grants = StateFile(settings.work_dir / "tenants", ContainerDevices)
        self._dra_claims = prepared_claims(settings).by_uid.values()
        self._plugins: dict[str, Plugin] = {}
        self._sharing = NvidiaSharing(settings, host, kube, self.wake)
        # Stand-ins have a spec of their own, without the driver's files and device nodes.
        self._stand_in_spec = SpecFile(settings.cdi_dir, "gpubus-stand-ins.json")
        self._counts: dict[str, int] | None = None  # until the node's pods are known
        self._advertised_counts = RecentCounts(_WITHDRAW_SECONDS)
        self._tokens: dict[str, frozenset[str]] = {}
        self._expected: dict[str, float] = {}  # nonces not yet in the checkpoint, with a deadline
        self._withheld: dict[str, WithheldError] = {}  # by nonce
        self._foreign = host.inventory.delivery.foreign
        self._foreign_devices: dict[str, ContainerDevices] = {}
        self._mig_demand: MigDemand | None = None
        self._draining = False

    async def serve(self, stop: asyncio.Event) -> None:
        self.spawn(self._sharing.watch.run())
        await stop.wait()
        self._draining = True
        await self.refresh()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_SECONDS):
                await self.host.inventory_published()
                await asyncio.sleep(_BINDINGS_IN_FLIGHT_SECONDS)
                while self._awaiting_admission():
                    await asyncio.sleep(_POLL_SECONDS)
                    await self.refresh()
        log.info("drained", not_admitted=self._awaiting_admission())

    async def refresh(self) -> None:
        self._sharing.refresh()
        await super().refresh()

    def expect(self, nonce: str) -> None:
        self._expected[nonce] = time.monotonic() + _CHECKPOINT_SECONDS
        self.wake()

    async def clear_for_start(self, resource: str, tokens: frozenset[str]) -> None:
        """Returns once the containers with these tokens have their specs."""
        await self.check_runtime()
        deadline, asked_kubelet = time.monotonic() + _BARRIER_SECONDS, False
        while True:
            await self.refresh()
            entries = [e for e in self.entries if (e.resource, e.tokens) == (resource, tokens)]
            if not asked_kubelet and (self.checkpoint_problem or not entries):
                self._plugins[resource].resend()
                asked_kubelet = True
            try:
                nonces = self._cleared(entries)
                stand_in = self._stand_in_spec.changed_at.keys() >= set(nonces)
                await self.runtime_has_read(nonces, self._stand_in_spec if stand_in else None)
                return self._announce_vnpus([entry for entry in entries if entry.nonce in nonces])
            except NotYetError:
                if time.monotonic() > deadline:
                    raise
            await asyncio.sleep(_POLL_SECONDS)

    def review(self) -> None:
        stand_ins = {uid for uid, pod in self.pods.items() if _is_stand_in(pod)}
        real = self.pods.keys() - stand_ins
        live = [entry for entry in self.entries if entry.pod_uid in real]
        foreign: dict[str, ContainerDevices] = {}
        for entry in live:
            if not entry.nonce:
                given = foreign.setdefault(entry.pod_uid, {})
                devices = foreign_devices(entry, self.devices)
                given[entry.container] = given.get(entry.container, ()) + devices
        self._foreign_devices = foreign
        self._foreign = tuple(
            ForeignContainer(uid, container, tuple(device.device for device in devices))
            for uid, given in sorted(foreign.items())
            for container, devices in sorted(given.items())
        )
        tenants = list(_tenants(self.pods.values(), foreign))
        self._counts = token_counts(self.devices.cards, self.devices.unusable, tenants, self.names)
        nonces = (e.nonce for e in self.entries if e.nonce and e.pod_uid in stand_ins)
        self._stand_in_spec.write(dict.fromkeys(nonces, variables(**NO_FURTHER_CARDS)), Edits())
        ours = {entry.pod_uid for entry in live if entry.nonce} | self._grants.by_uid.keys()
        grants, refused = guard.review(
            [pod for uid, pod in self.pods.items() if uid in ours],
            self._grants.by_uid,
            [(self.pods[uid], given) for uid, given in foreign.items()],
            self.devices.cards,
            self.names,
        )
        self._grants.save(grants)
        if self.host.makes_mig_instances:
            granted = ((self.pods[uid], grant) for uid, grant in grants.items())
            gpus = (gpu.uuid for gpu in self.host.inventory.gpus)
            self._mig_demand = read_demand(granted, tenants, gpus)
        self._write_spec([] if self.checkpoint_problem else live, refused)

    def given_to(self, pod: Pod) -> ContainerDevices:
        uid = pod.metadata.uid
        return self._grants.by_uid.get(uid) or self._foreign_devices.get(uid, {})

    def report(self) -> Delivery:
        tokens = self._advertise()
        now, seen = time.monotonic(), {entry.nonce for entry in self.entries}
        self._expected = {
            n: end for n, end in self._expected.items() if n not in seen and end > now
        }
        if self._expected:
            self.wake()
        cards = self.devices.cards.values()
        problem = self.problem or self.checkpoint_problem or self._sharing.problem(cards)
        problem = self._ask_for_mig_instances() or problem
        if self._draining:
            problem = "the agent is stopping"
        elif not all(plugin.connected for plugin in self._plugins.values()):
            problem = "the agent is not registered with kubelet"
        elif any(claim.serves(pod) for claim in self._dra_claims for pod in self.pods.values()):
            problem = "pods that were served in DRA mode still use cards"
        return Delivery(
            mode="device-plugin",
            serving=not problem,
            problem=problem or "",
            enforcement=self.devices.enforcement,
            foreign=self._foreign,
            tokens=tokens,
        )

    def _ask_for_mig_instances(self) -> str | None:
        """Returns why none can be made."""
        if not self.host.makes_mig_instances:
            return None
        problem = why_not_ours(self.node, self._sharing.labels)
        unsure = problem or self.checkpoint_problem or self.write_problem
        self.host.want_mig_instances(None if unsure else self._mig_demand)
        return problem

    def _write_spec(self, entries: list[Entry], refused: dict[str, WithheldError]) -> None:
        edits: dict[str, Edits] = {}
        self._withheld = {}
        for entry in entries:
            if not entry.nonce:
                continue
            if entry.pod_uid in refused:
                self._withheld[entry.nonce] = refused[entry.pod_uid]
                continue
            pod, grant = self.pods[entry.pod_uid], self._grants.by_uid[entry.pod_uid]
            devices = limits_of(pod, entry.container, grant, self.devices.cards, self.names)
            try:
                edits[entry.nonce] = container_edits(devices, self.devices, self.settings)
            except WithheldError as error:
                self._withheld[entry.nonce] = error
        self.spec.write(edits, self.devices.shared_edits)

    def _advertise(self) -> dict[str, int]:
        """Returns the counts that the allocator may rely on."""
        counts, now = self._counts, time.monotonic()
        if counts is None:
            counts = token_counts(self.devices.cards, self.devices.unusable, (), self.names)
        synced = self.pod_watch.synced.is_set()
        in_use = [entry for entry in self.entries if entry.pod_uid in self.pods or not synced]
        lasting = self._advertised_counts.update(counts, now)
        self._tokens = tokens = advertised(lasting, in_use, self._tokens)
        for resource in tokens.keys() - self._plugins.keys():
            self._plugins[resource] = Plugin(resource, self.settings.plugin_dir, self)
            self.spawn(self._plugins[resource].run())
        for resource, plugin in self._plugins.items():
            plugin.advertise(tokens.get(resource, frozenset()))
        if not self._advertised_counts.settled:
            self.wake()
        return dict.fromkeys(lasting, 0) | counts

    def _cleared(self, entries: list[Entry]) -> list[str]:
        """The nonces of the containers that may be starting. Raises `WithheldError`."""
        if self.checkpoint_problem:
            raise NotYetError(self.checkpoint_problem)
        if entries and not any(entry.nonce for entry in entries):
            return []  # Kubelet repeats the other plugin's answer.
        if self.problem:
            raise (WithheldError if self.pod_watch.synced.is_set() else NotYetError)(self.problem)
        live = [entry for entry in entries if entry.pod_uid in self.pods]
        if not live:
            raise NotYetError("the agent does not know yet which container this is")
        # An init container's tokens pass on to later containers, which do not need its card.
        starting = [e for e in live if not _init_has_ended(self.pods[e.pod_uid], e.container)]
        nonces = [entry.nonce for entry in starting or live if entry.nonce]
        for nonce in nonces:
            if error := self._withheld.get(nonce):
                raise type(error)(*error.args)
        return nonces

    def _announce_vnpus(self, starting: list[Entry]) -> None:
        for entry in [] if self.devices.simulated else starting:
            for device in self._grants.by_uid.get(entry.pod_uid, {}).get(entry.container, ()):
                if device.template:
                    try:
                        announce(self.settings.vnpu_dir, device.gpu, device.template)
                    except OSError as error:
                        log.warning("its vNPU will not be cleaned up", cause=str(error))

    def _awaiting_admission(self) -> int:
        admitted = {(entry.pod_uid, entry.container, entry.resource) for entry in self.entries}
        return sum(
            (uid, container.name, resource) not in admitted
            for uid, pod in self.pods.items()
            for container in pod.all_containers
            for resource, count in container.resources.limits.items()
            if resource in self._plugins and self._plugins[resource].connected and count != "0"
        )


def _is_stand_in(pod: Pod) -> bool:
    """Whoever else sets the label gains nothing: such a pod gets no device."""
    own = pod.metadata
    return STAND_IN_LABEL in own.labels and DEVICES_ANNOTATION not in own.annotations


def _tenants(
    pods: Iterable[Pod], foreign: dict[str, ContainerDevices]
) -> Iterator[tuple[Pod, ContainerDevices]]:
    """The pods that have devices, also those that kubelet has yet to admit."""
    for pod in pods:
        with contextlib.suppress(UnreadableError):
            record = read_assignment(pod)
            yield pod, record.containers if record else foreign.get(pod.metadata.uid, {})


def _init_has_ended(pod: Pod, container: str) -> bool:
    statuses = pod.status.init_container_statuses
    return any(s.name == container and s.state.terminated is not None for s in statuses)
