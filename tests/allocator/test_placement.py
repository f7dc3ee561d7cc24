"""Where pods go, and what they are told when they cannot."""

import json

import pytest
from msgspec.structs import replace

from gpubus.model.ascend import load_chips
from gpubus.pods.resource_names import ResourceNames, ResourceSettings
from gpubus_allocator.placement import budget
from gpubus_cli.commands.plan import all_healthy
from tests.allocator.builders import (
    card,
    container,
    gpus,
    inventories,
    make_ledger,
    node,
    plan,
    plan_one,
    pod,
    quota,
    set_quota,
    statuses,
)
from tests.allocator.story import mig_card

HAMI = "hami.io/vgpu-devices-allocated"


def one_card(**fields):
    return make_ledger(node("n", card("GPU-a", **fields)))


def fail(ledger, name, *uuids):
    health = all_healthy(ledger.nodes[name].inventory)
    groups = [replace(g, state="unhealthy", xid=79) if g.gpu in uuids else g for g in health.groups]
    ledger.set_health(replace(health, groups=tuple(groups)))


@pytest.mark.parametrize("resource", ["nvidia.com/gpu", "hami.com/gpu"])
def test_init_and_app_share_the_only_card(resource):
    names = ResourceNames(ResourceSettings(gpu_resource=resource), load_chips())
    ledger = make_ledger(node("n", card("GPU-a")), names=names)
    ask = {resource: 1}
    placed = plan_one(ledger, pod("p", container("app", ask), init=[container("init", ask)]))
    assert gpus(placed, "init") == gpus(placed, "app") == ["GPU-a"]


def test_hami_annotation_keeps_the_empty_positions():
    manifest = pod(
        "p",
        container("plain"),
        container("app", mib=2000, cores=25),
        init=[container("plain-init"), container("init", mib=8000)],
    )
    placed = plan_one(one_card(), manifest)
    assert placed.annotations[HAMI] == ";GPU-a,NVIDIA,8000,0:;;GPU-a,NVIDIA,2000,25:;"
    assert placed.annotations["hami.io/vgpu-node"] == "n"
    record = json.loads(placed.annotations["gpubus.dev/devices"])
    same = {"gpu": "GPU-a", "device": "GPU-a::0", "slot": "pci-0000-10-00"}
    assert (record["uid"], record["node"]) == ("uid-p", "n")
    assert record["containers"] == {
        "init": [same | {"memory_mib": 8000, "cores": 0}],
        "app": [same | {"memory_mib": 2000, "cores": 25}],
    }


@pytest.mark.parametrize("cards", [4, 8])
def test_demand_is_the_peak_and_init_containers_reuse_cards(cards):
    def asking(name, memory, cpu, gpu):
        return container(name, memory=memory, cpu=cpu, gpu=gpu)

    manifest = pod(
        "p",
        asking("a", "4096Mi", 2, 2),
        asking("b", "1024Mi", 5, 2),
        init=[asking("i", "500Mi", 1, 1), asking("j", "1024Mi", 2, 4)],
    )
    placed = plan_one(make_ledger(node("n", card(count=cards), cpu=7, memory="5Gi")), manifest)
    demand = [placed.requests[name] for name in ("memory", "cpu", "nvidia.com/gpu")]
    assert demand == [5120 * 2**20, 7000, 4]
    assert gpus(placed, "j") == sorted(gpus(placed, "a") + gpus(placed, "b"))


def test_pod_level_requests_and_overhead():
    spec = {"resources": {"requests": {"cpu": "3"}}, "overhead": {"cpu": "250m", "memory": "1Mi"}}
    placed = plan_one(one_card(), pod("p", gpu=1, cpu=1, memory="1Mi", spec=spec))
    assert (placed.requests["cpu"], placed.requests["memory"]) == (3250, 2 * 2**20)


