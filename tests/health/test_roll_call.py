"""When a new leader may confirm the verdicts that it has inherited."""

import pytest

from tests.health.stepped_fleet import Fleet


@pytest.mark.parametrize(("remaining_seconds", "waits_seconds"), [(28, 23), (20, 15), (-600, 10)])
async def test_a_dead_node_is_unknown_before_a_confirmation(remaining_seconds, waits_seconds):
    fleet = Fleet()
    fleet.start("alive", "GPU-a")
    fleet.agents.remove(fleet.start("dead", "GPU-d"))
    fleet.start_health()
    fleet.health.restore_confirmation(remaining_seconds)
    assert set(fleet.wait(waits_seconds - 1).values()) == {"ok"}
    assert not fleet.health.is_current()
    assert fleet.wait(1) == {("alive", "GPU-a"): "ok", ("dead", "GPU-d"): "agent_silent"}
    assert fleet.health.is_current()


async def test_nothing_is_confirmed_while_an_event_from_the_outage_is_unjudged():
    fleet = Fleet()
    agent = fleet.start("n", "GPU-a")
    agent.record("GPU-a", "xid", xid=79)
    fleet.start_health()
    agent.say_hello(fleet.health)
    assert not fleet.health.is_current()
    assert fleet.wait(1) == {("n", "GPU-a"): "xid"}
    assert fleet.health.is_current()
