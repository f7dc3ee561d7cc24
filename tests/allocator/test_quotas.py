"""What ResourceQuotas count, and that admission, placement and the ledger agree on it."""

import pytest

from gpubus_allocator.ledger import quota_charge
from gpubus_allocator.ledger.entries import QuotaScope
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
from tests.allocator.story import Story
from tests.rig import wait_until

GPU, MEMORY, CORES = "nvidia.com/gpu", "nvidia.com/gpumem", "nvidia.com/gpucores"
PERCENT, PROFILE, CHIP = f"{MEMORY}-percentage", "nvidia.com/mig-3g.40gb", "huawei.com/Ascend910B3"
MIG = [{"uuid": f"MIG-{gi}", "profile": "3g.40gb", "gi": gi, "memory": 40000} for gi in (0, 1)]
A100, H100 = "NVIDIA A100-SXM4-80GB", "NVIDIA H100 80GB HBM3"


def mixed():
    split = card("GPU-m", 80000, A100, mig=MIG)
    npu = node("npu", {"model": "Ascend910B3", "count": 2})
    return make_ledger(node("n", card(count=4), split), npu)


def limit(ledger, hard):
    set_quota(ledger, quota(hard={key: str(value) for key, value in hard.items()}))


def used(ledger):
    return {one.key: one.used for one in ledger.quotas.limits(QuotaScope("default", "", False))}


def asking(resources, name="p"):
    return pod(name, container(resources=resources))


CHARGES = [
    (pod("p", gpu=1), {GPU: 1, MEMORY: 24000, PERCENT: 100, CORES: 100}),
    (pod("p", gpu=2, mib=3000, cores=10), {GPU: 2, MEMORY: 6000, PERCENT: 26, CORES: 20}),
    (pod("p", percent=25), {GPU: 1, MEMORY: 6000, PERCENT: 25}),
    (asking({PROFILE: 1}), {PROFILE: 1, MEMORY: 40000, PERCENT: 50, CORES: 50}),
    (pod("p", mib=30000), {GPU: 1, PROFILE: 1, MEMORY: 40000, PERCENT: 50, CORES: 50}),
    (
        pod("p", container("a", mib=1000), container("b", {PROFILE: 1})),
        {GPU: 1, PROFILE: 1, MEMORY: 41000, PERCENT: 55, CORES: 50},
    ),
    (
        pod("p", container(mib=1200), init=[container("i", gpu=2, mib=2400)]),
        {GPU: 2, MEMORY: 4800, PERCENT: 20},
    ),
    (asking({f"{CHIP}-memory": 10000}), {CHIP: 1, f"{CHIP}-memory": 16384}),
    (asking({CHIP: 2}), {CHIP: 2, f"{CHIP}-memory": 131072}),
]


@pytest.mark.parametrize("prefix", ["limits.", "requests.", ""])
@pytest.mark.parametrize(("manifest", "charge"), CHARGES)
def test_a_pod_fits_exactly_the_quota_that_it_is_charged(manifest, charge, prefix):
    everything = dict.fromkeys([GPU, MEMORY, PERCENT, CORES, PROFILE, CHIP, f"{CHIP}-memory"], 0)
    exact = {prefix + resource: amount for resource, amount in (everything | charge).items()}
    ledger = mixed()
    for resource, amount in charge.items():
        limit(ledger, exact | {prefix + resource: amount - 1})
        outcome = plan_one(ledger, manifest)
        assert outcome.reason == "quota_exceeded"
        assert f"allows {amount - 1} {prefix}{resource} and 0 are in use" in outcome.message
    limit(ledger, exact)
    assert plan_one(ledger, manifest).status == "placed"
    assert used(ledger) == exact
    ledger.release("uid-p")
    assert set(used(ledger).values()) == {0}


@pytest.mark.parametrize(
    ("text", "mib"),
    [
        *(("24576", 24576), ("24Gi", 24576), ("25769803776", 24576), ("10k", 10000)),
        *(("512Mi", 512), ("24G", 22889), ("5242880", 5242880), ("5M", 5_000_000), ("0", 0)),
    ],
)
def test_memory_is_written_in_mib_or_bytes(text, mib):
    ledger = mixed()
    limit(ledger, {f"limits.{MEMORY}": text, f"requests.{CHIP}-memory": text, "limits.cpu": 1})
    assert [one.hard for one in ledger.quotas.limits(QuotaScope("default", "", False))] == [mib] * 2


def test_a_replica_and_an_instance_count_as_their_part_of_the_card():
    sliced = {"timeSlicing": {"resources": [{"name": GPU, "replicas": 4}]}}
    replicated = node("n", card(), nvidia_plugin={"version": "v1", "sharing": sliced})
    single = node("n", card(memory=96000, mig=MIG), labels={"nvidia.com/mig.strategy": "single"})
    for one, mib, cores in ((replicated, 6000, 25), (single, 40000, 42)):
        ledger, exact = make_ledger(one), {GPU: 1, MEMORY: mib, CORES: cores, "gpubus.dev/share": 0}
        limit(ledger, exact)
        assert statuses(plan(ledger, pod("a", gpu=1), pod("b", gpu=1))) == ["placed", "refused"]
        assert used(ledger) == exact


