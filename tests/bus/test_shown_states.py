"""What a subscriber is told around an outage, without a bus."""

from datetime import UTC, datetime

from gpubus.bus.shown_states import ShownStates
from gpubus.protocol.health import DeviceHealth

NOW = datetime(2030, 1, 1, tzinfo=UTC)


def message(device, state="healthy", **fields):
    words = {"action": "none", "reason": "ok", "message": ""} | fields
    return DeviceHealth(node="n", gpu="g", device=device, state=state, time=NOW, **words)


def gist(messages):
    return [(health.device, health.state) for health in messages]


def compare(states, *stored, meanwhile=()):
    states.begin_comparing()
    for health in stored:
        states.note_stored(health)
    for health in meanwhile:
        states.receive(health)
    return states.finish_comparing(NOW)


def started(*stored, live_only=True):
    states = ShownStates(live_only=live_only)
    assert compare(states, *stored) == []
    return states


def test_only_healthy_devices_expire_and_each_once():
    states = started(message("a", gi=1, ci=0), message("b", "unhealthy"))
    (unknown,) = states.expire("away", NOW)
    assert unknown == message("a", "unknown", gi=1, ci=0, reason="unconfirmed", message="away")
    assert states.expire("away", NOW) == []


def test_while_unconfirmed_a_mild_xid_is_told_but_not_as_healthy():
    states = started()
    states.expire("away", NOW)
    (told,) = states.receive(message("a", xid=13, action="restart_app"))
    assert (told.state, told.xid, told.action) == ("unknown", 13, "restart_app")
    assert gist(states.receive(message("b", "unhealthy"))) == [("b", "unhealthy")]


def test_afterwards_each_device_gets_its_true_state_and_no_old_xid():
    states = started(message("a"), message("b"), message("c"), message("lost"))
    states.expire("away", NOW)
    states.problem = ""
    stored = (
        message("a", xid=13, reason="xid", event_id="e"),
        message("b", "unhealthy"),
        message("c"),
    )
    told = compare(states, *stored, meanwhile=[message("c", "unhealthy")])
    assert gist(told) == [("a", "healthy"), ("b", "unhealthy")]
    assert (told[0].xid, told[0].event_id) == (None, None)


def test_a_second_outage_while_comparing_restores_nothing():
    states = started(message("a"))
    states.expire("away", NOW)
    assert compare(states, message("a")) == []


def test_a_fault_missed_in_a_short_disconnection_is_told_once():
    assert gist(compare(started(message("a")), message("a", "unhealthy"))) == [("a", "unhealthy")]
    assert compare(started(message("a"), live_only=False), message("a", "unhealthy")) == []


def test_a_device_that_the_stream_has_lost_is_unknown():
    assert gist(compare(started(message("a"), message("b")), message("b"))) == [("a", "unknown")]


def test_one_who_starts_during_an_outage_is_told():
    states = ShownStates(live_only=False)
    states.expire("away", NOW)
    assert gist(compare(states, message("a"), message("b", "unhealthy"))) == [("a", "unknown")]


def test_a_replaced_leaders_late_message_is_dropped():
    states = started()
    assert states.receive(message("a", "unhealthy", term=8))
    assert states.receive(message("a", term=7)) == []
    assert states.receive(message("b"))  # An earlier release gives no term.
    states.start_over()
    assert states.receive(message("a", term=7))
