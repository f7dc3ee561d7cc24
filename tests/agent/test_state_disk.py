"""A real agent on a state disk that is really full or read-only."""

import pytest

from tests.agent.conftest import NODE
from tests.health.harness import QUICK_AGENT
from tests.rig import eventually
from tests.rig.command import GPUBUS

STATE = "/run/state"


@pytest.fixture
def host(make_namespaces):
    with make_namespaces("host") as namespaces:
        namespaces.run("mkdir", STATE)
        namespaces.run("mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", STATE)
        yield namespaces


async def test_an_xid_on_a_full_disk_survives_a_restart_and_a_read_only_disk(
    host, nats, gpubus, listener, machine
):
    card, _ = machine.add_card("GPU-a"), machine.add_card("GPU-b")
    env = machine.env | QUICK_AGENT | {"GPUBUS_NATS_URL": nats.url, "GPUBUS_STATE_DIR": STATE}
    command = [GPUBUS, "node-agent", "--node", NODE, "--delivery", "none"]

    def sent(xid):
        return any(event.get("xid") == xid for event in listener.events)

    with host.process("agent", command, network=False, env=env) as agent:
        await eventually(lambda: '"ready"' in agent.output)
        host.run("sh", "-c", f"cat /dev/zero >{STATE}/filler || true")
        machine.log(f"NVRM: Xid (PCI:{card.pci}): 48, double bit error")
        await eventually(lambda: sent(48) and "cannot write the journal" in agent.output)
        host.run("rm", f"{STATE}/filler")
        machine.log(f"NVRM: Xid (PCI:{card.pci}): 13, exception")
        await eventually(lambda: sent(13) and "written again" in agent.output)
        agent.kill()

        await eventually(lambda: host.run("sh", "-c", f"mount -o remount,ro {STATE} && echo done"))
        agent.start()
        gpubus.start("health")
        await listener.until("GPU-a", "unhealthy", action="reset_gpu")
        await listener.until("GPU-b", "healthy")
        assert "cannot write the journal" in agent.output
        assert "damaged" not in agent.output
