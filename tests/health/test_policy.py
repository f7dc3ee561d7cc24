import pytest

from gpubus.base.errors import UserError
from gpubus.xids import CATALOG
from gpubus_health.policy import Policy, PolicySettings


def nvlink(unit, severity, info=0x00000021):
    return f"{unit}  {severity}   XC0 i0 Link 03 ({info:#010x} 0x00000002 0x00000000 0x00000000)"


def test_the_table_has_every_code_of_the_catalog():
    assert sorted(CATALOG) == list(range(1, 173))


@pytest.mark.parametrize(
    ("action", "xids"),
    [
        ("ignore", [43, 45, 63, 92, 121, 163, 171]),
        ("restart_app", [8, 13, 31, 68, 85, 94, 105, 135, 139]),
        ("reset_gpu", [48, 64, 74, 95, 119, 120, 140]),
        ("reboot_node", [79, 151]),
        ("support", [54, 61, 142]),
    ],
)
def test_most_codes_are_judged_by_number_alone(action, xids):
    for recovery_action in (None, 0, 1):
        assert {Policy().action(xid, "", recovery_action) for xid in xids} == {action}


@pytest.mark.parametrize(
    ("xid", "text", "recovery_action", "action"),
    [
        (109, "", None, "restart_app"),
        (109, "", 0, "restart_app"),
        (109, "", 1, "reset_gpu"),
        (999, "", None, "support"),
        (999, "", 0, "restart_app"),
        (999, "", 2, "reboot_node"),
        (144, nvlink("SAW_MVB", "Nonfatal"), None, "ignore"),
        (144, nvlink("SAW_MVB", "Fatal"), 0, "reset_gpu"),
        (149, nvlink("NETIR_LINK_EVT", "Fatal", 0x004001C6), None, "reset_gpu"),
        (149, nvlink("NETIR_LINK_EVT", "Fatal", 0x026001C6), None, "ignore"),
        (145, "", None, "reset_gpu"),
        (145, "", 0, "ignore"),
        (145, "words of a newer driver", 4, "reset_gpu"),
        (154, "action changed from 0x0 (None) to 0x2 (Node Reboot Required)", 0, "reboot_node"),
        (154, "action changed from 0x1 (GPU Reset Required) to 0x0 (None)", 1, "ignore"),
        (154, "", 1, "reset_gpu"),
        # A process whose name imitates the end of a line
        (145, nvlink("x", "Fatal") + ", " + nvlink("RLW_REQ", "Nonfatal"), None, "ignore"),
        (154, ") to 0x0 (a), changed from 0x0 (None) to 0x1 (Reset)", None, "reset_gpu"),
    ],
)
def test_some_are_decided_by_their_text_or_the_driver(xid, text, recovery_action, action):
    assert Policy().action(xid, text, recovery_action) == action


@pytest.mark.parametrize(
    ("disable", "enable", "grave"),
    [
        ("", "", {48, 79}),
        (" 48, junk,,-1", "", {79}),
        ("all", "", set()),
        ("13,XIDS", "", set()),
        ("", "13", {13, 48, 79}),
        ("48,79", "48", {48}),
        ("", "All", {13, 43, 48, 79}),
        ("all,13", "xids", {13, 43, 48, 79}),
        ("all", "79", {79}),
    ],
)
def test_the_device_plugins_variables(disable, enable, grave):
    policy = Policy.read((), {"DP_DISABLE_HEALTHCHECKS": disable, "DP_ENABLE_HEALTHCHECKS": enable})
    mild = ("ignore", "restart_app")
    assert {xid for xid in (13, 43, 48, 79) if policy.action(xid) not in mild} == grave


def test_an_override_beats_the_table_and_the_variables():
    policy = Policy.read(["109 = Reset_GPU", "79=ignore"], {"DP_ENABLE_HEALTHCHECKS": "79"})
    assert (policy.action(109), policy.action(79)) == ("reset_gpu", "ignore")


@pytest.mark.parametrize("entry", ["79", "79=fatal", "x=ignore", "-1=ignore"])
def test_a_bad_override_is_refused_by_name(entry):
    with pytest.raises(UserError, match=r"--xid-actions.*reboot_node"):
        Policy.read([entry], {})


def test_checks_are_ignored_by_name():
    policy = Policy.from_settings(PolicySettings(ignore_checks=(" Fabric_Not_Ready",)), {})
    assert not policy.heeds("fabric_not_ready") and policy.heeds("fabric_failed")
    with pytest.raises(UserError, match=r"--ignore-checks: 'fabric' .*fabric_not_ready"):
        Policy.from_settings(PolicySettings(ignore_checks=("fabric",)), {})
