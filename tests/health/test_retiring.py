"""Nodes that are forgotten on request, and what is kept of cards that are on no node."""

from datetime import timedelta

import pytest

from gpubus.base.errors import UserError
from gpubus_health.fleet_health import spare_records
from tests.health.stepped_fleet import NOW, Fleet

LATER = NOW + timedelta(days=8)


def with_a_fault(name="n", prefix=""):
    fleet = Fleet()
    agent = fleet.start(name, f"{prefix}sound", f"{prefix}broken")
    agent.record(f"{prefix}broken", "xid", xid=48)
    fleet.wait(1)
    return fleet, agent


def retire(fleet, agent, *, running=False):
    if not running:
        fleet.agents.remove(agent)
        fleet.wait(10)
    dropped, kept = fleet.health.retire(agent.node, NOW, even_if_running=running)
    fleet.write()
    for gpu in dropped:
        del fleet.records[gpu]
    del fleet.summaries[agent.node]
    return dropped, kept


def test_only_a_known_node_whose_agent_is_quiet():
    fleet, _ = with_a_fault("gpu-1")
    with pytest.raises(UserError, match="no node is named gpu1; did you mean gpu-1"):
        fleet.health.retire("gpu1", NOW, even_if_running=True)
    with pytest.raises(UserError, match="stop it, and try again 10 seconds later"):
        fleet.health.retire("gpu-1", NOW, even_if_running=False)


@pytest.mark.parametrize("name", ["n", "another"])
def test_a_fault_outlives_its_node_and_a_change_of_leader(name):
    fleet, agent = with_a_fault()
    assert retire(fleet, agent) == ({"sound"}, {"broken"})
    assert (fleet.health.published(), fleet.health.count_silent()) == ({}, 0)
    fleet.start_health()
    assert fleet.wait(60) == {}
    assert fleet.health.drop_spare_record(LATER) is None
    fleet.started = 0  # the same boot, so nothing has cured the card
    fleet.start(name, "sound", "broken")
    assert fleet.wait(1) == {(name, "sound"): "ok", (name, "broken"): "xid"}


def test_an_agent_that_still_runs_brings_its_node_back_as_it_was():
    fleet, agent = with_a_fault()
    before = fleet.shown()
    retire(fleet, agent, running=True)
    assert fleet.wait(10) == before


def test_subscribers_hear_that_each_device_is_removed():
    fleet, _ = with_a_fault()
    fleet.health.retire("n", NOW, even_if_running=True)
    last = {group.gpu: (group.state, group.reason) for *_, group in fleet.health.take().notices}
    assert last == {"sound": ("unknown", "removed"), "broken": ("unhealthy", "removed")}


def test_a_card_that_was_written_off_is_dropped_in_time():
    fleet, agent = with_a_fault()
    agent.record("sound", "gone")
    agent.record("sound", "clear")
    assert fleet.wait(1) == {("n", "broken"): "xid"}
    assert fleet.health.drop_spare_record(NOW) is None
    assert fleet.health.drop_spare_record(LATER) == "sound"
    assert fleet.health.drop_spare_record(LATER) is None
    assert fleet.health.records.keys() == {"broken"}


def test_past_the_limit_the_oldest_fault_is_dropped(monkeypatch):
    monkeypatch.setattr(spare_records, "MAX_SPARE_RECORDS", 2)
    fleet = Fleet()
    for day in (2, 1, 3):
        fleet.start("n", f"GPU-{day}").record(f"GPU-{day}", "xid", xid=48)
        fleet.wait(1)
        fleet.agents.clear()
        fleet.health.retire("n", NOW + timedelta(days=day), even_if_running=True)
    assert [fleet.health.drop_spare_record(NOW) for _ in range(2)] == ["GPU-1", None]
