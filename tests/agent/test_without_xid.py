"""Faults and slowness that raise no Xid, from the stand-in library to a subscriber."""

import pytest

from tests.rig import eventually
from tests.standins import nvml

pytestmark = pytest.mark.slow

SWITCH_BUS = 0xC4
POWER_CAP, SLOWDOWN, SOFTWARE_THERMAL, POWER_BRAKE = 0x4, 0x8, 0x20, 0x80


def sxid(code, text):
    return f"nvidia-nvswitch1: SXid (PCI:0000:{SWITCH_BUS:x}:00.0): {code}, {text}"


async def test_polled_signs_take_a_card_out_and_it_returns_when_they_end(node, machine, listener):
    joined = {"fabric_state": nvml.FABRIC_COMPLETED, "fabric_summary": nvml.FABRIC_HEALTHY}
    cases = {
        "GPU-refuses-counters": ({"reset_required": 1}, "unhealthy", "recovery_action"),
        "GPU-refuses-all": ({"error": nvml.RESET_REQUIRED}, "unhealthy", "recovery_action"),
        "GPU-t4": ({"retirement_pending": 1}, "unhealthy", "remap_pending"),
        "GPU-prohibited": ({"compute_mode": 2}, "unknown", "compute_prohibited"),
        "GPU-unstarted": ({"fabric_state": nvml.FABRIC_NOT_STARTED}, "unknown", "fabric_not_ready"),
        # As in shared-NVSwitch mode, until its partition is activated.
        "GPU-no-partition": (
            {"fabric_state": nvml.FABRIC_IN_PROGRESS, "fabric_summary": nvml.FABRIC_UNHEALTHY},
            "unknown",
            "fabric_not_ready",
        ),
        "GPU-left-partition": (
            {"fabric_mask": nvml.FABRIC_NO_PARTITION, "fabric_summary": nvml.FABRIC_UNHEALTHY},
            "unknown",
            "fabric_not_ready",
        ),
        "GPU-refused": ({"fabric_status": nvml.TIMEOUT}, "unhealthy", "fabric_failed"),
        "GPU-sick": ({"fabric_summary": nvml.FABRIC_UNHEALTHY}, "unhealthy", "fabric_failed"),
        "GPU-limited": ({"fabric_summary": nvml.FABRIC_LIMITED}, "healthy", "degraded"),
    }
    cards = {gpu: machine.add_card(gpu, **joined) for gpu in cases}
    cards["GPU-t4"].architecture = nvml.TURING
    worn = machine.add_card("GPU-worn")
    await node.start()
    worn.sram_failed = 1
    for gpu, (fields, *_) in cases.items():
        for field, value in fields.items():
            setattr(cards[gpu], field, value)
    await listener.until("GPU-worn", "unhealthy", reason="sram_errors", action="support")
    for gpu, (fields, state, reason) in cases.items():
        await listener.until(gpu, state, reason=reason)
        for field in reversed(fields):
            setattr(cards[gpu], field, joined.get(field, 0))
    for gpu, (_, state, _) in cases.items():
        await listener.until(gpu, "healthy", reason="ok" if state == "unknown" else "recovered")


async def test_an_older_driver_is_asked_about_its_fabric_the_older_way(node, machine, listener):
    machine.driver.newest_fabric_version = 1
    card = machine.add_card("GPU-a", fabric_state=nvml.FABRIC_IN_PROGRESS)
    await node.start(healthy=False)
    await listener.until("GPU-a", "unknown", reason="fabric_not_ready")
    # It is said again while it lasts, so that a health service that is upgraded learns of it.
    await eventually(lambda: len({e["id"] for e in listener.events if "reading" in e}) >= 2)
    card.fabric_state = nvml.FABRIC_COMPLETED
    await listener.until("GPU-a", "healthy")


async def test_the_kernels_pcie_and_switch_errors_reach_their_cards(node, machine, listener):
    cards = [machine.add_card(f"GPU-{name}") for name in "abc"]
    for index, card in enumerate(cards):
        card.link_to((SWITCH_BUS, 10 * index), (SWITCH_BUS, 10 * index + 2))
    await node.start()
    machine.log(sxid(28006, "Non-fatal, Link 20 MC TS crumbstore MCTO"))
    machine.log(f"nvidia {cards[0].pci}.0: AER: can't recover (no error_detected callback)")
    cards[1].links[1].state = nvml.LINK_DOWN
    machine.log(sxid(20034, "Fatal, Link 12 LTSSM Fault Up"))
    await listener.until("GPU-a", "unhealthy", reason="pcie_failed", action="reboot_node")
    await listener.until("GPU-b", "unhealthy", reason="sxid", action="reset_gpu")
    assert await node.judged("GPU-c") == "healthy"

    machine.log(sxid(20034, "Fatal, Link 63 LTSSM Fault Up"))  # It leads to no GPU.
    await listener.until(None, "unhealthy", devices=6, action="reboot_node")


