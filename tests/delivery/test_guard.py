"""The guard's decisions, without a node."""

import json

import msgspec
import pytest
from msgspec.structs import replace

from gpubus.cards import read_cards
from gpubus.kube.objects import Pod, PodStatus
from gpubus.model.ascend import load_chips
from gpubus.model.devices import Gpu, MigInstance, card_replicas, mig_devices
from gpubus.pods.resource_names import ResourceNames, ResourceSettings
from gpubus.protocol.allocations import AssignedDevice
from gpubus.protocol.inventory import Inventory
from gpubus_node_agent.delivery.device_plugin.guard import review
from gpubus_node_agent.delivery.device_plugin.sizes import resized
from tests.delivery.pods import ANNOTATION, container, gpu, init, pod, share, sidecar

NAMES = ResourceNames(ResourceSettings(), load_chips())
MIG = MigInstance("MIG-1", "1g.10gb+me", 1, 0, 9728)
NPU = {"huawei.com/Ascend910B3": 1, "huawei.com/Ascend910B3-memory": 16384}


def card(uuid, **fields):
    defaults = {"model": "L4", "memory_mib": 24000, "devices": card_replicas(uuid, 3)}
    return Gpu(uuid=uuid, pci="0000:01:00", **defaults | fields)


GPUS = (
    card("A"),
    card("B"),
    card("U", memory_mib=None),
    card("M", mig=(MIG,), devices=mig_devices(MIG, 1)),
    card("N", vendor="ascend", model="Ascend910B3", memory_mib=65536),
)


def bound(uid, *containers, inits=(), created="2", running=False, **assignment):
    record = json.dumps({"uid": uid, "node": "n", "containers": assignment})
    body = pod(uid, *containers, inits=inits, annotations={ANNOTATION: record}, nodeName="n")
    body["metadata"] |= {"uid": uid, "creationTimestamp": created}
    body["status"] = {"containerStatuses": [{"name": "app", "state": {"running": {}}}] * running}
    for one in (*containers, *inits):
        one["resources"]["limits"] = {k: str(v) for k, v in one["resources"]["limits"].items()}
    return msgspec.convert(body, Pod)


def asking(uid, limits, *devices, **fields):
    return bound(uid, container("app", limits), app=devices, **fields)


def refusals(*pods, grants=None, foreign=(), gpus=GPUS, **scaling):
    cards = read_cards(Inventory(node="n", gpus=gpus, **scaling))
    _, refused = review(pods, grants or {}, foreign, cards, NAMES)
    return {uid: str(error) for uid, error in refused.items()}


def given(*entries):
    return {"app": tuple(msgspec.convert(entry, AssignedDevice) for entry in entries)}


@pytest.mark.parametrize(
    ("limits", "devices"),
    [
        (gpu(), [share("A::0", 24000, 100)]),
        (gpu(), [share("U::0", 0, 100)]),
        (gpu(2, "2Gi", 30), [share("B::2", 2048, 30), share("A::1", 2048, 30)]),
        (gpu() | {"nvidia.com/gpumem-percentage": 33}, [share("A::0", 7920)]),
        (
            gpu(1, 5000) | {"nvidia.com/mig-1g.10gb.me": 1},
            [share("MIG-1", 9728, 100, gpu="M"), share("A::0", 5000)],
        ),
        (gpu(1, 5000), [share("MIG-1", 9728, 100, gpu="M")]),
        (NPU, [share("N::0", 16384, template="vir05_1c_16g")]),
    ],
)
def test_an_annotation_that_matches_the_limits_passes(limits, devices):
    assert refusals(asking("p", limits, *devices)) == {}


