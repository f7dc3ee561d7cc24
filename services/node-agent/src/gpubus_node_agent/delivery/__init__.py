"""Gives each container the devices that it was assigned, and no others."""

import asyncio
import os

from gpubus.kube.client import connect_kube
from gpubus.protocol.inventory import Delivery
from gpubus_node_agent.delivery.cdi.limits import enforcement_in_force
from gpubus_node_agent.delivery.host import Host
from gpubus_node_agent.delivery.settings import DeliverySettings

__all__ = ["DeliverySettings", "Host", "deliver", "initial_delivery"]


def initial_delivery(settings: DeliverySettings, simulated: bool) -> Delivery:
    """What the inventory says until `deliver` knows better."""
    return Delivery(
        mode=settings.mode,
        serving=settings.mode == "none",
        enforcement=None if simulated else enforcement_in_force(settings),
    )


async def deliver(settings: DeliverySettings, host: Host, stop: asyncio.Event) -> None:
    """Serves kubelet until `stop` is set and bound pods have been admitted."""
    if settings.mode == "none":
        return
    # Otherwise gRPC pauses its threads whenever the agent starts a child process.
    os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
    from gpubus_node_agent.delivery.device_plugin.mode import PluginMode
    from gpubus_node_agent.delivery.dra.mode import DraMode

    async with connect_kube(settings.kubeconfig) as kube:
        mode = DraMode if settings.mode == "dra" else PluginMode
        try:
            await mode(settings, host, kube).run(stop)
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
