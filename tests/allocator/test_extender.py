"""The kube-scheduler entrance, with the real kube-scheduler."""

import threading

import urllib3

from tests.allocator.builders import card, node, pod
from tests.allocator.site import EXTENDED
from tests.allocator.story import member
from tests.rig import wait_until

APART = {
    "podAntiAffinity": {
        "requiredDuringSchedulingIgnoredDuringExecution": [
            {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"a": "b"}}}
        ]
    }
}
SPREAD = {
    "maxSkew": 1,
    "topologyKey": "zone",
    "whenUnsatisfiable": "DoNotSchedule",
    "labelSelector": {"matchLabels": {"spread": "yes"}},
}


def bound_claim(cluster, node_name):
    size = {"storage": "1Gi"}
    there = {"key": "kubernetes.io/hostname", "operator": "In", "values": [node_name]}
    volume = {
        "capacity": size,
        "accessModes": ["ReadWriteOnce"],
        "local": {"path": "/data"},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [there]}]}},
    }
    claim = {
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": size},
        "volumeName": "data",
    }
    metadata = {"name": "data", "annotations": {"pv.kubernetes.io/bind-completed": "yes"}}
    cluster.create({"kind": "PersistentVolume", "metadata": {"name": "data"}, "spec": volume})
    cluster.create({"kind": "PersistentVolumeClaim", "metadata": metadata, "spec": claim})
    return {"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "data"}}]}


def test_kubernetes_rules_hold_while_direct_pods_compete(site):
    site.start(*(node(f"n{n}", card(count=2), labels={"zone": "ab"[n % 2]}) for n in range(4)))
    site.enable_webhook()
    claim, urgent = bound_claim(site.cluster, "n3"), site.priority(preemptionPolicy="Never")
    ruled = [
        *(
            pod(f"apart-{n}", mib=2000, labels={"a": "b"}, spec={"affinity": APART})
            for n in range(4)
        ),
        *(
            pod(
                f"spread-{n}",
                mib=2000,
                labels={"spread": "yes"},
                spec={"topologySpreadConstraints": [SPREAD]},
            )
            for n in range(4)
        ),
        pod("stored", mib=2000, spec=claim),
        pod("urgent", mib=2000, spec=urgent),
    ]
    # Direct pods leave 10000 MiB on each card, whatever the order.
    direct = [pod(f"direct-{n}", mib=14000) for n in range(10)]
    with site.scheduler():
        mixed = [one for pair in zip(ruled, direct, strict=True) for one in pair]
        for one in ruled:
            one["spec"]["schedulerName"] = EXTENDED
        site.create(*mixed, scheduler=None)
        where = {
            one["metadata"]["name"]: site.placed(one["metadata"]["name"])["node"] for one in ruled
        }
        assert {where[f"apart-{n}"] for n in range(4)} == {"n0", "n1", "n2", "n3"}
        assert sum(where[f"spread-{n}"] in ("n0", "n2") for n in range(4)) == 2
        assert where["stored"] == "n3"

        site.create(
            *(
                pod(f"rush-{n}", mib=2000, spec={"schedulerName": EXTENDED} if n % 2 else {})
                for n in range(50)
            ),
            scheduler=None,
        )
        wait_until(lambda: list(site.booked_mib().values()) == [24000] * 8)


def test_a_preference_outweighs_our_packing_but_not_a_full_card(site):
    site.start(node("fuller", card()), node("liked", card(), labels={"liked": "yes"}))
    site.create(pod("tenant", gpu=1, mib=1000, spec={"nodeName": "fuller"}))
    site.placed("tenant")
    term = {
        "weight": 1,
        "preference": {"matchExpressions": [{"key": "liked", "operator": "Exists"}]},
    }
    liking = {
        "affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [term]}}
    }
    with site.scheduler():
        for name, where in [("first", "liked"), ("second", "fuller")]:
            site.create(pod(name, gpu=1, mib=20000, spec=liking), scheduler=EXTENDED)
            assert site.placed(name)["node"] == where


def test_each_pod_gets_one_event_for_its_placement(site):
    site.start(node("n", card("GPU-a")))
    with site.scheduler():
        site.create(pod("scheduled", gpu=1, mib=1000), scheduler=EXTENDED)
        site.event("scheduled", "Scheduled")
        site.create(pod("preset", gpu=1, mib=1000, spec={"nodeName": "n"}), scheduler=EXTENDED)
        assert "GPU-a" in site.event("preset", "DevicesAssigned")
    for name in ("scheduled", "preset"):
        assert len(site.cluster.events(name)) == 1


def test_a_waiting_pod_says_why_and_is_retried_when_a_card_recovers(site):
    site.start(node("n", card("GPU-a")))
    site.inject("n", "GPU-a", 79)
    with site.scheduler():
        site.create(pod("p", gpu=1), scheduler=EXTENDED)
        site.waits("p", "needs one whole card; 1 card is unhealthy (Xid 79)")
        site.gpubus.run("clear", "--node", "n", "--gpu", "GPU-a")
        assert site.card_of("p") == "GPU-a"


def test_preemption_takes_only_victims_whose_cards_help(site):
    site.start(node("useless", card("GPU-a", 1000), cpu=4), node("useful", card("GPU-b"), cpu=4))
    urgent = site.priority()
    for name in ("useful", "useless"):
        site.create(pod(name, gpu=1, cpu=4, spec={"nodeName": name}))
        site.placed(name)
    with site.scheduler():
        site.create(pod("urgent", gpu=1, mib=2000, cpu=4, spec=urgent), scheduler=EXTENDED)
        wait_until(lambda: "deletionTimestamp" in site.get("useful")["metadata"])
        wait_until(lambda: site.get("urgent")["status"].get("nominatedNodeName"))
        site.create(pod("chancer", gpu=1, mib=2000))
        site.waits("chancer")
        site.cluster.delete("Pod", "useful")
        assert site.card_of("urgent") == "GPU-b"
    assert "deletionTimestamp" not in site.get("useless")["metadata"]


def test_a_failed_bind_leaks_nothing(site):
    site.start(node("n", card("GPU-a")))
    verdicts, asked = {"unsure": None, "denied": False}, []
    with (
        site.scheduler(),
        site.binding_gate(lambda name: asked.append(name) or verdicts.get(name, True)),
    ):
        site.create(*(pod(name, gpu=1, mib=12000) for name in verdicts), scheduler=EXTENDED)
        wait_until(lambda: set(asked) == set(verdicts))
        verdicts.clear()
        wait_until(lambda: site.booked_mib() == {"GPU-a": 24000})


def test_anti_affinity_holds_against_a_direct_binding_on_its_way(site):
    site.start(node("n", card(count=2), count=2))
    sent, go_on = threading.Event(), threading.Event()
    with (
        site.scheduler(),
        site.binding_gate(lambda name: name != "direct" or sent.set() or go_on.wait(10)),
    ):
        site.create(pod("direct", gpu=1, labels={"a": "b"}))
        assert sent.wait(30)
        site.create(pod("touchy", gpu=1, spec={"affinity": APART}), scheduler=EXTENDED)
        where = site.placed("touchy")["node"]
        go_on.set()
        assert site.placed("direct")["node"] != where


def test_a_reservation_that_is_never_bound_expires(site):
    site.start(node("n", card("GPU-a")))
    (abandoned,) = site.create(pod("abandoned", gpu=1), scheduler=EXTENDED)
    call = {"Pod": abandoned, "NodeNames": ["n", "unknown"]}
    answer = urllib3.request("POST", f"http://127.0.0.1:{site.extender_port}/filter", json=call)
    assert answer.json() == {"NodeNames": ["n"]}
    site.create(pod("direct", gpu=1))
    site.waits("direct", "1 card is in use")
    site.placed("direct")


def test_a_pod_that_no_new_node_would_help_is_not_called_unschedulable(site):
    site.start(node("n", card()))
    with site.scheduler():
        site.create(member("alone", 2, gpu=1), scheduler=EXTENDED)
        wait_until(lambda: "1 of the 2 members" in site.condition("alone").get("message", ""))
        assert site.condition("alone")["reason"] == "SchedulerError"
        site.create(member("second", 2, gpu=0), scheduler=EXTENDED)
        site.placed("alone")
