"""The allocator's Prometheus metrics. Series grow with cards and running pods, and nothing else."""

import time
from collections import Counter as Tally
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime

from prometheus_client import Counter, Gauge, Histogram
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from gpubus.base.quantities import MIB
from gpubus.kube.objects import Pod
from gpubus.model.mig_places import one_layout
from gpubus_allocator.ledger.booked_cards import booked_cards
from gpubus_allocator.ledger.ledger import Ledger

_FAST = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.05, 0.25)

DECISION_SECONDS = Histogram("gpubus_decision_seconds", "Time to decide on a pod.", buckets=_FAST)
ADMISSION_SECONDS = Histogram("gpubus_admission_seconds", "Time to admit a pod.", buckets=_FAST)
WAIT_SECONDS = Histogram(
    "gpubus_pod_wait_seconds",
    "From a pod's creation, which Kubernetes gives in whole seconds, to its assignment.",
    buckets=(1, 2, 5, 15, 60, 300, 1800, 7200),
)
WRITE_FAILURES = Counter("gpubus_write_failures", "Assignments that failed.", ["outcome"])
BAD_REQUESTS = Counter("gpubus_bad_requests", "Unreadable webhook and extender requests.")
EVICTIONS = Counter("gpubus_evictions", "Pods evicted from failed devices.")
PREEMPTIONS = Counter("gpubus_preemptions", "Pods evicted for the sake of others.", ["reason"])
BREAKER_OPEN = Gauge("gpubus_eviction_breaker_open", "1 while too many GPUs are down to evict.")


def observe_placement(pod: Pod) -> None:
    if created := pod.metadata.creation_timestamp:
        WAIT_SECONDS.observe(time.time() - datetime.fromisoformat(created).timestamp())


class LedgerMetrics(Collector):
    """Only the leader reports the ledger, so that sums over replicas are right."""

    def __init__(
        self, ledger: Ledger, reasons: Callable[[], Iterable[str]], leading: Callable[[], bool]
    ) -> None:
        self._ledger = ledger
        self._reasons = reasons
        self._leading = leading

    def collect(self) -> Iterator[GaugeMetricFamily]:
        leading = self._leading()
        yield GaugeMetricFamily("gpubus_allocator_leading", "1 on the one that decides.", leading)
        if not leading:
            return
        yield from self._cards()
        waiting = GaugeMetricFamily("gpubus_waiting_pods", "Pods that wait.", labels=["reason"])
        for reason, count in Tally(self._reasons()).items():
            waiting.add_metric([reason], count)
        yield waiting

    def _cards(self) -> Iterator[GaugeMetricFamily]:
        families = [
            GaugeMetricFamily(f"gpubus_card_{name}", text, labels=["node", "uuid", "model"])
            for name, text in (
                ("memory_bytes", "The memory that can be booked on a GPU."),
                ("booked_memory_bytes", "The memory that is booked on a GPU."),
                ("cores_percent", "The share of a GPU's cores that can be booked."),
                ("booked_cores_percent", "The share of a GPU's cores that is booked."),
            )
        ]
        by_pod = GaugeMetricFamily(
            "gpubus_pod_card_memory_bytes",
            "The memory that a pod has booked on a GPU.",
            labels=["pod_namespace", "pod_name", "node", "uuid"],
        )
        for node in list(self._ledger.nodes.values()):
            by_gpu: dict[str, list[int]] = {}
            models = {}
            cards = node.cards
            if node.has_places:
                taken = {uuid for one in list(node.bookings.values()) for uuid in one.uses}
                shown = one_layout((card.uuid for card in cards), taken)
                cards = [card for card in cards if card.uuid in shown]
            for card in cards:
                sums = by_gpu.setdefault(card.gpu.uuid, [0, 0, 0, 0])
                sums[0] += card.total_mib * MIB
                sums[2] += card.cores
                models[card.gpu.uuid] = card.gpu.model
            booked_here: Tally[tuple[str, str]] = Tally()
            for gpu, booked in booked_cards(node, list(node.bookings.values())):
                booked_here[booked.pod, gpu] += booked.memory_mib * MIB
                if gpu in by_gpu:
                    by_gpu[gpu][1] += booked.memory_mib * MIB
                    by_gpu[gpu][3] += booked.cores
            for gpu, sums in by_gpu.items():
                for family, value in zip(families, sums, strict=True):
                    family.add_metric([node.name, gpu, models[gpu]], value)
            for (pod, gpu), memory_bytes in booked_here.items():
                by_pod.add_metric([*pod.split("/"), node.name, gpu], memory_bytes)
        yield from (*families, by_pod)