async def test_a_card_that_never_answered_is_shown_by_its_address(node, machine, listener):
    machine.add_card("GPU-a")
    unstarted = machine.add_card("GPU-unstarted", present=0)
    fallen = machine.add_card("GPU-fallen", error=nvml.GPU_IS_LOST)
    silent = machine.add_card("GPU-silent", error=nvml.UNKNOWN_ERROR)
    machine.add_card("GPU-of-a-vm", present=0, bus=0xE0)
    (machine.folder / "pci/0000:e0:00.0/driver").unlink()
    machine.log(f"NVRM: GPU {unstarted.pci}.0: RmInitAdapter failed! (0x24:0x72:1568)")
    machine.log(f"NVRM: GPU at PCI:{fallen.pci}: GPU-fallen")
    machine.log(f"NVRM: Xid (PCI:{fallen.pci}): 79, GPU has fallen off the bus.")
    await node.start(healthy=False)

    causes = {unstarted.pci: "RmInitAdapter", fallen.pci: "fallen off", silent.pci: "Unknown Error"}
    for pci, cause in causes.items():
        shown = await listener.until(f"{pci}@gpu-node", "unhealthy", reason="gpu_lost")
        assert pci in shown["message"] and cause in shown["message"]
    await listener.until("GPU-a", "healthy")
    assert node.uuids == ["GPU-a"] and len(listener.states()) == 5
    assert f"{unstarted.pci}@gpu-node" in node.gpubus.run("status", check=False).stdout

    unstarted.present = 1
    await listener.until("GPU-unstarted", "healthy")
    await eventually(lambda: listener.states(f"{unstarted.pci}@gpu-node") == {})
    await node.command("clear", f"{silent.pci}@gpu-node")
    await node.restart_agent()
    await node.judged("GPU-a")
    assert listener.states(f"{silent.pci}@gpu-node") == {}
    assert set(listener.states(f"{fallen.pci}@gpu-node").values()) == {"unhealthy"}


async def test_a_card_that_the_agent_was_not_given_is_no_fault(node, machine, listener):
    machine.add_card("GPU-a")
    hidden = machine.add_card("GPU-hidden", error=nvml.NO_PERMISSION)
    machine.log(f"NVRM: Xid (PCI:{hidden.pci}): 13, Graphics Exception")
    await node.start(healthy=False)
    await listener.until("GPU-a", "healthy")
    assert await node.judged("GPU-a") == "healthy" and len(listener.states()) == 2
    assert "may not open every card" in node.agent.output


async def test_a_recreated_mig_instance_does_not_hide_a_pending_remap(node, machine, listener):
    card = machine.add_card("GPU-a")
    card.partition(("MIG-old", 1, 0))
    await node.start()
    machine.raise_xid("GPU-a", 48, gi=1)
    card.ecc_uncorrectable = card.remap_pending = 1
    await listener.until("GPU-a", "unhealthy", xid=48)
    card.instances[0].uuid = b"MIG-new"
    await listener.until("GPU-a", "unhealthy", device="MIG-new", reason="remap_pending")


async def test_slow_cards_are_degraded_and_normal_limits_are_not(node, machine, listener):
    braked, narrow, idle, busy = (machine.add_card(f"GPU-{name}") for name in "abcd")
    await node.start()
    busy.clock_reasons = POWER_CAP | SOFTWARE_THERMAL
    # Each field of the mask says "no" with a 2.
    busy.fabric_summary, busy.fabric_mask = nvml.FABRIC_HEALTHY, 0xAA
    busy.fabric_state = nvml.FABRIC_COMPLETED
    idle.performance_state = 8
    idle.pcie_lanes = narrow.pcie_lanes = 4
    braked.clock_reasons = POWER_BRAKE | SLOWDOWN
    assert "brake" in (await listener.until("GPU-a", "healthy", reason="degraded"))["message"]
    assert "x4" in (await listener.until("GPU-b", "healthy", reason="degraded"))["message"]

    await node.restart_agent()
    for gpu in ("GPU-b", "GPU-c", "GPU-d"):
        assert await node.judged(gpu) == "healthy"
    assert {m["gpu"] for m in listener.last().values() if m["reason"] == "degraded"} == {
        "GPU-a",
        "GPU-b",
    }
    await node.command("clear", "GPU-b")
    await listener.until("GPU-b", "healthy", reason="recovered")


async def test_no_more_degraded_cards_go_out_than_the_cap_allows(node, machine, listener):
    cards = {f"GPU-{name}": machine.add_card(f"GPU-{name}") for name in "abc"}
    node.start_agent()
    health = node.gpubus.start("health", "--max-degraded-out", 1)
    await listener.until(None, "healthy", devices=6)

    def out():
        return {m["gpu"] for m in listener.last().values() if m["state"] == "unhealthy"}

    for card in cards.values():
        card.pcie_lanes = 4
    await eventually(lambda: {m["reason"] for m in listener.last().values()} == {"degraded"})
    (first,) = out()

    health.stop()
    node.gpubus.start("health", "--max-degraded-out", 1)
    for gpu in cards:
        await node.judged(gpu)
    assert out() == {first}

    cards[first].pcie_lanes = 16
    await eventually(lambda: len(out()) == 1 and first not in out())
