"""Health and several agents, joined without a bus and stepped a second at a time."""

from datetime import UTC, datetime

from gpubus.protocol.agent import Heartbeat, Hello, Reading
from gpubus.protocol.messages import decode, encode
from gpubus_health.fleet_health import FleetHealth
from gpubus_health.gpu_state import GpuState
from gpubus_health.policy import Policy
from gpubus_health.store import receipts_for
from gpubus_node_agent.store.event_queue import EventQueue
from gpubus_node_agent.store.journal import Journal
from tests.health.cards import card

NOW = datetime.now(UTC)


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

    def say_hello(self, health):
        self.greet = False
        known = {"journal": self.events.id, "gpus": self.events.progress()}
        health.on_hello(Hello(node=self.node, session=self.session, **known), NOW)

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
        if agent.greet:
            agent.say_hello(self.health)
            self.write()
        for event in list(agent.events.unsent()):
            self.health.on_event(event, NOW)
        if self.second % 5 == 0:
            beat = Heartbeat(node=agent.node, session=agent.session, stalled=agent.events.stalled())
            self.health.on_heartbeat(beat, NOW)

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
