"""Preemption and gangs: the core at 5,000 nodes, and an urgent pod's wait beside kube-scheduler's.

In the race, every card runs a batch pod whose grace period is 0.
"""

import asyncio
import gc
import random
import statistics
import time
from contextlib import AsyncExitStack

import uvloop

from benchmarks.decision import filled
from benchmarks.figures import alternating, judge, p99, run, show
from benchmarks.stage import PODS, TIMEOUT_S, staged
from benchmarks.workload import CARD_MIB, CARDS_PER_NODE, mixed_pod, priority_classes
from gpubus_allocator.placement.budget import Budget, UnfinishedError
from gpubus_allocator.placement.decide import Options, decide_pod
from gpubus_allocator.placement.victims import Room
from gpubus_allocator.scheduling.actions import Assign
from gpubus_allocator.scheduling.plan import admit_without_cluster
from gpubus_allocator.scheduling.scheduler import Scheduler, Step
from tests.allocator.builders import DEFAULTS, NAMES, candidate, pod, typed
from tests.allocator.story import member, ranked
from tests.rig import eventually

OURS, PEER, BARE = "gpubus", "kube-scheduler", "bare calls"
GANG, SINGLES, AT_ONCE, WAITING = 512, 30, 200, 10_000


def victims_ms(ledger, rng):
    """Each urgent pod that had to preempt then takes its victims' place."""
    samples = []
    while len(samples) < 500:
        made = mixed_pod(rng, f"urgent-{rng.random()}")
        wanting, budget = candidate(made | {"spec": made["spec"] | {"priority": 9}}), Budget()
        began = time.perf_counter()
        while True:
            try:
                room = decide_pod(ledger, wanting, Options(DEFAULTS.policies), budget)
                break
            except UnfinishedError:
                assert budget.renew()
        if isinstance(room, Room) and room.victims:
            samples.append((time.perf_counter() - began) * 1e3)
            for uid in room.victims:
                ledger.release(uid)
            ledger.book(wanting.uid, wanting.booking(room.assignment, NAMES))
    return samples


def until_idle(scheduler):
    """The CPU time of all its steps, and of the longest, in ms."""
    steps = []
    while True:
        began = time.perf_counter()
        step = scheduler.step(time.monotonic())
        steps.append((time.perf_counter() - began) * 1e3)
        if step is Step.IDLE:
            return sum(steps), max(steps)


def leading(ledger, manifests):
    scheduler = Scheduler(ledger, DEFAULTS.policies, 30)
    scheduler.lead()
    for manifest in manifests:
        scheduler.observe(admit_without_cluster(typed(manifest), ledger), time.monotonic())
    return scheduler


