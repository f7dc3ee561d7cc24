"""The agent's side of MIG on demand, on its real worker process and the stand-in NVML library."""

import asyncio
import contextlib
import shutil
from datetime import UTC, datetime

import pytest

from gpubus.base.errors import UserError
from gpubus.cards import read_cards
from gpubus.protocol.inventory import Inventory
from gpubus.protocol.repair import Repair
from gpubus_health.gpu_state import GpuState
from gpubus_health.policy import Policy
from gpubus_health.transitions import step
from gpubus_health.verdicts import standing as verdicts
from gpubus_health.verdicts import told
from gpubus_node_agent.driver.mig import MigDemand
from gpubus_node_agent.hardware.repair_tools import RealTools
from gpubus_node_agent.hardware.supervisor import RealHardware
from gpubus_node_agent.node import Node
from gpubus_node_agent.repair.settings import RepairSettings
from gpubus_node_agent.settings import AgentSettings, HardwareSettings, Sharing
from gpubus_node_agent.store.journal import Journal
from tests.rig import eventually
from tests.standins.nvml import UNKNOWN_ERROR, UNSUPPORTED
from tests.standins.nvml_mig import destroy_all, device_nodes, make_by_hand, standing, with_profiles
from tests.standins.nvml_processes import OnGpu, set_processes

AMPERE = 7
SMALL, MEDIUM, LARGE = "1g.10gb@6-6", "2g.20gb@4-5", "4g.40gb@0-3"
RIGHT_HALF, WHOLE = "3g.40gb@4-7", "7g.80gb@0-7"


def place(position):
    return f"GPU-a::{position}"


class Agent:
    """The agent's hardware side in this process, with the test in the place of delivery."""

    def __init__(self, machine):
        self.machine, self.events, self._task = machine, [], None

    async def start(self, **sharing):
        folder = self.machine.folder
        hardware = HardwareSettings(
            kernel_log=folder / "kmsg",
            pci_devices=folder / "pci",
            mig_capabilities=folder / "capabilities",
            poll_seconds=0.2,
        )
        settings = AgentSettings(hardware=hardware, sharing=Sharing(mig="on-demand", **sharing))
        boot = (folder / "boot_id").read_text()
        self._journal = journal = Journal(folder / "state/agent.journal")
        self.node = node = Node(
            Inventory(node="n", gpus=()),
            journal,
            boot,
            {},
            lambda node: RealHardware(node, journal, boot, settings.sharing, settings),
        )
        record = node.record
        node.record = lambda *what, **fields: self.events.append(record(*what, **fields))
        self._task = asyncio.create_task(node.hardware.run())
        await eventually(node.surveyed.is_set)

    async def kill(self):
        """The worker dies in whatever call it is making."""
        self._task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await self._task
        self._journal.close()

    def want(self, *positions, **fields):
        self.node.want_mig_instances(MigDemand(places=frozenset(map(place, positions)), **fields))

    async def provide(self, *positions, **fields):
        self.want(*positions, **fields)
        await eventually(lambda: all(map(self.nodes, positions)))

    async def refusal(self, position):
        return await eventually(lambda: self.node.hardware.mig.problems.get(place(position)))

    async def polls(self):
        """Time enough for any round of changes that the agent means to begin."""
        for _ in range(3):
            await self.node.hardware.poll_afresh("GPU-a")

    def nodes(self, position):
        with contextlib.suppress(UserError):
            return set(self.node.hardware.device_nodes(place(position)))

    @property
    def cards(self):
        return read_cards(self.node.inventory)

    def judged(self):
        """What health makes of the events: the devices that are out, and those told of each Xid."""
        state, now, heard = GpuState(gpu="GPU-a"), datetime.now(UTC), {}
        for event in self.events:
            state, change = step(state, event, Policy())
            if event.kind == "xid":
                groups = told(state, verdicts(state, None, now), event, change)
                heard[event.xid] = {device for group in groups for device in group.devices}
        out = [group for group in verdicts(state, None, now) if group.state == "unhealthy"]
        return {device for group in out for device in group.devices}, heard


@pytest.fixture
def card(machine):
    return with_profiles(machine.add_card("GPU-a", mig_enabled=1))


@pytest.fixture
async def agent(machine, card, monkeypatch):
    for name, value in machine.env.items():
        monkeypatch.setenv(name, value)
    agent = Agent(machine)
    yield agent
    await agent.kill()


