"""The series that HAMi's dashboards read, of its monitor and its scheduler alike."""

from collections import Counter
from collections.abc import Iterator

from gpubus.base.quantities import MIB
from gpubus.cards import read_cards
from gpubus.model.devices import ALL_CORES
from gpubus.protocol.inventory import Inventory
from gpubus.protocol.usage import NodeUsage
from gpubus_node_agent.usage_settings import HamiNames

Series = tuple[str, dict[str, str], float | None]  # name, labels and value

_LEGACY_NAMES = {
    "hami_vgpu_memory_used_bytes": "vGPU_device_memory_usage_in_bytes",
    "hami_vgpu_memory_limit_bytes": "vGPU_device_memory_limit_in_bytes",
    "hami_container_device_memory_bytes": "Device_memory_desc_of_container",
    "hami_container_device_utilization_ratio": "Device_utilization_desc_of_container",
    "hami_host_gpu_memory_used_bytes": "HostGPUMemoryUsage",
    "hami_host_gpu_utilization_ratio": "HostCoreUtilization",
    "hami_gpu_memory_limit_bytes": "GPUDeviceMemoryLimit",
    "hami_gpu_core_limit_ratio": "GPUDeviceCoreLimit",
    "hami_gpu_memory_allocated_bytes": "GPUDeviceMemoryAllocated",
    "hami_gpu_core_allocated_ratio": "GPUDeviceCoreAllocated",
    "hami_gpu_shared_count": "GPUDeviceSharedNum",
    "hami_node_gpu_memory_allocated_ratio": "nodeGPUMemoryPercentage",
}
_LEGACY_LABELS = {
    "namespace": "podnamespace",
    "pod": "podname",
    "container": "ctrname",
    "vdevice_index": "vdeviceid",
    "node": "nodeid",
    "device_uuid": "deviceuuid",
    "device_index": "deviceidx",
    "device_type": "devicetype",
    "device_cores": "devicecores",
}


def hami_series(usage: NodeUsage, inventory: Inventory, names: HamiNames) -> Iterator[Series]:
    for name, labels, value in _current(usage, inventory) if names != "none" else ():
        if names != "legacy":
            yield name, labels, value
        if names != "current":
            yield _LEGACY_NAMES[name], {_LEGACY_LABELS[k]: v for k, v in labels.items()}, value


def _current(usage: NodeUsage, inventory: Inventory) -> Iterator[Series]:
    """HAMi's ratios run to 100, but for the one of allocated memory, which runs to 1."""
    cards = read_cards(inventory)
    booked_mib: Counter[str] = Counter()
    booked_cores: dict[str, float] = {}
    sharers: Counter[str] = Counter()
    devices_seen: Counter[tuple[str, str, str]] = Counter()
    on_cards = [(cards[pod.card], pod) for pod in usage.pods if pod.card in cards]
    # A container numbers its cards by PCI address.
    for card, pod in sorted(on_cards, key=lambda pair: (pair[0].gpu.pci, pair[0].uuid)):
        uuid = card.gpu.uuid
        booked_mib[uuid] += pod.booked_mib
        cores = pod.booked_gpus * ALL_CORES if card.mig else pod.booked_cores
        booked_cores[uuid] = booked_cores.get(uuid, 0) + cores
        sharers[uuid] += max(1, len(pod.containers))
        for one in pod.containers:
            labels = {"namespace": pod.namespace, "pod": pod.name, "container": one.name}
            index = devices_seen[key := (pod.namespace, pod.name, one.name)]
            devices_seen[key] += 1
            labels |= {"vdevice_index": str(index), "device_uuid": uuid}
            used_bytes = one.used_mib and one.used_mib * MIB
            yield "hami_vgpu_memory_used_bytes", labels, used_bytes
            yield "hami_container_device_memory_bytes", labels, used_bytes
            yield "hami_vgpu_memory_limit_bytes", labels, one.booked_mib * MIB or None
            yield "hami_container_device_utilization_ratio", labels, one.used_cores
    measured = {gpu.uuid: gpu for gpu in usage.gpus}
    for gpu in inventory.gpus:
        uuid, whole = gpu.uuid, cards.get(gpu.uuid)
        # An index shifts when a card drops out, so the slot's name stands in for it.
        labels = {"node": usage.node, "device_uuid": uuid, "device_index": gpu.slot}
        labels["device_type"] = gpu.model
        if use := measured.get(uuid):
            yield "hami_host_gpu_memory_used_bytes", labels, use.used_mib and use.used_mib * MIB
            yield "hami_host_gpu_utilization_ratio", labels, use.used_cores
        limit_mib = whole.memory_mib if whole else gpu.memory_mib
        limit_cores = whole.cores if whole else ALL_CORES
        yield "hami_gpu_core_limit_ratio", labels, limit_cores
        if limit_mib:
            yield "hami_gpu_memory_limit_bytes", labels, limit_mib * MIB
        if usage.knows_pods:
            with_cores = labels | {"device_cores": str(limit_cores)}
            yield "hami_gpu_memory_allocated_bytes", with_cores, booked_mib[uuid] * MIB
            yield "hami_gpu_core_allocated_ratio", labels, booked_cores.get(uuid, 0)
            yield "hami_gpu_shared_count", labels, sharers[uuid]
            ratio = booked_mib[uuid] / limit_mib if limit_mib else None
            yield "hami_node_gpu_memory_allocated_ratio", labels, ratio
