"""Health's Prometheus metrics. Series grow with the number of cards, and nothing else."""

import time
from collections import Counter as Tally
from collections.abc import Iterable, Iterator
from typing import get_args

from prometheus_client import Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gpubus.protocol.health import Judgement, State
from gpubus.xids import CATALOG
from gpubus_health.fleet_health import FleetHealth

_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2, 10, 60)

JUDGEMENT_SECONDS = Histogram(
    "gpubus_judgement_seconds",
    "From hearing the first event of a batch until all its verdicts are stored.",
    buckets=_BUCKETS,
)
EVENT_LAG_SECONDS = Histogram(
    "gpubus_event_lag_seconds",
    "From an event, by its node's clock, until its verdicts are stored.",
    buckets=_BUCKETS,
)
LATE_WRITES = Counter("gpubus_health_late_writes", "Messages heard from a deposed leader.")


class HealthMetrics(Collector):
    """Only the leader reports cards, so that sums over replicas are right."""

    def __init__(self) -> None:
        self.fleet: FleetHealth | None = None
        self.disk_full = False
        self._xids: dict[str, Tally[tuple[str, str]]] = {}  # by node, and by GPU and Xid

    def observe(self, stored: Iterable[Judgement], heard_at: float | None) -> None:
        if heard_at is not None:
            JUDGEMENT_SECONDS.observe(time.monotonic() - heard_at)
        now = time.time()
        for judgement in stored:
            EVENT_LAG_SECONDS.observe(max(0, now - judgement.time.timestamp()))
            if judgement.xid is not None:
                code = str(judgement.xid) if judgement.xid in CATALOG else "other"
                self._xids.setdefault(judgement.node, Tally())[judgement.gpu, code] += 1

    def forget(self, node: str) -> None:
        self._xids.pop(node, None)

    def collect(self) -> Iterator[Metric]:
        fleet = self.fleet
        yield GaugeMetricFamily("gpubus_health_leading", "1 on the one that judges.", bool(fleet))
        yield GaugeMetricFamily(
            "gpubus_jetstream_disk_full", "1 while JetStream has no room to store.", self.disk_full
        )
        if fleet is None:
            return
        yield GaugeMetricFamily(
            "gpubus_silent_nodes", "Nodes whose agent is silent.", fleet.count_silent()
        )
        devices = GaugeMetricFamily(
            "gpubus_card_devices", "A GPU's logical devices.", labels=["node", "uuid", "state"]
        )
        problems = GaugeMetricFamily(
            "gpubus_card_problem",
            "1 for each cause that keeps devices of a GPU out of service.",
            labels=["node", "uuid", "state", "reason", "action"],
        )
        published = fleet.published()
        for card, groups in published.items():
            for state in get_args(State):
                count = sum(len(group.devices) for group in groups if group.state == state)
                devices.add_metric([*card, state], count)
            for cause in {(g.state, g.reason, g.action) for g in groups if g.state != "healthy"}:
                problems.add_metric([*card, *cause], 1)
        xids = CounterMetricFamily("gpubus_xids", "Xids judged.", labels=["node", "uuid", "xid"])
        for node, tally in dict(self._xids).items():
            for (gpu, code), count in dict(tally).items():
                if (node, gpu) in published:
                    xids.add_metric([node, gpu, code], count)
        yield from (devices, problems, xids)
