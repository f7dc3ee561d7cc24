"""Production pods, preemption and gangs, on a real API server."""

import json
import random
import threading

import urllib3

from benchmarks.workload import production_pod, storage
from tests.allocator.builders import card, container, hard_pod, node, pod
from tests.allocator.site import EXTENDED
from tests.allocator.story import owned
from tests.rig import wait_until
from tests.rig.api import ApiError


def members(name, size, **fields):
    gang = {"labels": {"gpubus.dev/gang": name}, "annotations": {"gpubus.dev/gang-size": str(size)}}
    return [pod(f"{name}-{n}", **gang, **fields) for n in range(size)]


def is_terminating(site, name):
    return "deletionTimestamp" in site.get(name)["metadata"]


def test_production_pods_go_direct_and_keep_their_rules(site):
    site.start(*(node(zone, card(count=8), count=3, labels={"zone": zone}) for zone in "abcd"))
    site.enable_webhook()
    rng, urgent = random.Random(1), site.priority()
    pods = [production_pod(rng, n, lambda _, name: pod(name, mib=1000)) for n in range(32)]
    for path, body in storage(rng, [f"{zone}-0" for zone in "abcd"], pods):
        site.cluster.request("POST", path, body)
    for one in pods:
        one["spec"] |= urgent
    wait_until(
        lambda: site.cluster.create(pods[-4], dryRun="All")["spec"]["schedulerName"] == "gpubus"
    )
    assert {one["spec"]["schedulerName"] for one in site.create(*pods, scheduler=None)} == {
        "gpubus"
    }
    where = [site.placed(f"p{n}")["node"] for n in range(32)]
    for n in range(0, 32, 4):
        affinity = site.cluster.get("PersistentVolume", f"p{n}")["spec"]["nodeAffinity"]
        assert [where[n][0]] == affinity["required"]["nodeSelectorTerms"][0]["matchExpressions"][0][
            "values"
        ]
    assert sorted(name[0] for name in where[1::4]) == [*"aabbccdd"]
    assert len(set(where[2::4])) == 8


def test_a_victim_is_evicted_within_its_budget_and_its_room_outlasts_the_leader(site):
    site.start(node("n", card("GPU-a"), card("GPU-b")))
    cluster, urgent = site.cluster, site.priority()
    for name in ("old", "young"):
        site.create(owned(pod(name, gpu=1, labels={"app": name})))
        site.placed(name)
        site.set_status(name, phase="Running", conditions=[{"type": "Ready", "status": "True"}])
        spec = {"selector": {"matchLabels": {"app": name}}, "minAvailable": 1}
        cluster.create({"kind": "PodDisruptionBudget", "metadata": {"name": name}, "spec": spec})
    with cluster.controller_manager("disruption"):
        site.create(pod("urgent", gpu=1, spec=urgent), pod("backlog", gpu=1))
        site.waits("urgent", "the PodDisruptionBudget default/")
        assert not is_terminating(site, "old") and not is_terminating(site, "young")
        cluster.patch("PodDisruptionBudget", "old", {"spec": {"minAvailable": 0}})
        assert (
            site.event("old", "Preempted") == "Preempted by default/urgent, whose priority is 100."
        )
    assert site.condition("old", type_="DisruptionTarget")["reason"] == "EvictionByEvictionAPI"
    site.waits("urgent", "will run on n once these have ended: default/old")
    assert site.get("urgent")["status"]["nominatedNodeName"] == "n"
    assert site.gpubus.json("explain", "urgent")["in_the_way"] == ["default/old"]

    freed = site.card_of("old")
    site.allocator.stop()
    cluster.delete("PodDisruptionBudget", "young")
    site.start_allocator().wait_for_output('"deciding"')
    cluster.delete("Pod", "old")
    assert (site.card_of("urgent"), is_terminating(site, "young")) == (freed, False)


def test_one_refused_eviction_spares_the_other_victims(site):
    site.start(node("n", card()))
    site.create(pod("a", mib=12000), pod("b", mib=12000))
    site.placed("a"), site.placed("b")
    asked = []
    with site.binding_gate(lambda name: asked.append(name) or name != "b", "eviction"):
        site.create(pod("urgent", gpu=1, spec=site.priority()))
        site.waits("urgent", "1 card is in use")
        assert ("b" in asked, is_terminating(site, "a"), is_terminating(site, "b")) == (
            True,
            False,
            False,
        )


def test_the_first_in_line_gets_a_freed_card_through_kube_scheduler(site):
    site.start(node("n", card(count=4)))
    polite = site.priority(preemptionPolicy="Never")
    site.create(*(pod(f"tenant-{n}", gpu=1) for n in range(4)))
    wait_until(lambda: len(site.booked_mib()) == 4)
    with site.scheduler():
        site.create(*(pod(f"backlog-{n}", gpu=1) for n in range(12)))
        for n in range(4):
            site.create(pod(f"urgent-{n}", gpu=1, spec=polite), scheduler=EXTENDED)
            site.waits(f"urgent-{n}")
            site.cluster.delete("Pod", f"tenant-{n}")
            site.placed(f"urgent-{n}")


