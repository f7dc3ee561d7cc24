"""The agent and the health service as processes, on a simulated fleet and a real NATS server."""

import asyncio
import json
import signal

import pytest

from tests.health.harness import QUICK_AGENT
from tests.rig import eventually

pytestmark = pytest.mark.slow

FLEET = """
nodes:
  - name: shared.example.com
    devices:
      - {uuid: GPU-a, model: NVIDIA L4, memory: 24576, replicas: 4}
      - {uuid: GPU-b, model: NVIDIA L4, memory: 24576, replicas: 4}
  - name: mig
    devices:
      - uuid: GPU-m
        model: NVIDIA A100-SXM4-80GB
        memory: 81920
        mig:
          - {uuid: MIG-00, profile: 1c.3g.40gb, gi: 0, ci: 0, memory: 40960}
          - {uuid: MIG-01, profile: 1c.3g.40gb, gi: 0, ci: 1, memory: 40960}
          - {uuid: MIG-10, profile: 3g.40gb, gi: 1, ci: 0, memory: 40960}
"""
SHARED = "shared.example.com"
REPLICAS_OF_A = [f"GPU-a::{n}" for n in range(4)]


class Site:
    def __init__(self, gpubus, listener, folder):
        self.gpubus, self.listener, self.folder = gpubus, listener, folder
        self.fleet = folder / "fleet.yaml"
        self.fleet.write_text(FLEET)

    def start_agent(self, *flags, state="state"):
        flags += ("--fleet", self.fleet, "--state-dir", self.folder / state)
        self.agent = self.gpubus.start("node-agent", *flags, env=QUICK_AGENT)

    def start_health(self, *flags, env=None):
        self.health = self.gpubus.start("health", *flags, env=env)

    async def start(self, *health_flags, env=None):
        self.start_agent()
        self.start_health(*health_flags, env=env)
        await self.listener.until(None, "healthy", devices=11)

    async def inject(self, gpu, xid, **ids):
        node = "mig" if gpu == "GPU-m" else SHARED
        return await self.listener.command(node, "inject", gpu, xid=xid, **ids)

    async def caught_up(self):
        """Returns once the restarted services judge again."""
        for process in (self.agent, self.health):
            await eventually(lambda process=process: '"ready"' in process.output)
        await eventually(lambda: self.inject("GPU-m", 43))
        await self.listener.until("GPU-m", "healthy")


@pytest.fixture
def site(gpubus, listener, tmp_path):
    return Site(gpubus, listener, tmp_path)


def summary(messages):
    return sorted((message["device"], message["state"]) for message in messages)


async def test_an_xid_reaches_exactly_the_right_devices(site, listener):
    await site.start()
    for xid in (13, 94):
        messages = await site.inject("GPU-a", xid)
        assert summary(messages) == [(device, "healthy") for device in REPLICAS_OF_A]
        assert {(m["xid"], m["action"]) for m in messages} == {(xid, "restart_app")}

    for gpu, xid, ids, reached in [
        ("GPU-a", 79, {}, REPLICAS_OF_A),
        ("GPU-a", 48, {"gi": 0, "ci": 0}, REPLICAS_OF_A),
        ("GPU-m", 48, {"gi": 0}, ["MIG-00", "MIG-01"]),
        ("GPU-m", 48, {"gi": 0, "ci": 0xFFFFFFFF}, ["MIG-00", "MIG-01"]),
        ("GPU-m", 48, {"ci": 0}, ["MIG-00", "MIG-10"]),
        ("GPU-m", 48, {"gi": 0, "ci": 1}, ["MIG-01"]),
        ("GPU-m", 48, {}, ["MIG-00", "MIG-01", "MIG-10"]),
        ("GPU-m", 48, {"gi": 7}, []),
        ("GPU-a", 9999, {}, REPLICAS_OF_A),
    ]:
        before = len(listener.messages)
        await site.inject(gpu, xid, **ids)
        assert summary(listener.messages[before:]) == [(d, "unhealthy") for d in reached], ids
        await listener.command("mig" if gpu == "GPU-m" else SHARED, "clear", gpu)
        assert set(listener.states().values()) == {"healthy"}


async def test_a_message_has_the_public_subject_and_fields(site):
    await site.start()
    shared, *_ = await site.inject("GPU-a", 79)
    (mig,) = await site.inject("GPU-m", 13, gi=0, ci=0)
    assert shared.pop("event_id") and shared.pop("time").endswith("Z") and shared.pop("term")
    assert shared == {
        "subject": "gpubus.health.shared_example_com.GPU-a.GPU-a::0",
        "version": 1,
        "node": SHARED,
        "gpu": "GPU-a",
        "device": "GPU-a::0",
        "gi": None,
        "ci": None,
        "state": "unhealthy",
        "xid": 79,
        "action": "reboot_node",
        "reason": "xid",
        "message": "Xid 79: the GPU fell off the PCIe bus. Drain and reboot the node.",
    }
    assert (mig["device"], mig["gi"], mig["ci"]) == ("MIG-00", 0, 0)


