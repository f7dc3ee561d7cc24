"""`gpubus repair` through the three services, on stand-ins for NVML, CUDA and nvidia-smi.

NVS is NVIDIA/NVSentinel.
"""

import json
import shutil

import pytest

from tests.agent.conftest import NODE
from tests.rig import eventually
from tests.standins.nvml import NvmlMachine

pytestmark = pytest.mark.slow

POD_UID = "0a1b2c3d-0000-4111-8222-333344445555"
PASSING_DIAG = {
    "DCGM Diagnostic": {"test_categories": [{"tests": [{"results": [{"status": "Pass"}]}]}]}
}


def repair(node, gpu, *flags, check=True):
    return node.gpubus.run("repair", "--node", NODE, "--gpu", gpu, *flags, check=check)


def resets(machine: NvmlMachine):
    return [call for call in machine.lines("smi-calls") if "--gpu-reset" in call]


async def step(listener, gpu, name, words=""):
    await listener.until(gpu, "unhealthy", reason=f"repair_{name}")
    await eventually(lambda: all(words in m["message"] for m in listener.last(gpu).values()))


async def test_a_card_is_reset_once_its_holders_have_let_go(node, machine, listener, tmp_path):
    """NVS 1690 and 1692: persistence mode. NVS 1691 and DataDog/datadog-agent 56118: a monitor in
    another namespace. cupy/cupy 1930: a CUDA program that sees every card."""
    broken, other = machine.add_card("GPU-a", persistence=1), machine.add_card("GPU-b")
    machine.add_process(10, "nvidia-persistenced", broken)
    machine.add_process(11, "nv-fabricmanager", broken, other)
    machine.add_process(12, "neighbour", other)
    cgroup = f"0::/kubepods.slice/kubepods-pod{POD_UID.replace('-', '_')}.slice/cri-1.scope"
    holders = [
        machine.add_process(13, "python", broken, other, cgroup=cgroup),
        machine.add_process(14, "monitor", broken, other),
    ]
    dcgmi = tmp_path / "dcgmi"
    dcgmi.write_text(  # DCGM is still starting at the first call.
        f'#!/bin/sh\ncd {machine.folder}; [ -e diag ] && up=1; echo "$@" >>diag\n'
        f"[ $up ] && echo '{json.dumps(PASSING_DIAG)}'\n"
    )
    dcgmi.chmod(0o755)
    await node.start("--dcgm-diag-level", 1, "--dcgmi", dcgmi)
    node.gpubus.start("allocator")
    machine.raise_xid("GPU-a", 119)
    await listener.until("GPU-a", "unhealthy")

    following = node.gpubus.start("repair", "--node", NODE, "--gpu", "GPU-a")
    named = f"open in python (pid 13 of the pod with UID {POD_UID}), monitor (pid 14)."
    await step(listener, "GPU-a", "releasing", named)
    assert not machine.lines("smi-calls") and node.has_driver_open()

    (machine.folder / "smi-wait").touch()
    for holder in holders:
        shutil.rmtree(holder)
    await eventually(lambda: resets(machine))
    assert not (broken.persistence or node.has_driver_open())
    machine.log(f"NVRM: Xid (PCI:{other.pci}): 48, pid=12, name=neighbour, DBE")
    await listener.until("GPU-b", "unhealthy", xid=48)
    (machine.folder / "smi-wait").unlink()

    await listener.until("GPU-a", "healthy", reason="repaired")
    await eventually(lambda: "dcgmi diag passed at level 1" in following.output)
    assert named in following.output and "testing the GPU" in following.output
    assert (broken.persistence, other.persistence) == (1, 0)
    assert (resets(machine), machine.lines("cuda-runs")) == (["--gpu-reset -i GPU-a"], ["GPU-a"])
    assert machine.lines("diag")[-1].endswith("--entity-id GPU-a")
    assert await node.judged("GPU-b") == "unhealthy"


async def test_killed_services_put_persistence_mode_and_mig_instances_back(node, machine, listener):
    card = machine.add_card("GPU-a", persistence=1)
    card.partition(("MIG-1", 1, 0), ("MIG-2", 2, 0), profile="3g.40gb")
    await node.start()
    allocator = node.gpubus.start("allocator")
    (machine.folder / "smi-wait").touch()
    (machine.folder / "cuda").write_text("hang")
    repair(node, "GPU-a", "--no-wait")
    await eventually(lambda: resets(machine))
    heard = len(listener.messages)

    allocator.kill()
    await node.restart_agent()
    await step(listener, "GPU-a", "releasing", "restarted during the reset")
    assert card.persistence
    (machine.folder / "smi-wait").unlink()
    node.gpubus.start("allocator")
    await eventually(lambda: machine.lines("cuda-runs"))

    node.health.kill()
    node.agent.kill()
    (machine.folder / "cuda").unlink()
    node.start_agent()
    node.gpubus.start("health")
    await listener.until("GPU-a", "healthy", devices=2, reason="repaired")
    healthy = [m["reason"] for m in listener.messages[heard:] if m["state"] == "healthy"]
    assert healthy[0] == "repaired" and card.persistence
    assert set(machine.lines("cuda-runs")) == listener.last("GPU-a").keys() != {"MIG-1", "MIG-2"}


async def test_a_refused_reset_asks_kured_for_one_reboot(node, machine, listener, tmp_path):
    """kubernetes-sigs/dra-driver-nvidia-gpu 883: a hypervisor refuses. NVS 1240: then a reboot."""
    card = machine.add_card("GPU-a", persistence=1)
    machine.add_card("GPU-b")
    sentinel = tmp_path / "reboot-required"
    await node.start("--reboot-file", sentinel)
    node.gpubus.start("allocator")
    assert "real GPUs" in repair(node, "GPU-a", "--rehearse", "busy", check=False).stderr
    (machine.folder / "smi-fails").write_text("3 Not Supported")
    ended = repair(node, "GPU-a", check=False)
    assert ended.returncode == 1 and "does not support a GPU reset" in ended.stderr
    assert card.persistence and not machine.lines("cuda-runs")
    await listener.until("GPU-b", "healthy")
    await eventually(sentinel.exists)

    node.agent.kill()
    machine.reboot()
    node.start_agent("--reboot-file", sentinel)
    await listener.until("GPU-a", "healthy", reason="repaired")
    assert machine.lines("cuda-runs") == ["GPU-a"]
    await eventually(lambda: not sentinel.exists())