def test_a_sidecar_counts_beside_the_app():
    both = pod("a", container(mib=10000), init=[container("side", mib=10000, sidecar=True)])
    assert statuses(plan(one_card(), both, pod("b", mib=12000), pod("c", mib=4000))) == [
        *("placed", "pending", "placed")
    ]


def test_an_init_container_meets_only_the_sidecars_before_it():
    side, init = container("side", mib=10000, sidecar=True), container("init", mib=20000)
    assert plan_one(one_card(), pod("p", init=[init, side])).status == "placed"
    assert plan_one(one_card(), pod("p", init=[side, init])).reason == "no_arrangement"


def test_exactly_23_of_24_fit():
    results = plan(
        one_card(memory=46068, replicas=30), *(pod(f"p{n}", mib=2000) for n in range(24))
    )
    assert statuses(results) == ["placed"] * 23 + ["pending"]
    assert len({one.containers["app"][0].device for one in results[:23]}) == 23


def test_greedy_order_leaves_nobody_pending():
    sizes = [4000, 4000, 3000, 3000, 3000, 3000]
    manifest = pod("p", *(container(f"c{n}", mib=size) for n, size in enumerate(sizes)))
    assert (
        plan_one(make_ledger(node("n", card(memory=10000, count=2))), manifest).status == "placed"
    )


def test_a_pod_beyond_the_search_gets_its_own_reason(monkeypatch):
    monkeypatch.setattr(budget, "ATTEMPT_UNITS", 30)
    monkeypatch.setattr(budget, "SEARCH_UNITS", 100)
    manifest = pod("p", *(container(f"c{n}", mib=1000) for n in range(4)))
    assert plan_one(one_card(), manifest).reason == "search_limit"


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (pod("a", gpu=1), pod("b", mib=1)),
        (pod("a", mib=1000, cores=100), pod("b", mib=1000, cores=22)),
        (pod("a", mib=1000), pod("b", mib=1000, cores=100)),
        (pod("a", mib=1, annotations={"hami.io/gpu-scheduler-policy": "mutex"}), pod("b", mib=1)),
        (pod("a", gpu=1, percent=0), pod("b", mib=1)),
    ],
)
def test_nobody_joins_an_exclusive_card_even_when_scaled(first, second):
    ledger = make_ledger(node("n", card(), core_scaling=3, memory_scaling=2))
    assert statuses(plan(ledger, first, second)) == ["placed", "pending"]


def test_scaling_oversubscribes_on_that_node_only():
    ledger = make_ledger(
        node("plain", card()), node("scaled", card(), memory_scaling=2, core_scaling=2)
    )
    results = plan(ledger, pod("a", mib=30000, cores=90), pod("b", mib=18000, cores=90))
    assert [one.node for one in results] == ["scaled", "scaled"]


def test_cores_and_slots_run_out():
    cores = plan(one_card(), pod("a", mib=1, cores=60), pod("b", mib=1, cores=60))
    assert cores[1].reason == "insufficient_cores"
    full = plan(one_card(), pod("a", mib=1, cores=50), pod("b", mib=1, cores=50), pod("c", mib=1))
    assert statuses(full) == ["placed", "placed", "pending"]
    assert plan(one_card(replicas=1), pod("a", mib=1), pod("b", mib=1))[1].reason == "cards_in_use"


def test_percentage_is_floored_and_yields_to_memory():
    results = plan(one_card(memory=24577), pod("a", percent=33), pod("b", percent=90, mib=5))
    assert [one.containers["app"][0].memory_mib for one in results] == [8110, 5]


def test_a_card_of_unknown_memory_is_only_taken_whole():
    ledger = one_card()
    inventory = ledger.nodes["n"].inventory
    ledger.set_inventory(replace(inventory, gpus=(replace(inventory.gpus[0], memory_mib=None),)))
    results = plan(ledger, pod("a", mib=100), pod("b", cores=10), pod("c", cores=10))
    assert [one.reason for one in results] == ["memory_unknown", "placed", "cards_in_use"]


