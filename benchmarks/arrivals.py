"""Pods arrive at 100 a second on 1,000 nodes and leave two seconds later: created to bound.

Ours pass through the allocator's webhook on the way.
"""

import asyncio
import random
import statistics
import time
from contextlib import AsyncExitStack

import uvloop

from benchmarks.figures import alternating, judge, p99, run, show
from benchmarks.stage import PODS, TIMEOUT_S, counting_whole_gpus, staged
from benchmarks.workload import CARD_MIB, CARDS_PER_NODE, mixed_pod
from tests.allocator.builders import pod
from tests.rig import eventually

PEER = "kube-scheduler"
ALONE = "gpubus"
CROWDED = "gpubus, 10,000 waiting"

PODS_PER_SECOND, SECONDS, WARM_UP, STAY_SECONDS = 100, 15, 100, 2
WAITING = 10_000


async def crowd(stage, rng):
    """No two ask alike. Half are too large for any card; half want a zone that is full."""
    full = {"nodeSelector": {"zone": "d"}}
    fillers = [one.node for one in stage.inventories if one.machine.labels["zone"] == "d"]
    await stage.post_all(
        (PODS, pod(f"filler-{name}", gpu=CARDS_PER_NODE, spec={"nodeName": name}))
        for name in fillers
    )
    await asyncio.sleep(2)
    sizes = rng.sample(range(1000, CARD_MIB), WAITING)
    await stage.post_all(
        (
            PODS,
            pod(f"w{n}", mib=size, spec=full) if n % 2 else pod(f"w{n}", mib=CARD_MIB + size),
        )
        for n, size in enumerate(sizes)
    )
    # Each gets a condition and an Event; those writes are not the steady state.
    while await stage.count("/api/v1/namespaces/default/events") < WAITING + len(fillers):
        await asyncio.sleep(1)


async def latencies_ms(stage, contender, seed):
    rng = random.Random(seed)
    manifests = [mixed_pod(rng, f"p{n}") for n in range(PODS_PER_SECOND * SECONDS + WARM_UP)]
    if contender == PEER:
        manifests = list(map(counting_whole_gpus, manifests))
    sent = {}

    async def live(manifest):
        name = manifest["metadata"]["name"]
        sent[name] = time.perf_counter()
        await stage.kube.request("POST", PODS, manifest)
        await asyncio.sleep(STAY_SECONDS)
        await eventually(lambda: name in bound, timeout_s=TIMEOUT_S)
        await stage.kube.request("DELETE", f"{PODS}/{name}", {"gracePeriodSeconds": 0})

    async with stage.fresh_cluster(), AsyncExitStack() as stack:
        if contender == PEER:
            stack.enter_context(stage.cluster.scheduler())
            await asyncio.sleep(2)
        else:
            await (await stack.enter_async_context(stage.admitting_allocator()))()
        if contender == CROWDED:
            await crowd(stage, rng)
        async with stage.bindings() as bound, asyncio.TaskGroup() as lives:
            began = time.perf_counter()
            for number, manifest in enumerate(manifests):
                await asyncio.sleep(began + number / PODS_PER_SECOND - time.perf_counter())
                lives.create_task(live(manifest))
    assert not any(name.startswith("w") for name in bound)
    return [(bound[name] - at) * 1e3 for name, at in list(sent.items())[WARM_UP:]]


async def race(seed, rounds, contenders):
    runs = {contender: [] for contender in contenders}
    async with staged(1000) as stage:
        for contender in alternating(list(runs), rounds):
            runs[contender].append(await latencies_ms(stage, contender, seed))
    return runs


def main(seed=101, rounds=3, with_waiting=1):
    runs = uvloop.run(race(seed, rounds, (PEER, ALONE, CROWDED) if with_waiting else (PEER, ALONE)))
    for name, statistic in (("median", statistics.median), ("p99", p99)):
        values = {
            who: show(f"{who}: {name}", list(map(statistic, runs[who])), "ms", 1) for who in runs
        }
        judge(f"{name} over kube-scheduler's", values[ALONE] / values[PEER], at_most=1)
        if with_waiting:
            judge(
                f"{name} with 10,000 waiting over none",
                values[CROWDED] / values[ALONE],
                at_most=1.2,
            )


if __name__ == "__main__":
    run(main)
