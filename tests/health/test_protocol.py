"""The agent's outbox and the judge, joined by a bus that repeats, delays, reorders and loses.

Both ends restart, and JetStream is wiped, at random. A simple model says what must come of it.
"""

import random
from datetime import UTC, datetime

import pytest
from msgspec import Raw

from gpubus.protocol.agent import Event, Heartbeat, Hello, Progress, Reading, Receipt
from gpubus.protocol.messages import decode, encode
from gpubus_health.fleet_health import FleetHealth
from gpubus_health.gpu_state import GpuState
from gpubus_health.policy import Policy
from gpubus_health.store import receipts_for
from gpubus_node_agent.store.event_queue import EventQueue
from gpubus_node_agent.store.journal import Journal
from tests.health.cards import card

NOW = datetime.now(UTC)
CARDS = {
    "GPU-a": card(uuid="GPU-a", pci="0000:01:00"),
    "GPU-m": card(("MIG-00", 0, 0), ("MIG-01", 0, 1), ("MIG-10", 1, 0), uuid="GPU-m"),
}


class Model:
    """One GPU, told each event once and in order."""

    def __init__(self, gpu):
        self.devices = CARDS[gpu].devices
        self.failed, self.held, self.strikes = set(), False, 0

    def fault(self, gi, ci):
        reached = {
            d.id
            for d in self.devices
            if d.gi is None or (gi in (None, d.gi) and ci in (None, d.ci))
        }
        self.strikes += bool(reached and not self.failed)
        self.failed |= reached

    def recover(self):
        locked = self.failed and self.strikes >= 3
        self.failed = {device.id for device in self.devices} if locked else set()

    def states(self):
        out = self.failed
        return {d.id: "unhealthy" if self.held or d.id in out else "healthy" for d in self.devices}


class World:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.models = {gpu: Model(gpu) for gpu in CARDS}
        self.states_after = {}  # by event id
        self.told = set()  # the Xids' ids that a subscriber has heard
        self.xids = set()
        self.in_flight = []
        self.records, self.summary, self.devices = {}, None, {}  # JetStream
        self.journal = Journal(None)  # It stands for the disk, so it outlives each outbox.
        self.boots = self.sessions = 0
        self.start_agent()
        self.start_health()

    def record(self, gpu, kind, **fields):
        event = self.outbox.add(gpu, kind, "driver", **fields)
        self.states_after[event.id] = self.models[gpu].states()
        return event

    def start_agent(self):
        self.outbox = EventQueue("n", self.journal, f"boot-{self.boots}")
        for gpu in CARDS:
            self.record(gpu, "check", card=CARDS[gpu], reading=Reading())
        self.sessions += 1
        self.greet()

    def reboot(self):
        self.boots += 1
        for model in self.models.values():
            model.recover()
        self.start_agent()

    def greet(self):
        hello = {"session": str(self.sessions), "journal": self.outbox.id}
        self.send(Hello(node="n", gpus=self.outbox.progress(), **hello))

    def start_health(self):
        self.judge = FleetHealth(Policy(), 30)
        for data in self.records.values():
            self.judge.restore(decode(data, GpuState), NOW, stored=True)
        if self.summary:
            self.judge.restore_summary(self.summary, None)

    def wipe(self):
        self.records, self.summary, self.devices = {}, None, {}
        # The connections go with the server, and what they carried.
        self.in_flight.clear()
        self.start_health()

    def happen(self):
        gpu = self.random.choice(list(CARDS))
        model = self.models[gpu]
        kind = self.random.choices(["mild", "grave", "clear", "hold", "reset"], [8, 3, 2, 0.5, 1])[
            0
        ]
        if kind in ("mild", "grave"):
            gi, ci = (self.random.choice([None, 0, 1]) for _ in range(2))
            if kind == "grave":
                model.fault(gi, ci)
            xid = self.random.choice([13, 31, 45] if kind == "mild" else [62, 79, 119])
            event = self.record(gpu, "xid", xid=xid, gi=gi, ci=ci)
            if not (gpu == "GPU-m" and gi == ci == 1):
                self.xids.add(event.id)
        elif kind == "reset":
            self.record(gpu, "reset")
            model.recover()
            self.record(gpu, "check", card=CARDS[gpu], reading=Reading())
        else:
            model.held = kind == "hold"
            model.failed = model.failed if model.held else set()
            self.record(gpu, kind, text="why")

    def send(self, message):
        self.in_flight.append((type(message), encode(message)))

    def agent_sends(self):
        for event in list(self.outbox.unsent()):
            self.send(event)

    def heartbeat(self):
        self.send(Heartbeat(node="n", session=str(self.sessions), stalled=self.outbox.stalled()))

    def deliver(self, kind, data):
        message = decode(data, kind)
        if kind is Event:
            self.judge.on_event(message, NOW)
        elif kind is Hello:
            self.judge.on_hello(message, NOW)
        elif kind is Heartbeat:
            self.judge.on_heartbeat(message, NOW)
        else:
            for progress in message.gpus if message.journal == self.outbox.id else ():
                self.outbox.acknowledge(progress)
            if message.ask == "hello":
                self.greet()
            elif message.ask == "resend":
                self.outbox.rewind()

    def deliver_any(self):
        for _ in range(min(len(self.in_flight), self.random.randint(1, 12))):
            index = self.random.choice([0, 0, self.random.randrange(len(self.in_flight))])
            fate = self.random.choices(["once", "again", "lost"], [8, 2, 1])[0]
            message = self.in_flight[index] if fate == "again" else self.in_flight.pop(index)
            if fate != "lost":
                self.deliver(*message)

    def health_writes(self, *, crash=False):
        batch = self.judge.take()
        self.summary = batch.summaries.get("n", self.summary)
        for _, _, group in batch.notices:
            self.told.add(group.event_id)
            for device in group.devices:
                self.devices[device] = group.state
                if group.state == "healthy" and group.event_id:
                    assert self.states_after[group.event_id][device] == "healthy"
        if crash:  # The subscribers have heard, but the records are not stored.
            return self.start_health()
        stored = {gpu: encode(record) for gpu, record in batch.records.items()}
        self.records |= stored
        for _, receipt in receipts_for(batch, self.judge.records, stored):
            self.send(receipt)
        return None

    def settle(self):
        for _ in range(40):
            self.heartbeat()
            self.agent_sends()
            messages, self.in_flight = self.in_flight, []
            for message in messages:
                self.deliver(*message)
            self.health_writes()


