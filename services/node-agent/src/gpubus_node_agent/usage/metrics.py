"""Measured use as Prometheus metrics. What is not measured has no series."""

import time
from collections.abc import Iterator, Mapping

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from gpubus.base.quantities import MIB
from gpubus.protocol.usage import NodeUsage
from gpubus_node_agent.node import Node
from gpubus_node_agent.usage.attribution import total
from gpubus_node_agent.usage.hami_metrics import Series, hami_series
from gpubus_node_agent.usage.history import History
from gpubus_node_agent.usage_settings import HamiNames

_HELP = {
    "gpubus_gpu_used_memory_bytes": "The memory in use on a GPU.",
    "gpubus_gpu_used_cores_percent": "The part of the time that a GPU computes.",
    "gpubus_container_booked_memory_bytes": "The memory that a container has booked on a card.",
    "gpubus_container_booked_cores_percent": "The cores that a container has booked on a card.",
    "gpubus_container_used_memory_bytes": "The memory that a container's processes hold on a card.",
    "gpubus_container_used_cores_percent": "The part of a GPU that a container's processes use.",
    "gpubus_container_throttle": "1 for what a container's HAMi-core has been told.",
    "gpubus_pod_booked_gpus": "The larger of a pod's parts of a GPU's memory and cores.",
    "gpubus_pod_idle_gpus": "The part of that which does not compute.",
    "gpubus_unassigned_processes": "Processes on a card that they were not given.",
    "gpubus_unassigned_used_memory_bytes": "The memory that those processes hold.",
    "gpubus_usage_problems": "Causes why use is not measured or steered; `gpubus top` names them.",
    "gpubus_booked_gpu_seconds_total": "GPU time booked, by whether its use could be measured.",
    "gpubus_used_gpu_seconds_total": "GPU time spent computing.",
}


class UsageMetrics(Collector):
    def __init__(self, histories: Mapping[Node, History], hami_names: HamiNames) -> None:
        self._histories = histories
        self._hami_names = hami_names

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for node, history in self._histories.items():
            mark = {"simulated": "true"} if node.inventory.simulated else {}
            for name, labels, value in self._series(node, history):
                if value is not None:
                    family = families.get(name) or families.setdefault(name, _family(name))
                    family.add_sample(name, labels | mark, value)
        yield from families.values()

    def _series(self, node: Node, history: History) -> Iterator[Series]:
        for namespace, count in history.by_namespace.items():
            labels = {"node": node.name, "pod_namespace": namespace}
            booked = {"true": count.booked_measured, "false": count.booked_unmeasured}
            for measured, seconds in booked.items():
                yield "gpubus_booked_gpu_seconds_total", labels | {"measured": measured}, seconds
            yield "gpubus_used_gpu_seconds_total", labels, count.used
        if usage := history.report(time.monotonic()):
            yield from _own_series(usage)
            yield from hami_series(usage, node.inventory, self._hami_names)


def _family(name: str) -> Metric:
    kind = "counter" if name.endswith("_total") else "gauge"
    return Metric(name.removesuffix("_total"), _HELP.get(name, "As HAMi names it."), kind)


def _own_series(usage: NodeUsage) -> Iterator[Series]:
    node = {"node": usage.node}
    yield "gpubus_usage_problems", node, len(usage.problems)
    for gpu in usage.gpus:
        labels = node | {"uuid": gpu.uuid}
        yield "gpubus_gpu_used_memory_bytes", labels, gpu.used_mib and gpu.used_mib * MIB
        yield "gpubus_gpu_used_cores_percent", labels, gpu.used_cores
    for pod in usage.pods:
        of_pod = node | {"uuid": pod.card, "pod_namespace": pod.namespace, "pod_name": pod.name}
        yield "gpubus_pod_booked_gpus", of_pod, pod.booked_gpus
        yield "gpubus_pod_idle_gpus", of_pod, pod.idle_gpus
        for one in pod.containers:
            labels = of_pod | {"container_name": one.name}
            yield "gpubus_container_booked_memory_bytes", labels, one.booked_mib * MIB
            yield "gpubus_container_booked_cores_percent", labels, one.booked_cores
            yield "gpubus_container_used_memory_bytes", labels, one.used_mib and one.used_mib * MIB
            yield "gpubus_container_used_cores_percent", labels, one.used_cores
            if one.throttle:
                yield "gpubus_container_throttle", labels | {"throttle": one.throttle}, 1
    for card in {process.card for process in usage.unassigned}:
        sizes_mib = [process.used_mib for process in usage.unassigned if process.card == card]
        labels, used_mib = node | {"uuid": card}, total(sizes_mib)
        yield "gpubus_unassigned_processes", labels, len(sizes_mib)
        yield "gpubus_unassigned_used_memory_bytes", labels, used_mib and used_mib * MIB
