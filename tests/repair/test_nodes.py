"""What a repair does to a Node and its pods on a real API server, and what NVSentinel's does."""

import asyncio
from types import SimpleNamespace

import pytest

from gpubus.kube.objects import Metadata, Node, NodeSpec
from gpubus.protocol.repair import PAUSED_LABEL_VALUE
from gpubus_node_agent.hardware.gpu_operator import follow_clients, is_paused
from gpubus_node_agent.repair.reboot_file import RebootFile
from tests.agent.conftest import NODE
from tests.allocator import builders
from tests.allocator.site import Site
from tests.allocator.test_faults_shown import RUNNING, is_evicted, place_on
from tests.rig import eventually, wait_until

DEPLOY = "nvidia.com/gpu.deploy."
DCGM = f"{DEPLOY}dcgm"
LABELS = {DCGM: "true", f"{DEPLOY}dcgm-exporter": "true", f"{DEPLOY}client": "false", "own": "true"}
KARPENTER = "AcceleratedHardwareReady"


@pytest.fixture
def site(cluster, nats, gpubus, tmp_path):
    return Site(cluster, gpubus, tmp_path)


def test_pods_labels_and_the_condition_through_a_change_of_leader(site):
    flags = ["--auto-repair", "--repair-pause-labels", "own"]
    flags += ["--escalation-condition", f"{KARPENTER}=False"]
    cards = map(builders.card, ("GPU-a", "GPU-b", "GPU-c"))
    site.start(builders.node("n", *cards, labels=LABELS), flags=flags)

    def labels():
        found = site.cluster.get("Node", "n")["metadata"]["labels"]
        return [found[name] for name in LABELS]

    def says(words):
        wait_until(lambda: words in site.condition("n", "Node", "GPUUnhealthy").get("message", ""))

    def repair(*flags):
        return site.gpubus.run("repair", "--node", "n", "--gpu", "GPU-c", *flags, check=False)

    def end(name):
        site.set_status(name, phase="Failed")

    place_on(site, "guarded", "GPU-a", RUNNING, owned=True)
    place_on(site, "bare", "GPU-a", RUNNING)
    place_on(site, "neighbour", "GPU-b", RUNNING, owned=True)
    budget = {"minAvailable": 1, "selector": {"matchLabels": {"is": "guarded"}}}
    kind = {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget"}
    site.cluster.create(kind | {"metadata": {"name": "budget"}, "spec": budget})
    site.inject("n", "GPU-a", 119)
    says("No controller would replace the pod default/bare")
    assert not is_evicted(site, "bare")
    end("bare")
    says("disruption budget")
    site.cluster.patch("PodDisruptionBudget", "budget", {"spec": {"selector": None}})
    assert "GPU-a will be reset" in site.event("guarded", "EvictedForRepair")
    says("Its pods have yet to end")
    assert labels() == list(LABELS.values())
    end("guarded")
    says("no GPU on this node has an open fault")
    assert not is_evicted(site, "neighbour") and not site.condition("n", "Node", KARPENTER)

    repair("--rehearse", "busy", "--no-wait")
    paused = [PAUSED_LABEL_VALUE, PAUSED_LABEL_VALUE, "false", PAUSED_LABEL_VALUE]
    wait_until(lambda: labels() == paused)
    site.cluster.patch("Node", "n", {"metadata": {"labels": {DCGM: "true"}}})  # It returns.
    wait_until(lambda: labels() == paused)
    site.allocator.stop()
    assert labels() == paused and repair("--cancel").returncode == 0
    site.start_allocator(*flags)
    wait_until(lambda: labels() == list(LABELS.values()))

    assert "self-test failed" in repair("--rehearse", "test_failed").stderr
    condition = wait_until(lambda: site.condition("n", "Node", KARPENTER))
    assert (condition["status"], condition["reason"]) == ("False", "GPURepairFailed")
    site.gpubus.run("clear", "--node", "n", "--gpu", "GPU-c")
    wait_until(lambda: site.condition("n", "Node", KARPENTER)["status"] == "True")

    theirs = {"type": KARPENTER, "status": "False", "reason": "AnotherMonitor"}
    site.cluster.patch("Node", "n", {"status": {"conditions": [theirs]}}, subresource="status")
    site.inject("n", "GPU-c", 79)
    says("Xid 79")
    site.gpubus.run("clear", "--node", "n", "--gpu", "GPU-c")
    says("no GPU on this node has an open fault")
    assert site.condition("n", "Node", KARPENTER)["reason"] == "AnotherMonitor"


async def test_the_agent_lets_go_for_nvsentinels_reset(node, machine, listener, cluster):
    def set_dcgm(value):
        patch = {"metadata": {"labels": {DCGM: value}}, "spec": {"unschedulable": True}}
        cluster.patch("Node", NODE, patch)

    flags = "--kubeconfig", cluster.kubeconfig, "--delivery", "none"
    card = machine.add_card("GPU-a")
    cluster.create_node(NODE, labels={DCGM: "true"})
    await node.start(*flags)
    card.recovery_action = 1
    await listener.until("GPU-a", "unhealthy")
    set_dcgm("false")
    await eventually(lambda: "NVSentinel" in node.inventory["driver_problem"])
    node.inventory["driver_problem"] = ""
    await node.restart_agent(*flags)
    await eventually(lambda: "NVSentinel" in node.inventory["driver_problem"])
    assert not node.has_driver_open()
    card.reset()
    set_dcgm("true")
    await listener.until("GPU-a", "healthy", reason="recovered")


def test_a_component_that_is_turned_off_for_good_is_no_reset():
    def yields(*steps):
        clients = {}
        for minute, (value, cordoned) in enumerate(steps, start=1):
            node = Node(
                metadata=Metadata(labels={DCGM: value}), spec=NodeSpec(unschedulable=cordoned)
            )
            clients = follow_clients(clients, node, 60 * minute)
        return any(clients.values())

    on, off, cordoned_off = ("true", False), ("false", False), ("false", True)
    assert yields(on, *[cordoned_off] * 25)
    assert not yields(on, *[cordoned_off] * 26)
    assert not any((yields(cordoned_off), yields(on, off), yields(on, off, cordoned_off)))


def test_a_repairs_own_label_is_no_pause_but_an_upgrade_on_top_of_it_is():
    assert not is_paused({DCGM: PAUSED_LABEL_VALUE})
    assert is_paused({DCGM: f"{PAUSED_LABEL_VALUE}_paused-for-driver-upgrade"})


async def test_kureds_file_makes_no_loop_of_reboots_and_anothers_is_left_alone(tmp_path):
    path, values = tmp_path / "reboot-required", {}
    node = SimpleNamespace(
        boot="1", stored=lambda name, _: values.get(name), store=values.__setitem__
    )
    RebootFile(path, node).request()
    path.unlink()
    node.boot = "2"
    RebootFile(path, node).request()
    assert not path.exists()

    path.write_text("*** System restart required ***")
    expiring = asyncio.create_task(RebootFile(path, node).run())
    await asyncio.sleep(0)
    expiring.cancel()
    assert path.exists()
