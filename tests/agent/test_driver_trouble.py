"""Hangs, errors, missing rights, pauses, resets and reboots."""

import time

import pytest

from gpubus_node_agent.hardware.gpu_operator import is_paused
from tests.rig import eventually
from tests.standins.nvml import AMPERE, UNKNOWN_ERROR

pytestmark = pytest.mark.slow

IMPATIENT = "--hang-seconds", 1.5


async def test_a_hung_card_is_unknown_and_delays_no_other(node, machine, listener):
    hung = machine.add_card("GPU-a")
    machine.add_card("GPU-b")
    await node.start(*IMPATIENT)
    hung.hung = 1
    assert "hang" in (await listener.until("GPU-a", "unknown", reason="unmonitored"))["message"]
    machine.raise_xid("GPU-b", 79)
    await listener.until("GPU-b", "unhealthy")
    hung.hung = 0
    await listener.until("GPU-a", "healthy")


async def test_when_every_call_hangs_the_log_still_counts(node, machine, listener):
    card = machine.add_card("GPU-a")
    await node.start(*IMPATIENT)
    card.hung = 1
    await listener.until("GPU-a", "unknown")
    machine.log(f"NVRM: Xid (PCI:{card.pci}): 119, Timeout waiting for RPC from GSP")
    await eventually(lambda: any(m["xid"] == 119 for m in listener.messages))
    await listener.until("GPU-a", "unhealthy")
    card.hung = 0
    await eventually(lambda: "reading" in listener.events[-1])  # A new worker has read the card.
    assert node.agent.stop() == 0


async def test_a_repeating_error_does_not_spin_nor_pass_for_healthy(node, machine, listener):
    machine.add_card("GPU-a")
    await node.start("--kernel-log", machine.folder / "absent")
    started, waits = time.monotonic(), machine.driver.waits
    machine.driver.wait_error = UNKNOWN_ERROR
    message = (await listener.until("GPU-a", "unknown"))["message"]
    assert "Unknown Error" in message and "kernel log" in message
    assert machine.driver.waits - waits < 5 + 10 * (time.monotonic() - started)
    machine.driver.wait_error = 0
    await listener.until("GPU-a", "healthy")


async def test_without_the_rights_to_see_mig_events_it_says_so(node, machine, listener):
    machine.driver.privileged = 0
    machine.add_card("GPU-mig").partition(("MIG-1", 1, 0))
    machine.add_card("GPU-plain")
    await node.start(healthy=False)
    await listener.until("GPU-plain", "healthy")
    assert "NVIDIA_MIG_MONITOR_DEVICES" in (await listener.until("GPU-mig", "unknown"))["message"]
    assert "lacks the rights" in node.agent.output


async def test_a_pause_frees_the_driver_and_only_a_reset_heals(node, machine, listener):
    shown = machine.add_card("GPU-reset-shown", remap_pending=1)
    unseen = machine.add_card("GPU-reset-unseen")
    reopened = machine.add_card("GPU-reopened")
    machine.add_card("GPU-fine")
    await node.start(healthy=False)
    await listener.until("GPU-fine", "healthy")
    for gpu in ("GPU-reset-shown", "GPU-reset-unseen", "GPU-reopened"):
        machine.raise_xid(gpu, 119)
        await listener.until(gpu, "unhealthy", xid=119)

    assert node.has_driver_open()
    node.gpubus.run("pause", "--node", "gpu-node")
    assert not node.has_driver_open()
    await node.restart_agent()
    assert "paused by an operator" in (await listener.until("GPU-fine", "unknown"))["message"]
    assert not node.has_driver_open() and len(node.uuids) == 4

    shown.reset()
    unseen.reset()
    reopened.reopen()  # Persistence mode went off and on. NVML shows the same as after a reset.
    node.gpubus.run("resume", "--node", "gpu-node", "--reset", "GPU-reset-unseen")
    await listener.until("GPU-reset-shown", "healthy", reason="recovered")
    await listener.until("GPU-reset-unseen", "healthy", reason="recovered")
    await listener.until("GPU-fine", "healthy")
    assert await node.judged("GPU-reopened") == "unhealthy"

    # It may also be said afterwards, and then ends no hold.
    await node.command("hold", "GPU-reopened", text="ticket")
    await node.command("resume", "GPU-reopened")
    await listener.until("GPU-reopened", "unhealthy", reason="held")


