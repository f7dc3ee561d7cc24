"""On seeded random clusters, the core and kube-scheduler allow the same nodes and like the same."""

import asyncio
import random
from collections import Counter
from contextlib import asynccontextmanager

import msgspec
import pytest
from aiohttp import web

from gpubus.http.probes import listening
from gpubus.kube.client import connect_kube
from gpubus.kube.objects import Pod
from gpubus.pods.requests import NOTHING
from gpubus_allocator.cluster.watches import ClusterWatches
from gpubus_allocator.ledger.entries import make_candidate
from gpubus_allocator.ledger.ledger import Ledger
from gpubus_allocator.placement.budget import Budget
from gpubus_allocator.placement.node_filters import filter_stages
from gpubus_allocator.placement.scores import by_preference
from gpubus_allocator.scheduling.loop import SchedulerLoop
from gpubus_allocator.scheduling.scheduler import Scheduler, Step
from gpubus_allocator.stand_ins.keeper import StandIns
from tests.allocator import random_cluster as made
from tests.allocator.builders import DEFAULTS, NAMES
from tests.rig import eventually, free_port

PODS = 200
SCORED_BY = {"TaintToleration": 3, "NodeAffinity": 2, "PodTopologySpread": 2, "InterPodAffinity": 2}
RULES = """node_selector cordoned taint insufficient_resource volume_claim volume_zone volume_in_use
    attach_limit host_port anti_affinity own_anti_affinity pod_affinity topology_spread""".split()  # noqa: SIM905


def populate(cluster, rng):
    cluster.ensure_namespace("other")
    cluster.ensure_namespace("nominees")
    made.create_nodes(cluster, rng)
    made.create_volumes(cluster, rng)
    for n in range(40):
        rules = {"affinity": made.pod_affinity(rng, 0.12, repelling_keys=[made.HOSTNAME])}
        tenant = made.random_pod(rng, f"t{n}", claims=0.4, nodeName=rng.choice(made.NODES), **rules)
        namespace = cluster.create(tenant)["metadata"]["namespace"]
        if rng.random() < 0.1:
            cluster.delete("Pod", f"t{n}", namespace, grace_s=600)
    for n in range(4):
        nominee = made.random_pod(rng, f"nominee-{n}", nodeSelector={"no": "where"})
        nominee["metadata"] |= {"labels": {"nominee": "yes"}, "namespace": "nominees"}
        namespace = cluster.create(nominee)["metadata"]["namespace"]
        nominated = {"status": {"nominatedNodeName": rng.choice(made.NODES)}}
        cluster.patch("Pod", f"nominee-{n}", nominated, namespace, subresource="status")


async def our_ledger(cluster):
    """As the allocator's own watches fill it."""
    scheduler = Scheduler(Ledger(NAMES, in_cluster=True), DEFAULTS.policies, 30)
    async with connect_kube(cluster.kubeconfig) as kube:
        loop = SchedulerLoop(scheduler, None)
        watches = ClusterWatches(kube, loop, StandIns(kube, loop, "default"), lambda _: None)
        tasks = [asyncio.create_task(watch.run()) for watch in watches.all]
        await eventually(watches.in_sync)
        for task in tasks:
            task.cancel()
    while scheduler.step(0) is not Step.IDLE:
        pass
    return scheduler.ledger


@asynccontextmanager
async def kube_scheduler(cluster):
    """Gives the nodes that passed its filters and the one that it chose, by pod. It binds none."""
    allowed, chosen = {}, {}

    async def on_filter(request):
        call = await request.json()
        allowed[call["Pod"]["metadata"]["name"]] = set(call["NodeNames"])
        return web.json_response({"NodeNames": call["NodeNames"]})

    async def on_bind(request):
        call = await request.json()
        chosen[call["PodName"]] = call["Node"]
        return web.json_response({"Error": "only asking"})

    app, port = web.Application(), free_port()
    app.add_routes([web.post("/filter", on_filter), web.post("/bind", on_bind)])
    extender = {"urlPrefix": f"http://127.0.0.1:{port}", "nodeCacheCapable": True}
    extender |= {"filterVerb": "filter", "bindVerb": "bind"}
    scores = [{"name": name, "weight": weight} for name, weight in SCORED_BY.items()]
    off = {"disabled": [{"name": "*"}]}  # Preemption would clear the nominations.
    profile = {"plugins": {"postFilter": off, "score": off | {"enabled": scores}}}
    config = {"profiles": [profile], "extenders": [extender]}
    config |= {"podInitialBackoffSeconds": 600, "podMaxBackoffSeconds": 600}
    async with listening(app, "127.0.0.1", port):
        with cluster.scheduler(config):
            yield allowed, chosen


@pytest.mark.parametrize("seed", [1, 2])
async def test_the_same_nodes_are_allowed_and_preferred(cluster, seed):
    rng = random.Random(seed)
    populate(cluster, rng)
    ledger = await our_ledger(cluster)
    decisive, choices = Counter(), 0
    async with kube_scheduler(cluster) as (allowed, chosen):
        for n in range(PODS):
            name = f"p{n}"
            stored = cluster.create(
                made.random_pod(rng, name, claims=0.25, **made.random_rules(rng))
            )
            namespace = stored["metadata"]["namespace"]
            # One at a time, since it takes a pod to be on its node until the binding has failed.
            await eventually(
                lambda at=(name, namespace): cluster.get("Pod", *at)["status"].get("conditions"),
                interval_s=0.003,
            )
            cluster.delete("Pod", name, namespace)

            candidate, nodes = make_candidate(msgspec.convert(stored, Pod), NOTHING), None
            for code, left in filter_stages(ledger, candidate, Budget()):
                decisive[code.partition(":")[0]] += left != nodes
                nodes = left
            assert names(ledger, nodes) == allowed.get(name, set()), f"{name}: {stored}"
            if nodes:
                best = by_preference(ledger, candidate, nodes, Budget())[0]
                assert chosen[name] in names(ledger, best), f"{name}: {stored}"
                choices += best != nodes
    assert [rule for rule in RULES if not decisive[rule]] == []
    assert choices > PODS / 4


def names(ledger, nodes):
    return {node.name for node in ledger.members.within(nodes)}
