"""On seeded random nodes and pods, direct placement and kube-scheduler find the same nodes."""

import random

import msgspec
import pytest
from aiohttp import web

from gpubus.http.probes import listening
from gpubus.kube.objects import Node, Pod
from gpubus.pods.requests import NOTHING
from gpubus.protocol.inventory import Inventory
from gpubus_allocator.admission.routing import beyond_direct
from gpubus_allocator.ledger.entries import make_booking, make_candidate
from gpubus_allocator.ledger.ledger import Ledger, Nominee
from gpubus_allocator.ledger.node import facts_of_node
from gpubus_allocator.placement.place import feasible
from tests.allocator.builders import DEFAULTS, NAMES, container, pod
from tests.rig import eventually, free_port

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
NODES = [f"n{number}" for number in range(24)]
NAMESPACES = ["default", "other"]
LABELS = {"zone": ["a", "b", "c"], "size": ["1", "5", "10", "big"], "ssd": ["", "yes"]}
EFFECTS = ["NoSchedule", "NoExecute", "PreferNoSchedule"]


def some(rng, options, chance):
    return {key: rng.choice(values) for key, values in options.items() if rng.random() < chance}


def create_node(cluster, rng, name):
    taints = [
        {"key": key, "value": value, "effect": rng.choice(EFFECTS)}
        for key, value in some(rng, {"t": ["", "x"], "u": ["y"]}, 0.2).items()
    ]
    allocatable = {"cpu": rng.choice([4, 8]), "memory": "8Gi", "pods": rng.choice([2, 20, 20])}
    allocatable |= some(rng, {"a.io/nic": [0, 1, 2], "ephemeral-storage": ["1Gi"]}, 0.7)
    cluster.create_node(name, allocatable=allocatable, labels=some(rng, LABELS, 0.8), taints=taints)
    if rng.random() < 0.1:
        cluster.patch("Node", name, {"spec": {"unschedulable": True}})


def random_pod(rng, name, **spec):
    def sized(name, sidecar=False):
        sizes = some(rng, {"cpu": ["100m", "1", "1500m"], "memory": ["1Gi", "2G"]}, 0.7)
        sizes |= some(rng, {"a.io/nic": [1], "ephemeral-storage": ["600Mi"]}, 0.07)
        return container(name, sizes, sidecar=sidecar)

    inits = [sized(f"i{n}", rng.random() < 0.5) for n in range(rng.randint(0, 2))]
    if rng.random() < 0.1:
        spec["resources"] = {"requests": {"cpu": "6"}}
        inits = inits[:1]
    return pod(
        name,
        *(sized(f"c{n}") for n in range(rng.randint(1, 2))),
        init=inits,
        labels=some(rng, {"app": ["web", "db"]}, 0.7),
        namespace=rng.choice(NAMESPACES),
        spec=spec,
    )


def random_anti_affinity(rng):
    selector = rng.choice([
        {"matchLabels": {"app": "web"}},
        {"matchExpressions": [{"key": "app", "operator": "NotIn", "values": ["web"]}]},
        {"matchExpressions": [{"key": "app", "operator": "DoesNotExist"}]},
    ])  # fmt: skip
    scope = rng.choice([
        {},
        {"namespaces": ["other"]},
        {"namespaceSelector": {}},
        {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "default"}}},
    ])  # fmt: skip
    key = rng.choice(["kubernetes.io/hostname"] * 3 + ["zone"])
    return {
        "podAntiAffinity": {REQUIRED: [{"topologyKey": key, "labelSelector": selector} | scope]}
    }


