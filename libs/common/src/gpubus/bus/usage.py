"""Asks the agents what their pods use."""

import asyncio
from collections.abc import Collection
from contextlib import suppress

from gpubus.bus.connection import Bus
from gpubus.protocol import subjects
from gpubus.protocol.messages import encode
from gpubus.protocol.usage import MAX_SPREAD_SECONDS, NodeUsage, UsageCall

_REPORTS_PER_SECOND = 1500
_SILENCE_SECONDS = 2
_LONGEST_SECONDS = 20


async def read_usage(bus: Bus, nodes: Collection[str]) -> dict[str, NodeUsage]:
    """By node. One that does not answer is left out."""
    reports: dict[str, NodeUsage] = {}
    missing = set(nodes)
    arrived = asyncio.Event()

    def receive(report: NodeUsage) -> None:
        if report.node in missing:
            missing.remove(report.node)
            reports[report.node] = report
            arrived.set()

    only = next(iter(nodes)) if len(nodes) == 1 else None
    spread_seconds = min(MAX_SPREAD_SECONDS, len(nodes) / _REPORTS_PER_SECOND)
    async with bus.listen(subjects.USAGE(only), NodeUsage, receive):
        await bus.round_trip()
        call = UsageCall(node=only, spread_seconds=spread_seconds)
        await bus.client.publish(subjects.USAGE_CALL(), encode(call))
        with suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_SECONDS):
                while missing:
                    await asyncio.wait_for(arrived.wait(), spread_seconds + _SILENCE_SECONDS)
                    arrived.clear()
    return reports