async def test_a_mild_event_or_a_repeat_changes_nothing(site, listener):
    await site.start()
    await site.inject("GPU-a", 79)
    grave = listener.events[-1]
    mild = await site.inject("GPU-a", 13)
    assert {(m["state"], m["xid"], m["action"]) for m in mild} == {("unhealthy", 13, "reboot_node")}

    await listener.command(SHARED, "clear", "GPU-a")
    await listener.client.publish("gpubus.events.shared_example_com", json.dumps(grave).encode())
    await listener.client.publish("gpubus.events.shared_example_com", b"{not json")
    await site.inject("GPU-a", 43)
    assert len([m for m in listener.messages if m["event_id"] == grave["id"]]) == 4
    assert set(listener.states().values()) == {"healthy"}
    history = site.gpubus.json("history", "--gpu", "GPU-a")["events"]
    assert [(e["xid"], e["reason"]) for e in history] == [
        (79, "xid"),
        (13, "xid"),
        (None, "cleared"),
        (43, "xid"),
    ]


async def test_an_event_from_before_health_knew_the_node_is_not_lost(site, listener):
    site.start_agent()
    site.agent.wait_for_output('"ready"')
    waiting = site.gpubus.start("inject", "--node", SHARED, "--gpu", "GPU-a", "--xid", 79)
    await eventually(lambda: any(event.get("xid") == 79 for event in listener.events))
    site.agent.kill()
    waiting.kill()

    site.start_agent()
    site.start_health()
    await listener.until("GPU-a", "unhealthy", devices=4)
    await listener.until("GPU-b", "healthy", devices=4)
    assert {m["state"] for m in listener.messages if m["gpu"] == "GPU-a"} == {"unhealthy"}


@pytest.mark.parametrize(
    "lost", ["health", "agent", "agent's journal", "bus", "bus's storage", "health and storage"]
)
async def test_faults_and_holds_survive(site, listener, nats, lost):
    await site.start()
    await site.inject("GPU-a", 79)
    await listener.command(SHARED, "hold", "GPU-b", text="fan rattles")
    listener.messages.clear()

    if "health" in lost:
        site.health.kill()
    if "agent" in lost:
        site.agent.kill()
        site.start_agent(state="empty" if "journal" in lost else "state")
    if "bus" in lost or "storage" in lost:
        nats.restart(wipe="storage" in lost)
        await eventually(
            lambda: listener.client.is_connected and "reconnected" in site.agent.output
        )
    if "health" in lost:
        site.start_health()
    await site.caught_up()
    await site.inject("GPU-a", 43)
    await site.inject("GPU-b", 43)

    await listener.until("GPU-a", "unhealthy", devices=4, action="reboot_node")
    await listener.until("GPU-b", "unhealthy", devices=4, reason="held")
    assert {m["state"] for m in listener.messages if m["node"] == SHARED} == {"unhealthy"}


async def test_a_restart_publishes_nothing_needless(site, listener):
    await site.start()
    await site.caught_up()  # The first records are stored after the first messages.
    listener.messages.clear()
    site.health.restart()
    site.agent.restart()
    await site.caught_up()
    assert [m for m in listener.messages if m["node"] == SHARED] == []


async def test_a_silent_node_turns_unknown_but_its_fault_stays(site, listener):
    await site.start("--silence-seconds", 1.5)
    await site.inject("GPU-a", 79)
    site.agent.signal(signal.SIGSTOP)
    await listener.until("GPU-b", "unknown", reason="agent_silent")
    assert set(listener.states("GPU-a").values()) == {"unhealthy"}
    site.agent.signal(signal.SIGCONT)
    await listener.until("GPU-b", "healthy")
    assert set(listener.states("GPU-a").values()) == {"unhealthy"}