def random_rules(rng):
    def requirement():
        key, operator = (
            rng.choice(list(LABELS)),
            rng.choice(["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"]),
        )
        if operator in ("Gt", "Lt"):
            return {"key": "size", "operator": operator, "values": [rng.choice(["1", "5", "9"])]}
        return {
            "key": key,
            "operator": operator,
            "values": rng.sample(LABELS[key], 2) if "In" in operator else [],
        }

    def term():
        made = {"matchExpressions": [requirement() for _ in range(rng.randint(0, 2))]}
        if rng.random() < 0.3:
            name = {"key": "metadata.name", "operator": rng.choice(["In", "NotIn"])}
            made["matchFields"] = [name | {"values": [rng.choice(NODES)]}]
        return made

    tolerations = [
        {"operator": "Exists"},
        {"key": "t", "operator": "Exists", "effect": rng.choice(EFFECTS)},
        {"key": "t", "value": "x"},
        {"key": "t"},
        {"key": "u", "value": "y", "effect": "NoSchedule"},
        {"key": "node.kubernetes.io/unschedulable", "operator": "Exists"},
    ]
    rules = {
        "nodeSelector": some(rng, LABELS, 0.1),
        "tolerations": rng.sample(tolerations, rng.randint(0, 2)),
    }
    if rng.random() < 0.6:
        terms = [term() for _ in range(rng.randint(1, 2))]
        rules["affinity"] = {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}}
    return rules


def our_ledger(cluster):
    ledger = Ledger(NAMES, in_cluster=True)
    for namespace in cluster.list("Namespace"):
        metadata = namespace["metadata"]
        ledger.anti_affinity.namespace_labels[metadata["name"]] = metadata["labels"]
    for node in msgspec.convert(cluster.list("Node"), list[Node]):
        ledger.set_facts(node.metadata.name, facts_of_node(node))
        ledger.set_inventory(Inventory(node=node.metadata.name, gpus=()))
    for one in msgspec.convert(cluster.list("Pod"), list[Pod]):
        if one.spec.node_name:
            ledger.book(one.metadata.uid, make_booking(one, one.spec.node_name, {}, NAMES))
        elif one.status.nominated_node_name:
            terms = one.spec.affinity.pod_anti_affinity.required
            ledger.set_nominee(one.metadata.uid, Nominee(make_candidate(one, NOTHING), terms))
    return ledger


@pytest.mark.parametrize("seed", [1, 2])
async def test_the_same_nodes_are_feasible(cluster, seed):
    rng = random.Random(seed)
    cluster.ensure_namespace("other")
    for name in NODES:
        create_node(cluster, rng, name)
    for n in range(24):
        repels = {"affinity": random_anti_affinity(rng)} if rng.random() < 0.25 else {}
        cluster.create(random_pod(rng, f"tenant-{n}", nodeName=rng.choice(NODES), **repels))
    for n in range(4):
        stuck = {"nodeSelector": {"no": "where"}}
        made = cluster.create(random_pod(rng, f"nominee-{n}", **stuck))["metadata"]
        nominated = {"status": {"nominatedNodeName": rng.choice(NODES)}}
        cluster.patch("Pod", made["name"], nominated, made["namespace"], subresource="status")
    ledger = our_ledger(cluster)
    pods = [cluster.create(random_pod(rng, f"p{n}", **random_rules(rng))) for n in range(150)]

    # An extender that turns every node down sees exactly those that passed kube-scheduler's rules.
    theirs = {}

    async def record(request):
        call = await request.json()
        theirs[call["Pod"]["metadata"]["name"]] = set(call["NodeNames"])
        return web.json_response({"NodeNames": []})

    def all_tried():
        tried = [one for one in cluster.list("Pod") if one["metadata"]["name"].startswith("p")]
        return all(one["status"].get("conditions") for one in tried)

    app, port = web.Application(), free_port()
    app.router.add_post("/filter", record)
    extender = {
        "urlPrefix": f"http://127.0.0.1:{port}",
        "filterVerb": "filter",
        "nodeCacheCapable": True,
    }
    async with listening(app, "127.0.0.1", port):
        # Preemption would clear the nominations when it finds no victims.
        profile = {"plugins": {"postFilter": {"disabled": [{"name": "*"}]}}}
        with cluster.scheduler({"profiles": [profile], "extenders": [extender]}):
            await eventually(all_tried, interval_s=0.5)

    sizes = set()
    for one in msgspec.convert(pods, list[Pod]):
        assert not beyond_direct(one)
        ours = feasible(ledger, make_candidate(one, NOTHING), DEFAULTS.policies)
        assert {node.name for node in ledger.members.within(ours)} == theirs.get(
            one.metadata.name, set()
        ), one
        sizes.add(ours.bit_count())
    assert len(sizes) > 10
