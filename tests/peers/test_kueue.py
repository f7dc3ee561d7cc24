"""Kueue decides which workloads may start, and the allocator where."""

import json
from base64 import b64encode
from contextlib import contextmanager, suppress

import pytest
import yaml

from gpubus.base.quantities import parse_quantity
from tests.allocator.builders import card, node, pod
from tests.allocator.test_stand_ins import FLAGS, stand_ins
from tests.packaging import chart
from tests.peers.programs import install_definitions, needs, path
from tests.rig import Process, free_port, wait_until
from tests.rig.api import ApiError

pytestmark = needs("KUEUE", "KUEUE_COMPONENTS")

GPU, MEMORY = "nvidia.com/gpu", "nvidia.com/gpumem"
LEVELS = [{"nodeLabel": "rack"}, {"nodeLabel": "kubernetes.io/hostname"}]
QUEUED = {"kueue.x-k8s.io/queue-name": "team"}
URGENT = {"kueue.x-k8s.io/priority-class": "urgent"}


def documented_resources(heading):
    """The `resources` of Kueue's configuration, as the manual gives them."""
    text = (chart.ROOT / "docs" / "integrations.md").read_text().partition(f"### {heading}\n")[2]
    return yaml.safe_load(text.split("```")[1].removeprefix("yaml"))["resources"]


def install_policy(cluster, counts):
    objects = chart.render(kueue={"counts": counts})
    for kind in ("ValidatingAdmissionPolicy", "ValidatingAdmissionPolicyBinding"):
        cluster.create(objects[kind, "gpubus-kueue"])


def create(cluster, kind, name, **fields):
    metadata = {"name": name}
    made = {"apiVersion": "kueue.x-k8s.io/v1beta2", "kind": kind, "metadata": metadata} | fields

    def accepted():
        with suppress(ApiError):  # until its webhooks answer
            return cluster.create(made)

    wait_until(accepted)


def with_conversion(definition):
    """Kueue wants a conversion webhook to give its authority to. With one version, it is idle."""
    spec = definition["spec"]
    spec["versions"] = [one for one in spec["versions"] if one["storage"]]
    client = {"url": f"https://127.0.0.1:{free_port()}/convert"}
    webhook = {"conversionReviewVersions": ["v1"], "clientConfig": client}
    spec["conversion"] = {"strategy": "Webhook", "webhook": webhook}


def install_webhooks(site, port):
    """Its own, for the kinds in use, but called on loopback."""
    text = (path("KUEUE_COMPONENTS") / "webhook" / "manifests.yaml").read_text()
    bundle = b64encode(site.ca.cert_pem.bytes()).decode()
    for configuration in filter(None, yaml.safe_load_all(text)):
        groups = ({""}, {"batch"}, {"kueue.x-k8s.io"})
        hooks = [h for h in configuration["webhooks"] if {*h["rules"][0]["apiGroups"]} in groups]
        for hook in hooks:
            url = f"https://127.0.0.1:{port}{hook['clientConfig']['service']['path']}"
            hook["clientConfig"] = {"url": url, "caBundle": bundle}
        site.cluster.create(configuration | {"webhooks": hooks})


@contextmanager
def kueue(site, resources, quota, *nodes, flavor=None):
    """With one ClusterQueue of that quota, in which higher priority preempts."""
    cluster, port, folder = site.cluster, free_port(), site.folder / "kueue"
    install_definitions(cluster, path("KUEUE_COMPONENTS") / "crd" / "bases", with_conversion)
    site.start(*nodes, flags=FLAGS)
    site.enable_webhook()
    folder.mkdir()
    for name in ("tls.crt", "tls.key"):
        (folder / name).write_bytes((site.folder / "tls.pem").read_bytes())
    cluster.ensure_namespace("kueue-system")
    metadata = {"name": "kueue-webhook-server-cert", "namespace": "kueue-system"}
    cluster.create({"kind": "Secret", "metadata": metadata})
    config = {
        "apiVersion": "config.kueue.x-k8s.io/v1beta2",
        "kind": "Configuration",
        "namespace": "kueue-system",
        "health": {"healthProbeBindAddress": f"127.0.0.1:{free_port()}"},
        "metrics": {"bindAddress": f"127.0.0.1:{free_port()}"},
        "webhook": {"host": "127.0.0.1", "port": port, "certDir": str(folder)},
        "leaderElection": {"leaderElect": False},
        "integrations": {"frameworks": ["batch/job", "pod"]},
        "featureGates": {"VisibilityOnDemand": False},  # It would listen on every address.
        "resources": resources,
    }
    (folder / "config.json").write_text(json.dumps(config))
    command = [path("KUEUE"), f"--config={folder / 'config.json'}"]
    env = {"KUBECONFIG": cluster.kubeconfig}
    with (
        Process(command, site.folder / "kueue.log", env=env) as program,
        cluster.controller_manager("job", "garbagecollector"),
    ):
        program.wait_for_output("Serving webhook server", timeout_s=60)
        install_webhooks(site, port)
        create(cluster, "WorkloadPriorityClass", "urgent", value=100)
        create(cluster, "Topology", "racks", spec={"levels": LEVELS})
        create(cluster, "ResourceFlavor", "cards", spec=flavor or {})
        limits = [{"name": name, "nominalQuota": amount} for name, amount in quota.items()]
        group = {"coveredResources": [*quota], "flavors": [{"name": "cards", "resources": limits}]}
        spec = {"namespaceSelector": {}, "preemption": {"withinClusterQueue": "LowerPriority"}}
        create(cluster, "ClusterQueue", "all", spec=spec | {"resourceGroups": [group]})
        create(cluster, "LocalQueue", "team", spec={"clusterQueue": "all"})
        probe = pod("probe", labels=QUEUED)
        wait_until(lambda: cluster.create(probe, dryRun="All")["spec"].get("schedulingGates"))
        yield


