"""Parts of the agent that need no bus."""

from datetime import UTC, datetime
from pathlib import Path

from gpubus.protocol.health import DeviceGroup, NodeHealth
from gpubus.protocol.inventory import Inventory
from gpubus_node_agent.hardware import supervisor
from gpubus_node_agent.hardware.simulation import Simulation
from gpubus_node_agent.node import Node
from gpubus_node_agent.store.journal import Journal


async def test_unhealthy_devices_are_known_after_a_restart_without_the_bus():
    def group(device, state):
        words = {"action": "reset_gpu", "reason": "xid", "message": f"is {state}"}
        return DeviceGroup(gpu="g", devices=(device,), state=state, time=datetime.now(UTC), **words)

    journal, inventory = Journal(None), Inventory(node="n", gpus=())
    summary = NodeHealth(node="n", groups=(group("a", "unhealthy"), group("b", "unknown")))
    Node(inventory, journal, "boot", {}, Simulation).receive_health(summary)
    restarted = Node(inventory, journal, "boot", {}, Simulation)
    assert (restarted.unhealthy("a"), restarted.unhealthy("b")) == ("is unhealthy", None)


def test_the_gpu_operators_driver_is_used_only_where_there_is_one(tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "_GPU_OPERATOR_DRIVER_ROOT", tmp_path)
    monkeypatch.setattr(supervisor, "_HOST_ROOT", tmp_path / "host")
    assert supervisor.find_driver_root() == Path("/")
    (tmp_path / "host").mkdir()
    assert supervisor.find_driver_root() == tmp_path / "host"
    (tmp_path / "usr/bin").mkdir(parents=True)
    (tmp_path / "usr/bin/nvidia-smi").touch()
    assert supervisor.find_driver_root() == tmp_path
