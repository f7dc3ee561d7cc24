"""Which cards the agent keeps from containers, with and without health's word."""

from datetime import UTC, datetime

import pytest

from gpubus.cards import read_cards
from gpubus.model.devices import Gpu, MigInstance, card_replicas, mig_devices
from gpubus.protocol.agent import Alarm, Progress, Reading, Receipt
from gpubus.protocol.health import DeviceGroup, NodeHealth
from gpubus.protocol.inventory import Inventory
from gpubus_node_agent.hardware.simulation import Simulation
from gpubus_node_agent.node import Node
from gpubus_node_agent.store.event_queue import BACKLOG
from gpubus_node_agent.store.journal import Journal

PARTS = tuple(MigInstance(f"MIG-{gi}", "1g.10gb", gi, 0, 9728) for gi in (1, 2))
SAME = {"model": "H100", "memory_mib": 81559, "pci": "0000:1a:00"}
GPUS = (
    *(Gpu(uuid=uuid, devices=card_replicas(uuid, 2), **SAME) for uuid in "AB"),
    Gpu(uuid="M", mig=PARTS, devices=sum((mig_devices(part, 1) for part in PARTS), ()), **SAME),
)
INVENTORY = Inventory(node="n", gpus=GPUS)


class Agent:
    def __init__(self):
        self.journal = Journal(None)
        self.restart()

    def restart(self, boot="boot"):
        self.node = Node(INVENTORY, self.journal, boot, {}, Simulation)

    def withheld(self):
        cards = read_cards(INVENTORY).values()
        return {card.uuid: why for card in cards if (why := self.node.why_withheld(card))}

    def receipt(self, event, **unhealthy):
        progress = Progress(gpu=event.gpu, judged=event.seq, unhealthy=unhealthy)
        self.node.receive(Receipt(journal=event.journal, gpus=(progress,)))

    def summary(self, **states):
        words = {"action": "reset_gpu", "reason": "xid", "message": "broken"}
        groups = tuple(
            DeviceGroup(gpu=gpu, devices=(f"{gpu}::0",), state=s, time=datetime.now(UTC), **words)
            for gpu, s in states.items()
        )
        self.node.receive_health(NodeHealth(node="n", groups=groups))


@pytest.fixture
def agent():
    return Agent()


@pytest.mark.parametrize(
    ("kind", "fields", "withheld"),
    [
        ("xid", {"xid": 79}, True),
        ("xid", {"xid": 999}, True),
        ("xid", {"xid": 145}, True),
        ("xid", {"xid": 109, "recovery_action": 1}, True),
        ("xid", {"xid": 109, "recovery_action": 0}, False),
        ("xid", {"xid": 13}, False),
        ("xid", {"xid": 43}, False),
        ("hold", {"text": "noisy"}, True),
        ("fault", {"alarm": Alarm("sxid", "reset_gpu", "fatal")}, True),
        ("check", {"reading": Reading(remap_failed=True)}, True),
        ("check", {"reading": Reading(alarm=Alarm("0x1", "reset_gpu", "major"))}, True),
        ("check", {"reading": Reading(alarm=Alarm("0x1", "ignore", "minor"))}, False),
        ("check", {"reading": Reading(ecc_uncorrectable=0, degraded=("hot",))}, False),
        ("check", {"unmonitored": "paused"}, False),
        ("reset", {}, False),
    ],
)
def test_an_unjudged_event_withholds_its_card_only_if_it_may_be_grave(
    agent, kind, fields, withheld
):
    event = agent.node.record("A", kind, **fields)
    assert list(agent.withheld()) == ["A"] * withheld
    agent.restart()
    assert list(agent.withheld()) == ["A"] * withheld
    agent.receipt(event)
    assert agent.withheld() == {}


@pytest.mark.parametrize(
    ("ids", "reached"),
    [
        ({"gi": 2}, ["MIG-2"]),
        ({"gi": 2, "ci": 1}, []),
        ({"ci": 0}, ["MIG-1", "MIG-2"]),
        ({"gi": 0xFFFFFFFF}, ["MIG-1", "MIG-2"]),
    ],
)
def test_on_mig_it_withholds_the_instances_that_it_names(agent, ids, reached):
    agent.node.record("M", "xid", xid=48, **ids)
    assert list(agent.withheld()) == reached


def test_neither_a_storm_nor_an_unjudged_reset_ends_the_wait(agent):
    for n in range(2 * BACKLOG):
        agent.node.record("A", "xid", xid=48 if n == BACKLOG else 13)
    agent.node.record("A", "reset")
    assert agent.withheld() == {"A": "A is waiting for health to judge Xid 48"}


def test_a_reading_that_health_has_let_pass_is_not_held_against_the_card_again(agent):
    agent.receipt(agent.node.record("A", "check", reading=Reading(ecc_uncorrectable=1)))
    agent.restart()
    agent.node.record("A", "check", reading=Reading(ecc_uncorrectable=1))
    assert agent.withheld() == {}
    agent.node.record("A", "check", reading=Reading(ecc_uncorrectable=2))
    assert list(agent.withheld()) == ["A"]


def test_the_card_stays_withheld_between_the_receipt_and_the_summary(agent):
    agent.receipt(agent.node.record("A", "xid", xid=79), A="fell off the bus")
    agent.summary(A="healthy")  # from before the Xid
    agent.restart()
    assert agent.withheld() == {"A": "A is unhealthy: fell off the bus"}
    agent.receipt(agent.node.record("A", "clear", "operator"))
    assert agent.withheld() == {}


def test_an_xid_that_waits_for_its_log_line_withholds_its_card_too(agent):
    agent.node.delayed_xids["A"] += 1
    assert list(agent.withheld()) == ["A"]


def test_the_last_summary_outlives_the_agent_and_unknown_withholds_nothing(agent):
    agent.summary(A="unhealthy", B="unknown")
    agent.restart()
    assert agent.withheld() == {"A": "A is unhealthy: broken"}