async def test_a_reset_in_a_pause_is_seen_wherever_the_driver_shows_it(node, machine, listener):
    asked = machine.add_card("GPU-asked", recovery_action=1)
    refused = machine.add_card("GPU-refused", reset_required=1)
    ampere = machine.add_card("GPU-ampere", architecture=AMPERE)
    hopper = machine.add_card("GPU-hopper")
    hidden = machine.add_card("GPU-hidden", remap_pending=1)
    cards = {card.uuid.decode(): card for card in (asked, refused, ampere, hopper, hidden)}
    await node.start(healthy=False)
    await listener.until("GPU-hopper", "healthy")
    for gpu, card in cards.items():
        machine.log(f"NVRM: Xid (PCI:{card.pci}): 119, pid=1, name=app, Timeout")
        await listener.until(gpu, "unhealthy", xid=119)
    hidden.partition(("MIG-hiding", 1, 0))
    await listener.until("GPU-hidden", "unhealthy", devices=1)

    await node.command("pause")
    for card in (asked, refused, ampere, hidden):
        card.reset()
    hidden.mig_enabled = 0
    ampere.partition(("MIG-a", 1, 0))
    hopper.partition(("MIG-h", 1, 0))  # with no reset
    await node.command("resume")
    for gpu in cards.keys() - {"GPU-hopper"}:
        await listener.until(gpu, "healthy")
    assert await node.judged("GPU-hopper") == "unhealthy"


async def test_zeroed_ecc_counters_are_no_reset_but_a_restarted_card_is(node, machine, listener):
    card = machine.add_card("GPU-a")
    await node.start()
    machine.raise_xid("GPU-a", 119)
    card.ecc_uncorrectable = 2
    await node.until_read(ecc_uncorrectable=2)
    card.ecc_uncorrectable = 0  # nvidia-smi -p 0
    await node.until_read(ecc_uncorrectable=0)
    assert await node.judged("GPU-a") == "unhealthy"
    card.reset()  # from outside, since the agent has the card open
    await listener.until("GPU-a", "healthy", reason="recovered")


async def test_it_follows_a_driver_upgrade(node, machine, listener):
    machine.add_card("GPU-a")
    await node.start()
    machine.driver.driver_loaded = 0
    await listener.until("GPU-a", "unknown", reason="unmonitored")
    machine.driver.driver_version, machine.driver.driver_loaded = b"600.1", 1
    await listener.until("GPU-a", "healthy")
    await eventually(lambda: node.inventory["driver_version"] == "600.1")
    machine.raise_xid("GPU-a", 79)
    await listener.until("GPU-a", "unhealthy")


async def test_after_a_reboot_cards_return_or_are_replaced(node, machine, listener):
    machine.add_card("GPU-mended")
    worn, swapped = machine.add_card("GPU-worn"), machine.add_card("GPU-swapped")
    await node.start()
    for gpu in ("GPU-mended", "GPU-worn", "GPU-swapped"):
        machine.raise_xid(gpu, 79)
    await listener.until(None, "unhealthy")
    node.agent.kill()
    machine.reboot()
    worn.remap_failed, swapped.uuid = 1, b"GPU-new"
    node.start_agent()

    await listener.until("GPU-mended", "healthy", reason="recovered")
    await listener.until("GPU-worn", "unhealthy", reason="remap_failed")
    await listener.until("GPU-new", "healthy", devices=2)
    await eventually(lambda: listener.states("GPU-swapped") == {})


async def test_it_lets_go_while_the_gpu_operator_pauses(node, machine, listener, cluster):
    def label(value):
        labels = {"nvidia.com/gpu.deploy.dcgm-exporter": value}
        cluster.patch("Node", "gpu-node", {"metadata": {"labels": labels}})

    machine.add_card("GPU-a")
    cluster.create_node("gpu-node", labels={"nvidia.com/gpu.deploy.device-plugin": "false"})
    await node.start("--kubeconfig", cluster.kubeconfig, "--delivery", "none")
    label("paused-for-driver-upgrade")
    assert "GPU Operator" in (await listener.until("GPU-a", "unknown"))["message"]
    assert not node.has_driver_open()
    label("true")
    await listener.until("GPU-a", "healthy")


def test_a_mig_change_is_a_pause_too():
    assert is_paused({"nvidia.com/gpu.deploy.dcgm": "paused-for-mig-change"})
    assert not is_paused({"nvidia.com/gpu.deploy.dcgm": "false", "note": "paused-for-lunch"})
