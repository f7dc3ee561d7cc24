"""What takes a device out of service, and what brings it back."""

import pytest
from msgspec.structs import replace

from gpubus.protocol.agent import Alarm
from gpubus_health.faults import MAX_FAULTS
from gpubus_health.gpu_state import GpuState
from gpubus_health.policy import Policy
from tests.health.cards import Story

MIG = ("MIG-00", 0, 0), ("MIG-01", 0, 1), ("MIG-10", 1, 0)


def asks(before, after):
    return f"GPU recovery action changed from {before:#x} (Some Words) to {after:#x} (Other Words)"


def test_the_gravest_fault_is_shown_whatever_the_order():
    for xids in [(48, 79, 13), (79, 48, 13), (13, 79, 48)]:
        story = Story()
        for xid in xids:
            story.xid(xid)
        assert [(g.xid, g.action) for g in story.groups] == [(79, "reboot_node")]


def test_application_faults_never_add_up():
    story = Story()
    for _ in range(5):
        story.xid(45).wait(hours=4)
    for _ in range(1000):
        story.xid(13)
    assert story.reason == "ok" and story.state.strikes == ()


def test_neither_time_nor_an_agent_restart_heals():
    story = Story(recovery_action=0).xid(119).wait(days=400).check(recovery_action=0)
    story.journal = "started empty"
    assert story.check(recovery_action=0).reason == "xid"


def test_a_reboot_heals_only_a_card_that_passes_its_checks():
    assert Story().xid(79).reboot().reason == "ok"
    story = Story().xid(64).check(remap_failed=True)
    assert story.reboot(remap_failed=True).reason == "remap_failed"
    assert len(story.state.strikes) == 1  # It was never healthy in between.


def test_a_reboot_heals_a_card_known_only_from_the_log():
    story = Story()
    story.state = GpuState(gpu="GPU-a")
    assert story.xid(79, source="kernel_log", log_position=3).reboot().reason == "ok"
    story.state = GpuState(gpu="GPU-a")
    assert story.xid(79, source="kernel_log", log_position=3).send("check").check().reason == "xid"


def test_a_reset_heals_once_the_checks_have_followed():
    story = Story().xid(48).send("reset")
    assert story.reason == "xid"
    assert story.check().reason == "ok" and story.change.reason == "recovered"


def test_a_fault_after_the_reset_outlasts_it():
    assert Story().xid(48).send("reset").xid(48).check().reason == "xid"


def test_the_driver_withdrawing_its_request_for_a_reset_is_evidence():
    assert Story().xid(48).check(recovery_action=1).check(recovery_action=0).reason == "ok"
    assert Story().xid(48).xid(154, text=asks(0, 1)).check(recovery_action=0).reason == "ok"
    # A drain of peer traffic ends without a reset.
    assert Story().check(recovery_action=3).check(recovery_action=0).reason == "ok"
    assert Story().xid(48).check(recovery_action=3).check(recovery_action=0).reason == "xid"


def test_a_remap_that_took_effect_is_evidence():
    story = Story().xid(48).check(remap_pending=True)
    assert story.check(remap_pending=None).reason == "xid"  # The driver would not say.
    assert story.check(remap_pending=True).check(remap_pending=False).reason == "ok"


def test_the_driver_answering_again_is_evidence():
    assert Story().xid(119).check(reset_required=True).check().reason == "ok"
    assert Story().xid(119).check(reset_required=True).send("check").reason == "xid"


def test_a_falling_ecc_count_is_no_evidence():
    assert Story().xid(48).check(ecc_uncorrectable=2).check(ecc_uncorrectable=0).reason == "xid"


def test_a_retired_page_ends_the_memory_fault_and_no_other():
    story = Story().xid(48).check(retirement_pending=True)
    assert story.check(retirement_pending=False).reason == "ok"
    story = Story().xid(48).xid(119).check(retirement_pending=True)
    assert [g.xid for g in story.check(retirement_pending=False).groups] == [119]


@pytest.mark.parametrize(
    ("reading", "reason", "action"),
    [
        ({"ecc_uncorrectable": 1}, "ecc_errors", "reset_gpu"),
        ({"remap_pending": True}, "remap_pending", "reset_gpu"),
        ({"remap_failed": True}, "remap_failed", "support"),
        ({"retirement_pending": True}, "remap_pending", "reset_gpu"),
        ({"sram_failed": True}, "sram_errors", "support"),
        ({"reset_required": True}, "recovery_action", "reset_gpu"),
        ({"fabric_error": "It failed"}, "fabric_failed", "inspect"),
        ({"recovery_action": 1}, "recovery_action", "reset_gpu"),
        ({"recovery_action": 2}, "recovery_action", "reboot_node"),
        ({"recovery_action": 99}, "recovery_action", "support"),
        ({"alarm": Alarm("0x1", "reset_gpu", "too hot")}, "vendor_alarm", "reset_gpu"),
    ],
)
def test_polled_faults_count_at_start_and_later_until_cleared(reading, reason, action):
    for story in (Story(**reading), Story().check(**reading)):
        assert [(g.state, g.reason, g.action) for g in story.groups] == [
            ("unhealthy", reason, action)
        ]
        assert story.send("clear").check(**reading).reason == "ok"
    assert Story(policy=Policy(disable_all=True), **reading).reason == "ok"
    assert Story(policy=Policy(ignored_checks={reason}), **reading).reason == "ok"


def test_a_vendor_alarm_lasts_as_long_as_it_is_reported():
    assert Story(alarm=Alarm("0x1", "reset_gpu", "too hot")).check().reason == "ok"


