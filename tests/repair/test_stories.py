"""Repairs from the first order to the last verdict, with each service killed at each step."""

import pytest

from gpubus.base.errors import UserError
from gpubus.protocol.repair import ACTIVE_STEPS
from gpubus_allocator.faults import repairs
from gpubus_node_agent.delivery import DeliverySettings
from gpubus_node_agent.delivery.claims import PreparedClaim, prepared_claims
from gpubus_node_agent.hardware import simulation
from gpubus_node_agent.store.journal import Journal
from tests.allocator.builders import card, node
from tests.repair.world import World

NODE = node("n", card("GPU-a"), card("GPU-b"))


@pytest.fixture
async def make_world(monkeypatch):
    monkeypatch.setattr(simulation, "STEP_SECONDS", 0.005)
    monkeypatch.setattr(repairs, "_EVICT_AGAIN_SECONDS", 0)
    worlds = []

    def make(*nodes, **settings):
        worlds.append(World(*(nodes or [NODE]), **settings))
        return worlds[-1]

    yield make
    for world in worlds:
        world.close()


def fleet(count):
    return [node(f"n{n}", card(f"GPU-{n}"), card(f"GPU-{n}x")) for n in range(count)]


async def test_only_the_cards_pods_go_and_each_step_is_told(make_world):
    world = make_world()
    await world.place("on-a", "GPU-a")
    await world.place("on-b", "GPU-b")
    await world.command("inject", "GPU-a", xid=119)
    await world.command("repair", "GPU-a")
    await world.ended("GPU-a")
    reasons = dict.fromkeys(entry.reason for entry in world.history if entry.repair)
    assert list(reasons) == [*(f"repair_{step}" for step in ACTIVE_STEPS), "repaired"]
    assert world.evicted == ["on-a"]
    assert [(await world.shows(gpu, "ok")).state for gpu in ("GPU-a", "GPU-b")] == ["healthy"] * 2


@pytest.mark.parametrize("step", ACTIVE_STEPS)
@pytest.mark.parametrize("victim", ["agent", "agent's disk", "health", "NATS's disk", "allocator"])
async def test_a_kill_at_any_step_never_offers_the_card(make_world, victim, step):
    world = make_world(max_repairs=1)
    agent = world.agent
    await world.place("on-a", "GPU-a")
    agent.dies_at = step  # It stands still there, until it is restarted below.
    await world.command("repair", "GPU-a")
    world.submit("waiting", "GPU-a")

    def is_never_offered():
        if agent.recorded[-1] != "repaired":
            assert world.group("GPU-a").state == "unhealthy" and not world.is_placed("waiting")
            assert "resetting" not in agent.recorded or "on-a" not in world.pods
            assert victim == "agent's disk" or not agent.offers("GPU-a")

    def failing_at_once():
        try:
            is_never_offered()
        except AssertionError as error:  # `until` would only try again.
            pytest.fail(str(error))

    world.checks.append(failing_at_once)
    await world.shows("GPU-a", f"repair_{step}")
    if victim == "agent's disk":
        agent.journal = Journal(None)
    if victim == "NATS's disk":
        world.records.clear()
    if victim in ("health", "NATS's disk"):
        world.start_health()
    if victim == "allocator":
        world.start_allocator()
    agent.restart()
    assert (await world.ended("GPU-a")).reason == "repaired"
    assert agent.recorded[-2] == "testing"
    await world.until(lambda: world.is_placed("waiting"))


@pytest.mark.parametrize("step", ACTIVE_STEPS)
@pytest.mark.parametrize("service", ["start_health", "start_allocator"])
async def test_a_running_agent_goes_on_through_the_others_restarts(make_world, service, step):
    world = make_world()
    await world.place("on-a", "GPU-a")
    await world.command("inject", "GPU-a", xid=119)

    def restart_there():
        if step in world.agent.recorded:
            world.checks.clear()
            getattr(world, service)()

    world.checks.append(restart_there)
    await world.command("repair", "GPU-a")
    assert (await world.ended("GPU-a")).reason == "repaired"
    assert not world.checks and world.agent.recorded.count("resetting") == 1


async def test_a_reset_that_keeps_killing_the_agent_fails(make_world):
    world = make_world()
    world.agent.dies_at = "resetting"
    await world.command("repair", "GPU-a")
    for _ in range(3):
        await world.until(world.agent.task.done)
        world.agent.dies_at = "resetting"
        world.agent.restart()
    assert "untested" in (await world.shows("GPU-a", "repair_failed")).message


