"""The Prometheus metrics that every service has."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gpubus.bus.counts import COUNTS


class BusMetrics(Collector):
    def collect(self) -> Iterator[Metric]:
        up = [client.is_connected for client in list(COUNTS.clients)]
        yield GaugeMetricFamily(
            "gpubus_bus_connected", "1 while NATS is reached.", min(up or [False])
        )
        yield CounterMetricFamily(
            "gpubus_bus_reconnects", "Connections to NATS lost and restored.", COUNTS.reconnects
        )
        refused = CounterMetricFamily(
            "gpubus_refused_messages", "Messages that could not be read or sent.", labels=["cause"]
        )
        for cause, count in COUNTS.refused.items():
            refused.add_metric([cause], count)
        yield refused