async def test_instances_are_made_beside_running_ones_reused_and_destroyed_for_their_slices(
    agent, card, machine
):
    await agent.start()
    assert len(agent.cards) == 25
    assert agent.cards[place(SMALL)].memory_mib == 9856  # as NVML says, and no table
    await agent.provide(SMALL)
    standing(card)[SMALL].in_use = 1
    await agent.provide(SMALL, LARGE, MEDIUM)
    made = standing(card)
    assert [agent.nodes(one) for one in made] == [
        device_nodes(machine, card, one) for one in made.values()
    ]
    assert len({one.uuid for one in agent.node.inventory.gpus[0].mig}) == 3  # not the parent's
    serials = {position: one.serial for position, one in made.items()}

    agent.want(SMALL)
    await agent.polls()
    await agent.provide(SMALL, LARGE, "1g.10gb@4-4")
    now = {position: one.serial for position, one in standing(card).items()}
    assert now == {SMALL: serials[SMALL], LARGE: serials[LARGE], "1g.10gb@4-4": 4}


async def test_an_instance_that_a_process_still_uses_is_not_destroyed(agent, card):
    await agent.start()
    await agent.provide(SMALL)
    standing(card)[SMALL].in_use = 1
    agent.want(WHOLE)
    assert "cannot be destroyed" in await agent.refusal(WHOLE)
    assert standing(card)[SMALL].present
    standing(card)[SMALL].in_use = 0
    await agent.provide(WHOLE)
    assert list(standing(card)) == [WHOLE]


async def test_a_start_wipes_nothing_and_what_others_made_is_never_destroyed(agent, card):
    """HAMi and NVIDIA's DRA driver both clear idle cards when they start."""
    theirs = make_by_hand(card, "4g.40gb", 0)
    make_by_hand(card, "1g.10gb", 4, compute_instance=False)
    await agent.start()
    await agent.provide(SMALL)
    await agent.kill()
    await agent.start()
    agent.want(WHOLE, MEDIUM)
    assert "someone else" in await agent.refusal(WHOLE)
    assert "someone else" in await agent.refusal(MEDIUM)
    assert set(standing(card)) == {LARGE, "1g.10gb@4-4", SMALL}
    offered = ["1g.10gb@5-5", "1g.10gb@6-6", "1g.10gb+me@5-5", "1g.10gb+me@6-6", "1g.20gb@6-7"]
    assert set(agent.cards) == {theirs.uuid.decode(), *map(place, offered)}


@pytest.mark.parametrize("wanted", [(), (SMALL,)])
async def test_a_crash_between_gpu_instance_and_compute_instance_leaks_nothing(agent, card, wanted):
    await agent.start()
    card.compute_instances_hang = 1
    agent.want(SMALL)
    await eventually(lambda: standing(card))
    await agent.kill()
    card.compute_instances_hang = 0
    assert not standing(card)[SMALL].present

    await agent.start()
    await agent.provide(*wanted)
    await eventually(lambda: tuple(standing(card)) == wanted)
    assert all(one.present for one in standing(card).values())
    assert len(agent.cards) == 25


async def test_a_compute_instance_that_fails_takes_its_gpu_instance_with_it(agent, card):
    """In NVIDIA's DRA driver, such a GPU instance stayed and blocked its slices."""
    await agent.start()
    card.compute_instance_error = UNKNOWN_ERROR
    agent.want(SMALL)
    assert "Unknown Error" in await agent.refusal(SMALL)
    await eventually(lambda: not standing(card))
    card.compute_instance_error = 0
    await agent.provide(SMALL)


async def test_instances_come_back_after_a_reset_and_after_a_reboot(agent, card, machine):
    await agent.start()
    await agent.provide(SMALL, LARGE)
    destroy_all(card)
    card.reset()
    await eventually(lambda: sum(one.present for one in standing(card).values()) == 2)

    await agent.kill()
    destroy_all(card)
    card.mig_enabled = 0  # Hopper forgets the mode.
    machine.reboot()
    await agent.start()
    assert not agent.cards
    await agent.provide(SMALL, LARGE)
    assert set(standing(card)) == {SMALL, LARGE}


async def test_a_repair_tests_the_largest_profile_and_leaves_nothing_foreign(agent, card, machine):
    await agent.start()
    await agent.provide(SMALL)
    agent.want()
    programs = {"nvidia_smi": machine.folder / "nvidia-smi", "processes": machine.folder / "proc"}
    tools = RealTools(agent.node, agent.node.hardware, RepairSettings(**programs))
    gpus = tools.gpus_to_reset(agent.node.inventory.gpus[0])
    repair = Repair(id="r", gpus=gpus, step="resetting", since=datetime.now(UTC), boot="")
    repair = await tools.with_settings(repair)
    for next_step in (tools.reset, tools.restore, tools.test):
        await next_step(repair)
    assert machine.lines("cuda-runs") == [standing(card)[WHOLE].uuid.decode()]
    await agent.provide(SMALL)