async def test_a_disruption_budget_delays_the_reset(make_world):
    world = make_world()
    await world.place("guarded", "GPU-a")
    world.guarded.add("guarded")
    await world.command("repair", "GPU-a")
    await world.shows("GPU-a", "repair_draining", "default/guarded cannot be evicted")
    await world.tick(20)
    assert "releasing" not in world.agent.recorded
    with pytest.raises(UserError, match="being repaired"):
        await world.command("clear", "GPU-a")
    world.guarded.clear()
    assert (await world.ended("GPU-a")).reason == "repaired"


@pytest.mark.parametrize("how", ["cancel", "drain too long", "busy too long"])
async def test_giving_up_ends_the_hold_and_leaves_the_fault(make_world, how):
    world = make_world(drain_seconds=3600 if how == "cancel" else 0.05, release_seconds=0.05)
    await world.place("guarded", "GPU-a")
    world.guarded = set() if how == "busy too long" else {"guarded"}
    await world.command("inject", "GPU-a", xid=119)
    await world.command("repair", "GPU-a", rehearsal="busy")
    if how == "cancel":
        await world.command("cancel_repair", "GPU-a")
    assert (await world.ended("GPU-a")).reason == "repair_abandoned"
    assert (await world.shows("GPU-a", "xid")).action == "reset_gpu"
    assert "resetting" not in world.agent.recorded and not world.reboots


@pytest.mark.parametrize("rehearsal", ["reset_unsupported", "reset_failed", "test_failed"])
async def test_a_failure_asks_for_a_reboot_and_the_card_is_tested_after_it(make_world, rehearsal):
    world = make_world()
    await world.command("repair", "GPU-a", rehearsal=rehearsal)
    assert (await world.shows("GPU-a", "repair_failed")).action == "reboot_node"
    await world.shows("GPU-b", "ok")
    assert world.reboots == {"n"}
    world.agent.restart()
    await world.tick(10)
    assert world.agent.recorded[-1] == "failed"

    world.agent.boot = "next"
    world.agent.restart()
    if rehearsal == "test_failed":
        assert (await world.shows("GPU-a", "repair_failed", "after a reboot")).action == "support"
        await world.command("clear", "GPU-a")
    await world.shows("GPU-a", "ok")
    assert world.agent.recorded[-2] == "testing" and not world.reboots


async def test_cancelling_a_second_repair_does_not_end_the_first_ones_hold(make_world):
    world = make_world()
    await world.command("repair", "GPU-a", rehearsal="test_failed")
    await world.ended("GPU-a")
    await world.command("repair", "GPU-a", rehearsal="busy")
    await world.command("cancel_repair", "GPU-a")
    await world.shows("GPU-a", "repair_failed", "untested")


async def test_a_fault_during_the_test_fails_the_repair(make_world):
    world = make_world(auto_repair=True)
    world.agent.dies_at = "testing"
    await world.command("repair", "GPU-a")
    await world.shows("GPU-a", "repair_testing")
    await world.command("inject", "GPU-a", xid=48)
    world.agent.restart()
    assert (await world.shows("GPU-a", "repair_failed", "Xid 48")).action == "reboot_node"
    await world.tick(10)
    assert world.agent.recorded.count("queued") == 1 and world.reboots == {"n"}


async def test_a_repair_ends_neither_an_operators_hold_nor_the_lock(make_world):
    world = make_world(auto_repair=True)
    await world.command("hold", "GPU-b", text="ticket")
    await world.command("inject", "GPU-b", xid=119)
    await world.tick(10)
    assert not world.agent.recorded
    await world.command("repair", "GPU-b")
    assert "stays out" in (await world.ended("GPU-b")).message
    await world.shows("GPU-b", "held")
    for repaired in (2, 3, 4):
        await world.command("inject", "GPU-a", xid=119)
        await world.until(lambda n=repaired: world.agent.recorded.count("repaired") == n)
    await world.shows("GPU-a", "repeated_faults")


@pytest.mark.parametrize(
    ("automatic", "xid", "reason"), [(False, 119, "xid"), (True, 119, "ok"), (True, 79, "xid")]
)
async def test_only_the_setting_repairs_and_only_what_a_reset_mends(
    make_world, automatic, xid, reason
):
    world = make_world(**{"auto_repair": True} if automatic else {})
    await world.command("inject", "GPU-a", xid=xid)
    await world.tick(10)
    await world.shows("GPU-a", reason)
    assert bool(world.agent.recorded) == (reason == "ok")
    assert world.reboots == ({"n"} if xid == 79 else set())