def test_shares_can_be_limited_apart_from_whole_cards():
    ledger = mixed()
    limit(ledger, {"limits.gpubus.dev/share": 1})
    outcomes = plan(ledger, pod("a", mib=1), pod("b", cores=1), pod("c", gpu=1))
    assert statuses(outcomes) == ["placed", "refused", "placed"]


def test_a_model_that_is_used_up_leaves_the_others():
    cards = [card("GPU-h0", 80000, H100), card("GPU-h1", 80000, H100), card("GPU-a", 80000, A100)]
    ledger = make_ledger(node("n", *cards))
    limit(ledger, {f"limits.{GPU}.model.h100": 1, f"limits.{MEMORY}.model.A10": 0})
    pair, single = plan(ledger, pod("pair", gpu=2), pod("single", gpu=1))
    assert gpus(pair) == ["GPU-a", "GPU-h0"]
    assert single.message.endswith(f"quota: gpus allows 1 limits.{GPU}.model.h100 and 1 are in use")


def test_pods_that_came_first_are_counted_and_cost_nothing_until_then():
    ledger = mixed()
    limit(ledger, {"limits.cpu": 1})
    quota_charge.card_charge.cache_clear()
    assert statuses(plan(ledger, pod("a", gpu=1), pod("b", mib=1000))) == ["placed"] * 2
    assert quota_charge.card_charge.cache_info().misses == 0
    limit(ledger, {f"limits.{MEMORY}": 20000})
    assert used(ledger) == {f"limits.{MEMORY}": 25000}
    assert statuses(plan(ledger, pod("c", mib=1), asking({CHIP: 1}))) == ["refused", "placed"]


def test_the_count_stays_true_when_a_card_goes_and_returns():
    whole = node("n", card("GPU-a"), card("GPU-b"))
    ledger, key = make_ledger(whole), f"limits.{GPU}.model.L4"
    limit(ledger, {key: 2})
    plan(ledger, pod("a", gpu=1), pod("b", gpu=1))
    ledger.set_inventory(*inventories(node("n", card("GPU-b"))))
    ledger.release("uid-a")
    ledger.set_inventory(*inventories(whole))
    assert used(ledger) == {key: 1}


def test_a_waiting_pod_starts_when_quota_is_given_back_or_raised():
    story = Story(node("n", card(count=4)))
    limit(story.ledger, {f"requests.{MEMORY}": "24Gi"})
    assert story.create(*(pod(name, gpu=1) for name in "abc")) == ["a"]
    assert story.end("a") == ["b"]
    limit(story.ledger, {f"requests.{MEMORY}": "48Gi"})
    assert story.run() == ["c"]


def test_each_form_of_quota_holds_a_team_on_the_api_server(site):
    site.start(node("n", card(memory=24000, count=9)))
    site.enable_webhook()
    teams = {
        "team-a": (f"limits.{MEMORY}", "24Gi", {"mib": "12Gi"}, 2),
        "team-b": (f"requests.{MEMORY}", "24Gi", {"mib": "20Gi"}, 1),
        "team-c": (f"requests.{MEMORY}", "24576", {}, 1),
        "team-d": (f"requests.{GPU}.model.L4", "2", {"mib": 1000}, 2),
    }
    with site.cluster.controller_manager("resourcequota", "replicaset"):
        for team, (key, hard, sizes, _) in teams.items():
            site.cluster.create({"kind": "Namespace", "metadata": {"name": team}})
            site.cluster.create(quota(namespace=team, hard={key: hard}))
            wait_until(lambda team=team: site.cluster.get("ResourceQuota", "gpus", team)["status"])
            template = pod("", gpu=1, labels={"app": "m"}, namespace=team, **sizes)
            spec = {"replicas": 3, "selector": {"matchLabels": {"app": "m"}}, "template": template}
            metadata = {"name": "m", "namespace": team}
            site.cluster.create({"kind": "ReplicaSet", "metadata": metadata, "spec": spec})

        def is_held(team, allowed):
            bound = [one for one in site.cluster.list("Pod", team) if one["spec"].get("nodeName")]
            told = [one["message"] for one in site.cluster.list("Event", team)]
            assert len(bound) == allowed
            return any("quota" in message for message in told)

        for team, (*_, allowed) in teams.items():
            wait_until(lambda team=team, allowed=allowed: is_held(team, allowed))


def test_quota_is_the_reason_also_when_the_cards_are_full():
    ledger = make_ledger(node("n", card()))
    limit(ledger, {f"limits.{MEMORY}": 30000})
    assert plan(ledger, pod("a", gpu=1), pod("b", gpu=1))[1].reason == "quota_exceeded"
