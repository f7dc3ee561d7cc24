"""Two nodes that report one UUID, and two agents that use one node name."""

import json
from datetime import UTC, datetime

import pytest

from gpubus.protocol.agent import Heartbeat, Hello, Reading
from gpubus.protocol.messages import decode, encode
from gpubus_health.fleet_health import FleetHealth
from gpubus_health.gpu_state import GpuState
from gpubus_health.policy import Policy
from gpubus_health.store import receipts_for
from gpubus_node_agent.store.event_queue import EventQueue
from gpubus_node_agent.store.journal import Journal
from tests.health.cards import card
from tests.health.harness import QUICK_AGENT
from tests.rig import eventually

NOW = datetime.now(UTC)
BOTH_CLASH = {("a", "GPU-x"): "uuid_clash", ("b", "GPU-x"): "uuid_clash"}


class Agent:
    def __init__(self, node, session, gpus):
        self.node, self.session, self.greet = node, session, True
        self.events = EventQueue(node, Journal(None), f"boot-{session}")
        for gpu in gpus:
            self.check(gpu)

    def check(self, gpu):
        self.record(gpu, "check", card=card(uuid=gpu, pci=gpu), reading=Reading())

    def record(self, gpu, kind, **fields):
        self.events.add(gpu, kind, "driver", **fields)

    def receive(self, receipt):
        for progress in receipt.gpus if receipt.journal == self.events.id else ():
            unheard_of = progress.gpu not in self.events.gpus
            self.events.acknowledge(progress)
            if unheard_of:
                self.record(progress.gpu, "gone")
        self.greet |= receipt.ask == "hello"
        if receipt.ask == "resend":
            self.events.rewind()


class Fleet:
    """Health and its agents, second by second, with the default timeouts."""

    def __init__(self):
        self.agents, self.summaries, self.records, self.ever = [], {}, {}, set()
        self.second = self.started = 0
        self.start_health()

    def start(self, node, *gpus):
        self.started += 1
        self.agents.append(agent := Agent(node, str(self.started), gpus))
        self.wait(1)
        return agent

    def start_health(self):
        self.health = FleetHealth(Policy(), 30)
        for data in self.records.values():
            self.health.restore(decode(data, GpuState), NOW, stored=True)
        for summary in self.summaries.values():
            self.health.restore_summary(summary, None)
        for agent in self.agents:
            agent.greet = True

    def wait(self, seconds):
        """Returns the reason now shown for each node's GPUs. `ever` gathers those meanwhile."""
        for _ in range(seconds):
            self.second += 1
            self.health.on_time_passed(1, NOW)
            for agent in self.agents:
                self.send(agent)
            self.write()
        return self.shown()

    def send(self, agent):
        who = {"node": agent.node, "session": agent.session}
        if agent.greet:
            agent.greet = False
            hello = Hello(**who, journal=agent.events.id, gpus=agent.events.progress())
            self.health.on_hello(hello, NOW)
            self.write()
        for event in list(agent.events.unsent()):
            self.health.on_event(event, NOW)
        if self.second % 5 == 0:
            self.health.on_heartbeat(Heartbeat(**who, stalled=agent.events.stalled()), NOW)

    def write(self):
        batch = self.health.take()
        self.summaries |= batch.summaries
        self.ever |= set(self.shown().values())
        stored = {gpu: encode(record) for gpu, record in batch.records.items()}
        self.records |= stored
        for node, receipt in receipts_for(batch, self.health.records, stored):
            for agent in self.agents:
                if agent.node == node:
                    agent.receive(receipt)

    def shown(self):
        return {(n, g.gpu): g.reason for n, one in self.summaries.items() for g in one.groups}


@pytest.fixture
def fleet():
    return Fleet()


