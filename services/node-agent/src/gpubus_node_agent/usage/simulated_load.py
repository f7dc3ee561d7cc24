"""Made-up use for a simulated node's pods. Each keeps its habits, and its load rises and falls."""

import math
import zlib
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from gpubus.cards import Card
from gpubus.model.devices import ALL_CORES
from gpubus.protocol.inventory import Inventory
from gpubus.protocol.usage import ContainerUse, GpuUse, NodeUsage, PodUse
from gpubus_node_agent.usage.attribution import total

_WAVE_SECONDS = 300
_IDLE_PODS = 0.2  # hold memory, and compute nothing


def simulate(
    inventory: Inventory, cards: Mapping[str, Card], booked: Iterable[PodUse], now: float
) -> NodeUsage:
    """It leaves out what real hardware would not tell."""
    pods = [_with_load(pod, cards.get(pod.card), now) for pod in booked]
    by_gpu: dict[str, list[PodUse]] = {gpu.uuid: [] for gpu in inventory.gpus}
    for pod in pods:
        if card := cards.get(pod.card):
            by_gpu[card.gpu.uuid].append(pod)
    gpus = []
    for gpu in inventory.gpus:
        if gpu.vendor == "nvidia":
            here = by_gpu[gpu.uuid]
            cores = total([pod.used_cores for pod in here]) if gpu.mig is None else None
            used_mib = total([pod.used_mib for pod in here])
            used_cores = cores and min(cores, ALL_CORES)
            gpus.append(GpuUse(uuid=gpu.uuid, used_mib=used_mib, used_cores=used_cores))
    return NodeUsage(
        node=inventory.node, simulated=True, knows_pods=True, gpus=tuple(gpus), pods=tuple(pods)
    )


def _with_load(pod: PodUse, card: Card | None, now: float) -> PodUse:
    if card is None or card.gpu.vendor != "nvidia":
        return pod
    habits = zlib.crc32(f"{pod.namespace}/{pod.name}".encode()).to_bytes(4)
    memory, effort, phase, idleness = (byte / 256 for byte in habits)
    wave = math.sin(math.tau * (now / _WAVE_SECONDS + phase))
    load = 0 if idleness < _IDLE_PODS else (0.3 + 0.7 * effort) * (0.85 + 0.15 * wave)
    cores = load * pod.booked_gpus * ALL_CORES / max(1, len(pod.containers))

    def loaded(one: ContainerUse) -> ContainerUse:
        used_mib = int(one.booked_mib * (0.25 + 0.7 * memory))
        return replace(one, used_mib=used_mib, used_cores=None if card.mig else round(cores, 1))

    containers = tuple(map(loaded, pod.containers))
    return replace(
        pod,
        containers=containers,
        used_mib=total([one.used_mib for one in containers]),
        used_cores=None if card.mig else total([one.used_cores for one in containers]),
    )