async def test_an_automatic_repair_is_tried_once_and_dropped_if_its_fault_ends(make_world):
    world = make_world(auto_repair=True)
    for gpu in ("GPU-a", "GPU-b"):
        await world.place(gpu, gpu)
        world.guarded.add(gpu)
        await world.command("inject", gpu, xid=119)
    await world.shows("GPU-a", "repair_draining")
    await world.command("cancel_repair", "GPU-a")
    await world.shows("GPU-b", "repair_draining")
    await world.command("resume", "GPU-b")  # An operator has reset it.
    assert "The fault has ended" in (await world.ended("GPU-b")).message
    await world.tick(10)
    assert world.agent.recorded.count("queued") == 2 and world.group("GPU-a").reason == "xid"


async def test_few_run_at_once_and_one_on_a_node(make_world):
    world = make_world(*fleet(4), max_repairs=2)
    gpus = ["GPU-0", "GPU-0x", "GPU-1", "GPU-2", "GPU-3"]
    for gpu in gpus:
        await world.place(gpu, gpu)
    world.guarded.update(gpus)
    for gpu in gpus:
        await world.command("repair", gpu)
    await world.shows("GPU-0x", "repair_queued", "Another GPU of this node")
    await world.shows("GPU-3", "repair_queued", "--max-repairs 2")
    running = []
    world.checks.append(
        lambda: running.append(
            sum(world.group(gpu).reason[7:] in ACTIVE_STEPS[1:] for gpu in gpus),
        )
    )
    world.guarded.clear()
    for gpu in gpus:  # Five of eight cards are out, but none has failed: the breaker stays closed.
        assert (await world.ended(gpu)).reason == "repaired"
    assert max(running) == 2


async def test_a_dead_nodes_repair_gives_up_its_turn(make_world):
    world = make_world(*fleet(2), max_repairs=1)
    await world.command("repair", "GPU-0", rehearsal="busy")
    await world.shows("GPU-0", "repair_releasing")
    await world.command("repair", "GPU-1")
    world.agents.pop(0).task.cancel()
    assert (await world.ended("GPU-1")).reason == "repaired"


async def test_nothing_is_drained_or_rebooted_while_the_breaker_is_open(make_world):
    world = make_world(*fleet(5), auto_repair=True)
    await world.place("running", "GPU-4")
    for n in range(4):
        await world.command("inject", f"GPU-{n}", xid=79)
    await world.command("inject", "GPU-4x", xid=119)
    await world.command("repair", "GPU-4")
    await world.shows("GPU-4", "repair_queued", "breaker is open")
    assert (world.evicted, world.reboots, world.group("GPU-4x").reason) == ([], set(), "xid")
    for n in range(3):
        await world.command("clear", f"GPU-{n}")
    for gpu in ("GPU-4", "GPU-4x"):
        assert (await world.ended(gpu)).reason == "repaired"
    assert world.reboots == {"n3"}


@pytest.mark.parametrize(("model", "evicted"), [("Tesla V100", "ab"), ("NVIDIA A100", "a")])
async def test_cards_that_reset_together_are_drained_together(make_world, model, evicted):
    linked = (card(f"GPU-{name}", model=model, nvlink="bridge") for name in "ab")
    world = make_world(node("n", *linked, card("GPU-c", model=model)))
    for name in "abc":
        await world.place(name, f"GPU-{name}")
    await world.command("repair", "GPU-a")
    for name in evicted:
        assert (await world.ended(f"GPU-{name}")).reason == "repaired"
    assert "".join(sorted(world.evicted)) == evicted


async def test_under_dra_the_pods_of_the_cards_claims_are_evicted(make_world, tmp_path):
    delivering = DeliverySettings(cdi_dir=tmp_path)
    world = make_world(delivering=delivering)
    delivering.work_dir.mkdir()
    claims = {
        name: PreparedClaim({"gpu": (gpu.slot,)}, "default", name, (f"uid-first-{name}",))
        for name, gpu in zip("ab", world.agent.inventory.gpus, strict=True)
    }
    prepared_claims(delivering).save(claims)
    for name in "ab":
        world.add_bound(f"first-{name}")
        world.add_bound(f"joined-{name}", resourceClaims=[{"name": "x", "resourceClaimName": name}])
    await world.command("repair", "GPU-a")
    assert (await world.ended("GPU-a")).reason == "repaired"
    assert sorted(world.evicted) == ["first-a", "joined-a"]


async def test_a_simulated_pause_outlasts_a_restart_and_holds_a_reset_back(make_world):
    world = make_world()
    await world.command("pause")
    world.agent.restart()
    await world.shows("GPU-b", "unmonitored", "paused by an operator")
    await world.command("repair", "GPU-a")
    await world.shows("GPU-a", "repair_releasing", "paused by an operator")
    await world.command("resume")
    assert (await world.ended("GPU-a")).reason == "repaired"
    await world.shows("GPU-b", "ok")
