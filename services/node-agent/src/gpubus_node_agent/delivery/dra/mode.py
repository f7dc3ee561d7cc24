"""DRA mode: kube-scheduler picks the devices, and the agent prepares its claims."""

import asyncio

import structlog

from gpubus.kube.client import ApiError, Kube
from gpubus.kube.objects import Pod
from gpubus.model.devices import owner_uuid
from gpubus.pods.assignment import ContainerDevices
from gpubus.pods.tenants import ANY_CONTAINER
from gpubus.protocol.inventory import Delivery
from gpubus_node_agent.delivery.base import Mode
from gpubus_node_agent.delivery.cdi.edits import WithheldError, container_edits
from gpubus_node_agent.delivery.cdi.spec import Edits, qualified
from gpubus_node_agent.delivery.claims import (
    DRIVER,
    ResourceClaim,
    cdi_name,
    our_part,
    prepared_claims,
)
from gpubus_node_agent.delivery.dra.slice_writer import API, SliceWriter
from gpubus_node_agent.delivery.dra.slices import Json, named_cards, offered
from gpubus_node_agent.delivery.files import StateFile
from gpubus_node_agent.delivery.foreign import foreign_devices
from gpubus_node_agent.delivery.host import Host
from gpubus_node_agent.delivery.kubelet import kubelet_pb2 as pb
from gpubus_node_agent.delivery.kubelet.rpc import Context, Methods, serve
from gpubus_node_agent.delivery.settings import DeliverySettings

log = structlog.get_logger()


