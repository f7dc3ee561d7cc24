"""Does reading a large fleet's use delay a fault?

One agent simulates the fleet, with 20 pods a node; a process that stands in for the allocator
tells it of them, and calls for everybody's use without a break. Another agent raises Xids through
the stand-in NVML.

Making and decoding the reports takes the processors that the fault needs, which in a cluster
happens on other machines. So further rounds only replay the last read's messages through NATS, at
the pace at which agents would send them.
"""

import asyncio
import multiprocessing
import statistics
import time

import nats
import uvloop

from benchmarks.figures import alternating, judge, p99, run, show
from benchmarks.health import REPLICAS, Tally, raiser, seconds
from benchmarks.stage import staged
from gpubus.base.settings import BusSettings
from gpubus.bus.connection import connect
from gpubus.bus.usage import read_usage
from gpubus.protocol import subjects
from gpubus.protocol.allocator import BookedCard, BookedCards, BookedCardsQuery
from gpubus.protocol.messages import encode
from gpubus.protocol.usage import MAX_SPREAD_SECONDS
from tests.standins.nvml import NvmlMachine

PODS_PER_NODE, NODES_PER_PAGE = 20, 125
ROUND_SECONDS = 15
QUIET, READ, REPLAYED = "quiet", "reports made and read", "reports replayed"


async def replay(bus, messages):
    async def discard(_):
        pass

    subscription = await bus.client.subscribe(subjects.USAGE(), cb=discard)
    began = time.monotonic()
    for number, message in enumerate(messages):
        await bus.client.publish(*message)
        if (early := began + MAX_SPREAD_SECONDS * number / len(messages) - time.monotonic()) > 0:
            await asyncio.sleep(max(early, 0.005))
    await subscription.drain()


async def keep_calling(url, cards_by_node, wanted, results):
    async def page(query):
        names = sorted(name for name in cards_by_node if name > query.after)
        booked = {
            name: [
                BookedCard(f"team-{n}/{name}-{n}", cards[n % len(cards)], (), 8000, 10)
                for n in range(PODS_PER_NODE)
            ]
            for name in names[:NODES_PER_PAGE]
            if (cards := cards_by_node[name])
        }
        return BookedCards(nodes=booked, more=len(names) > NODES_PER_PAGE)

    async with connect(BusSettings(nats_url=url), "reader") as bus:
        await bus.answer(subjects.HOLDERS(), BookedCardsQuery, page)
        messages = []
        while kind := await asyncio.to_thread(wanted.get):
            if kind == REPLAYED:
                await replay(bus, messages)
                results.put(None)
                continue
            began = time.perf_counter()
            reports = await read_usage(bus, cards_by_node)
            pods = sum(len(report.pods) for report in reports.values())
            taken = time.perf_counter() - began
            messages = [(subjects.USAGE(node), encode(one)) for node, one in reports.items()]
            results.put((taken, pods))


def reader(*arguments):
    uvloop.run(keep_calling(*arguments))


async def measure(nodes, rounds):
    async with staged(nodes) as stage, await nats.connect(stage.nats.url) as client:
        machine = NvmlMachine(stage.folder / "machine")
        machine.add_card("GPU-0")
        devices = await Tally.on(client, "gpubus.health.n.>")
        started = devices.expect(REPLICAS)
        stage.gpubus.start("node-agent", "--node=n", "--delivery=none", env=machine.env)
        await started
        cards = {one.node: [gpu.uuid for gpu in one.gpus] for one in stage.inventories}
        context = multiprocessing.get_context("spawn")
        wanted, results = context.Queue(), context.Queue()
        arguments = stage.nats.url, cards, wanted, results
        context.Process(target=reader, args=arguments, daemon=True).start()
        reads, delays_ms = [], {QUIET: [], READ: [], REPLAYED: []}

        async def load(kind):
            end = time.monotonic() + ROUND_SECONDS
            while kind != QUIET and time.monotonic() < end:
                wanted.put(kind)
                if read := await asyncio.to_thread(results.get):
                    reads.append(read)
            await asyncio.sleep(end - time.monotonic())

        for kind in alternating(list(delays_ms), rounds):
            loading, samples = asyncio.create_task(load(kind)), []
            while not loading.done():
                await asyncio.sleep(0.03)
                samples.append(await seconds(devices, REPLICAS, raiser(machine, 13)) * 1e3)
            delays_ms[kind].append(samples)
        wanted.put(None)
    show("one read of the fleet", [taken for taken, _ in reads], "s", 1)
    show("pods in it", [pods for _, pods in reads], "")
    medians = {}
    for kind, some in delays_ms.items():
        name = f"Xid to subscriber, {kind}"
        medians[kind] = show(f"{name}: median", list(map(statistics.median, some)), "ms", 2)
        show(f"{name}: p99", list(map(p99, some)), "ms", 2)
    judge("    median over the quiet one", medians[REPLAYED] / medians[QUIET], at_most=1.5)


def main(nodes=5000, rounds=3):
    uvloop.run(measure(nodes, rounds))


if __name__ == "__main__":
    run(main)
