"""Verdicts on what has no Xid: the fabric, the kernel's other errors, and slowness."""

import pytest
from msgspec.structs import replace

from gpubus.protocol.agent import Alarm
from gpubus_health import verdicts
from gpubus_health.faults import DegradedOut
from gpubus_health.policy import Policy
from tests.health.cards import Story

HOT = ("heat is slowing its clocks",)
SXID = Alarm("sxid", "reset_gpu", "SXid 20034: fatal error of the NVSwitch")


def verdict(story):
    (group,) = story.groups
    return group.state, group.reason


@pytest.mark.parametrize(
    ("sign", "reason"),
    [("fabric_registering", "fabric_not_ready"), ("compute_prohibited", "compute_prohibited")],
)
def test_a_card_that_cannot_run_cuda_yet_is_unknown_for_however_long(sign, reason):
    story = Story(**{sign: True}).wait(days=9).check(**{sign: True})
    assert verdict(story) == ("unknown", reason)
    assert verdict(story.check()) == ("healthy", "ok") and story.state.strikes == ()
    assert verdict(Story().xid(79).check(**{sign: True})) == ("unhealthy", "xid")
    assert Story(policy=Policy(ignored_checks={reason}), **{sign: True}).reason == "ok"


def test_a_card_follows_its_fabric_back_unaided_however_often():
    story = Story()
    for _ in range(5):
        assert verdict(story.check(fabric_error="It failed")) == ("unhealthy", "fabric_failed")
        assert story.check().reason == "ok" and story.change.reason == "recovered"
    assert story.xid(48).check(fabric_error="It failed").check().reason == "xid"


def test_a_logged_fault_lasts_until_a_reset_and_counts_once():
    story = Story().send("fault", "kernel_log", alarm=SXID, log_position=5)
    assert story.wait(days=9).check().reason == "sxid"
    assert story.send("reset").check().reason == "ok"
    story.journal = "started empty"
    assert story.check().send("fault", "kernel_log", alarm=SXID, log_position=5).reason == "ok"
    assert Story(policy=Policy(ignored_checks={"sxid"})).send("fault", alarm=SXID).reason == "ok"


def test_a_degraded_card_stays_in_service_and_shows_why():
    story = Story().check(degraded=HOT)
    assert verdict(story) == ("healthy", "degraded") and HOT[0] in story.groups[0].message
    assert story.change.reason == "degraded"
    assert story.check(degraded=HOT).change is None  # The agent repeats it.
    assert story.check().reason == "ok" and story.change.reason == "recovered"


def test_a_mild_xid_does_not_hide_that_a_card_is_degraded():
    story = Story(degraded=HOT).xid(13)
    (told,) = verdicts.told(story.state, story.groups, story.event, story.change)
    assert (told.reason, told.xid, told.action) == ("degraded", 13, "restart_app")
    assert HOT[0] in told.message and "Xid 13" in told.message


def test_a_minor_alarm_degrades_a_chip():
    story = Story(alarm=Alarm("0x80E01801", "ignore", "a minor alarm"))
    assert verdict(story) == ("healthy", "degraded") and "0x80E01801" in story.groups[0].message


def test_a_degraded_card_is_out_only_while_the_cap_has_room_and_that_is_no_strike():
    story = Story(degraded=HOT)
    for _ in range(4):
        story.cap_has_room = True
        assert verdict(story.check(degraded=HOT)) == ("unhealthy", "degraded")
        assert verdict(story.reboot(degraded=HOT)) == ("unhealthy", "degraded")
        assert verdict(story.check()) == ("healthy", "ok")
    story.check(degraded=HOT).cap_has_room = False
    assert verdict(story.check(degraded=HOT)) == ("healthy", "degraded")


def test_the_cap_counts_only_other_cards_that_are_still_out():
    story = Story()
    story.cap_has_room = True
    out = story.check(degraded=HOT).state
    states = {"GPU-a": out}
    cap = DegradedOut(states, 1)
    cap.note(out)
    assert cap.has_room("GPU-a") and not cap.has_room("GPU-b")
    cap.note(replace(out, node=None))  # written off
    assert cap.has_room("GPU-b")
    cap.note(out)
    states.clear()  # forgotten
    assert cap.has_room("GPU-b")
    assert not DegradedOut(states, 0).has_room("GPU-b")
