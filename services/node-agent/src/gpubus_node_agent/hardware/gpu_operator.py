"""Lets go of the driver while NVIDIA's GPU Operator has paused its own components on the node."""

from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

import structlog

from gpubus.base.errors import UserError
from gpubus.kube.client import connect_kube
from gpubus.kube.objects import Object
from gpubus.kube.watch import Watch
from gpubus.runtime.tasks import together
from gpubus_node_agent.node import Node, Signal

log = structlog.get_logger()


def is_paused(labels: Mapping[str, str]) -> bool:
    """Any component's label counts: the device plugin's stays "false" where gpubus replaced it."""
    return any(
        name.startswith("nvidia.com/gpu.deploy.") and "paused-for-" in value
        for name, value in labels.items()
    )


async def follow_gpu_operator(node: Node, kubeconfig: Path | None) -> None:
    wanted = paused = False
    changed = Signal()

    def on_update(item: Object) -> None:
        nonlocal wanted
        wanted = is_paused(item.metadata.labels)
        changed.notify()

    async def obey() -> NoReturn:
        nonlocal paused
        while True:
            await changed.until(lambda: wanted != paused)  # noqa: B023
            paused = wanted
            try:
                await node.hardware.pause("NVIDIA's GPU Operator", paused)
            except UserError as error:
                log.error("cannot let go of the driver", cause=str(error))

    async with connect_kube(kubeconfig) as kube:
        query = {"fieldSelector": f"metadata.name={node.name}"}
        watch = Watch(kube, "/api/v1/nodes", Object, on_update, lambda _: None, query)
        await together(watch.run(), obey())
