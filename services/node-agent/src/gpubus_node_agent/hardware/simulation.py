"""The cards of a fleet file's node. They have no faults but the injected ones."""

import asyncio
import re

from msgspec.structs import replace

from gpubus.base.errors import UserError
from gpubus.model.devices import Gpu
from gpubus.protocol.agent import Reading
from gpubus.protocol.repair import Repair
from gpubus_node_agent.driver.mig import MigDemand
from gpubus_node_agent.hardware.monitor import MonitorState
from gpubus_node_agent.node import OPERATOR, Node
from gpubus_node_agent.repair.runner import RepairRunner
from gpubus_node_agent.repair.steps import StepError
from gpubus_node_agent.repair.tools import REPAIR, reset_together, why_paused
from gpubus_node_agent.settings import AgentSettings

BOOT = "simulated"  # The same in every run: restarting the agent is no reboot.
STEP_SECONDS = 0.5  # of a reset and of a test, so that they can be watched

_DEFAULTS = AgentSettings()
# A fleet file names no architecture. These are the data-centre cards with NVLink before Ampere.
_OLD_NVLINK_MODELS = re.compile(r"\b[PV]100")


class Simulation:
    """Stands in for a node's hardware."""

    makes_mig_instances = False

    def __init__(self, node: Node, settings: AgentSettings = _DEFAULTS) -> None:
        self._node = node
        state = node.stored("hardware", MonitorState)
        self.paused_by = {OPERATOR} if state and state.paused else set()
        tools = SimulatedTools(node, self)
        self.repairs = RepairRunner(node, tools, settings.repair, settings.delivering)

    async def run(self) -> None:
        node = self._node
        present = {gpu.uuid for gpu in node.inventory.gpus}
        for uuid in node.events.gpus:
            if uuid not in present:
                self.account_for(uuid)
        self._check_all()
        await self.repairs.run()

    async def pause(self, by: str, paused: bool) -> None:
        self.paused_by = self.paused_by | {by} if paused else self.paused_by - {by}
        self._node.store("hardware", MonitorState(boot=BOOT, paused=OPERATOR in self.paused_by))
        self._check_all()

    def before_clear(self, gpu: str) -> None:
        """Nothing happens here unrecorded."""

    def record_reset(self, gpu: str, evidence: str) -> None:
        self._node.record(gpu, "reset", "operator", text=evidence)

    def poll_all(self) -> None:
        """Simulated cards change only when they are told to."""

    def account_for(self, gpu: str) -> None:
        self._node.record(gpu, "gone")

    def want_mig_instances(self, demand: MigDemand | None) -> None:
        """Every place has its instance already."""

    def device_nodes(self, uuid: str) -> list[str]:
        if self.paused_by:
            raise UserError(f"no device node for {uuid}: the agent is paused")
        return []

    def _check_all(self) -> None:
        node, by = self._node, " and ".join(sorted(self.paused_by))
        why, reading = (f"the agent was paused by {by}", None) if by else (None, Reading())
        for gpu in node.inventory.gpus:
            node.record(gpu.uuid, "check", card=gpu, reading=reading, unmonitored=why)
        node.inventory = replace(node.inventory, driver_problem=why or "")
        node.set_gpus(node.inventory.gpus, node.inventory.driver_version)


class SimulatedTools:
    """The `Tools` of a simulated node. They succeed, unless the repair rehearses a failure."""

    def __init__(self, node: Node, simulation: Simulation) -> None:
        self._node = node
        self._simulation = simulation

    def gpus_to_reset(self, gpu: Gpu) -> tuple[str, ...]:
        if _OLD_NVLINK_MODELS.search(gpu.model):
            gpu = replace(gpu, architecture="Volta")
        return reset_together(gpu, self._node.inventory.gpus, unmanaged_switches=False)

    async def obstacle(self, repair: Repair) -> str | None:
        busy = "It is open in a rehearsed process" if repair.rehearsal == "busy" else None
        return why_paused(self._simulation.paused_by) or busy

    async def with_settings(self, repair: Repair) -> Repair:
        return repair

    async def reset(self, repair: Repair) -> None:
        await self._simulation.pause(REPAIR, True)
        await asyncio.sleep(STEP_SECONDS)
        if repair.rehearsal == "reset_unsupported":
            raise StepError("failed", "This node does not support a GPU reset (rehearsed)")
        if repair.rehearsal == "reset_failed":
            raise StepError("failed", "The reset failed (rehearsed)")
        for gpu in repair.gpus:
            self._simulation.record_reset(gpu, "a repair did it")

    async def restore(self, repair: Repair) -> None:
        await self._simulation.pause(REPAIR, False)

    async def test(self, repair: Repair) -> str:
        await asyncio.sleep(STEP_SECONDS)
        while self._simulation.paused_by:
            await asyncio.sleep(STEP_SECONDS)
        if repair.rehearsal == "test_failed":
            raise StepError("failed", "The CUDA self-test failed (rehearsed)")
        return "The node is simulated, so no CUDA program ran"
