"""`gpubus plan`."""

import gc
from collections.abc import Callable, Coroutine, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

from gpubus.base.errors import UserError
from gpubus.base.settings import BusSettings, Output, Settings, about
from gpubus.model.ascend import load_chips
from gpubus.protocol import subjects
from gpubus.protocol.allocations import Allocation
from gpubus.protocol.allocator import MAX_LIVE_PLAN_PODS, WHO, Allocations, PlanQuery
from gpubus.protocol.health import DeviceGroup, NodeHealth
from gpubus.protocol.inventory import Inventory
from gpubus.simulation.fleet_file import load_fleet
from gpubus_allocator.ledger.ledger import Ledger
from gpubus_allocator.queries.daemon_sets import with_daemon_pods
from gpubus_allocator.scheduling.plan import Plan
from gpubus_allocator.settings import PlacementSettings
from gpubus_cli.manifests import ManifestFiles, Manifests, Other, read_manifests
from gpubus_cli.output.allocations import print_allocations
from gpubus_cli.output.render import counted, note, with_progress

NAMESPACE_NAME_LABEL = "kubernetes.io/metadata.name"


class PlanSettings(Settings, frozen=True, kw_only=True):
    manifests: ManifestFiles
    fleet: Annotated[Path | None, about("Plan on this fleet file, not on the live fleet.")] = None
    strict: Annotated[bool, about("Fail if a pod is refused or would wait, or there is none.")] = (
        False
    )
    placement: PlacementSettings = PlacementSettings()
    bus: BusSettings = BusSettings()
    output: Output = "table"


def plan(options: PlanSettings) -> Coroutine[Any, Any, None] | None:
    """Admit and place pods in file order, booking nothing: on a fleet file, or on the live fleet.

    PODS are YAML or JSON files, or - for standard input. They may hold Pods, Lists, objects of any
    kind that has pod templates, and the quotas, priority classes, volumes and PodGroups that these
    use. Without --strict, the exit status is 0 whenever they can be read.
    """
    gc.disable()  # a short run that only builds; collections would take a third of it
    if options.fleet is None:
        return _plan_live(options, read_manifests(options.manifests))
    ledger = Ledger(options.placement.names(), in_cluster=False)
    for inventory in load_fleet(options.fleet, load_chips(options.placement.ascend_chips)):
        ledger.set_inventory(inventory)
        ledger.set_health(all_healthy(inventory))
    manifests = read_manifests(options.manifests)
    for namespace in {pod.metadata.namespace for pod in manifests.pods}:
        ledger.set_namespace(namespace, {NAMESPACE_NAME_LABEL: namespace})
    for item in manifests.others:
        describe(ledger, item)
    pods = list(with_daemon_pods(ledger, manifests.pods, manifests.daemon_sets))
    planning = Plan(ledger, pods, options.placement.policies)
    for _ in with_progress(planning.steps(), "Placing pods", len(pods)):
        pass
    _report(planning.allocations, options)
    return None


async def _plan_live(options: PlanSettings, manifests: Manifests) -> None:
    from gpubus.bus.connection import connect

    if len(manifests.pods) > MAX_LIVE_PLAN_PODS:
        raise UserError(
            f"{len(manifests.pods)} pods; the live fleet takes {MAX_LIVE_PLAN_PODS} at a time. "
            "Plan more on a fleet file, with --fleet"
        )
    if options.placement != PlacementSettings():
        note("The allocator's own policies and resource names apply; yours need --fleet.")
    for item in manifests.others:
        if item.kind != "PriorityClass":
            note(f"skipped {item.kind} {item.object.metadata.name}: the cluster's own apply")
    async with connect(options.bus, "plan") as bus:
        pods = PlanQuery(pods=tuple(manifests.pods), daemon_sets=frozenset(manifests.daemon_sets))
        answer = await bus.ask(subjects.PLAN(), pods, Allocations, WHO)
    _report(answer.pods, options)


def _report(allocations: Sequence[Allocation], options: PlanSettings) -> None:
    print_allocations(allocations, options.output)
    if not options.strict:
        return
    if not allocations:
        raise UserError("there is no pod to plan")
    # A pod that is another scheduler's is not ours to judge.
    failed = [a for a in allocations if a.status != "placed" and a.reason != "other_scheduler"]
    if failed:
        raise UserError(
            f"{len(failed)} of {counted(len(allocations), 'pod')} would not start, "
            f"such as {failed[0].namespace}/{failed[0].name}"
        )


def describe(ledger: Ledger, item: Other) -> None:
    setters: dict[str, Callable[[str, Any], None]] = {
        "ResourceQuota": ledger.set_quota,
        "PodDisruptionBudget": ledger.set_budget,
        "PersistentVolumeClaim": ledger.set_claim,
        "PersistentVolume": ledger.set_volume,
        "StorageClass": ledger.set_storage_class,
        "CSINode": ledger.set_attach_limits,
    }
    found, own = item.object, item.object.metadata
    if item.kind == "Namespace":
        ledger.set_namespace(own.name, own.labels | {NAMESPACE_NAME_LABEL: own.name})
    elif item.kind in setters:
        setters[item.kind](found.key, found)


def all_healthy(inventory: Inventory) -> NodeHealth:
    now = datetime.now(UTC)
    groups = (
        DeviceGroup(
            gpu=gpu.uuid,
            devices=tuple(device.id for device in gpu.devices),
            state="healthy",
            action="none",
            reason="assumed",
            message="",
            time=now,
        )
        for gpu in inventory.gpus
    )
    return NodeHealth(node=inventory.node, groups=tuple(groups))
