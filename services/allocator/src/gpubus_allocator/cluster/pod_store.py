"""The scheduler's actions as requests to the API server."""

from collections.abc import Awaitable, Callable
from functools import partial
from http import HTTPStatus
from typing import Any

from gpubus.kube.client import JSON, MERGE_PATCH, STRATEGIC_PATCH, ApiError, Kube
from gpubus.kube.events import timestamp, write_pod_event
from gpubus.kube.objects import Pod, find_condition
from gpubus.kube.status_writer import StatusWriter
from gpubus_allocator.admission.routing import DIRECT, EXTENDED
from gpubus_allocator.bus.announcer import Announcer
from gpubus_allocator.scheduling.actions import Assign, Report, Touch
from gpubus_allocator.scheduling.loop import WriteError
from gpubus_allocator.scheduling.pod_states import PodState, PodStates
from gpubus_allocator.scheduling.writes import Failure

TOUCHED_ANNOTATION = "gpubus.dev/touched"
EVENT_SOURCE = "gpubus-allocator"

# After these two the watch will bring a newer version, or the pod's end.
_MOVED = (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND)
# Autoscalers add a node for a pod whose reason is Unschedulable, which would not help these.
OWN_REASONS = {"quota_exceeded": "QuotaExceeded", "gang_incomplete": "GangIncomplete"}