@pytest.mark.parametrize("state", ["state", "empty"])
async def test_when_the_first_of_four_cards_disappears_the_rest_keep_theirs(site, listener, state):
    def write_fleet(*names):
        cards = [{"uuid": name, "model": "L4", "memory": 24576, "replicas": 2} for name in names]
        site.fleet.write_text(json.dumps({"nodes": [{"name": SHARED, "devices": cards}]}))

    write_fleet("GPU-a", "GPU-b", "GPU-c", "GPU-d")
    site.start_agent()
    site.start_health()
    await listener.until(None, "healthy", devices=8)
    await site.inject("GPU-c", 48)
    site.agent.kill()
    write_fleet("GPU-b", "GPU-c", "GPU-d")
    listener.messages.clear()
    site.start_agent(state=state)

    await listener.until("GPU-a", "unhealthy", devices=2, reason="gpu_lost")
    assert {m["gpu"] for m in listener.messages} == {"GPU-a"}
    assert [gpu["uuid"] for gpu in listener.inventories[SHARED]["gpus"]] == [
        "GPU-b",
        "GPU-c",
        "GPU-d",
    ]
    for gpu, state in [("GPU-b", "healthy"), ("GPU-c", "unhealthy"), ("GPU-d", "healthy")]:
        assert summary(await site.inject(gpu, 43)) == [(f"{gpu}::{n}", state) for n in (0, 1)]

    await listener.command(SHARED, "clear", "GPU-a")
    assert listener.states("GPU-a") == {}


async def test_the_commands_as_typed(site, listener, gpubus):
    await site.start("--xid-actions", "31=reset_gpu")
    watch = gpubus.start("watch", "--last-state", "--gpu", "GPU-a", "-o", "json")
    watch.wait_for_output("GPU-a::3")
    where = "--node", SHARED, "--gpu", "GPU-a"

    assert gpubus.run("inject", *where, "--xid", 31).stdout == "Raised Xid 31 on GPU-a.\n"
    await listener.until("GPU-a", "unhealthy", action="reset_gpu")
    gpubus.run("clear", *where, "--reason", "drill [/over]")
    await listener.until("GPU-a", "healthy", message="Cleared by an operator: drill [/over].")
    gpubus.run("hold", *where, "--reason", "ticket 7")
    held = await listener.until("GPU-a", "unhealthy", reason="held")
    assert "ticket 7" in held["message"]

    watch.wait_until(lambda: watch.output.count("\n") == 16)
    states = [json.loads(line)["state"] for line in watch.output.splitlines()]
    assert states[::4] == ["healthy", "unhealthy", "healthy", "unhealthy"]
    assert watch.stop() == 0
    assert "[/over]" in gpubus.run("history", "--node", SHARED).stdout

    for node, gpu, error in [
        (SHARED, "GPU-z", "has no GPU GPU-z; it has GPU-a, GPU-b"),
        ("mig", "MIG-01", "is a device of the GPU GPU-m"),
    ]:
        result = gpubus.run("clear", "--node", node, "--gpu", gpu, check=False)
        assert result.returncode == 1 and error in result.stderr


@pytest.mark.parametrize("node", ["absent", "*"])
def test_a_command_to_no_agent_fails_and_says_so(gpubus, nats, node):
    result = gpubus.run("clear", "--node", node, "--gpu", "GPU-a", check=False)
    assert result.returncode == 1 and f"the agent of node {node} did not answer" in result.stderr


async def test_a_crash_between_a_summary_and_its_device_messages_is_repaired(site, listener):
    await site.start()
    await site.caught_up()  # The first records are stored after the first messages.
    site.health.kill()
    # What a health service leaves behind if it dies while turning a silent node unknown.
    stream = listener.client.jetstream()
    summary = await stream.get_last_msg("GPUBUS_FLEET", "gpubus.summary.shared_example_com")
    await stream.publish(summary.subject, summary.data)
    stale = listener.last()["GPU-a::0"] | {"state": "unknown"}
    await stream.publish(stale.pop("subject"), json.dumps(stale).encode())
    await listener.settle()
    listener.messages.clear()

    site.start_health()
    await site.caught_up()
    repaired = [(m["device"], m["state"]) for m in listener.messages if m["node"] == SHARED]
    assert repaired == [("GPU-a::0", "healthy")]


async def test_an_outage_of_the_bus_marks_no_node_silent(site, listener, nats):
    await site.start("--silence-seconds", 3)
    nats.signal(signal.SIGSTOP)
    await asyncio.sleep(3.5)  # The outage must outlast the limit.
    nats.signal(signal.SIGCONT)
    await site.caught_up()
    assert {message["state"] for message in listener.messages} == {"healthy"}


async def test_a_card_moved_to_another_node_keeps_its_fault(site, listener):
    await site.start()
    await site.inject("GPU-a", 48)
    site.agent.kill()
    site.fleet.write_text(FLEET.replace(SHARED, "elsewhere"))
    site.start_agent()

    def states(node):
        return {
            m["device"]: (m["state"], m["reason"]) for m in listener.messages if m["node"] == node
        }

    await eventually(lambda: len(states("elsewhere")) == 8)
    assert states("elsewhere")["GPU-a::3"] == ("unhealthy", "xid")
    assert states("elsewhere")["GPU-b::3"] == ("healthy", "ok")
    assert {reason for _, reason in states(SHARED).values()} == {"removed"}