@pytest.mark.parametrize("seed", range(40))
async def test_any_delivery_and_any_restarts_end_as_the_model_says(seed):
    world = World(seed)
    weights = {
        world.happen: 20,
        world.agent_sends: 20,
        world.deliver_any: 30,
        world.health_writes: 20,
        world.heartbeat: 6,
        world.start_agent: 1,
        world.reboot: 1,
        world.start_health: 1,
        world.wipe: 0.5,
        lambda: world.health_writes(crash=True): 1,
    }
    for _ in range(4):
        for action in world.random.choices(list(weights), list(weights.values()), k=120):
            action()
        world.settle()

        expected = {d: s for model in world.models.values() for d, s in model.states().items()}
        assert world.devices == expected
        assert {d: g.state for g in world.summary.groups for d in g.devices} == expected
        assert world.xids <= world.told
        assert not world.journal.events("n")
        for gpu, model in world.models.items():
            assert len(world.judge.records[gpu].strikes) == min(model.strikes, 3)


async def test_after_a_wipe_nothing_is_healthy_before_the_backlog_is_judged():
    world = World(0)
    world.settle()
    world.record("GPU-a", "xid", xid=13)
    world.record("GPU-a", "xid", xid=79)
    world.wipe()
    world.greet()
    world.agent_sends()
    seen = []
    for message in world.in_flight[:]:
        world.deliver(*message)
        world.health_writes()
        seen.append(world.devices.get("GPU-a::0"))
    assert seen == [None, "unknown", "unhealthy"]


def test_a_record_from_a_newer_version_is_not_taken_for_a_clean_one():
    judge = FleetHealth(Policy(), 30)
    copy = Progress(gpu="GPU-a", judged=0, record=Raw(b'{"version": 2, "gpu": "GPU-a"}'))
    judge.on_hello(Hello(node="n", session="s", journal="j", gpus=(copy,)), NOW)
    assert judge.records["GPU-a"].hold.reason == "record_unreadable"


async def test_an_agent_whose_events_never_get_through_is_as_good_as_silent():
    world = World(0)
    world.settle()
    for _ in range(30):
        world.deliver(Heartbeat, encode(Heartbeat(node="n", session="1", stalled=True)))
        world.health_writes()
        assert set(world.devices.values()) == {"healthy"}
        world.judge.on_time_passed(1, NOW)
    world.health_writes()
    assert set(world.devices.values()) == {"unknown"}
    assert world.in_flight[0][0] is Receipt