def test_a_memory_xid_explains_the_counters_once():
    story = Story().xid(94).check(ecc_uncorrectable=1, remap_pending=True)
    assert story.reason == "ok"
    assert story.wait(hours=1).check(ecc_uncorrectable=2, remap_pending=True).reason == "ecc_errors"


def test_siblings_go_out_only_on_a_fact_about_the_whole_card():
    story = Story(*MIG).xid(48, gi=1).check(ecc_uncorrectable=1, recovery_action=0)
    assert story.out == {"MIG-10": "xid"}
    story.check(ecc_uncorrectable=1, recovery_action=1)
    assert story.out == {"MIG-00": "recovery_action", "MIG-01": "recovery_action", "MIG-10": "xid"}
    assert len(Story(*MIG).xid(154, gi=1, text=asks(0, 1)).out) == 3
    assert len(Story(*MIG).send("gone").out) == 3


def test_a_recreated_mig_instance_starts_clean_and_its_neighbours_do_not():
    story = Story(*MIG).xid(119, ci=0)
    assert story.repartition(*MIG[:2], ("MIG-new", 1, 0)).out == {"MIG-00": "xid"}
    # A new compute instance inside a GPU instance that failed is no way out.
    story = Story(*MIG).xid(119, gi=0).repartition(MIG[0], ("MIG-new", 0, 1), MIG[2])
    assert set(story.out) == {"MIG-00", "MIG-new"}
    assert len(Story(*MIG).xid(79).repartition(("MIG-new", 2, 0)).out) == 1


@pytest.mark.parametrize("pending", [True, None])  # NVML may not say while instances exist.
def test_recreating_an_instance_does_not_mend_its_memory(pending):
    story = Story(*MIG).xid(48, gi=1).check(ecc_uncorrectable=1, remap_pending=pending)
    assert story.out == {"MIG-10": "xid"}
    story.repartition(*MIG[:2], ("MIG-new", 1, 0), ecc_uncorrectable=1, remap_pending=pending)
    assert story.out == dict.fromkeys(["MIG-00", "MIG-01", "MIG-new"], "remap_pending")
    assert story.repartition(ecc_uncorrectable=1, remap_pending=True).reason == "remap_pending"
    assert story.check(ecc_uncorrectable=0, remap_pending=False).reason == "ok"


def test_a_memory_error_that_left_no_remap_goes_with_its_instance():
    assert Story(*MIG).xid(48, gi=1).repartition(("MIG-new", 1, 0), remap_pending=False).out == {}


def test_a_memory_xid_of_an_instance_long_gone_excuses_nothing():
    story = Story(*MIG).xid(48, gi=5).check(ecc_uncorrectable=1)
    assert set(story.out.values()) == {"ecc_errors"} and len(story.out) == 3


def test_a_mig_card_without_instances_still_shows_its_fault():
    story = Story(*MIG)
    story.card = replace(story.card, mig=(), devices=())
    assert story.check().groups == ()
    assert [(g.devices, g.state, g.xid) for g in story.xid(79).groups] == [((), "unhealthy", 79)]


def test_an_xid_may_come_before_its_instance_is_described():
    assert Story(*MIG).xid(48, gi=5).repartition(("MIG-5", 5, 0)).out == {"MIG-5": "xid"}
    assert Story(*MIG).xid(48, gi=5).wait(hours=1).repartition(("MIG-5", 5, 0)).out == {}


def test_three_failures_in_a_day_keep_a_card_out_until_cleared():
    story = Story()
    for _ in range(2):
        assert story.xid(79).xid(48).wait(hours=11).reboot().reason == "ok"
    assert story.xid(79).reboot().reason == "repeated_faults"
    assert story.wait(days=9).reboot().reason == "repeated_faults"
    assert story.send("clear").reason == "ok"
    assert story.xid(79).reboot().reason == "ok"


def test_three_failures_over_more_than_a_day_do_not():
    story = Story()
    for _ in range(6):
        assert story.xid(79).wait(hours=12, minutes=1).reboot().reason == "ok"


def test_a_hold_outlasts_a_reboot_and_is_no_strike():
    story = Story().send("hold", text="loose cable").xid(79)
    assert story.reason == "xid" and "loose cable" in story.groups[0].message
    assert story.reboot().reason == "held" and len(story.state.strikes) == 1
    assert story.send("clear").reason == "ok"


def test_a_moved_card_keeps_its_record_and_its_old_node_has_no_say():
    story = Story().xid(48).send("gone")
    story.node, story.boot = "other", "other's boot"
    assert story.check().reason == "xid" and story.state.node == "other"
    story.node = "n"
    assert story.send("clear").send("gone").reason == "xid"


def test_lines_that_were_judged_before_are_old_to_an_agent_that_starts_empty():
    story = Story().xid(79, source="kernel_log", log_position=10).send("clear", log_position=10)
    story.journal = "started empty"
    assert story.check().xid(79, source="kernel_log", log_position=10).reason == "ok"
    assert story.xid(79, source="kernel_log", log_position=11).reason == "xid"
    # Positions start again with each boot.
    assert story.reboot().xid(79, source="kernel_log", log_position=3).reason == "xid"


def test_an_unmonitored_card_is_unknown_unless_it_is_unhealthy():
    story = Story(*MIG).xid(48, gi=1).send("check", unmonitored="paused")
    assert [(g.state, g.reason) for g in story.groups] == [
        ("unknown", "unmonitored"),
        ("unhealthy", "xid"),
    ]


def test_a_record_stays_small_and_errs_towards_unhealthy():
    story = Story(*MIG)
    for xid in range(1000, 1300):
        story.xid(xid, gi=0)
    assert len(story.state.faults) <= MAX_FAULTS and {"MIG-00", "MIG-01"} <= set(story.out)
