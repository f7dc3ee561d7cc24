"""Manifests and fleets for tests, and placement on them without any server."""

import json
import tempfile
from pathlib import Path

import msgspec
from msgspec.structs import replace

from gpubus.kube.objects import Pod, ResourceQuota
from gpubus.model.ascend import load_chips
from gpubus.simulation.fleet_file import load_fleet
from gpubus_allocator.admission.refusals import read_supported
from gpubus_allocator.ledger.entries import make_candidate
from gpubus_allocator.ledger.ledger import Ledger
from gpubus_allocator.placement.budget import Budget, UnfinishedError
from gpubus_allocator.placement.place import place
from gpubus_allocator.scheduling.plan import Plan
from gpubus_allocator.settings import PlacementSettings
from gpubus_cli.commands.plan import all_healthy

SHORT_NAMES = {
    "gpu": "nvidia.com/gpu",
    "share": "gpubus.dev/share",
    "mib": "nvidia.com/gpumem",
    "percent": "nvidia.com/gpumem-percentage",
    "cores": "nvidia.com/gpucores",
}
DEFAULTS = PlacementSettings()
NAMES = DEFAULTS.names()


def container(name="app", resources=None, *, side="limits", sidecar=False, **short):
    amounts = {SHORT_NAMES.get(key, key): value for key, value in short.items()} | (resources or {})
    made = {"name": name, "image": "busybox"}
    if amounts:
        made["resources"] = {side: {key: str(value) for key, value in amounts.items()}}
    return made | ({"restartPolicy": "Always"} if sidecar else {})


def pod(
    name, *apps, init=(), annotations=None, labels=None, namespace="default", spec=None, **short
):
    """With no `apps`, one container that asks for `short`."""
    metadata = {"name": name, "namespace": namespace}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": metadata | {"annotations": annotations or {}, "labels": labels or {}},
        "spec": {"containers": list(apps) or [container(**short)], "initContainers": list(init)}
        | (spec or {}),
    }


def quota(mib=None, cores=None, namespace="default", **spec):
    hard = {"limits.nvidia.com/gpumem": mib, "limits.nvidia.com/gpucores": cores}
    return {
        "apiVersion": "v1",
        "kind": "ResourceQuota",
        "metadata": {"name": "gpus", "namespace": namespace},
        "spec": {"hard": {key: str(value) for key, value in hard.items() if value}} | spec,
    }


def card(uuid=None, memory=24000, model="NVIDIA L4", **fields):
    return {"model": model, "memory": memory} | ({"uuid": uuid} if uuid else {}) | fields


def node(name, *devices, **fields):
    return {"name": name, "devices": list(devices)} | fields


def typed(manifest, **metadata):
    metadata = {"uid": f"uid-{manifest['metadata']['name']}"} | manifest["metadata"] | metadata
    return msgspec.convert(manifest | {"metadata": metadata}, Pod)


def write_fleet(path, nodes):
    path.write_text(json.dumps({"nodes": list(nodes)}))
    return path


def inventories(*nodes):
    with tempfile.TemporaryDirectory() as folder:
        return load_fleet(write_fleet(Path(folder) / "fleet.json", nodes), load_chips())


def make_ledger(*nodes, names=NAMES):
    ledger = Ledger(names, in_cluster=False)
    for inventory in inventories(*nodes):
        ledger.set_inventory(inventory)
        ledger.set_health(all_healthy(inventory))
    return ledger


def set_quota(ledger, manifest):
    made = msgspec.convert(manifest, ResourceQuota)
    ledger.set_quota(made.key, made)


def candidate(manifest):
    made = typed(manifest)
    return make_candidate(made, read_supported(made, NAMES))


def finished(decide):
    """What `decide(budget)` gives once it has had all the attempts that it needs."""
    budget = Budget()
    while True:
        try:
            return decide(budget)
        except UnfinishedError:
            assert budget.renew()


def feasible(ledger, wanting):
    """The names of all nodes that could take the candidate."""

    def fits(node):
        there = replace(wanting, among=node.bit)
        return finished(lambda budget: place(ledger, there, DEFAULTS.policies, budget))

    return {name for name, node in ledger.nodes.items() if fits(node)}


def plan(ledger, *manifests, policies=DEFAULTS.policies):
    planning = Plan(ledger, map(typed, manifests), policies)
    for _ in planning.steps():
        pass
    return planning.allocations


def plan_one(ledger, manifest):
    return plan(ledger, manifest)[0]


def statuses(allocations):
    return [allocation.status for allocation in allocations]


def gpus(allocation, name="app"):
    assert allocation.status == "placed", allocation.message
    return sorted(device.gpu for device in allocation.containers[name])


def hard_pod(name, variant=0):
    """For eight cards of 24,000 MiB: it nearly fills them, in sizes that never add up to a card."""
    sizes = [6511 + 127 * n + variant for n in range(23)] + [9490 - 23 * variant]
    return pod(name, *(container(f"c{n}", mib=mib) for n, mib in enumerate(sizes)))
