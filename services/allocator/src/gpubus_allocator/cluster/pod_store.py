"""The direct and already-bound entrances: pods come from a watch, and go back to the API server."""

from collections.abc import Awaitable, Callable, Mapping
from http import HTTPStatus
from typing import Any

from gpubus.kube.client import MERGE_PATCH, STRATEGIC_PATCH, ApiError, Kube
from gpubus.kube.events import timestamp, write_pod_event
from gpubus.kube.objects import Node, Object, Pod, ResourceQuota, find_condition
from gpubus.kube.status_writer import StatusWriter
from gpubus.kube.watch import Watch
from gpubus.protocol.allocations import Allocation
from gpubus_allocator.admission.routing import DIRECT, EXTENDED
from gpubus_allocator.bus.announcer import Announcer
from gpubus_allocator.ledger.node import facts_of_node
from gpubus_allocator.scheduling.engine import Engine
from gpubus_allocator.scheduling.writes import WriteError

TOUCHED_ANNOTATION = "gpubus.dev/touched"
EVENT_SOURCE = "gpubus-allocator"


class ClusterPods:
    """The engine's `PodStore` in a cluster."""

    def __init__(self, kube: Kube, outbox: StatusWriter, announcer: Announcer) -> None:
        self.latest: Mapping[str, Pod] = {}
        self._kube = kube
        self._outbox = outbox
        self._announcer = announcer
        self._came_bound: set[str] = set()  # UIDs, until their outcome is reported

    async def assign(self, pod: Pod, node: str, annotations: dict[str, str]) -> None:
        if pod.spec.node_name:
            self._came_bound.add(pod.metadata.uid)
            await _write(self._annotate(pod, annotations))
            return
        binding = {
            "apiVersion": "v1",
            "kind": "Binding",
            "metadata": {"name": pod.metadata.name, "annotations": annotations, **_exactly(pod)},
            "target": {"kind": "Node", "name": node},
        }
        await _write(self._kube.request("POST", f"{pod.path}/binding", binding))

    async def touch(self, pod: Pod) -> None:
        await _write(self._annotate(pod, {TOUCHED_ANNOTATION: pod.metadata.resource_version}))

    def report(self, pod: Pod, allocation: Allocation) -> None:
        self._announcer.announce(allocation)
        uid, message = pod.metadata.uid, allocation.message
        if allocation.status == "placed":
            self._report_placed(pod, message)
        elif allocation.status != "pending":
            self._came_bound.discard(uid)
        elif pod.spec.node_name:
            self.warn(pod, "FailedDeviceAssignment", message)
        elif pod.spec.scheduler_name != EXTENDED:
            self._outbox.put(uid, lambda: self._mark_unschedulable(uid, message))

    def _report_placed(self, pod: Pod, message: str) -> None:
        uid = pod.metadata.uid
        if uid in self._came_bound:
            self._came_bound.remove(uid)
            reason = "DevicesAssigned"
        elif pod.spec.scheduler_name == DIRECT:
            reason = "Scheduled"
        else:
            return  # kube-scheduler writes the Event for a pod that it had us bind.
        self._outbox.put(uid, lambda: self._event(pod, reason, message, warning=False))

    def warn(self, pod: Pod, reason: str, message: str) -> None:
        self._outbox.put((pod.metadata.uid, message), lambda: self._event(pod, reason, message))

    async def _event(self, pod: Pod, reason: str, message: str, *, warning: bool = True) -> None:
        await write_pod_event(
            self._kube, pod.metadata, reason, message, source=EVENT_SOURCE, warning=warning
        )

    async def _annotate(self, pod: Pod, annotations: dict[str, str]) -> bytes:
        patch = {"metadata": {"annotations": annotations, **_exactly(pod)}}
        return await self._kube.request("PATCH", pod.path, patch, content_type=MERGE_PATCH)

    async def _mark_unschedulable(self, uid: str, message: str) -> None:
        pod = self.latest.get(uid)
        if pod is None or pod.spec.node_name:
            return
        current = find_condition(pod.status.conditions, "PodScheduled")
        if current and (current.reason, current.message) == ("Unschedulable", message):
            return
        condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
        condition |= {"message": message} | ({} if current else {"lastTransitionTime": timestamp()})
        # The version keeps this from landing after a Binding, and undoing its condition.
        patch = {"metadata": _exactly(pod), "status": {"conditions": [condition]}}
        try:
            await self._kube.request(
                "PATCH", f"{pod.path}/status", patch, content_type=STRATEGIC_PATCH
            )
        except ApiError as error:
            if error.status == HTTPStatus.CONFLICT:
                raise ApiError(0, "the pod has changed; try again") from error
            raise
        self.warn(pod, "FailedScheduling", message)


def _exactly(pod: Pod) -> dict[str, str]:
    return {"uid": pod.metadata.uid, "resourceVersion": pod.metadata.resource_version}


async def _write(request: Awaitable[bytes]) -> None:
    try:
        await request
    except ApiError as error:
        # After these two the watch will bring a newer version, or the pod's end.
        moved = error.status in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND)
        raise WriteError(str(error), refused=not (moved or error.outcome_unknown)) from error


class ClusterWatches:
    """Feeds the engine and its ledger from the API server."""

    def __init__(self, kube: Kube, engine: Engine) -> None:
        self.node_observers: list[Callable[[Node], None]] = []
        self._engine = engine
        self._ledger = engine.ledger
        self._node_names: dict[str, str] = {}
        self._node_uids: dict[str, str] = {}
        self._namespace_names: dict[str, str] = {}
        self.pods = Watch(kube, "/api/v1/pods", Pod, engine.observe, engine.forget)
        self.all: tuple[Watch[Any], ...] = (
            self.pods,
            Watch(kube, "/api/v1/nodes", Node, self._set_node, self._remove_node),
            Watch(kube, "/api/v1/namespaces", Object, self._set_namespace, self._remove_namespace),
            Watch(
                kube, "/api/v1/resourcequotas", ResourceQuota, self._set_quota, self._remove_quota
            ),
        )

    def in_sync(self) -> bool:
        return all(watch.synced.is_set() for watch in self.all)

    def _set_node(self, node: Node) -> None:
        name, uid = node.metadata.name, node.metadata.uid
        self._node_names[uid], self._node_uids[name] = name, uid
        self._ledger.set_facts(name, facts_of_node(node))
        self._engine.wake()
        for observer in self.node_observers:
            observer(node)

    def _remove_node(self, uid: str) -> None:
        name = self._node_names.pop(uid, "")
        # After a gap in the watch, a new Node of the same name is seen before the old one's end.
        if self._node_uids.get(name) == uid:
            del self._node_uids[name]
            self._ledger.set_facts(name, None)
            self._engine.wake()

    def _set_namespace(self, namespace: Object) -> None:
        name, labels = namespace.metadata.name, namespace.metadata.labels
        self._namespace_names[namespace.metadata.uid] = name
        known = self._ledger.anti_affinity.namespace_labels
        self._ledger.openings.anywhere |= known.get(name, labels) != labels
        known[name] = labels

    def _remove_namespace(self, uid: str) -> None:
        name = self._namespace_names.pop(uid, "")
        if name not in self._namespace_names.values():
            self._ledger.anti_affinity.namespace_labels.pop(name, None)

    def _set_quota(self, quota: ResourceQuota) -> None:
        self._ledger.set_quota(quota)
        self._engine.wake()

    def _remove_quota(self, uid: str) -> None:
        self._ledger.remove_quota(uid)
        self._engine.wake()