def test_a_gang_waits_whole_then_preempts_and_starts_with_a_member_of_kube_schedulers(site):
    site.start(node("train", card(count=8), count=4))
    site.enable_webhook()
    site.create(pod("tenant", gpu=1))
    site.placed("tenant")
    site.create(*members("polite", 4, gpu=8), scheduler=None)
    site.waits("polite-0", "3 of 4 members fit; the fourth needs 8 whole cards, and train-0 has 7")
    assert len(site.booked_mib()) == 1

    urgent = members("urgent", 4, gpu=8, spec=site.priority())
    urgent[0]["spec"]["volumes"] = [{"name": "v", "gcePersistentDisk": {"pdName": "d"}}]
    with site.scheduler():
        assert site.create(*urgent, scheduler=None)[0]["spec"]["schedulerName"] == EXTENDED
        assert "the gang default/urgent" in site.event("tenant", "Preempted")
        assert len(site.booked_mib()) == 1
        site.cluster.delete("Pod", "tenant")
        assert len({site.placed(f"urgent-{n}")["node"] for n in range(4)}) == 4


def test_half_a_gang_is_completed_by_the_next_leader(site):
    site.start(node("n", card(count=2)))
    refusing = threading.Event()
    refusing.set()
    with site.binding_gate(lambda name: name != "g-1" or not refusing.is_set()):
        site.create(*members("g", 2, gpu=1))
        site.placed("g-0")
        site.create(pod("stranger", gpu=1))
        site.waits("stranger")
        site.allocator.stop()
        refusing.clear()
        site.start_allocator()
        site.placed("g-1")


def test_a_pod_group_whose_kind_is_installed_later(site):
    site.start(node("n", card(count=3)))
    group, cluster = "scheduling.x-k8s.io", site.cluster
    labels = {f"{group}/pod-group": "g"}
    site.create(pod("a", gpu=1, labels=labels))
    site.waits("a", f"its PodGroup g ({group}) does not exist")
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    version = {"name": "v1alpha1", "served": True, "storage": True, "schema": schema}
    spec = {"group": group, "scope": "Namespaced", "versions": [version]}
    spec["names"] = {"plural": "podgroups", "kind": "PodGroup"}
    approval = {"api-approved.kubernetes.io": "unapproved"}
    metadata = {"name": f"podgroups.{group}", "annotations": approval}
    cluster.create({"kind": "CustomResourceDefinition", "metadata": metadata, "spec": spec})

    def declare():
        made = {"apiVersion": f"{group}/v1alpha1", "kind": "PodGroup", "spec": {"minMember": 2}}
        path = f"/apis/{group}/v1alpha1/namespaces/default/podgroups"
        try:
            return cluster.request("POST", path, made | {"metadata": {"name": "g"}})
        except ApiError:
            return None

    try:
        wait_until(declare)
        site.waits("a", "has 1 of the 2 members")
        site.create(pod("b", gpu=1, labels=labels))
        site.placed("a"), site.placed("b")
    finally:
        cluster.delete("CustomResourceDefinition", metadata["name"])


def test_hard_input_changes_nothing_and_stops_nothing(site):
    site.start(node("n", card(count=8), count=3))
    site.create(pod("tenant", mib=100))
    site.placed("tenant")
    before = site.gpubus.json("status")

    huge = pod("huge", *(container(f"c{n}", {f"a.io/r{n}": 1}) for n in range(30_000)))
    review = {
        "request": {"uid": "u", "namespace": "default", "operation": "CREATE", "object": huge}
    }
    with site.ca.cert_pem.tempfile() as ca:
        url = f"https://127.0.0.1:{site.webhook_port}/mutate"
        answer = urllib3.PoolManager(ca_certs=ca).request("POST", url, json=review).json()
    assert "bytes; use at most 1048576" in answer["response"]["status"]["message"]

    plain = [pod(f"plain-{n}", mib=10) for n in range(50)]
    path = site.folder / "hard.json"
    path.write_text(json.dumps(plain + [hard_pod(f"hard-{n}", n) for n in range(150)]))
    planning = site.gpubus.start("plan", path, "-o", "json")
    placed = 0
    while planning.alive or not placed:
        site.create(pod("meanwhile", gpu=8))
        site.placed("meanwhile")
        site.cluster.delete("Pod", "meanwhile")
        placed += 1
    assert "search_limit" in planning.output or "took too long" in planning.output
    wait_until(lambda: site.gpubus.json("status") == before)
    assert "no longer leading" not in site.allocator.output
