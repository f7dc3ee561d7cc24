"""What delivery needs of the rest of the agent."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from gpubus.cards import Card
from gpubus.model.ascend import Chip
from gpubus.model.devices import Gpu, LogicalDevice
from gpubus.pods.tenants import Tenant
from gpubus.protocol.inventory import Delivery, Inventory, NvidiaPlugin
from gpubus_node_agent.driver.mig import MigDemand


class Host(Protocol):
    """The node as delivery sees it: its inventory, its health and its device files."""

    tenants: Callable[[], list[Tenant] | None]  # Delivery sets it, for the measuring of use.

    @property
    def inventory(self) -> Inventory: ...

    @property
    def chips(self) -> Mapping[str, Chip]: ...

    def on_inventory(self, callback: Callable[[], None]) -> None: ...

    def on_health(self, callback: Callable[[], None]) -> None: ...

    def why_withheld(self, card: Card) -> str | None:
        """Health's last word if it was "unhealthy", or an unjudged event that may be grave."""

    def set_delivery(self, delivery: Delivery) -> None: ...

    def set_nvidia_plugin(self, plugin: NvidiaPlugin) -> None:
        """The cards' logical devices follow with their next poll."""

    @property
    def makes_mig_instances(self) -> bool: ...

    def want_mig_instances(self, demand: MigDemand | None) -> None:
        """With None, no card is changed."""

    async def inventory_published(self) -> None:
        """Returns once the bus has the inventory as it is then."""

    async def device_nodes(self, gpu: Gpu, device: LogicalDevice) -> Sequence[str]:
        """The device's own /dev paths as they are now. Raises `UserError` if it cannot say."""
