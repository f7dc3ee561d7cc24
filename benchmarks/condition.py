"""From an Xid at a simulated agent to the Node's condition, as a watch sees it."""

import asyncio
import statistics
import time

import uvloop

from benchmarks.figures import judge, p99, run, show
from benchmarks.stage import staged
from gpubus.base.settings import BusSettings
from gpubus.bus.connection import connect
from gpubus.kube.client import STRATEGIC_PATCH
from gpubus.kube.objects import Node, find_condition
from gpubus.protocol import subjects
from gpubus.protocol.agent import Command, Outcome

FAULTS_PER_ROUND = 150


async def race(rounds):
    seen, names = asyncio.Queue(), set()

    def note(node):
        """Once for each node, since a lost card also raises the condition for a reboot."""
        marked = find_condition(node.status.conditions, "GPUUnhealthy")
        if (marked or node.metadata.labels.get("bare")) and node.metadata.name not in names:
            names.add(node.metadata.name)
            seen.put_nowait(time.perf_counter())

    async def timed_ms(cause):
        await asyncio.sleep(0.02)
        began = time.perf_counter()
        await cause
        seen_at = await seen.get()
        assert seen_at > began
        return (seen_at - began) * 1e3

    runs = {"a bare patch of the Node: the limit": [], "gpubus": []}
    async with (
        staged(1000) as stage,
        stage.fresh_cluster(),
        stage.watching("/api/v1/nodes", Node, note),
        connect(BusSettings(nats_url=stage.nats.url), "benchmark") as bus,
    ):
        nodes = iter(stage.inventories)
        with stage.allocator() as allocator:
            allocator.wait_for_output('"deciding"')
            for _ in range(rounds):
                bare, ours = [], []
                for _ in range(FAULTS_PER_ROUND):
                    path, label = (
                        f"/api/v1/nodes/{next(nodes).node}",
                        {"metadata": {"labels": {"bare": "yes"}}},
                    )
                    bare.append(
                        await timed_ms(
                            stage.kube.request("PATCH", path, label, content_type=STRATEGIC_PATCH)
                        )
                    )
                    victim = next(nodes)
                    fault = Command(kind="inject", gpu=victim.gpus[0].uuid, xid=79)
                    ours.append(
                        await timed_ms(
                            bus.ask(subjects.COMMANDS(victim.node), fault, Outcome, "the agent")
                        )
                    )
                for samples, kept in zip((bare, ours), runs.values(), strict=True):
                    kept.append(samples)
    return runs


def main(rounds=3):
    runs = uvloop.run(race(rounds))
    for name, statistic, target_ms in (("median", statistics.median, 13), ("p99", p99, 80)):
        values = [show(f"{who}: {name}", list(map(statistic, runs[who])), "ms", 1) for who in runs]
        judge(f"{name}, in ms", values[1], at_most=target_ms)


if __name__ == "__main__":
    run(main)
