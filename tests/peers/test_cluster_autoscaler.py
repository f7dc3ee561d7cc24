"""Cluster Autoscaler with its kwok provider, which adds Nodes that have no machine behind them.

It takes half a minute to act on a GPU pod, so all the cases run at once, in a node group each.
"""

import json
from collections import Counter

from tests.allocator.builders import card, inventories, node, pod, quota, write_fleet
from tests.allocator.site import tokens
from tests.allocator.story import member
from tests.allocator.test_stand_ins import FLAGS, stand_ins
from tests.peers.programs import needs, path
from tests.rig import Process, free_port, wait_until

pytestmark = needs("CLUSTER_AUTOSCALER")

CARDS = (card(), card())
GPU_LABEL = "example.com/accelerator"
# Otherwise it would keep the node of any pod that has no controller.
MOVABLE = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "true"}
HURRIED = (
    *("--scan-interval=1s", "--scale-down-delay-after-add=1s", "--scale-down-unneeded-time=10s"),
    *("--node-delete-delay-after-taint=1s", "--unremovable-node-recheck-timeout=1s"),
    *("--kube-client-qps=200", "--kube-client-burst=200", "--max-nodes-total=40"),
)


def pods(group, count, gang=0, **asked):
    fields = {"annotations": MOVABLE, "namespace": group, "spec": {"nodeSelector": {"pool": group}}}
    if gang:
        return [member(f"p{n}", gang, **fields, **asked) for n in range(count)]
    return [pod(f"p{n}", **fields, **asked) for n in range(count)]


# By node group: the pods, how many of them should run, and on how many new nodes.
CASES = {
    "whole": (pods("whole", 5, gpu=1), 5, 3),
    "shares": (pods("shares", 9, gpu=1, mib=12000), 9, 3),
    "cpu-bound": (pods("cpu-bound", 6, mib=1000, resources={"cpu": 5}), 6, 2),
    "whole-gang": (pods("whole-gang", 4, gang=4, gpu=1), 4, 2),
    "share-gang": (pods("share-gang", 6, gang=6, mib=12000), 6, 2),
    "short-gang": (pods("short-gang", 3, gang=4, gpu=1), 0, 0),
    "short-share-gang": (pods("short-share-gang", 3, gang=4, mib=12000), 0, 0),
    "whole-quota": (pods("whole-quota", 6, gpu=1), 2, 1),
    "share-quota": (pods("share-quota", 8, mib=12000), 2, 1),
    # Two leave 10,000 MiB on each card of a node: enough for the third in all, but on neither.
    "scattered": (pods("scattered", 3, mib=14000), 3, 2),
}
QUOTAS = (quota(mib=48000, namespace="whole-quota"), quota(mib=24000, namespace="share-quota"))


class Cloud:
    """Runs the autoscaler, and starts a simulated agent for the nodes that it adds."""

    def __init__(self, site):
        self.site, self.cluster = site, site.cluster
        self.groups = {}  # of every node that was ever added

    def autoscaler(self):
        resources = tokens(*inventories(node("n", *CARDS))) | {"cpu": 16, "pods": 110}
        resources = {name: str(amount) for name, amount in resources.items()} | {"memory": "64Gi"}
        status = {"capacity": resources, "allocatable": resources}
        status["conditions"] = [{"type": "Ready", "status": "True"}]
        templates = [
            {"apiVersion": "v1", "kind": "Node", "status": status}
            | {
                "metadata": {
                    "name": group,
                    "labels": {"pool": group, GPU_LABEL: "l4"},
                    "annotations": {"kwok.x-k8s.io/node": "fake"},
                }
            }
            for group in CASES
        ]
        gpus = {"gpuLabelKey": GPU_LABEL, "availableGPUTypes": {"l4": {}}}
        config = {
            "readNodesFrom": "configmap",
            "configmap": {"name": "templates"},
            "nodegroups": {"fromNodeLabelKey": "pool"},
            "nodes": {"gpuConfig": gpus, "skipTaint": True},
        }
        listed = {"apiVersion": "v1", "kind": "List", "items": templates}
        for name, key, value in (
            ("kwok-provider-config", "config", config),
            ("templates", "templates", listed),
        ):
            data = {key: json.dumps(value)}
            self.cluster.create({"kind": "ConfigMap", "metadata": {"name": name}, "data": data})
        kubeconfig = self.cluster.kubeconfig
        command = [
            *(path("CLUSTER_AUTOSCALER"), "--cloud-provider=kwok", f"--kubeconfig={kubeconfig}"),
            *(f"--address=127.0.0.1:{free_port()}", "--leader-elect=false", "--v=1", *HURRIED),
        ]
        env = {"KWOK_PROVIDER_MODE": "local", "KUBECONFIG": kubeconfig, "POD_NAMESPACE": "default"}
        return Process(command, self.site.folder / "cluster-autoscaler.log", env=env)

    def nodes(self):
        """How many each group has now."""
        found = {
            one["metadata"]["name"]: one["metadata"]["labels"]["pool"]
            for one in self.cluster.list("Node", labelSelector="pool")
        }
        if new := found.keys() - self.groups.keys():
            self.groups |= found
            name = self.site.folder / f"fleet-{len(self.groups)}"
            fleet = write_fleet(name.with_suffix(".json"), [node(one, *CARDS) for one in new])
            self.site.gpubus.start("node-agent", "--fleet", fleet, "--state-dir", name)
        return Counter(found.values())

    def running(self):
        self.nodes()
        placed = self.cluster.list("Pod", fieldSelector="spec.nodeName!=")
        return Counter(one["metadata"]["namespace"] for one in placed if self._is_case(one))

    def _is_case(self, one):
        return one["metadata"]["namespace"] in CASES


def test_it_adds_and_removes_the_right_nodes(site):
    cluster, cloud = site.cluster, Cloud(site)
    site.start(node("fixed", *CARDS), flags=FLAGS)
    site.enable_webhook()
    for group in CASES:
        cluster.ensure_namespace(group)
    for one in QUOTAS:
        cluster.create(one)
    # While one GPU pod is old, it waits for no other to age: any passing mistake of ours shows.
    site.create(*pods("default", 1, gpu=1), scheduler=None)
    for manifests, _, _ in CASES.values():
        site.create(*manifests, scheduler=None)
    running = +Counter({group: count for group, (_, count, _) in CASES.items()})
    added = +Counter({group: count for group, (_, _, count) in CASES.items()})

    def equal(found, expected):
        assert found == expected
        return True

    with cloud.autoscaler():
        wait_until(lambda: equal(cloud.running(), running), timeout_s=240, interval_s=1)
        wait_until(lambda: not stand_ins(cluster, "room"))

        # One share is left on half of a node's cards, and other nodes have room for it.
        kept = cluster.get("Pod", "p0", "shares")["spec"]["nodeName"]
        cluster.delete("Pod", None, "shares", fieldSelector="metadata.name!=p0")
        for group in ("whole", "share-gang"):
            cluster.delete("Pod", None, group)
        left = added - Counter({"shares": 2, "whole": 3, "share-gang": 2})
        wait_until(lambda: equal(cloud.nodes(), left), timeout_s=120, interval_s=1)
        assert cluster.get("Node", kept)
        assert Counter(cloud.groups.values()) == added

        # From zero again, with the kind of node remembered.
        site.create(*CASES["share-gang"][0], scheduler=None)
        wait_until(lambda: cloud.running()["share-gang"] == 6, timeout_s=120, interval_s=1)
        assert Counter(cloud.groups.values()) == added + Counter({"share-gang": 2})
        assert cluster.get("Node", kept)
