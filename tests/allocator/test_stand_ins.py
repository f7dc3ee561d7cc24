"""The stand-ins on a real API server, made from the chart's template."""

import msgspec
import pytest

from gpubus_allocator.stand_ins.manifests import TEMPLATE, PodTemplate, pending
from tests.allocator.builders import card, container, node, pod, quota
from tests.allocator.story import member
from tests.allocator.test_shortage import full, needs
from tests.packaging import chart
from tests.rig import wait_until

NAMESPACE = chart.NAMESPACE
GPU = "nvidia.com/gpu"
FLAGS = ("--lease-namespace", NAMESPACE)


def install_template(cluster):
    cluster.ensure_namespace(NAMESPACE)
    objects = chart.render()
    for kind in ("PriorityClass", "PodTemplate"):
        cluster.create(objects[kind, "gpubus-stand-in"])


def stand_ins(cluster, job):
    return cluster.list("Pod", NAMESPACE, labelSelector=f"gpubus.dev/stand-in={job}")


def requests(one):
    return one["spec"]["containers"][0]["resources"]["requests"]


@pytest.fixture
def site(site):
    install_template(site.cluster)
    site.start(node("n", card(), card(), labels={"pool": "a"}), flags=FLAGS)
    site.enable_webhook()
    return site


def stand_ins_become(site, count):
    wait_until(lambda: len(stand_ins(site.cluster, "card")) == count)
    return stand_ins(site.cluster, "card")


def test_stand_ins_follow_the_shares(site):
    cluster = site.cluster
    site.create(pod("a", mib=14000), pod("b", mib=5000))
    (holder,) = stand_ins_become(site, 1)
    assert (holder["spec"]["nodeName"], requests(holder)) == ("n", {GPU: "1"})
    assert "gpubus.dev/devices" not in holder["metadata"]["annotations"]

    site.create(pod("c", mib=14000))
    stand_ins_become(site, 2)
    rules = {"nodeSelector": {"pool": "a"}, "tolerations": [{"key": "t", "operator": "Exists"}]}
    site.create(*(pod(f"w{n}", mib=12000, resources={"cpu": 2}, spec=rules) for n in range(4)))

    def asked():
        found = [one for one in stand_ins(cluster, "room") if one["status"].get("conditions")]
        assert [requests(one) for one in found] == [{"cpu": "4", GPU: "1"}] * 2
        return found

    first = wait_until(asked)[0]
    assert first["status"]["conditions"][0]["reason"] == "Unschedulable"
    assert first["spec"]["nodeSelector"] == {"pool": "a"}
    assert rules["tolerations"][0] in first["spec"]["tolerations"]

    # A new leader takes them over, and mends what went wrong meanwhile.
    kept = {one["metadata"]["uid"] for one in stand_ins(cluster, "room")}
    site.allocator.stop()
    cluster.delete("Pod", holder["metadata"]["name"], NAMESPACE)
    site.allocator.start()
    stand_ins_become(site, 2)
    assert {one["metadata"]["uid"] for one in wait_until(asked)} == kept

    for name in ("w0", "w1", "w2", "w3"):
        cluster.delete("Pod", name)
    wait_until(lambda: not stand_ins(cluster, "room"))
    cluster.delete("PodTemplate", "gpubus-stand-in", NAMESPACE)
    stand_ins_become(site, 0)


def test_a_stand_in_gives_way_to_a_whole_card_pod_and_to_a_drain(site):
    cluster = site.cluster
    site.create(pod("a", mib=14000), pod("b", mib=14000))
    stand_ins_become(site, 2)
    site.create(pod("whole", gpu=1))
    site.waits("whole")
    stand_ins_at_binding = []

    def judge(_):
        stand_ins_at_binding.append(len(stand_ins(cluster, "card")))
        return True

    with site.binding_gate(judge):
        cluster.delete("Pod", "a")
        site.placed("whole")
    assert stand_ins_at_binding == [1]

    # Without --force, which a pod that has no controller would need.
    only_ours = "--pod-selector=gpubus.dev/stand-in"
    chart.run("kubectl", "drain", "n", only_ours, "--timeout=60s", kubeconfig=cluster.kubeconfig)
    assert not stand_ins(cluster, "card")
    cluster.patch("Node", "n", {"spec": {"unschedulable": False}})
    stand_ins_become(site, 1)


def test_only_pods_that_a_new_node_would_let_in_are_unschedulable(site):
    site.cluster.ensure_namespace("other")
    site.create(pod("filler", namespace="other", gpu=2))
    wait_until(lambda: site.cluster.get("Pod", "filler", "other")["spec"].get("nodeName"))
    site.create(pod("w0", gpu=1))
    site.create(pod("w1", gpu=1), member("m", 2, gpu=1))
    site.cluster.create(quota(mib=24000))

    def reasons():
        return [site.condition(name).get("reason") for name in ("w0", "w1", "m")]

    wait_until(lambda: reasons() == ["Unschedulable", "QuotaExceeded", "GangIncomplete"])
    site.cluster.delete("Pod", "w0")
    wait_until(lambda: site.condition("w1")["reason"] == "Unschedulable")


def test_the_api_server_accepts_a_stand_in_with_every_rule_of_its_pod(cluster):
    install_template(cluster)
    template = msgspec.convert(cluster.get("PodTemplate", TEMPLATE, NAMESPACE), PodTemplate)
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    zoned = {"nodeSelectorTerms": [{"matchExpressions": [{"key": "zone", "operator": "Exists"}]}]}
    apart = {"topologyKey": "zone", "labelSelector": {"matchLabels": {"app": "a"}}}
    affinity = {"nodeAffinity": {required: zoned}, "podAntiAffinity": {required: [apart]}}
    app = container(mib=100, resources={"example.com/nic": 1})
    app["ports"] = [{"containerPort": 80, "hostPort": 8080}]
    story = full(labels={"zone": "z"})
    story.create(pod("p", app, labels={"app": "a"}, spec={"affinity": affinity}))
    (need,) = needs(story)

    made = cluster.create(pending(template, "room", need, GPU), dryRun="All")
    assert requests(made) == {"example.com/nic": "1", GPU: "1"}
    assert made["spec"]["containers"][0]["ports"][0]["hostPort"] == 8080
    assert made["spec"]["affinity"]["nodeAffinity"] == {required: zoned}
    from_its_pods, from_its_fellows = made["spec"]["affinity"]["podAntiAffinity"][required]
    assert from_its_pods == apart | {"namespaces": ["default"]}
    assert (
        from_its_fellows["labelSelector"]["matchLabels"].items()
        < made["metadata"]["labels"].items()
    )