@pytest.mark.parametrize("leaves", ["a", "b"])
@pytest.mark.parametrize("how", ["stops", "misses the card"])
async def test_one_uuid_on_two_nodes_is_offered_on_neither_until_one_leaves(fleet, leaves, how):
    agents = {name: fleet.start(name, "GPU-x") for name in "ab"}
    assert fleet.wait(5) == BOTH_CLASH
    fleet.ever.clear()
    fleet.start_health()
    assert fleet.wait(60) == BOTH_CLASH
    assert fleet.ever == {"uuid_clash"}
    gone = agents.pop(leaves)
    fleet.agents.remove(gone) if how == "stops" else gone.record("GPU-x", "gone")
    assert fleet.wait(31) == {(*agents, "GPU-x"): "ok"}


@pytest.mark.parametrize("failing", ["a", "b"])
async def test_a_fault_from_either_node_outlasts_the_others_reset_and_the_clash(fleet, failing):
    agents = {name: fleet.start(name, "GPU-x") for name in "ab"}
    fleet.wait(5)
    broken, (other,) = agents.pop(failing), agents.values()
    broken.record("GPU-x", "xid", xid=79)
    assert fleet.wait(1) == dict.fromkeys(BOTH_CLASH, "xid")
    other.check("GPU-x")
    other.record("GPU-x", "reset")
    other.check("GPU-x")
    assert fleet.wait(5) == dict.fromkeys(BOTH_CLASH, "xid")
    fleet.agents.remove(other)
    fleet.wait(31)
    broken.check("GPU-x")
    assert fleet.wait(1) == {(failing, "GPU-x"): "xid"}


async def test_a_card_that_has_moved_is_no_clash(fleet):
    old = fleet.start("a", "GPU-x", "GPU-y")
    fleet.agents.remove(old)
    fleet.start("b", "GPU-x")
    fleet.wait(10)
    old.session, old.greet = "after a reboot", True
    old.record("GPU-x", "gone")
    fleet.agents.append(old)
    assert fleet.wait(60) == {("a", "GPU-y"): "ok", ("b", "GPU-x"): "ok"}
    assert fleet.ever == {"ok"}


async def test_an_agent_that_restarts_is_no_clash(fleet):
    for _ in range(5):
        agent = fleet.start("n", "GPU-x")
        fleet.wait(6)
        fleet.agents.remove(agent)
    assert fleet.ever == {"ok"}


@pytest.mark.parametrize("renamed", [0, 1])
async def test_two_agents_with_one_name_offer_nothing_and_lose_no_fault(fleet, renamed):
    agents = [fleet.start("n", f"GPU-{n}", f"GPU-{n}-bad") for n in range(2)]
    assert set(fleet.wait(10).values()) == {"name_clash"}
    fleet.ever.clear()
    fleet.start_health()
    for n, agent in enumerate(agents):
        agent.record(f"GPU-{n}-bad", "xid", xid=79)
    assert fleet.wait(90) == {
        **{("n", f"GPU-{n}"): "name_clash" for n in range(2)},
        **{("n", f"GPU-{n}-bad"): "xid" for n in range(2)},
    }
    assert fleet.ever == {"name_clash", "xid"}
    fleet.agents.remove(agents[renamed])
    fleet.start("other", f"GPU-{renamed}", f"GPU-{renamed}-bad")
    assert fleet.wait(60) == {
        ("other" if n == renamed else "n", f"GPU-{n}{suffix}"): reason
        for n in range(2)
        for suffix, reason in (("", "ok"), ("-bad", "xid"))
    }


@pytest.mark.slow
async def test_the_agent_that_remains_gets_its_node_back(gpubus, listener, tmp_path):
    def start(uuid):
        devices = [{"uuid": uuid, "model": "L4", "memory": 24576, "replicas": 1}]
        (path := tmp_path / uuid).write_text(
            json.dumps({"nodes": [{"name": "n", "devices": devices}]})
        )
        return gpubus.start("node-agent", "--fleet", path, env=QUICK_AGENT)

    gpubus.start("health", "--silence-seconds", 3)
    start("GPU-a")
    await listener.until("GPU-a", "healthy")
    second = start("GPU-b")
    await listener.until(None, "unknown", devices=2, reason="name_clash")
    second.kill()
    await listener.until("GPU-a", "healthy")
    await eventually(lambda: [g["uuid"] for g in listener.inventories["n"]["gpus"]] == ["GPU-a"])
