"""A Lease as the lock of an election."""

from datetime import UTC, datetime
from http import HTTPStatus
from pathlib import Path

from gpubus.kube.client import ApiError, Kube
from gpubus.kube.objects import Object, Part
from gpubus.runtime.election import LEASE_SECONDS, LockError, LockOwner

_NOTE = "gpubus.dev/note"
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class _Spec(Part, frozen=True):
    holder_identity: str = ""


class _Lease(Object, frozen=True):
    spec: _Spec = _Spec()


def own_namespace() -> str:
    return _OWN_NAMESPACE.read_text().strip() if _OWN_NAMESPACE.exists() else "default"


class LeaseLock:
    def __init__(self, kube: Kube, namespace: str, name: str) -> None:
        self._kube = kube
        self._name = name
        self._collection = f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"

    async def read(self) -> tuple[LockOwner, str] | None:
        try:
            lease = await self._kube.get(f"{self._collection}/{self._name}", _Lease)
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise LockError(str(error)) from error
        holder = LockOwner(lease.spec.holder_identity, lease.metadata.annotations.get(_NOTE, ""))
        return holder, lease.metadata.resource_version

    async def write(self, holder: LockOwner, version: str | None) -> None:
        lease = {
            "metadata": {
                "name": self._name,
                "resourceVersion": version,
                "annotations": {_NOTE: holder.note},
            },
            "spec": {
                "holderIdentity": holder.identity,
                "leaseDurationSeconds": int(LEASE_SECONDS),
                "renewTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
            },
        }
        try:
            if version is None:
                await self._kube.request("POST", self._collection, lease)
            else:
                await self._kube.request("PUT", f"{self._collection}/{self._name}", lease)
        except ApiError as error:
            raise LockError(str(error)) from error
