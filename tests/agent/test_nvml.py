"""The agent's process, with unmodified pynvml on the stand-in library."""

import ctypes.util
import shutil

import pytest

from tests.rig import eventually
from tests.standins.nvml import UNSUPPORTED

pytestmark = pytest.mark.slow


async def test_inventory(node, machine, tmp_path):
    machine.add_card("GPU-a", bus=0x4E, numa=1, nvlink_group=1, reserved_mib=480)
    machine.add_card("GPU-b", bus=0x5E, nvlink_group=1).partition(
        ("MIG-x", 0, 0), None, ("MIG-y", 13, 1)
    )
    machine.add_card(
        "GPU-c", "NVIDIA GB10", bus=0x6E, memory_mib=UNSUPPORTED, mig_enabled=UNSUPPORTED
    )
    overrides = tmp_path / "nodes.yaml"
    overrides.write_text(
        "nodes:\n"
        "  - {name: 'gpu-*', replicas: 5, mig_replicas: 2}\n"
        "  - {name: gpu-node, replicas: 3, memory_scaling: 1.5}\n"
        "  - {name: other, replicas: 9}\n"
    )
    await node.start("--node-overrides", overrides, "--core-scaling", 2)

    a, b, c = node.inventory["gpus"]
    assert a == {
        "uuid": "GPU-a",
        "vendor": "nvidia",
        "model": "NVIDIA H100 80GB HBM3",
        "memory_mib": 81559,
        "reserved_mib": 480,
        "pci": "0000:4e:00",
        "numa": 1,
        "architecture": "Hopper",
        "peers": ["GPU-b"],
        "pair": None,
        "mig": None,
        "devices": [{"id": "GPU-a::0"}, {"id": "GPU-a::1"}, {"id": "GPU-a::2"}],
    }
    assert b["mig"][1] == {
        "uuid": "MIG-y",
        "profile": "1g.10gb",
        "gi": 13,
        "ci": 1,
        "memory_mib": 9728,
    }
    assert [(d["id"], d["gi"], d["ci"]) for d in b["devices"]] == [
        ("MIG-x::0", 0, 0),
        ("MIG-x::1", 0, 0),
        ("MIG-y::0", 13, 1),
        ("MIG-y::1", 13, 1),
    ]
    assert (c["memory_mib"], c["peers"]) == (None, [])  # unified memory: listed all the same
    wanted = {
        "driver_version": "580.65.06",
        "memory_scaling": 1.5,
        "core_scaling": 2,
        "simulated": False,
    }
    assert node.inventory.items() >= wanted.items()
    assert [card.registrations for card in machine.driver.cards[:3]] == [1, 1, 1]


async def test_an_xid_raised_through_pynvml_reaches_exactly_its_devices(node, machine, listener):
    machine.add_card("GPU-a")
    machine.add_card("GPU-b")
    machine.add_card("GPU-m").partition(("MIG-00", 0, 0), ("MIG-01", 0, 1), ("MIG-10", 1, 0))
    await node.start()
    listener.messages.clear()

    machine.raise_xid("GPU-m", 48, gi=0)
    await listener.until("GPU-m", "unhealthy", devices=2, xid=48)
    machine.raise_xid("GPU-a", 79)
    await listener.until("GPU-a", "unhealthy", devices=2, xid=79)
    assert [(m["device"], m["state"], m["xid"]) for m in listener.messages] == [
        ("MIG-00", "unhealthy", 48),
        ("MIG-01", "unhealthy", 48),
        ("GPU-a::0", "unhealthy", 79),
        ("GPU-a::1", "unhealthy", 79),
    ]

    refused = node.gpubus.run(
        "inject", "--node", "gpu-node", "--gpu", "GPU-b", "--xid", 79, check=False
    )
    assert refused.returncode == 1 and "only a simulated agent" in refused.stderr
    assert node.agent.stop() == 0


async def test_the_first_of_four_cards_disappears_and_the_agent_restarts(node, machine, listener):
    first, *_ = [machine.add_card(f"GPU-{name}") for name in "abcd"]
    await node.start()
    machine.raise_xid("GPU-c", 48)
    await listener.until("GPU-c", "unhealthy")
    before = node.inventory["gpus"]
    node.agent.kill()
    first.present = 0
    listener.messages.clear()
    node.start_agent()

    await listener.until("GPU-a", "unhealthy", reason="gpu_lost")
    assert node.inventory["gpus"] == before[1:]
    machine.raise_xid("GPU-b", 43)
    machine.raise_xid("GPU-c", 43)
    await listener.until("GPU-b", "healthy", xid=43)
    await listener.until("GPU-c", "unhealthy", xid=43, action="reset_gpu")
    assert listener.states("GPU-d") == {}


def test_without_a_driver_it_says_what_is_missing(gpubus, machine):
    machine.driver.driver_loaded = 0
    result = gpubus.run("node-agent", "--node", "n", env=machine.env, check=False)
    assert result.returncode == 1
    assert "Driver Not Loaded" in result.stderr and "--fleet" in result.stderr
    assert "Traceback" not in result.stderr


async def test_in_a_cluster_it_waits_for_the_driver(node, machine, listener, cluster):
    card = machine.add_card("GPU-a")
    machine.driver.driver_loaded = 0
    machine.log(f"NVRM: Xid (PCI:{card.pci}): 119, logged before any card was known")
    machine.log("NVRM: GPU 0000:e0:00.0: RmInitAdapter failed! (0x24:0x72:1568)")
    await node.start("--kubeconfig", cluster.kubeconfig, "--delivery", "none", healthy=False)
    await listener.until("0000:e0:00@gpu-node", "unhealthy")
    assert node.uuids == [] and "Driver Not Loaded" in node.inventory["driver_problem"]
    machine.driver.driver_loaded = 1
    await listener.until("GPU-a", "unhealthy", xid=119)
    await eventually(lambda: node.uuids == ["GPU-a"] and not node.inventory["driver_problem"])


@pytest.mark.skipif(bool(ctypes.util.find_library("nvidia-ml")), reason="a driver is installed")
def test_without_the_library_it_says_what_is_missing(gpubus, machine):
    env = machine.env | {"LD_LIBRARY_PATH": ""}
    result = gpubus.run("node-agent", "--node", "n", env=env, check=False)
    assert result.returncode == 1 and "libnvidia-ml.so.1 was not found" in result.stderr


async def test_finds_a_driver_under_its_own_root(node, machine, tmp_path):
    machine.add_card("GPU-a")
    shutil.copytree(machine.library_folder, tmp_path / "driver/usr/lib64")
    await node.start("--driver-root", tmp_path / "driver", env={"LD_LIBRARY_PATH": ""})
    await eventually(lambda: node.uuids == ["GPU-a"])
