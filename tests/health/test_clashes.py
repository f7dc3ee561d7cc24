"""Two nodes that report one UUID, and two agents that use one node name."""

import json

import pytest

from tests.health.harness import QUICK_AGENT
from tests.health.stepped_fleet import Fleet
from tests.rig import eventually

BOTH_CLASH = {("a", "GPU-x"): "uuid_clash", ("b", "GPU-x"): "uuid_clash"}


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
