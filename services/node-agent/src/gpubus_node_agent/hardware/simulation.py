"""The cards of a fleet file's node. They have no faults but the injected ones."""

from gpubus.base.errors import UserError
from gpubus.protocol.agent import Reading
from gpubus_node_agent.node import Node

BOOT = "simulated"  # The same in every run: restarting the agent is no reboot.


class Simulation:
    """Stands in for a node's hardware."""

    def __init__(self, node: Node) -> None:
        self._node = node

    async def run(self) -> None:
        node = self._node
        present = {gpu.uuid for gpu in node.inventory.gpus}
        for uuid in node.events.gpus:
            if uuid not in present:
                self.account_for(uuid)
        for gpu in node.inventory.gpus:
            node.record(gpu.uuid, "check", card=gpu, reading=Reading())
        node.set_gpus(node.inventory.gpus, node.inventory.driver_version)

    async def pause(self, by: str, paused: bool) -> None:
        raise UserError(f"{self._node.name} is simulated, and has no driver to let go of")

    def before_clear(self, gpu: str) -> None:
        """Nothing happens here unrecorded."""

    def record_reset(self, gpu: str) -> None:
        raise UserError(f"{self._node.name} is simulated; use `gpubus clear`")

    def poll_all(self) -> None:
        """Simulated cards change only when they are told to."""

    def account_for(self, gpu: str) -> None:
        self._node.record(gpu, "gone")

    def device_nodes(self, uuid: str) -> list[str]:
        return []
