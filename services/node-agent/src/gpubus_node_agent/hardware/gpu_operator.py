"""Lets go of the driver while NVIDIA's GPU Operator or NVSentinel needs the node's cards."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import structlog

from gpubus.base.errors import UserError
from gpubus.kube import objects
from gpubus.kube.client import connect_kube
from gpubus.kube.watch import Watch
from gpubus.protocol.repair import CLIENT_LABELS, PAUSED_LABEL_VALUE
from gpubus.runtime.tasks import together
from gpubus_node_agent.node import Node

log = structlog.get_logger()

_QUARANTINE_ANNOTATION = "quarantineHealthEvent"
_NVSENTINEL_RESET_SECONDS = 25 * 60  # its default time limit
_RECHECK_SECONDS = 10
_RUNNING = 0.0

# The components that ran on the node, by label: since when each has been off, or `_RUNNING`.
Clients = dict[str, float]


def is_paused(labels: Mapping[str, str]) -> bool:
    """Any component's label counts: the device plugin's stays "false" where gpubus replaced it."""
    return any(
        name.startswith("nvidia.com/gpu.deploy.")
        and "paused-for-" in value.replace(PAUSED_LABEL_VALUE, "")
        for name, value in labels.items()
    )


def follow_clients(before: Clients, node: objects.Node, now: float) -> Clients:
    """NVSentinel sets the labels to "false" for a reset, as an operator does for good. Its mark is
    that they were "true" before, and that the node is cordoned or quarantined."""
    is_out = node.spec.unschedulable or _QUARANTINE_ANNOTATION in node.metadata.annotations
    clients = {}
    for label in CLIENT_LABELS:
        value = node.metadata.labels.get(label)
        if value == "true":
            clients[label] = _RUNNING
        elif value == "false" and is_out and label in before:
            off_since = before[label] or now
            if now - off_since < _NVSENTINEL_RESET_SECONDS:
                clients[label] = off_since
    return clients


async def follow_gpu_operator(node: Node, kubeconfig: Path | None) -> None:
    updates: asyncio.Queue[objects.Node] = asyncio.Queue()

    async def obey() -> NoReturn:
        clients = node.stored("gpu_clients", Clients) or {}
        paused: dict[str, bool] = {}
        latest = await updates.get()
        while True:
            if clients != (clients := follow_clients(clients, latest, time.time())):
                node.store("gpu_clients", clients)
            for by, wanted in (
                ("NVIDIA's GPU Operator", is_paused(latest.metadata.labels)),
                ("NVSentinel", any(clients.values())),
            ):
                if wanted != paused.get(by, False):
                    paused[by] = wanted
                    try:
                        await node.hardware.pause(by, wanted)
                    except UserError as error:
                        log.error("cannot let go of the driver", cause=str(error))
            with suppress(TimeoutError):
                async with asyncio.timeout(_RECHECK_SECONDS):
                    latest = await updates.get()

    async with connect_kube(kubeconfig) as kube:
        query = {"fieldSelector": f"metadata.name={node.name}"}
        path = "/api/v1/nodes"
        watch = Watch(kube, path, objects.Node, updates.put_nowait, lambda _: None, query)
        await together(watch.run(), obey())
