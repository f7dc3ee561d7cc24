import pytest

from tests.health.harness import QUICK_AGENT, Listener
from tests.rig import eventually
from tests.standins.nvml import NvmlMachine

NODE = "gpu-node"
MARKER_XID = 106  # harmless


class RealNode:
    """An agent on the stand-in NVML library, with health and a subscriber."""

    def __init__(self, gpubus, listener, machine):
        self.gpubus, self.listener, self.machine = gpubus, listener, machine

    def start_agent(self, *flags, env=None):
        env = self.machine.env | QUICK_AGENT | {"GPUBUS_REPLICAS": 2} | (env or {})
        self.agent = self.gpubus.start("node-agent", "--node", NODE, *flags, env=env)

    async def start(self, *flags, env=None, healthy=True):
        self.start_agent(*flags, env=env)
        self.health = self.gpubus.start("health")
        for card in self.machine.driver.cards if healthy else ():
            if card.present:
                await self.listener.until(card.uuid.decode(), "healthy")

    async def restart_agent(self, *flags):
        self.agent.kill()
        self.start_agent(*flags)
        await eventually(lambda: '"ready"' in self.agent.output)

    async def judged(self, gpu):
        """The GPU's worst state, once health has judged everything that has happened to it."""
        card = next(card for card in self.machine.driver.cards if card.uuid.decode() == gpu)
        heard = len(self.listener.messages)
        self.machine.log(f"NVRM: Xid (PCI:{card.pci}): {MARKER_XID}, marker")

        def states():
            assert any(m["xid"] == MARKER_XID for m in self.listener.messages[heard:])
            return set(self.listener.states(gpu).values()) - {"unknown"}

        await eventually(states)
        await self.listener.settle()
        return max(states())

    async def until_read(self, **fields):
        """Waits until the agent's latest reading has these values."""

        def met():
            readings = [event["reading"] for event in self.listener.events if "reading" in event]
            return readings and readings[-1].items() >= fields.items()

        await eventually(met)

    def has_driver_open(self):
        """Whether the agent or a child of it has the library loaded."""
        return any("libnvidia-ml" in maps for maps in self.agent.read_proc("maps"))

    async def command(self, kind, gpu="", **fields):
        return await self.listener.command(NODE, kind, gpu, **fields)

    @property
    def inventory(self):
        return self.listener.inventories[NODE]

    @property
    def uuids(self):
        return [gpu["uuid"] for gpu in self.inventory["gpus"]]

    def xids(self):
        """The Xid events that the agent has sent, each once."""
        events = {event["id"]: event for event in self.listener.events}.values()
        return [event for event in events if event.get("xid", MARKER_XID) != MARKER_XID]


@pytest.fixture
def machine(tmp_path):
    return NvmlMachine(tmp_path / "machine")


@pytest.fixture
async def listener(nats):
    async with Listener(nats.url) as listening:
        yield listening


@pytest.fixture
def node(gpubus, listener, machine):
    return RealNode(gpubus, listener, machine)
