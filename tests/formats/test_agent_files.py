"""Version 1's journal and state files, opened by today's agent."""

import shutil

import pytest

from gpubus.pods.assignment import ContainerDevices
from gpubus.protocol.allocations import AssignedDevice
from gpubus_node_agent.delivery.claims import PreparedClaim
from gpubus_node_agent.delivery.files import StateFile
from tests.formats.samples import V1
from tests.health.harness import QUICK_AGENT, Listener
from tests.rig import eventually
from tests.standins.nvml import NvmlMachine


@pytest.mark.slow
async def test_the_journal_alone_brings_back_faults_holds_and_unjudged_events(
    nats, gpubus, tmp_path
):
    machine = NvmlMachine(tmp_path / "machine")
    *_, divided = map(machine.add_card, ("GPU-a", "GPU-b", "GPU-c", "GPU-m"))
    divided.partition(("MIG-1", 1, 0), ("MIG-2", 2, 0))
    (state := machine.folder / "state").mkdir(exist_ok=True)
    shutil.copy(V1 / "agent/agent.journal", state)
    shutil.copy(V1 / "agent/boot_id", machine.folder)
    async with Listener(nats.url) as listener:
        gpubus.start("health")
        flags = "--node", "n.1", "--delivery", "none", "--replicas", 2
        gpubus.start("node-agent", *flags, env=machine.env | QUICK_AGENT)
        await listener.until("GPU-a", "unhealthy", xid=119, action="reset_gpu")
        held = await listener.until("GPU-b", "unhealthy", reason="held")
        assert "fan is noisy" in held["message"]
        await listener.until("GPU-c", "unhealthy", xid=79, action="reboot_node")
        await eventually(
            lambda: listener.states("GPU-m") == {"MIG-1": "unhealthy", "MIG-2": "healthy"}
        )


def test_the_devices_that_pods_were_given(tmp_path):
    path = tmp_path / "tenants"
    shutil.copy(V1 / "agent/tenants", path)
    device = AssignedDevice(
        gpu="GPU-a", device="GPU-a::0", memory_mib=6144, cores=25, slot="pci-0000-1a-00"
    )
    assert StateFile(path, ContainerDevices).by_uid == {
        "94902b93-9efd-4c1a-a013-1c59b008dd9b": {"app": (device,)}
    }


def test_the_claims_that_were_prepared(tmp_path):
    path = tmp_path / "claims"
    shutil.copy(V1 / "agent/claims", path)
    claim = PreparedClaim(
        devices={"card": ("pci-0000-1a-00",)},
        namespace="default",
        name="one",
        first_pods=("a635d156-8028-4804-b49b-c7ff650827c5",),
    )
    assert StateFile(path, PreparedClaim).by_uid == {"98cfdc43-1d47-4d54-a9fc-5c2a47a914b4": claim}
