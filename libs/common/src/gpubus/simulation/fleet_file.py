"""A fleet file, turned into the inventories that its nodes' agents would report."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Literal
from uuid import NAMESPACE_DNS, uuid5

from msgspec import Meta, Struct

from gpubus.base.errors import UserError, suggest
from gpubus.base.quantities import device_memory_mib, resource_amount
from gpubus.base.yaml_files import read_one
from gpubus.model.ascend import Chip
from gpubus.model.devices import DEFAULT_REPLICAS, Gpu, MigInstance, card_replicas, mig_devices
from gpubus.nvidia_config import MAX_REPLICAS, NvidiaConfig
from gpubus.protocol.inventory import Delivery, Enforcement, Inventory, Machine, NvidiaPlugin, Taint
from gpubus.simulation.mig_tables import MOST_PLACES, on_demand

MAX_GPUS_PER_NODE = 64
# At all of these together, a fleet takes about 2 GB.
FLEET_LIMITS = {
    "nodes": 100_000,
    "logical devices": 5_000_000,
    "cards and MIG instances": 500_000,
    "labels and taints": 5_000_000,
}

_NODE_NAME = re.compile(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?")
_PCI = re.compile(r"(?:(?:0000)?([0-9a-f]{4}):)?([0-9a-f]{2}:[0-9a-f]{2})(?:\.[0-7])?")
_CHIPS_PER_HCCS_RING = 4

_Uuid = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9][A-Za-z0-9._-]*\Z", max_length=96)]
_Id = Annotated[int, Meta(ge=0, lt=0xFFFFFFFF)]
_Replicas = Annotated[int, Meta(ge=1, le=MAX_REPLICAS)]
_Scaling = Annotated[float, Meta(gt=0, le=100)]


class _Mig(Struct, kw_only=True, forbid_unknown_fields=True):
    uuid: _Uuid | None = None
    profile: str
    gi: _Id
    ci: _Id = 0
    memory: str
    replicas: _Replicas | None = None


class _Device(Struct, kw_only=True, forbid_unknown_fields=True):
    model: str
    memory: str | None = None
    count: Annotated[int, Meta(ge=1, le=MAX_GPUS_PER_NODE)] = 1
    replicas: _Replicas | None = None
    uuid: _Uuid | None = None
    pci: str | None = None
    numa: _Id | None = None
    nvlink: str | None = None  # cards that give the same name are linked
    mig: list[_Mig] | Literal["on-demand"] | None = None

    @property
    def instances(self) -> list[_Mig]:
        return self.mig if isinstance(self.mig, list) else []


class _Node(Struct, kw_only=True, forbid_unknown_fields=True):
    name: str
    count: Annotated[int, Meta(ge=1, le=100_000)] | None = None
    cpu: str | None = None
    memory: str | None = None
    labels: dict[str, str] = {}
    taints: tuple[Taint, ...] = ()
    memory_scaling: _Scaling = 1.0
    core_scaling: _Scaling = 1.0
    enforcement: Enforcement | None = None
    nvidia_plugin: NvidiaConfig | None = None
    devices: list[_Device]

    @property
    def plugin(self) -> NvidiaPlugin:
        return (self.nvidia_plugin or NvidiaConfig()).on_node(self.labels)


class _Fleet(Struct, forbid_unknown_fields=True):
    nodes: list[_Node]


def load_fleet(path: Path, chips: Mapping[str, Chip]) -> list[Inventory]:
    nodes = read_one(path, _Fleet).nodes
    inventories = []
    try:
        _check_size(nodes, chips)
        for node in nodes:
            names = [f"{node.name}-{n}" for n in range(node.count)] if node.count else [node.name]
            inventories += [_inventory(name, node, chips) for name in names]
        gpus = [gpu for inventory in inventories for gpu in inventory.gpus]
        _check_unique("node name", (inventory.node for inventory in inventories))
        instances = [mig.uuid for gpu in gpus for mig in gpu.mig or ()]
        _check_unique("UUID", [gpu.uuid for gpu in gpus] + instances)
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    return inventories


def _check_size(nodes: list[_Node], chips: Mapping[str, Chip]) -> None:
    """Counts multiply, so a short file can describe more than fits in memory."""
    totals: Counter[str] = Counter()
    for node in nodes:
        if sum(device.count for device in node.devices) > MAX_GPUS_PER_NODE:
            raise UserError(f"node {node.name}: over the limit of {MAX_GPUS_PER_NODE} GPUs")
        copies = node.count or 1
        totals["nodes"] += copies
        totals["labels and taints"] += copies * (len(node.labels) + len(node.taints))
        most_replicas = max(node.plugin.replicas.values(), default=0)
        for device in node.devices:
            cards, instances = copies * device.count, device.instances
            usual = chips[device.model].slots if device.model in chips else DEFAULT_REPLICAS
            of_instances = sum(mig.replicas or device.replicas or 1 for mig in instances)
            totals["logical devices"] += cards * max(
                of_instances or device.replicas or usual, most_replicas * (len(instances) or 1)
            )
            places = MOST_PLACES * (device.mig == "on-demand")
            totals["cards and MIG instances"] += cards * (1 + len(instances) + places)
    for what, limit in FLEET_LIMITS.items():
        if totals[what] > limit:
            raise UserError(f"{totals[what]} {what}; the limit is {limit}")


def _check_unique(what: str, values: Iterable[object]) -> None:
    for value, times in Counter(values).items():
        if times > 1:
            raise UserError(f"the {what} {value} is used {times} times; each must be unique")


def _inventory(name: str, node: _Node, chips: Mapping[str, Chip]) -> Inventory:
    if not _NODE_NAME.fullmatch(name):
        raise UserError(f"node name {name!r}: use lower-case letters, digits, '-' and '.'")
    try:
        return Inventory(
            node=name,
            gpus=_gpus(name, node, chips),
            simulated=True,
            memory_scaling=node.memory_scaling,
            core_scaling=node.core_scaling,
            delivery=Delivery(enforcement=node.enforcement),
            nvidia_plugin=node.plugin,
            machine=Machine(
                cpu_millicores=resource_amount("cpu", node.cpu) if node.cpu else None,
                memory_bytes=resource_amount("memory", node.memory) if node.memory else None,
                labels=node.labels,
                taints=node.taints,
            ),
        )
    except UserError as error:
        raise UserError(f"node {name}: {error}") from error


def _gpus(name: str, node: _Node, chips: Mapping[str, Chip]) -> tuple[Gpu, ...]:
    entries = [device for device in node.devices for _ in range(device.count)]
    given = {_pci(device.pci) for device in entries if device.pci}
    spare = (pci for bus in range(0x10, 0x100) if (pci := f"0000:{bus:02x}:00") not in given)
    addresses = [_pci(device.pci) if device.pci else next(spare) for device in entries]
    _check_unique("PCI address", addresses)
    uuids = [
        device.uuid or _uuid("NPU" if device.model in chips else "GPU", f"{name}/{pci}")
        for device, pci in zip(entries, addresses, strict=True)
    ]
    gpus, plugin = [], node.plugin
    for device, pci, uuid in zip(entries, addresses, uuids, strict=True):
        if chip := chips.get(device.model):
            same = [u for u, d in zip(uuids, entries, strict=True) if d.model == device.model]
            gpus.append(_ascend_chip(device, chip, uuid, pci, same))
        else:
            linked = (u for u, d in zip(uuids, entries, strict=True) if d.nvlink == device.nvlink)
            peers = tuple(u for u in linked if u != uuid) if device.nvlink else ()
            gpus.append(_nvidia_card(device, uuid, pci, peers, chips, plugin))
    return tuple(gpus)


def _ascend_chip(device: _Device, chip: Chip, uuid: str, pci: str, same_model: list[str]) -> Gpu:
    if device.mig or device.nvlink:
        raise UserError(f"{chip.model} has neither MIG nor NVLink")
    if (
        device.memory
        and not chip.memory_mib <= device_memory_mib(device.memory) <= chip.capacity_mib
    ):
        raise UserError(f"{chip.model} has {chip.memory_mib} MiB, not {device.memory}")
    position = same_model.index(uuid)
    first = position - position % _CHIPS_PER_HCCS_RING
    in_ring = "910" in chip.model and not chip.paired
    ring = same_model[first : first + _CHIPS_PER_HCCS_RING] if in_ring else []
    return Gpu(
        uuid=uuid,
        vendor="ascend",
        model=chip.model,
        memory_mib=chip.memory_mib,
        pci=pci,
        numa=device.numa,
        peers=tuple(peer for peer in ring if peer != uuid),
        pair=_uuid("pair", same_model[position - position % 2]) if chip.paired else None,
        devices=card_replicas(uuid, device.replicas or chip.slots),
    )


def _nvidia_card(
    device: _Device,
    uuid: str,
    pci: str,
    peers: tuple[str, ...],
    chips: Mapping[str, Chip],
    plugin: NvidiaPlugin,
) -> Gpu:
    if device.model.lower().startswith("ascend"):
        raise UserError(f"no Ascend chip is named {device.model}{suggest(device.model, chips)}")
    if not device.memory or not (memory_mib := device_memory_mib(device.memory)):
        raise UserError(f"{device.model} needs its memory, in MiB or like 24Gi")
    instances = {
        MigInstance(
            mig.uuid or _uuid("MIG", f"{uuid}/{mig.gi}/{mig.ci}"),
            mig.profile,
            mig.gi,
            mig.ci,
            device_memory_mib(mig.memory),
        ): mig.replicas or device.replicas or 1
        for mig in device.instances
    }
    _check_unique("(gi, ci)", ((mig.gi, mig.ci) for mig in device.instances))
    if device.mig == "on-demand" and device.replicas not in (None, 1):
        raise UserError("an instance that is made on demand is not shared; leave out replicas")
    gpu = Gpu(
        uuid=uuid,
        model=device.model,
        memory_mib=memory_mib,
        pci=pci,
        numa=device.numa,
        peers=peers,
        mig=tuple(instances) or None,
        devices=tuple(
            part
            for mig, n in instances.items()
            for part in mig_devices(mig, plugin.replicas_of(mig) or n)
        )
        or card_replicas(uuid, plugin.replicas_of(None) or device.replicas or DEFAULT_REPLICAS),
    )
    return on_demand(gpu) if device.mig == "on-demand" else gpu


def _pci(text: str) -> str:
    match = _PCI.fullmatch(text.lower())
    if match is None:
        raise UserError(f"{text!r} is not a PCI address like 0000:4e:00")
    return f"{match[1] or '0000'}:{match[2]}"


def _uuid(prefix: str, seed: str) -> str:
    return f"{prefix}-{uuid5(NAMESPACE_DNS, seed)}"
