"""The stand-ins that the API server has, and the requests that change them."""

import time
from http import HTTPStatus

import structlog

from gpubus.kube.client import STRATEGIC_PATCH, ApiError, Kube
from gpubus.kube.events import timestamp
from gpubus.kube.objects import Pod, find_condition
from gpubus_allocator.stand_ins.manifests import Manifest

log = structlog.get_logger()

_REFUSAL_PAUSE_SECONDS = 10.0
_UNSCHEDULABLE = {
    "type": "PodScheduled",
    "status": "False",
    "reason": "Unschedulable",
    "message": "asks an autoscaler for the cards that waiting GPU shares need; it is never run",
}


class StandInStore:
    """Names follow from what a stand-in is for, so any request can be repeated."""

    def __init__(self, kube: Kube, namespace: str) -> None:
        self.seen: dict[str, Pod] = {}  # by name
        self.names: dict[str, str] = {}  # by UID
        self._kube = kube
        self._path = f"/api/v1/namespaces/{namespace}/pods"
        self._paused_until: dict[str, float] = {}  # by name

    def observe(self, pod: Pod) -> None:
        self.names[pod.metadata.uid] = pod.metadata.name
        self.seen[pod.metadata.name] = pod

    def forget(self, uid: str) -> Pod | None:
        """Returns the pod, unless another has taken its name."""
        name = self.names.pop(uid)
        pod = self.seen.get(name)
        return self.seen.pop(name) if pod and pod.metadata.uid == uid else None

    def has_ended(self, name: str) -> bool:
        pod = self.seen.get(name)
        return bool(pod and (pod.finished or pod.metadata.deletion_timestamp))

    def is_marked(self, name: str) -> bool:
        pod = self.seen.get(name)
        return bool(pod and find_condition(pod.status.conditions, "PodScheduled"))

    def is_paused(self, name: str) -> bool:
        return time.monotonic() < self._paused_until.get(name, 0.0)

    def end_pauses(self, now: float) -> None:
        self._paused_until = {name: at for name, at in self._paused_until.items() if at > now}

    async def create(self, manifest: Manifest) -> bool:
        """Returns whether it now exists."""
        try:
            await self._kube.request("POST", self._path, manifest, wait_if_throttled=False)
        except ApiError as error:
            if error.outcome_unknown or error.status == HTTPStatus.TOO_MANY_REQUESTS:
                raise
            if error.status != HTTPStatus.CONFLICT:
                self._pause(manifest["metadata"]["name"], str(error))
                return False
        return True

    async def mark_unschedulable(self, name: str) -> None:
        patch = {"status": {"conditions": [_UNSCHEDULABLE | {"lastTransitionTime": timestamp()}]}}
        path = f"{self._path}/{name}/status"
        await self._kube.request("PATCH", path, patch, content_type=STRATEGIC_PATCH)

    async def delete(self, name: str) -> None:
        """With no grace, so that kubelet hears of it before any pod that is bound afterwards."""
        if (pod := self.seen.get(name)) and pod.finished:  # Kubelet may well reject it again.
            self._pause(name, pod.status.reason)
        path, options = f"{self._path}/{name}", {"gracePeriodSeconds": 0}
        try:
            await self._kube.request("DELETE", path, options, wait_if_throttled=False)
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise

    def _pause(self, name: str, cause: str) -> None:
        log.warning("stand-in refused", pod=name, cause=cause)
        self._paused_until[name] = time.monotonic() + _REFUSAL_PAUSE_SECONDS
