"""The allocator's settings."""

from pathlib import Path
from typing import Annotated

from gpubus.base.errors import UserError
from gpubus.base.settings import AscendChips, BusSettings, Port, Settings, about
from gpubus.http.probes import MonitoringSettings
from gpubus.model.ascend import load_chips
from gpubus.pods.preferences import Policy
from gpubus.pods.resource_names import ResourceNames, ResourceSettings
from gpubus_allocator.faults.repair_settings import RepairSettings
from gpubus_allocator.placement.place import Policies
from gpubus_allocator.placement.topology import WELL_KNOWN_LABELS


class PlacementSettings(Settings, frozen=True, kw_only=True):
    """What `gpubus plan` and the allocator must agree on."""

    node_policy: Annotated[Policy, about("How to pick a node for pods that do not say.")] = (
        "binpack"
    )
    card_policy: Annotated[Policy, about("How to pick cards for pods that do not say.")] = "binpack"
    preemption: Annotated[bool, about("Evict pods of lower priority to make room.")] = True
    topology_labels: Annotated[
        tuple[str, ...],
        about("A node label whose value a gang's nodes should share, besides the well-known ones."),
    ] = ()
    resources: ResourceSettings = ResourceSettings()
    ascend_chips: AscendChips = None

    @property
    def policies(self) -> Policies:
        labels = (*self.topology_labels, *WELL_KNOWN_LABELS)
        return Policies(self.node_policy, self.card_policy, self.preemption, labels)

    def names(self) -> ResourceNames:
        return ResourceNames(self.resources, load_chips(self.ascend_chips))


class AllocatorSettings(Settings, frozen=True, kw_only=True):
    bus: BusSettings = BusSettings()
    kubeconfig: Annotated[
        Path | None,
        about("The cluster to serve. In a pod, its own; otherwise pods come from the bus."),
    ] = None
    placement: PlacementSettings = PlacementSettings()
    starvation_seconds: Annotated[
        float, about("How long a pod waits before cards are reserved for it.", ge=0)
    ] = 30.0
    monitoring: MonitoringSettings = MonitoringSettings()
    webhook_port: Annotated[Port | None, about("Serve the admission webhook on this port.")] = None
    extender_port: Annotated[
        Port | None, about("Serve kube-scheduler's extender calls on this port.")
    ] = None
    tls_cert: Annotated[Path | None, about("Our certificate chain, as PEM; reread on change.")] = (
        None
    )
    tls_key: Annotated[Path | None, about("The key of --tls-cert.")] = None
    client_ca: Annotated[
        Path | None, about("Serve the extender over TLS, only to certificates from this authority.")
    ] = None
    advertise_address: Annotated[
        str | None, about("Where a standby reaches our extender port. By default --listen-address.")
    ] = None
    lease_namespace: Annotated[
        str | None, about("Where the Lease and the stand-ins are. In a pod its own, else default.")
    ] = None
    evict_running: Annotated[
        bool, about("Evict controllers' running pods from any failed card, not only a lost one.")
    ] = False
    eviction_breaker_percent: Annotated[
        float,
        about(
            "Evict nothing while more GPUs than this have failed, on several nodes.", ge=0, le=100
        ),
    ] = 25.0
    repair: RepairSettings = RepairSettings()

    def __post_init__(self) -> None:
        if (self.webhook_port or self.client_ca) and not (self.tls_cert and self.tls_key):
            raise UserError("--webhook-port and --client-ca need --tls-cert and --tls-key")
        loopback = self.monitoring.listen_address in ("127.0.0.1", "::1", "localhost")
        if self.extender_port and not (loopback or self.client_ca):
            raise UserError("--extender-port binds pods, so off loopback it needs --client-ca")