async def test_what_stands_on_our_place_after_a_reboot_is_not_ours(agent, card, machine):
    await agent.start()
    await agent.provide(SMALL)
    await agent.kill()
    destroy_all(card)
    machine.reboot()
    make_by_hand(card, "1g.10gb", 6)
    await agent.start()
    agent.want(WHOLE)
    assert "someone else" in await agent.refusal(WHOLE)


async def test_without_its_journal_the_agent_knows_the_instances_of_running_pods(
    agent, card, machine
):
    await agent.start()
    await agent.provide(SMALL)
    await agent.kill()
    shutil.rmtree(machine.folder / "state")
    await agent.start()
    await agent.provide(SMALL, running=frozenset([place(SMALL)]))
    assert card.instances_made == 1


async def test_mig_mode_is_not_switched_under_running_work(agent, card, machine):
    card.mig_enabled = 0
    await agent.start()
    agent.want(unsplit_gpus=frozenset(["GPU-a"]))
    await agent.polls()
    assert card.mig_switches == 0
    set_processes(machine, "GPU-a", OnGpu(4242, 100))
    agent.want()
    await agent.polls()
    assert card.mig_switches == 0
    set_processes(machine, "GPU-a")
    await eventually(lambda: len(agent.cards) == 25)


async def test_a_switch_that_needs_a_reset_is_left_to_the_operator_and_a_failed_one_not_repeated(
    agent, card, machine
):
    """Switching has left a cloud's A100 unusable. And pynvml returns this failure unraised."""
    ampere = with_profiles(machine.add_card("GPU-ampere", architecture=AMPERE))
    machine.add_card("GPU-no-mig", mig_enabled=UNSUPPORTED)
    other = with_profiles(machine.add_card("GPU-not-given"))
    card.mig_enabled, card.mig_switch_error = 0, UNKNOWN_ERROR
    await agent.start(mig_cards=("gpu-A", f"0000{ampere.pci.upper()}.0", "GPU-no-mig"))
    agent.want()
    await eventually(lambda: card.mig_switches)
    await agent.polls()
    assert [one.mig_switches for one in (card, ampere, other)] == [1, 0, 0]
    assert set(agent.cards) == {"GPU-ampere", "GPU-no-mig", "GPU-not-given"}


async def test_xids_follow_an_id_that_is_used_again(agent, card, machine):
    await agent.start()
    await agent.provide(SMALL, LARGE)
    old = standing(card)[SMALL]
    gi, old.last_xid = old.gi, 46  # a grave one, raised as it is destroyed
    machine.raise_xid("GPU-a", 31, gi, 0)
    await agent.provide(RIGHT_HALF, LARGE)
    assert standing(card)[RIGHT_HALF].gi == gi
    machine.raise_xid("GPU-a", 13, gi, 0)
    await eventually(lambda: 13 in agent.judged()[1])
    small, half = {place(SMALL)}, {place(RIGHT_HALF)}
    assert agent.judged() == (set(), {31: small, 46: small, 13: half})


async def test_a_faulty_instance_keeps_its_slices_out_and_is_not_destroyed(agent, card, machine):
    await agent.start()
    await agent.provide(SMALL)
    machine.raise_xid("GPU-a", 46, standing(card)[SMALL].gi, 0)
    agent.want(RIGHT_HALF)
    assert "still stands" in await agent.refusal(RIGHT_HALF)
    await agent.provide(RIGHT_HALF.replace("4-7", "0-3"))
    assert standing(card)[SMALL].present
    out = SMALL, "1g.10gb+me@6-6", "1g.20gb@6-7", RIGHT_HALF, WHOLE
    assert agent.judged()[0] == set(map(place, out))


async def test_a_fault_of_the_card_outlives_an_instance_and_its_successor(agent, card, machine):
    await agent.start()
    await agent.provide(SMALL)
    standing(card)[SMALL].last_xid = 48  # in memory, which the next instance would get
    card.remap_pending = 1  # NVML hides it while an instance exists.
    agent.want(RIGHT_HALF)
    await eventually(lambda: len(agent.judged()[0]) == 25)
    await agent.polls()
    assert not standing(card)
    successor = make_by_hand(card, "7g.80gb", 0)
    await agent.polls()
    assert agent.judged()[0] == {successor.uuid.decode()}
