"""The path of a fault, beside a bare relay.

Xids are raised in the stand-in NVML library, so the time includes pynvml, the probe process and
the journal.
"""

import asyncio
import statistics
import sys
import time
from collections import defaultdict

import nats
import uvloop

from benchmarks.figures import judge, p99, run, show
from benchmarks.stage import on_a_bus
from benchmarks.usage import idle_percent, peak_mib
from tests.rig import Process
from tests.standins.nvml import NvmlMachine

CARDS, REPLICAS = 8, 10
SAMPLES_PER_ROUND, STORM_EVENTS, NOISY_EVENTS = 200, 4000, 1500
PAYLOAD = b"x" * 300
RELAY = "bare relay"


class Tally:
    """A plain subscriber that can wait for so many messages."""

    def __init__(self):
        self.wanted, self.done = 0, None

    async def receive(self, _):
        self.wanted -= 1
        if self.wanted == 0:
            self.done.set_result(time.perf_counter())

    def expect(self, count):
        self.wanted, self.done = count, asyncio.get_running_loop().create_future()
        return asyncio.wait_for(self.done, 120)

    @classmethod
    async def on(cls, client, subject):
        tally = cls()
        await client.subscribe(subject, cb=tally.receive)
        await client.flush()
        return tally


async def seconds(tally, count, cause):
    arrived, started = tally.expect(count), time.perf_counter()
    await cause()
    return await arrived - started


def raiser(machine, code, count=1, cards=1):
    async def cause():
        for n in range(count):
            machine.raise_xid(f"GPU-{n % cards}", code)
            if n % 100 == 99:
                await asyncio.sleep(0)

    return cause


def publisher(client, count=1):
    async def cause():
        for _ in range(count):
            await client.publish("relay.in", PAYLOAD)

    return cause


async def latency(client, machine, devices, relayed, rounds):
    paths = {
        RELAY: (relayed, 1, publisher(client)),
        "Xid 13": (devices, REPLICAS, raiser(machine, 13)),
        "Xid 79": (devices, REPLICAS, raiser(machine, 79)),
    }

    async def clear():
        await client.request("gpubus.commands.n", b'{"kind": "clear", "gpu": "GPU-0"}', 10)

    runs = defaultdict(lambda: [[] for _ in range(rounds)])
    for number in range(rounds):
        for _ in range(SAMPLES_PER_ROUND):
            for name, path in paths.items():
                await asyncio.sleep(0.01)
                runs[name][number].append(await seconds(*path) * 1e3)
            await seconds(devices, REPLICAS, clear)
    medians = {}
    for name, some in runs.items():
        medians[name] = show(f"{name}: median", list(map(statistics.median, some)), "ms", 2)
        tail_ms = show(f"{name}: p99", list(map(p99, some)), "ms", 2)
        if name != RELAY:
            judge("    median over the relay's", medians[name] / medians[RELAY], at_most=2.5)
            judge("    p99, in ms", tail_ms, at_most=10)


async def storm(client, machine, devices, relayed, rounds):
    count, bare, ours = STORM_EVENTS, [], []
    for _ in range(rounds):
        bare.append(count / await seconds(relayed, count, publisher(client, count)))
        xids = raiser(machine, 13, count, CARDS)
        ours.append(count / await seconds(devices, count * REPLICAS, xids))
    show(f"storm, {RELAY}: one message for each event", bare, "events/s")
    show(f"storm, gpubus: {REPLICAS} messages for each event", ours, "events/s")


async def behind_noise(client, machine, devices, rounds):
    quiet, delays_ms = await Tally.on(client, "gpubus.health.n.GPU-7.*"), []
    for _ in range(rounds):
        drained = asyncio.ensure_future(devices.expect((NOISY_EVENTS + 1) * REPLICAS))
        await raiser(machine, 13, NOISY_EVENTS)()
        arrived, raised = quiet.expect(REPLICAS), time.perf_counter()
        machine.raise_xid("GPU-7", 79)
        delays_ms.append((await arrived - raised) * 1e3)
        await drained
    what = f"a fault behind another GPU's {NOISY_EVENTS:,} Xids"
    judge("    in ms", show(what, delays_ms, "ms"), at_most=100)


async def measure(folder, url, gpubus, rounds):
    machine = NvmlMachine(folder / "machine")
    for n in range(CARDS):
        machine.add_card(f"GPU-{n}")
    client = await nats.connect(url)
    devices = await Tally.on(client, "gpubus.health.>")
    relayed = await Tally.on(client, "relay.out")
    started = devices.expect(CARDS * REPLICAS)
    gpubus.start("health")
    agent = gpubus.start("node-agent", "--node", "n", "--delivery", "none", env=machine.env)
    await started
    judge("agent, idle: % of a core", await idle_percent(agent), at_most=0.5)
    judge("agent, idle: MiB", peak_mib(agent), at_most=120)
    await latency(client, machine, devices, relayed, rounds)
    await storm(client, machine, devices, relayed, rounds)
    await behind_noise(client, machine, devices, rounds)
    await client.close()


def main(rounds=5):
    with on_a_bus() as (folder, server, gpubus):
        command = [sys.executable, "-m", "benchmarks.relay", server.url]
        with Process(command, folder / "relay.log", ready=lambda relay: "ready" in relay.output):
            uvloop.run(measure(folder, server.url, gpubus, rounds))


if __name__ == "__main__":
    run(main)
