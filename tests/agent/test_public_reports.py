"""Faults that users have reported against other projects, each reduced to its smallest input.

DP is NVIDIA/k8s-device-plugin, DRA is kubernetes-sigs/dra-driver-nvidia-gpu, NVS is
NVIDIA/NVSentinel. test_nvml.py has three more: DP 1929 (every replica, and a GI without a CI),
DRA 427 and 563 (state follows the UUID), and DRA 1115 (unified memory).
"""

import pytest

from tests.rig import eventually
from tests.standins.nvml import GPU_IS_LOST, MIG_CHANGE_EVENT, UNKNOWN_ERROR

pytestmark = pytest.mark.slow


async def test_a_contained_memory_error_leaves_the_card_in_service(node, machine, listener):
    """DP 1014"""
    card = machine.add_card("GPU-a", recovery_action=0)
    await node.start()
    machine.raise_xid("GPU-a", 94)
    card.ecc_uncorrectable = card.remap_pending = 1
    await node.until_read(remap_pending=True)
    await node.judged("GPU-a")
    assert {message["state"] for message in listener.messages} == {"healthy"}


async def test_a_restart_does_not_heal(node, machine, listener):
    """DP 111"""
    machine.add_card("GPU-a")
    await node.start()
    machine.raise_xid("GPU-a", 119)
    await listener.until("GPU-a", "unhealthy")
    await node.restart_agent()
    assert await node.judged("GPU-a") == "unhealthy"


async def test_polling_finds_memory_errors_that_raised_no_event(node, machine, listener):
    """DP 267"""
    machine.add_card("GPU-at-start", ecc_uncorrectable=1)
    later = machine.add_card("GPU-later")
    await node.start(healthy=False)
    await listener.until("GPU-later", "healthy")
    later.ecc_uncorrectable = 1
    await listener.until(None, "unhealthy", devices=4, reason="ecc_errors")
    assert all(m["state"] == "unhealthy" for m in listener.messages if m["gpu"] == "GPU-at-start")


async def test_one_lost_card_leaves_the_others_in_service(node, machine, listener):
    """DP 2038 and 231. Only the wait's error, which names no card, can prompt this poll."""
    cards = [machine.add_card(f"GPU-{name}") for name in "abcd"]
    await node.start("--poll-seconds", 3600)
    cards[1].error = machine.driver.wait_error = GPU_IS_LOST
    await listener.until("GPU-b", "unhealthy", reason="gpu_lost")
    await eventually(lambda: node.uuids == ["GPU-a", "GPU-c", "GPU-d"])

    # The wait keeps failing, so the kernel log must carry the others' faults.
    assert await node.judged("GPU-a") == "healthy"
    machine.log(f"NVRM: Xid (PCI:{cards[2].pci}): 48, DBE")
    await listener.until("GPU-c", "unhealthy", xid=48)
    assert set(listener.states("GPU-d").values()) == {"healthy"}


async def test_a_card_that_vanishes_without_an_xid_is_withdrawn(node, machine, listener):
    """DP 502"""
    card = machine.add_card("GPU-a")
    machine.add_card("GPU-b")
    await node.start()
    card.present = 0
    await listener.until("GPU-a", "unhealthy", reason="gpu_lost")
    await eventually(lambda: node.uuids == ["GPU-b"])
    card.present = 1
    await listener.until("GPU-a", "healthy", reason="recovered")


async def test_a_fault_of_the_parent_takes_out_every_partition(node, machine, listener):
    """DRA 1316"""
    machine.add_card("GPU-a").partition(("MIG-1", 1, 0), ("MIG-2", 2, 0))
    await node.start()
    machine.raise_xid("GPU-a", 79)
    await listener.until("GPU-a", "unhealthy", devices=2)


async def test_fresh_mig_devices_are_healthy_and_an_error_is_shown(node, machine, listener):
    """HAMi 1950"""
    card = machine.add_card("GPU-a")
    card.partition(("MIG-old", 1, 0))
    await node.start("--poll-seconds", 3600)
    machine.raise_xid("GPU-a", 119, gi=1)
    await listener.until("GPU-a", "unhealthy")

    card.partition(("MIG-new", 1, 0), ("MIG-newer", 2, 0))
    machine.raise_event("GPU-a", MIG_CHANGE_EVENT)
    await listener.until("GPU-a", "healthy", devices=2)
    assert set(listener.states()) == {"MIG-new", "MIG-newer"}
    await eventually(lambda: len(node.inventory["gpus"][0]["mig"]) == 2)

    card.instances[1].error = UNKNOWN_ERROR
    machine.raise_event("GPU-a", MIG_CHANGE_EVENT)
    assert "Unknown Error" in (await listener.until("GPU-a", "unknown"))["message"]
    card.instances[1].error = 0
    await listener.until("GPU-a", "healthy")


async def test_application_faults_are_only_recorded(node, machine, listener):
    """NVS 911 and 1710"""
    machine.add_card("GPU-a")
    await node.start()
    for xid in [31, *[45] * 5, *[13] * 1000]:
        machine.raise_xid("GPU-a", xid)
    await eventually(lambda: sum(m["xid"] is not None for m in listener.messages) == 2 * 1006)
    assert {message["state"] for message in listener.messages} == {"healthy"}


async def test_a_card_that_fell_off_without_an_xid_line_is_noticed(node, machine, listener):
    """NVS 155"""
    card = machine.add_card("GPU-a")
    await node.start()
    machine.log(
        f"NVRM: The NVIDIA GPU {card.pci}.0\\x0aNVRM: (PCI ID: 10de:20b5) installed in this system"
        " has\\x0aNVRM: fallen off the bus and is not responding to commands."
    )
    await listener.until("GPU-a", "unhealthy", xid=79, action="reboot_node")
