"""Drains pending pods onto nodes of eight cards, from the first Binding to the last write.

Each run has a fresh control plane, and lets its contender begin once all pods exist. Ours have
come through the allocator's webhook.
"""

import asyncio
import random
import re
import sys
import time
from contextlib import AsyncExitStack

import uvloop

from benchmarks import dra_peer
from benchmarks.chart import write_bar_chart
from benchmarks.figures import alternating, judge, run, show
from benchmarks.stage import PODS, TIMEOUT_S, counting_whole_gpus, staged
from benchmarks.workload import (
    mixed_pod,
    priority_classes,
    production_pod,
    storage,
    with_rule,
)
from gpubus.kube.objects import Object
from tests.allocator.site import scheduler_config
from tests.rig import eventually, free_port

OURS, PEER, BARE, DRA = "gpubus", "kube-scheduler", "bare Binding calls", "DRA sharing"
LEAN = "gpubus, no stand-ins"
PLAIN, PRODUCTION, ATTACHED = "plain", "production", "inline disks"
MIXES = {
    PLAIN: lambda rng, number: mixed_pod(rng, f"p{number}"),
    PRODUCTION: production_pod,
    ATTACHED: lambda rng, number: with_rule(mixed_pod(rng, f"p{number}"), "disk", "any"),
}
RUNS = [(mix, who) for mix in MIXES for who in (OURS, PEER)]
RUNS += [(PLAIN, LEAN), (PRODUCTION, LEAN), (PLAIN, BARE), (PLAIN, DRA)]


async def create_pods(stage, who, manifests, seed):
    if who == DRA:
        claims, manifests = zip(*map(dra_peer.claim_and_pod, manifests), strict=True)
        await stage.post_all([*dra_peer.objects(stage.inventories), *claims])
    elif who in (PEER, BARE):
        manifests = list(map(counting_whole_gpus, manifests))
    if any("priorityClassName" in one["spec"] for one in manifests):
        nodes = [one.node for one in stage.inventories]
        await stage.post_all([*priority_classes(), *storage(random.Random(seed), nodes, manifests)])
        await asyncio.sleep(1)  # for the API server's and the webhook's watches
    await stage.post_all((PODS, manifest) for manifest in manifests)


async def bind_blindly(stage, manifests):
    names, nodes = [one["metadata"]["name"] for one in manifests], stage.inventories
    await stage.post_all(
        (
            f"{PODS}/{name}/binding",
            {"metadata": {"name": name}, "target": {"name": nodes[n % len(nodes)].node}},
        )
        for n, name in enumerate(names)
    )


async def drain(stage, mix, who, manifests, seed):
    """Pods a second to the last Binding, and to the last write of any kind."""
    pods, port = len(manifests), free_port()
    ours = who in (OURS, LEAN)
    gates = {"DRAConsumableCapacity": True} if who == DRA else {}
    async with stage.fresh_cluster(feature_gates=gates), AsyncExitStack() as stack:
        if ours:
            lead = await stack.enter_async_context(
                stage.admitting_allocator("--extender-port", port, stand_ins=who == OURS)
            )
        await create_pods(stage, who, manifests, seed)
        writes, bound = [], {}

        def note(pod):
            writes.append(time.perf_counter())
            if pod.metadata.name in names:
                bound.setdefault(pod.metadata.name, writes[-1])

        names, on_nodes = (
            {one["metadata"]["name"] for one in manifests},
            {"fieldSelector": "spec.nodeName!="},
        )
        async with stage.watching("/api/v1/pods", Object, note, on_nodes):
            if who == BARE:
                await bind_blindly(stage, manifests)
            elif not ours:
                stack.enter_context(stage.cluster.scheduler())
            elif mix == ATTACHED:
                stack.enter_context(
                    stage.cluster.scheduler(scheduler_config(f"http://127.0.0.1:{port}"))
                )
            began = time.perf_counter()
            if ours:
                await lead()
            await eventually(lambda: len(bound) == pods, timeout_s=TIMEOUT_S)
            ended = await stage.quiet(writes)
        if who != BARE:  # It looks at no node's room.
            stage.verify(pods, annotated=ours)
    # Through kube-scheduler, the allocator writes before the first Binding.
    first = began if (mix, who) == (ATTACHED, OURS) else min(bound.values())
    return pods / (max(bound.values()) - first), pods / (ended - first)


async def race(nodes, pods, seed, rounds, runs):
    results = {one: [] for one in runs}
    async with staged(nodes) as stage:
        for mix, who in alternating(runs, rounds):
            if who != DRA or not results[mix, who]:  # It is slow, and far from any target.
                rng = random.Random(seed)
                manifests = [MIXES[mix](rng, number) for number in range(pods)]
                results[mix, who].append(await drain(stage, mix, who, manifests, seed))
                to_binding, to_write = results[mix, who][-1]
                print(f"{mix}, {who}: {to_write:.0f} ({to_binding:.0f})", file=sys.stderr)
    return results


def main(seed=101, rounds=3, nodes=1000, pods=3000, only="", chart=""):
    runs = [one for one in RUNS if re.search(only, ", ".join(one))]
    bound, written = {}, {}
    for one, results in uvloop.run(race(nodes, pods, seed, rounds, runs)).items():
        to_binding, to_write = zip(*results, strict=True)
        written[one] = show(", ".join(one), to_write, "pods/s")
        bound[one] = show("    to the last Binding", to_binding, "pods/s")
    for mix, peer, rates, what, target in (
        (PRODUCTION, PEER, written, "last write", 2),
        (PRODUCTION, PEER, bound, "last Binding", 3),
        (PLAIN, PEER, written, "last write", 2),
        (PLAIN, DRA, written, "last write", 10),
        (PLAIN, BARE, bound, "last Binding", 0.8),
        (ATTACHED, PEER, written, "last write", 1),
    ):
        if {(mix, OURS), (mix, peer)} <= rates.keys():
            judge(
                f"{mix}: over {peer}, to the {what}",
                rates[mix, OURS] / rates[mix, peer],
                at_least=target,
            )
    if chart:
        title = f"Pods a second, to the last write: {pods:,} pods onto {nodes:,} nodes"
        bars = {", ".join(one): rate for one, rate in written.items() if one[1] != BARE}
        write_bar_chart(chart, title, bars, highlighted=[bar for bar in bars if OURS in bar])


if __name__ == "__main__":
    run(main)
