"""The node agent's settings."""

import os
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from gpubus.base.errors import UserError
from gpubus.base.settings import AscendChips, BusSettings, Settings, about
from gpubus.base.yaml_files import read_one
from gpubus.http.probes import MonitoringSettings
from gpubus.model.devices import DEFAULT_REPLICAS, Gpu, card_replicas, mig_devices
from gpubus.nvidia_config import MAX_REPLICAS
from gpubus.protocol.inventory import NvidiaPlugin
from gpubus_node_agent.delivery import DeliverySettings
from gpubus_node_agent.repair.settings import RepairSettings
from gpubus_node_agent.usage_settings import UsageSettings

_UUID_OR_PCI = r"(?i)\A(GPU-[\w-]+|([0-9a-f]{4}){1,2}:[0-9a-f]{2}:[0-9a-f]{2}(\.0)?)\Z"

_Replicas = Annotated[int, about("Pods that may share one card.", ge=1, le=MAX_REPLICAS)]
_MigReplicas = Annotated[int, about("Pods that may share one MIG instance.", ge=1, le=MAX_REPLICAS)]
_MemoryScaling = Annotated[float, about("Offer this many times a card's memory.", gt=0, le=100)]
_CoreScaling = Annotated[float, about("Offer this many times a card's cores.", gt=0, le=100)]
_MigMode = Annotated[
    Literal["static", "on-demand"], about("on-demand: make MIG instances as pods ask for them.")
]
_MigCards = Annotated[
    tuple[Annotated[str, Meta(pattern=_UUID_OR_PCI)], ...],
    about("A UUID or PCI address of a card to make them on. Default: all that have MIG."),
]


class _Override(Struct, kw_only=True, forbid_unknown_fields=True):
    name: Annotated[str, Meta(pattern=r"\A[A-Za-z0-9.*?!\[\]-]+\Z")]  # or a pattern like gpu-*
    replicas: _Replicas | None = None
    mig_replicas: _MigReplicas | None = None
    memory_scaling: _MemoryScaling | None = None
    core_scaling: _CoreScaling | None = None
    mig: _MigMode | None = None
    mig_cards: _MigCards | None = None


class _Overrides(Struct, forbid_unknown_fields=True):
    nodes: tuple[_Override, ...] = ()


class Sharing(Settings, frozen=True, kw_only=True):
    replicas: _Replicas = DEFAULT_REPLICAS
    mig_replicas: _MigReplicas = 1
    memory_scaling: _MemoryScaling = 1.0
    core_scaling: _CoreScaling = 1.0
    mig: _MigMode = "static"
    mig_cards: _MigCards = ()
    node_overrides: Annotated[
        Path | None, about("A file that sets the six above for chosen nodes.")
    ] = None

    def on_node(self, node: str) -> "Sharing":
        """Every entry that matches applies, the later over the earlier."""
        sharing = self
        for entry in read_one(self.node_overrides, _Overrides).nodes if self.node_overrides else ():
            if fnmatchcase(node, entry.name.lower()):
                given = {k: v for k, v in asdict(entry).items() if k != "name" and v is not None}
                sharing = replace(sharing, **given)
        return sharing

    def is_on_demand(self, gpu: Gpu) -> bool:
        names = {name.lower().removesuffix(".0") for name in self.mig_cards}
        given = not names or not names.isdisjoint((gpu.uuid.lower(), gpu.pci, f"0000{gpu.pci}"))
        return self.mig == "on-demand" and given

    def with_devices(self, gpu: Gpu, plugin: NvidiaPlugin) -> Gpu:
        if gpu.devices:
            return gpu
        if gpu.mig is None:
            return replace(
                gpu, devices=card_replicas(gpu.uuid, plugin.replicas_of(None) or self.replicas)
            )
        parts = (
            device
            for part in gpu.mig
            for device in mig_devices(part, plugin.replicas_of(part) or self.mig_replicas)
        )
        return replace(gpu, devices=tuple(parts))


class HardwareSettings(Settings, frozen=True, kw_only=True):
    driver_root: Annotated[
        Path | None,
        about("Where the driver's files are. Default: /run/nvidia/driver, else /host, else /."),
    ] = None
    kernel_log: Annotated[Path, about("The kernel log, in kmsg format.")] = Path("/dev/kmsg")
    boot_id_file: Annotated[Path, about("Changes with every boot.")] = Path(
        "/proc/sys/kernel/random/boot_id"
    )
    mig_capabilities: Annotated[Path, about("Where the driver lists MIG's device nodes.")] = Path(
        "/proc/driver/nvidia/capabilities"
    )
    pci_devices: Annotated[Path, about("Where the kernel lists PCI devices.")] = Path(
        "/sys/bus/pci/devices"
    )
    poll_seconds: Annotated[float, about("Time between polls of each card.", gt=0, le=3600)] = 10
    hang_seconds: Annotated[float, about("A driver call that takes longer hangs.", gt=0)] = 20


class AgentSettings(Settings, frozen=True, kw_only=True):
    node: Annotated[str | None, about("The node's name. Default: the host's.")] = None
    fleet: Annotated[Path | None, about("Simulate this file's nodes, or just --node.")] = None
    state_dir: Annotated[
        Path | None,
        about(
            "Where the journal is kept. Default: /var/lib/gpubus for root; none for a simulation."
        ),
    ] = None
    heartbeat_seconds: Annotated[float, about("Time between heartbeats.", gt=0, le=3600)] = 5
    ascend_chips: AscendChips = None
    bus: BusSettings = BusSettings()
    monitoring: MonitoringSettings = MonitoringSettings()
    sharing: Sharing = Sharing()
    hardware: HardwareSettings = HardwareSettings()
    repair: RepairSettings = RepairSettings()
    delivering: DeliverySettings = DeliverySettings()
    usage: UsageSettings = UsageSettings()

    def __post_init__(self) -> None:
        if self.fleet and self.sharing != Sharing():
            raise UserError(
                "with --fleet, the file sets replicas and scaling; leave out --replicas, "
                "--mig-replicas, --memory-scaling, --core-scaling, --mig, --mig-cards and "
                "--node-overrides"
            )

    @property
    def state_folder(self) -> Path | None:
        if self.state_dir or self.fleet:
            return self.state_dir
        if os.geteuid() == 0:
            return Path("/var/lib/gpubus")
        return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "gpubus"