MODELS = ["NVIDIA A100-SXM4-80GB", "NVIDIA A10G", "NVIDIA A10", "NVIDIA L40S", "Tesla T4"]


@pytest.mark.parametrize(
    ("annotations", "allowed"),
    [
        ({"nvidia.com/use-gputype": "A10"}, {2}),
        ({"nvidia.com/use-gputype": "a100, t4"}, {0, 4}),
        ({"nvidia.com/use-gputype": "NVIDIA-A100-SXM4"}, {0}),
        ({"nvidia.com/use-gputype": "L4"}, set()),
        ({"nvidia.com/use-gputype": ""}, {0, 1, 2, 3, 4}),
        ({"nvidia.com/nouse-gputype": "A10,Tesla"}, {0, 1, 3}),
        ({"nvidia.com/use-gpuuuid": "GPU-1, GPU-2", "nvidia.com/nouse-gpuuuid": "GPU-2"}, {1}),
        ({"nvidia.com/vgpu-mode": "mps"}, set()),
    ],
)
def test_allow_and_deny_lists(annotations, allowed):
    ledger = make_ledger(node("n", *(card(f"GPU-{n}", model=m) for n, m in enumerate(MODELS))))
    results = plan(ledger, *(pod(f"p{n}", gpu=1, annotations=annotations) for n in range(5)))
    given = {gpu for one in results if one.status == "placed" for gpu in gpus(one)}
    assert given == {f"GPU-{n}" for n in allowed}


@pytest.mark.parametrize(
    ("node_policy", "card_policy", "nodes", "cards"),
    [(None, None, 1, 1), ("binpack", "spread", 1, 2), ("spread", "binpack", 2, 2)],
)
def test_binpack_and_spread(node_policy, card_policy, nodes, cards):
    policies = {
        "hami.io/node-scheduler-policy": node_policy or "",
        "hami.io/gpu-scheduler-policy": card_policy or "",
    }
    ledger = make_ledger(node("n", card(count=2), count=2))
    results = plan(ledger, *(pod(f"p{n}", mib=1000, annotations=policies) for n in range(4)))
    assert len({one.node for one in results}) == nodes
    assert len({gpus(one)[0] for one in results}) == cards


def test_scoring_weights_choose_the_card():
    def third_pod(weights):
        ledger = make_ledger(node("n", card("GPU-a"), card("GPU-b")))
        by_cores = pod("a", mib=100, cores=80, annotations={"nvidia.com/use-gpuuuid": "GPU-a"})
        by_memory = pod("b", mib=20000, annotations={"nvidia.com/use-gpuuuid": "GPU-b"})
        weighed = pod("c", mib=100, annotations={"hami.io/device-scoring-weights": weights})
        return gpus(plan(ledger, by_cores, by_memory, weighed)[2])

    assert third_pod("slot=0,core=1,memory=0") == ["GPU-a"]
    assert third_pod("slot=0,core=0,memory=1") == ["GPU-b"]


def test_several_cards_prefer_nvlink_then_numa_and_can_insist():
    def fleet():
        cards = [card("a", numa=0), card("b", numa=1), card("c", numa=0)]
        return make_ledger(
            node("n", *cards, card("d", numa=1, nvlink="x"), card("e", numa=0, nvlink="x"))
        )

    first, second = plan(fleet(), pod("p", gpu=2), pod("q", gpu=2))
    assert (gpus(first), gpus(second)) == (["d", "e"], ["a", "c"])
    bound = {"nvidia.com/numa-bind": "true"}
    assert gpus(plan_one(fleet(), pod("p", gpu=3, annotations=bound))) == ["a", "c", "e"]
    assert "on one NUMA node" in plan_one(fleet(), pod("p", gpu=4, annotations=bound)).message