def gang_ms(ledger, rng):
    """Members of eight whole cards, from unread pods to their writes. Room is made beforehand."""
    for state in rng.sample(list(ledger.nodes.values()), GANG + GANG // 5):
        for uid in list(state.bookings):
            ledger.release(uid)
    ledger.refresh_indexes()
    name = f"g{rng.randrange(10**9)}"
    members = [member(f"{name}-{n}", GANG, name, gpu=CARDS_PER_NODE, cpu=8) for n in range(GANG)]
    scheduler = leading(ledger, members)
    result = until_idle(scheduler)
    assert sum(isinstance(one, Assign) for one in scheduler.states.actions) == GANG
    return result


def idle_percent(nodes):
    """Of a core, while different pods wait for which the lower priorities are not enough."""
    waiting = (ranked(f"w{n}", 5, mib=CARD_MIB - n, gpu=CARDS_PER_NODE) for n in range(WAITING))
    scheduler = leading(filled(nodes, random.Random(1), (0, 9, 9, 9, 9)), waiting)
    while until_idle(scheduler) and scheduler.due_at < time.monotonic() + 0.1:
        pass
    began, used = time.monotonic(), time.process_time()
    while time.monotonic() < began + 3:
        until_idle(scheduler)
        time.sleep(max(0, scheduler.due_at - time.monotonic()))
    return 100 * (time.process_time() - used) / 3


def core(nodes, seed, rounds):
    rng = random.Random(seed)
    ledger = filled(nodes, rng, priorities=(0, 1, 2))
    ledger.victim_index.refresh(nodes)  # as the allocator does in its spare time
    gc.freeze()
    gc.set_threshold(20_000, 20, 1000)
    runs = [victims_ms(ledger, rng) for _ in range(rounds)]
    show("choosing victims: median", list(map(statistics.median, runs)), "ms", 1)
    judge("p99, in ms", show("choosing victims: p99", list(map(p99, runs)), "ms", 1), at_most=10)
    totals, longest = zip(*(gang_ms(ledger, rng) for _ in range(rounds)), strict=True)
    judge("in ms", show(f"placing a gang of {GANG}", totals, "ms"), at_most=250)
    judge("in ms", show("its longest step", longest, "ms", 1), at_most=50)
    show(f"idle load, with {WAITING:,} pods that cannot preempt", [idle_percent(nodes)], "%", 2)


def whole_card(name, priority_class, **spec):
    spec |= {"priorityClassName": priority_class, "terminationGracePeriodSeconds": 0}
    return pod(name, gpu=1, spec=spec)


async def replace_blindly(stage, name, victim, node):
    """The limit: the three requests that any preemption needs, with no watch and no decision."""
    send = stage.kube.request
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": victim}}
    await send("POST", PODS, whole_card(name, "urgent"))
    await send("POST", f"{PODS}/{victim}/eviction", eviction)
    binding = {"metadata": {"name": name}, "target": {"name": node}}
    await send("POST", f"{PODS}/{name}/binding", binding)


async def waits_ms(stage, who):
    """From creation to Binding: the median of single pods, and the last of many at once."""
    async with stage.fresh_cluster(), AsyncExitStack() as stack:
        await stage.post_all(priority_classes())
        if who == OURS:
            await (await stack.enter_async_context(stage.admitting_allocator()))()
        elif who == PEER:
            stack.enter_context(stage.cluster.scheduler())
        bound = await stack.enter_async_context(stage.bindings())
        cards = CARDS_PER_NODE * len(stage.inventories)
        nodes = [one.node for one in stage.inventories for _ in range(CARDS_PER_NODE)]
        presets = [{"nodeName": node} if who == BARE else {} for node in nodes]
        await stage.post_all(
            (PODS, whole_card(f"batch-{n}", "batch", **preset)) for n, preset in enumerate(presets)
        )
        victims = ((f"batch-{n}", node) for n, node in enumerate(nodes))
        await eventually(lambda: len(bound) == cards, timeout_s=TIMEOUT_S)
        await stage.quiet()

        async def urgent(*names):
            began = time.perf_counter()
            if who == BARE:
                await asyncio.gather(
                    *(replace_blindly(stage, one, *next(victims)) for one in names)
                )
            else:
                await stage.post_all((PODS, whole_card(name, "urgent")) for name in names)
            await eventually(lambda: bound.keys() >= {*names}, timeout_s=TIMEOUT_S)
            await asyncio.sleep(0.1)
            return (max(bound[name] for name in names) - began) * 1e3

        one = statistics.median([await urgent(f"single-{n}") for n in range(SINGLES)])
        many = await urgent(*(f"urgent-{n}" for n in range(AT_ONCE)))
        spare = cards - await stage.count(PODS)
    return one, many, spare


async def race(nodes, rounds):
    runs = {OURS: [], PEER: [], BARE: []}
    async with staged(nodes) as stage:
        for who in alternating(list(runs), rounds):
            runs[who].append(await waits_ms(stage, who))
    return runs


def main(seed=101, rounds=3, nodes=5000, race_nodes=200):
    if nodes:
        core(nodes, seed, rounds)
    runs = uvloop.run(race(race_nodes, rounds)) if race_nodes else {}
    for part, what in enumerate(("one urgent pod", f"{AT_ONCE} at once") if runs else ()):
        ours, peer, _ = (
            show(f"{what}, {who}", [r[part] for r in runs[who]], "ms", 1) for who in runs
        )
        judge("times as fast as kube-scheduler", peer / ours, at_least=2)
    for who, results in runs.items():
        show(f"victims beyond one for each pod, {who}", [one[2] for one in results], "pods")


if __name__ == "__main__":
    run(main)