class ClusterPods:
    """The `PodStore` in a cluster."""

    def __init__(
        self, kube: Kube, notices: StatusWriter, announcer: Announcer, states: PodStates
    ) -> None:
        self._kube = kube
        self._notices = notices
        self._announcer = announcer
        self._states = states
        self._beyond_quota: set[str] = set()  # UIDs
        self.make_way: Callable[[Assign], Awaitable[None]] | None = None  # before a Binding
        self._came_bound: set[str] = set()  # UIDs, until their outcome is reported

    async def assign(self, write: Assign) -> None:
        pod = write.pod
        metadata = {"annotations": write.annotations, **_exactly(pod)}
        if pod.spec.node_name:
            self._came_bound.add(pod.metadata.uid)
            await _write(self._send("PATCH", pod.path, {"metadata": metadata}, MERGE_PATCH))
            return
        if self.make_way:
            await self.make_way(write)
        binding = {
            "apiVersion": "v1",
            "kind": "Binding",
            "metadata": {"name": pod.metadata.name, **metadata},
            "target": {"kind": "Node", "name": write.node},
        }
        await _write(self._send("POST", f"{pod.path}/binding", binding))

    async def touch(self, touch: Touch) -> None:
        pod = touch.pod
        annotations: dict[str, Any] = {
            "annotations": {TOUCHED_ANNOTATION: pod.metadata.resource_version}
        }
        if not touch.nominated_node:
            patch = {"metadata": annotations | _exactly(pod)}
            await _write(self._send("PATCH", pod.path, patch, MERGE_PATCH))
            return
        # One write serves both: the annotation wakes kube-scheduler, which ignores a new status.
        status = {"nominatedNodeName": touch.nominated_node}
        patch = {"metadata": annotations | {"uid": pod.metadata.uid}, "status": status}
        await _write(self._send("PATCH", f"{pod.path}/status", patch, MERGE_PATCH))

    async def evict(self, pod: Pod, *, dry_run: bool = False) -> None:
        options: dict[str, Any] = {"preconditions": {"uid": pod.metadata.uid}}
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": pod.metadata.name, "namespace": pod.metadata.namespace},
            "deleteOptions": options | ({"dryRun": ["All"]} if dry_run else {}),
        }
        try:
            await self._send("POST", f"{pod.path}/eviction", eviction)
        except ApiError as error:  # 429 means here that a disruption budget forbids it for now.
            if error.status != HTTPStatus.NOT_FOUND:
                raise WriteError(str(error), Failure.REFUSED) from error

    def report(self, report: Report) -> None:
        pod, allocation = report.pod, report.allocation
        self._announcer.announce(allocation)
        uid, message = pod.metadata.uid, allocation.message
        if allocation.status == "placed":
            self._report_placed(pod, message)
        elif allocation.status != "pending":
            self._came_bound.discard(uid)
        elif pod.spec.node_name:
            self.warn(pod, "FailedDeviceAssignment", message)
        else:
            self._notices.put(uid, partial(self._mark_waiting, uid))

    def set_beyond_quota(self, uids: set[str]) -> None:
        """The pods that lack room, but for which the pods before them would leave no quota."""
        changed, self._beyond_quota = uids ^ self._beyond_quota, uids
        for uid in changed & self._states.entries.keys():
            self._notices.put(uid, partial(self._mark_waiting, uid))

    def warn(self, pod: Pod, reason: str, message: str) -> None:
        self._notices.put((pod.metadata.uid, message), lambda: self._event(pod, reason, message))

    def _report_placed(self, pod: Pod, message: str) -> None:
        uid = pod.metadata.uid
        if uid in self._came_bound:
            self._came_bound.remove(uid)
            reason = "DevicesAssigned"
        elif pod.spec.scheduler_name == DIRECT:
            reason = "Scheduled"
        else:
            return  # kube-scheduler writes the Event for a pod that it had us bind.
        self._notices.put(uid, lambda: self._event(pod, reason, message, warning=False))

    async def _event(self, pod: Pod, reason: str, message: str, *, warning: bool = True) -> None:
        await write_pod_event(
            self._kube, pod.metadata, reason, message, source=EVENT_SOURCE, warning=warning
        )

    async def _mark_waiting(self, uid: str) -> None:
        """Autoscalers add no node for a pod that is nominated to one."""
        entry = self._states.entries.get(uid)
        if entry is None or entry.waiting is None or entry.pod.spec.node_name:
            return
        if entry.state in (PodState.WRITING, PodState.RESERVED):  # A new version would set it back.
            return
        pod, message, nominated_node = entry.pod, entry.waiting.message, entry.nominated_node
        code = "quota_exceeded" if uid in self._beyond_quota else entry.waiting.reason
        reason = OWN_REASONS.get(code, "Unschedulable")
        status: dict[str, Any] = {}
        if pod.status.nominated_node_name != nominated_node:
            status["nominatedNodeName"] = nominated_node or None
        current = find_condition(pod.status.conditions, "PodScheduled")
        shown = current and (current.reason, current.message) == (reason, message)
        if not shown and pod.spec.scheduler_name != EXTENDED:  # kube-scheduler writes its own.
            condition = {"type": "PodScheduled", "status": "False", "reason": reason}
            since = {} if current else {"lastTransitionTime": timestamp()}
            status["conditions"] = [condition | {"message": message} | since]
        if not status:
            return
        # The version keeps this from landing after a Binding, and undoing its condition.
        patch = {"metadata": _exactly(pod), "status": status}
        try:
            await self._send("PATCH", f"{pod.path}/status", patch, STRATEGIC_PATCH)
        except ApiError as error:
            if error.status == HTTPStatus.CONFLICT:
                raise ApiError(0, "the pod has changed; try again") from error
            raise
        if "conditions" in status and not (current and current.message == message):
            self.warn(pod, "FailedScheduling", message)

    def _send(self, method: str, path: str, body: object, kind: str = JSON) -> Awaitable[bytes]:
        """Never waits out a 429: what was decided before may be wrong afterwards."""
        return self._kube.request(method, path, body, content_type=kind, wait_if_throttled=False)


def _exactly(pod: Pod) -> dict[str, Any]:
    return {"uid": pod.metadata.uid, "resourceVersion": pod.metadata.resource_version}


async def _write(request: Awaitable[bytes]) -> None:
    try:
        await request
    except ApiError as error:
        failure = Failure.REFUSED
        if error.status in _MOVED or error.outcome_unknown:
            failure = Failure.UNKNOWN
        elif error.status == HTTPStatus.TOO_MANY_REQUESTS:
            failure = Failure.THROTTLED
        raise WriteError(str(error), failure) from error