def test_mig_by_profile_or_the_smallest_that_holds_the_memory():
    ledger = make_ledger(node("big", mig_card("a", 40, 20)), node("small", mig_card("b", 40, 10)))
    results = plan(
        ledger,
        pod("a", mib=9000),
        pod("b", mib=9000),
        pod("c", container("app", {"nvidia.com/mig-4g.40gb": 1})),
        pod("d", mib=40001),
        pod("e", gpu=1),
        pod("f", gpu=1, annotations={"nvidia.com/vgpu-mode": "mig"}),
    )
    given = [one.containers["app"][0].device if one.node else one.reason for one in results]
    assert given == ["MIG-b1", "MIG-a1", "MIG-a0", "mig_too_small", "card_is_split", "MIG-b0"]
    assert results[0].containers["app"][0].memory_mib == 10000


def test_replicas_of_a_mig_instance_split_its_memory():
    ledger = make_ledger(node("n", mig_card("a", 40, replicas=2)))
    results = plan(ledger, pod("big", mib=20001), *(pod(f"p{n}", mib=20000) for n in range(3)))
    assert statuses(results) == ["pending", "placed", "placed", "pending"]


def test_two_gpus_are_not_two_instances_of_one():
    ledger = make_ledger(node("n", mig_card("a", 10, 10)))
    assert plan_one(ledger, pod("p", gpu=2, mib=1000)).status == "pending"
    assert plan_one(ledger, pod("q", container("app", {"nvidia.com/mig-1g.10gb": 2}))).node == "n"


def test_ascend_templates_and_their_hami_annotations():
    ledger = make_ledger(node("n", {"model": "Ascend310P", "uuid": "die-a"}))
    sized = [
        container(name, {"huawei.com/Ascend310P-memory": mib})
        for name, mib in (("a", 4000), ("b", 12000))
    ]
    placed, waiting = plan(ledger, pod("p", *sized), pod("q", sized[0]))
    assert [devices[0].template for devices in placed.containers.values()] == ["vir02", "vir04"]
    assert placed.annotations["hami.io/Ascend310P-devices-allocated"] == (
        "die-a,Ascend310P,6144,0:;die-a,Ascend310P,12288,0:;"
    )
    assert json.loads(placed.annotations["huawei.com/Ascend310P"]) == [
        {"UUID": "die-a", "temp": "vir02", "memory": 6144},
        {"UUID": "die-a", "temp": "vir04", "memory": 12288},
    ]
    assert waiting.reason == "insufficient_memory"


def test_910b4_does_not_select_910b4_1():
    ledger = make_ledger(node("n", {"model": "Ascend910B4-1"}))
    assert (
        plan_one(ledger, pod("p", container("app", {"huawei.com/Ascend910B4": 1}))).reason
        == "no_such_device"
    )


def test_910c_takes_whole_pairs():
    ledger = make_ledger(node("n", *({"model": "Ascend910C", "uuid": u} for u in "abcdef")))
    fail(ledger, "n", "a", "f")
    first, second = plan(
        ledger, *(pod(n, container("app", {"huawei.com/Ascend910C": 1})) for n in "pq")
    )
    assert gpus(first) == ["c", "d"]
    assert "whole pairs" in second.message


def test_quota_counts_percentages_once_the_card_is_known():
    ledger = one_card(memory=40000)
    set_quota(ledger, quota(mib=24000, cores=50))
    two_apps = pod(
        "a", container("x", percent=40), container("y", percent=40), init=[container("i")]
    )
    results = plan(
        ledger,
        two_apps,
        pod("b", mib=20000, cores=40),
        pod("c", mib=4001),
        pod("d", mib=1, cores=11),
        pod("e", mib=5000, namespace="other"),
    )
    assert statuses(results) == ["pending", "placed", "refused", "refused", "placed"]
    assert {one.reason for one in results if one.status != "placed"} == {"quota_exceeded"}