@pytest.mark.parametrize(
    ("limits", "devices", "reason"),
    [
        (gpu(1, 1000), [], "does not match"),
        (gpu(1, 1000), [share("A::0", 1001)], "does not match"),
        (gpu(1, 1000), [share("A::0", 0)], "does not match"),
        (gpu(1, 1000, 10), [share("A::0", 1000)], "does not match"),
        (gpu(1, 1000), [share("N::0", 1000)], "does not match"),
        (gpu(1, 1000), [share("A::0", 1000, template="x\nLD_PRELOAD=y")], "does not match"),
        (gpu(1, 1000), [share("A::0", 1000), share("B::0", 1000)], "more than its limits"),
        (gpu(2, 1000), [share("A::0", 1000), share("A::1", 1000)], "more than its limits"),
        ({}, [share("A::0", 1000)], "more than its limits"),
        (gpu(1, 1000), [share("A::7", 1000)], "has no device"),
        (gpu(1, 1000), [share("A::0", 1000, gpu="B")], "has no device"),
        (gpu(), [share("M", 24000, 100)], "has no device"),
        (gpu(1, 1000), [share("A::0", -1000)], "bad entry"),
        (gpu(1, 25000), [share("A::0", 25000)], "25000 of its 24000 MiB"),
        ({"nvidia.com/mig-3g.40gb": 1}, [share("MIG-1", 9728, gpu="M")], "does not match"),
        (NPU, [share("N::0", 16384, template="vir10_3c_32g")], "does not match"),
        (NPU, [share("N::0", 16384)], "does not match"),
    ],
)
def test_any_other_is_refused(limits, devices, reason):
    assert reason in refusals(asking("p", limits, *devices))["p"]


def test_a_container_cannot_choose_its_own_vnpu_template():
    app = container("app", NPU, env=[{"name": "ASCEND_VNPU_SPECS", "value": "vir10_3c_32g"}])
    greedy = bound("p", app, app=[share("N::0", 16384, template="vir05_1c_16g")])
    assert "sets ASCEND_VNPU_SPECS" in refusals(greedy)["p"]


@pytest.mark.parametrize(
    ("limits", "device", "reason"),
    [
        (gpu(1, 12001), share("A::1", 12001), "24001 of its 24000 MiB"),
        (gpu(1, 1, 41), share("A::1", 1, 41), "101% of its cores"),
        (gpu(1, 1, 100), share("A::1", 1, 100), "cannot be shared"),
        (gpu(1, 1), share("A::0", 1), "A::0 is taken"),
    ],
)
def test_the_later_pod_loses(limits, device, reason):
    first = asking("z", gpu(1, 12000, 60), share("A::0", 12000, 60), created="1")
    refused = refusals(asking("later", limits, device), first)
    assert list(refused) == ["later"]
    assert reason in refused["later"]


def test_a_pod_with_a_grant_and_then_a_running_pod_come_before_an_older_one():
    older = asking("older", gpu(), share("A::0", 24000, 100), created="1")
    running = asking("running", gpu(), share("A::1", 24000, 100), running=True)
    assert list(refusals(older, running)) == ["older"]
    grants = {"older": given(share("A::0", 24000, 100))}
    assert list(refusals(older, running, grants=grants)) == ["running"]


def test_init_containers_reuse_their_pods_room_and_sidecars_add_to_it():
    def with_helper(helper):
        entries = {"helper": [share("A::0", 20000)], "app": [share("A::1", 20000)]}
        app = container("app", gpu(1, 20000))
        return bound("p", app, inits=[helper("helper", gpu(1, 20000))], **entries)

    assert refusals(with_helper(init)) == {}
    assert "40000 of its 24000 MiB" in refusals(with_helper(sidecar))["p"]
    assert refusals(with_helper(sidecar), memory_scaling=2) == {}


def test_another_plugins_pod_comes_first():
    foreign = [(asking("theirs", gpu(), created="3"), given(share("A", 24000, 100)))]
    ours = asking("ours", gpu(1, 1), share("A::0", 1))
    assert "cannot be shared" in refusals(ours, foreign=foreign)["ours"]