class DraMode(Mode):
    """Publishes the node's cards as ResourceSlices, and prepares the claims on them."""

    def __init__(self, settings: DeliverySettings, host: Host, kube: Kube) -> None:
        super().__init__(settings, host, kube)
        self._socket = settings.kubelet_dir.absolute() / "plugins" / DRIVER / "dra.sock"
        self._claims = prepared_claims(settings)
        self._plugin_grants = StateFile(settings.work_dir / "tenants", ContainerDevices).by_uid
        self._slices = SliceWriter(kube, self.node, self._offered)
        self._published: object = None
        self._withheld: dict[str, str] = {}  # by claim UID
        self._registered = False

    async def serve(self, stop: asyncio.Event) -> None:
        dra: Methods = {
            "NodePrepareResources": (pb.ClaimList, self._prepare),
            "NodeUnprepareResources": (pb.ClaimList, self._unprepare),
        }
        registration: Methods = {
            "GetInfo": (pb.Empty, self._info),
            "NotifyRegistrationStatus": (pb.RegistrationStatus, self._on_registration),
        }
        registry = self.settings.kubelet_dir / "plugins_registry"
        async with (
            serve(self._socket, {"k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin": dra}),
            serve(registry / f"{DRIVER}.sock", {"pluginregistration.Registration": registration}),
        ):
            self.spawn(self._slices.watch.run())
            self.spawn(self._publish_slices())
            await stop.wait()

    def review(self) -> None:
        edits: dict[str, Edits] = {}
        self._withheld = {}
        for uid, claim in self._claims.by_uid.items():
            for request, names in claim.devices.items():
                try:
                    edits[cdi_name(uid, request)] = self._edits(names)
                except WithheldError as error:
                    self._withheld[uid] = str(error)
        self.spec.write(edits, self.devices.shared_edits)

    def given_to(self, pod: Pod) -> ContainerDevices:
        claims = (claim for claim in self._claims.by_uid.values() if claim.serves(pod))
        names = {name for claim in claims for some in claim.devices.values() for name in some}
        if not names:
            return self._plugin_grants.get(pod.metadata.uid, {})
        cards = named_cards(self.devices.cards.values())
        return {ANY_CONTAINER: tuple(cards[name].whole() for name in sorted(names & cards.keys()))}

    def report(self) -> Delivery:
        if (wanted := self._offered(can_taint=True)) != self._published:
            self._published = wanted
            self._slices.wake()
        problem = self.problem if self._registered else "the agent is not registered with kubelet"
        return Delivery(
            mode="dra",
            serving=not problem,
            problem=problem or "",
            enforcement=self.devices.enforcement,
        )

    async def _publish_slices(self) -> None:
        await self.pod_watch.synced.wait()
        await self._slices.run()

    def _offered(self, can_taint: bool) -> list[Json]:
        in_use = self._used_through_a_plugin()
        cards = named_cards(self.devices.cards.values())
        free = {name: card for name, card in cards.items() if card.uuid not in in_use}
        unusable = self.devices.cards if self.devices.problem else self.devices.unusable
        return offered(free, unusable, self.host.inventory.driver_version, can_taint)

    def _used_through_a_plugin(self) -> set[str]:
        """Cards that pods from before a switch of mode still use."""
        devices = [
            foreign_devices(entry, self.devices)
            for entry in self.entries
            if entry.pod_uid in self.pods
        ]
        for uid in self._plugin_grants.keys() & self.pods.keys():
            devices += self._plugin_grants[uid].values()
        return {owner_uuid(device.device) for given in devices for device in given}

    def _edits(self, names: tuple[str, ...]) -> Edits:
        cards = named_cards(self.devices.cards.values())
        if missing := [name for name in names if name not in cards]:
            raise WithheldError(f"{missing[0]} is no longer on this node")
        return container_edits([cards[name].whole() for name in names], self.devices, self.settings)

    async def _info(self, _: pb.Empty, __: Context) -> pb.PluginInfo:
        return pb.PluginInfo(
            type="DRAPlugin",
            name=DRIVER,
            endpoint=str(self._socket),
            supported_versions=["v1.DRAPlugin"],
        )

    async def _on_registration(self, status: pb.RegistrationStatus, _: Context) -> pb.Empty:
        log.info("kubelet answered", registered=status.registered, cause=status.error or None)
        self._registered = status.registered
        self.wake()
        return pb.Empty()

    async def _prepare(self, request: pb.ClaimList, _: Context) -> pb.PrepareResponse:
        await self.check_runtime()
        answers = {}
        for claim in request.claims:
            try:
                answers[claim.uid] = pb.Prepared(devices=await self._prepare_claim(claim))
            except (WithheldError, ApiError, OSError) as error:
                answers[claim.uid] = pb.Prepared(error=f"gpubus: {error}")
        return pb.PrepareResponse(claims=answers)

    async def _prepare_claim(self, wanted: pb.Claim) -> list[pb.PreparedDevice]:
        path = f"{API}/namespaces/{wanted.namespace}/resourceclaims/{wanted.name}"
        claim = await self.kube.get(path, ResourceClaim)
        prepared = our_part(claim, self.node)
        if claim.metadata.uid != wanted.uid or not prepared.devices:
            raise WithheldError(f"claim {wanted.name} has no devices on this node")
        self._claims.save(self._claims.by_uid | {wanted.uid: prepared})
        self.invalidate()
        await self.refresh()
        if problem := self.problem or self._withheld.get(wanted.uid):
            raise WithheldError(problem)
        await self.runtime_has_read(cdi_name(wanted.uid, request) for request in prepared.devices)
        return [
            pb.PreparedDevice(
                request_names=[request],
                pool_name=self.node,
                device_name=name,
                # One CDI device has all of a request's cards.
                cdi_device_ids=[] if position else [qualified(cdi_name(wanted.uid, request))],
            )
            for request, names in prepared.devices.items()
            for position, name in enumerate(names)
        ]

    async def _unprepare(self, request: pb.ClaimList, _: Context) -> pb.UnprepareResponse:
        gone = {claim.uid for claim in request.claims}
        self._claims.save({uid: c for uid, c in self._claims.by_uid.items() if uid not in gone})
        self.invalidate()
        await self.refresh()
        return pb.UnprepareResponse(claims={uid: pb.Unprepared() for uid in gone})
