"""Follows what NVIDIA's plugin would be told to do on this node: its file, and the labels."""

from collections.abc import Callable, Iterable, Mapping

import structlog

from gpubus.base.errors import UserError
from gpubus.cards import Card
from gpubus.kube.client import Kube
from gpubus.kube.objects import Object
from gpubus.kube.watch import Watch
from gpubus.nvidia_config import NvidiaConfig, choose_config, read_config
from gpubus_node_agent.delivery.files import Parsed
from gpubus_node_agent.delivery.host import Host
from gpubus_node_agent.delivery.settings import DeliverySettings

log = structlog.get_logger()


class NvidiaSharing:
    """Keeps the inventory's `nvidia_plugin` up to date. After a bad edit, the last one stands."""

    def __init__(
        self, settings: DeliverySettings, host: Host, kube: Kube, wake: Callable[[], None]
    ) -> None:
        self._settings, self._host, self._wake = settings, host, wake
        self.labels: Mapping[str, str] | None = None
        self._file = Parsed(read_config)
        self._problem: str | None = None
        own = {"fieldSelector": f"metadata.name={host.inventory.node}"}
        self.watch = Watch(kube, "/api/v1/nodes", Object, self._on_node, lambda _: None, own)

    def refresh(self) -> None:
        path, labels = self._settings.nvidia_plugin_config, self.labels
        if self._host.inventory.simulated:  # The fleet file says it.
            return
        if labels is None:
            self._problem = "the agent has not read its Node's labels yet" if path else None
            return
        try:
            file = path and choose_config(path, labels, self._settings.nvidia_plugin_default)
            plugin = (self._file.read(file) if file else NvidiaConfig()).on_node(labels)
        except (UserError, OSError) as error:
            self._problem = f"the configuration of NVIDIA's plugin cannot be read: {error}"
            return
        self._problem = None
        if plugin != self._host.inventory.nvidia_plugin:
            log.info("NVIDIA's plugin configuration", file=str(file), settings=plugin)
            self._host.set_nvidia_plugin(plugin)

    def problem(self, cards: Iterable[Card]) -> str | None:
        """Why no new pod should be placed here."""
        if any(c.replicated and len(c.devices) != c.plugin.replicas_of(c.mig) for c in cards):
            return "the agent is changing its cards' number of replicas"
        return self._problem

    def _on_node(self, node: Object) -> None:
        if node.metadata.labels != self.labels:
            self.labels = node.metadata.labels
            self._wake()