def test_a_pod_moves_only_off_a_card_that_has_left_and_keeps_its_room_meanwhile():
    grants = {"p": given(share("A::0", 24000, 100))}
    moved = asking("p", gpu(), share("B::0", 24000, 100))
    newcomer = asking("new", gpu(1, 1), share("A::1", 1))

    assert list(refusals(moved, newcomer, grants=grants)) == ["new", "p"]
    assert refusals(moved, grants=grants, gpus=GPUS[1:]) == {}


RESERVING = (card("A", reserved_mib=500),)


def percent(amount):
    return gpu() | {"nvidia.com/gpumem-percentage": amount}


def halves(limits, memory_mib, **fields):
    return [asking(f"p{n}", limits, share(f"A::{n}", memory_mib), **fields) for n in range(2)]


def test_shares_together_leave_the_drivers_reserve():
    assert refusals(*halves(gpu(1, 11750), 11750), gpus=RESERVING) == {}
    assert refusals(*halves(percent(50), 11750), gpus=RESERVING) == {}
    refused = refusals(*halves(gpu(1, 11751), 11751), gpus=RESERVING)
    assert list(refused) == ["p1"]
    assert "23502 of its 23500 MiB" in refused["p1"]


def test_a_request_that_only_the_whole_card_meets_gets_it():
    large = asking("large", gpu(1, 24000), share("A::0", 24000, alone=True), created="1")
    small = asking("small", gpu(1, 1), share("A::1", 1))
    assert list(refusals(large, small, gpus=RESERVING)) == ["small"]


@pytest.mark.parametrize("limits", [gpu(1, 12000), percent(50)])
def test_pods_that_have_run_keep_sizes_that_ignore_the_reserve(limits):
    assert refusals(*halves(limits, 12000, running=True), gpus=RESERVING) == {}
    too_large = halves(gpu(1, 12001), 12001, running=True)
    assert list(refusals(*too_large, gpus=RESERVING)) == ["p1"]


def test_a_container_without_a_card_does_not_open_the_reserve_to_its_pod():
    first, second = halves(gpu(1, 12000), 12000)
    sidecar_runs = {"containerStatuses": [{"name": "log", "state": {"running": {}}}]}
    second = replace(second, status=msgspec.convert(sidecar_runs, PodStatus))
    grants = {"p0": given(share("A::0", 12000))}
    assert list(refusals(first, second, grants=grants, gpus=RESERVING)) == ["p1"]


@pytest.mark.parametrize(
    ("limits", "entry", "today_mib", "expected_mib"),
    [
        (gpu(), share("A::0", 40536, 100), 40960, 40960),
        (gpu(), share("A::0", 40960, 100), 40536, 40536),
        (gpu(), share("A::0", 0, 100), 40960, 40960),
        (percent(50), share("A::0", 20268), 40960, 20268),
        (percent(50), share("A::0", 20480), 40536, 20268),
        (gpu(1, 40960), share("A::0", 40960), 40536, 40960),
    ],
)
def test_a_pod_restarts_on_a_card_whose_memory_has_changed(limits, entry, today_mib, expected_mib):
    gpus, survivor = (card("A", memory_mib=today_mib),), asking("p", limits, entry, running=True)
    assert refusals(survivor, gpus=gpus) == {}
    cards = read_cards(Inventory(node="n", gpus=gpus))
    assert resized(survivor, given(entry), cards, NAMES)["app"][0].memory_mib == expected_mib


def test_two_halves_of_a_card_that_has_shrunk_still_fit():
    assert refusals(*halves(percent(50), 12288, running=True)) == {}


def test_a_percentage_never_gets_more_than_it_asks_for():
    cards = read_cards(Inventory(node="n", gpus=GPUS))
    greedy = asking("p", percent(10), entry := share("A::0", 24000))
    assert resized(greedy, given(entry), cards, NAMES)["app"][0].memory_mib == 2400
    assert "does not match" in refusals(asking("p", percent(10), share("A::0", 0)))["p"]