def job(name, count=1, labels=None, annotations=None, **asked):
    spec = pod(name, spec={"restartPolicy": "Never"}, **asked)["spec"]
    template = {
        "metadata": {"labels": {"of": name}, "annotations": annotations or {}},
        "spec": spec,
    }
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, "labels": QUEUED | (labels or {})},
        "spec": {"parallelism": count, "completions": count, "template": template},
    }


def plain(name, labels=None, **asked):
    return pod(name, labels=QUEUED | {"of": name} | (labels or {}), **asked)


def placed(site, name):
    """The nodes of its pods that have their cards. With no kubelet, we end those that terminate."""
    for one in site.cluster.list("Pod", "default"):
        if one["metadata"].get("deletionTimestamp"):
            with suppress(ApiError):
                failed = {"status": {"phase": "Failed"}}
                site.cluster.patch("Pod", one["metadata"]["name"], failed, subresource="status")
                site.cluster.delete("Pod", one["metadata"]["name"])
    return [
        one["spec"]["nodeName"]
        for one in site.cluster.list("Pod", "default", labelSelector=f"of={name}")
        if "gpubus.dev/devices" in one["metadata"].get("annotations", {})
    ]


def start(site, manifest, count=1):
    site.cluster.create(manifest)
    wait_until(lambda: len(placed(site, manifest["metadata"]["name"])) == count)


def usage_becomes(site, resource, amount, pending=0):
    def matches():
        status = site.cluster.get("ClusterQueue", "all")["status"]
        used = {one["name"]: one["total"] for one in status["flavorsUsage"][0]["resources"]}
        assert (int(parse_quantity(used[resource])), status["pendingWorkloads"]) == (
            amount,
            pending,
        )
        return True

    wait_until(matches)


def test_a_queue_of_cards_admits_and_preempts_jobs_and_pods(site):
    with kueue(site, documented_resources("A quota of cards"), {GPU: 4}, node("n", *[card()] * 6)):
        install_policy(site.cluster, "cards")
        start(site, job("whole-job", gpu=1))
        start(site, plain("whole-pod", gpu=1))
        start(site, job("share-job", gpu=1, mib="6Gi"))
        start(site, plain("share-pod", gpu=1, mib=6144, cores=20))
        site.cluster.create(plain("over", gpu=1))
        usage_becomes(site, GPU, 4, pending=1)
        assert not placed(site, "over")

        start(site, job("urgent", 4, URGENT, gpu=1), 4)
        for name in ("whole-job", "whole-pod", "share-job", "share-pod"):
            wait_until(lambda name=name: not placed(site, name))


def test_a_queue_of_memory_counts_rightly_or_refuses(site):
    cluster, resources = site.cluster, documented_resources("A quota of card memory")
    cards = [card(memory=24576)] * 3
    with kueue(site, resources, {MEMORY: 2 * 24576}, node("n", *cards)):
        install_policy(cluster, "memory")
        start(site, job("mib-job", mib=6144))
        start(site, plain("mib-pod", gpu=1, mib=6144))
        start(site, plain("gi-pod", gpu=1, mib="6Gi"))
        usage_becomes(site, MEMORY, 3 * 6144)
        start(site, job("whole", gpu=1))
        cluster.create(job("over", mib=6145))
        usage_becomes(site, MEMORY, 3 * 6144 + 24576, pending=1)

        template = {"spec": job("any", mib="6Gi")["spec"]["template"]["spec"]}
        workload = {"apiVersion": "kueue.x-k8s.io/v1beta2", "kind": "Workload"}
        workload |= {"metadata": {"name": "w"}, "spec": {"podSets": [{"template": template}]}}
        with pytest.raises(ApiError, match="6144 for 6Gi"):
            cluster.create(workload)

        start(site, plain("urgent", URGENT, gpu=2))
        for name in ("mib-job", "mib-pod", "gi-pod", "whole"):
            wait_until(lambda name=name: not placed(site, name))


def test_topology_aware_scheduling_finds_the_rack_with_free_whole_cards(site):
    """Rack a is the tighter fit, until a share takes one of its cards."""
    nodes = [
        node(f"{rack}{n}", card(), card(), labels={"rack": rack, "pool": "gpu"})
        for rack, count in (("a", 2), ("b", 3))
        for n in range(count)
    ]
    flavor = {"topologyName": "racks", "nodeLabels": {"pool": "gpu"}}
    with kueue(site, documented_resources("A quota of cards"), {GPU: 10}, *nodes, flavor=flavor):
        site.create(pod("share", mib=100, spec={"nodeSelector": {"rack": "a"}}), scheduler=None)
        wait_until(lambda: stand_ins(site.cluster, "card"))
        one_rack = {"kueue.x-k8s.io/podset-required-topology": "rack"}
        start(site, job("first", 4, annotations=one_rack, gpu=1), 4)
        assert {name[0] for name in placed(site, "first")} == {"b"}
        start(site, job("second", 3, annotations=one_rack, gpu=1), 3)
        assert {name[0] for name in placed(site, "second")} == {"a"}
