"""The agent's Prometheus metrics, and its readiness."""

import time
from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from gpubus_node_agent.node import Node
from gpubus_node_agent.store.journal import Journal


def not_ready(nodes: list[Node]) -> str | None:
    """The bus does not count: containers start without it, and events wait in the journal."""
    for node in nodes:
        if not node.surveyed.is_set():
            return "reading the GPUs"
        if not (delivery := node.inventory.delivery).serving:
            return delivery.problem or "not serving kubelet yet"
    return None


class AgentMetrics(Collector):
    def __init__(self, nodes: list[Node], journal: Journal) -> None:
        self._nodes = nodes
        self._journal = journal

    def collect(self) -> Iterator[GaugeMetricFamily]:
        gpus, serving, unjudged, oldest, journal_ok = families = [
            GaugeMetricFamily(name, text, labels=["node"])
            for name, text in (
                ("gpubus_agent_gpus", "GPUs in the node's inventory."),
                ("gpubus_agent_serving", "1 while kubelet is served, or there is none to serve."),
                ("gpubus_agent_unjudged_events", "Events that wait for health."),
                ("gpubus_agent_oldest_unjudged_seconds", "How long the oldest of them has waited."),
                ("gpubus_agent_journal_ok", "0 while the state disk takes no writes."),
            )
        ]
        now = time.time()
        for node in self._nodes:
            count, since = node.events.waiting()
            gpus.add_metric([node.name], len(node.inventory.gpus))
            serving.add_metric([node.name], node.inventory.delivery.serving)
            unjudged.add_metric([node.name], count)
            oldest.add_metric([node.name], now - since.timestamp() if since else 0)
            journal_ok.add_metric([node.name], self._journal.problem is None)
        yield from families