def test_quota_finds_the_card_that_is_cheap_enough():
    ledger = make_ledger(node("n", card("GPU-big", 80000), card("GPU-small", 16000)))
    set_quota(ledger, quota(mib="20Gi"))
    assert gpus(plan_one(ledger, pod("p", gpu=1))) == ["GPU-small"]


def test_a_scoped_quota_counts_only_its_pods():
    ledger = one_card()
    rule = {"scopeName": "PriorityClass", "operator": "In", "values": ["low"]}
    set_quota(ledger, quota(mib=1000, scopeSelector={"matchExpressions": [rule]}))
    low = {"priorityClassName": "low"}
    results = plan(
        ledger, pod("a", mib=5000), pod("b", mib=1000, spec=low), pod("c", mib=1, spec=low)
    )
    assert statuses(results) == ["placed", "placed", "refused"]


def test_the_reason_says_what_is_needed_and_what_there_is():
    ledger = make_ledger(
        node("gpu-2", card(memory=16000), card("GPU-x", 48000), card("GPU-y", 48000)),
        node("gpu-3", card()),
        node("gpu-4", card(memory=80000), taints=[{"key": "k", "effect": "NoSchedule"}]),
    )
    fail(ledger, "gpu-2", "GPU-x", "GPU-y")
    waiting = plan_one(ledger, pod("p", mib=30000))
    assert (waiting.reason, waiting.message) == (
        "insufficient_memory",
        "needs 30000 MiB on one card; the most free is 24000 on gpu-3; 2 cards are unhealthy "
        "(Xid 79); 1 node has a taint that it does not tolerate",
    )


@pytest.mark.parametrize(
    ("manifest", "reason"),
    [
        (pod("p", gpu=3), "too_few_cards"),
        (pod("p", gpu=1, cpu=5), "insufficient_resource"),
        (pod("p", gpu=1, spec={"nodeSelector": {"zone": "b"}}), "node_selector"),
        (pod("p", gpu=1, spec={"nodeName": "elsewhere"}), "no_nodes"),
        (pod("p", gpu=1, spec={"schedulingGates": [{"name": "g"}]}), "gated"),
        (pod("p", gpu=1, spec={"schedulerName": "volcano"}), "other_scheduler"),
        (pod("p", gpu=1, cpu="lots"), "bad_request"),
    ],
)
def test_other_reasons(manifest, reason):
    assert plan_one(make_ledger(node("n", card(count=2), cpu=4)), manifest).reason == reason


def test_a_forgotten_node_leaves_nothing_to_its_successor():
    ledger = make_ledger(node("old", card(count=2), labels={"a": "b"}))
    ledger.refresh_indexes()
    ledger.forget_agent("old")
    assert not ledger.nodes
    (inventory,) = inventories(node("new", card()))
    ledger.set_inventory(inventory)
    assert plan_one(ledger, pod("p", gpu=1)).reason == "cards_unknown"
    ledger.set_health(all_healthy(inventory))
    picky = pod("q", gpu=1, spec={"nodeSelector": {"a": "b"}})
    assert statuses(plan(ledger, pod("p", gpu=2), picky, pod("r", gpu=1))) == [
        "pending",
        "pending",
        "placed",
    ]


def test_prefer_no_schedule_is_a_last_resort():
    shy = node("shy", card(), taints=[{"key": "k", "effect": "PreferNoSchedule"}])
    results = plan(make_ledger(shy, node("open", card())), pod("a", gpu=1), pod("b", gpu=1))
    assert [one.node for one in results] == ["open", "shy"]


@pytest.mark.parametrize("names", ["", "a", "a x", "a b c", "a b c d x", "a b c d e"])
def test_the_nodes_that_kube_scheduler_offers_are_exactly_those_named(names):
    ledger = make_ledger(*(node(name, card()) for name in "abcde"))
    ledger.forget_agent("e")
    offered = ledger.node_index.all_named(names.split())
    assert {one.name for one in ledger.members.within(offered)} == set(names.split()) - {"e", "x"}
