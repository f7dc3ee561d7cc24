"""Keeps the node's ResourceSlices as they should be. Kubelet deletes them whenever it starts."""

import asyncio
import hashlib
from collections.abc import Callable
from typing import NoReturn

import msgspec
import structlog

from gpubus.kube.client import ApiError, Kube
from gpubus.kube.objects import Object, Part
from gpubus.kube.watch import Watch
from gpubus_node_agent.delivery.claims import DRIVER
from gpubus_node_agent.delivery.dra.slices import MAX_DEVICES_PER_SLICE, UNHEALTHY_TAINT, Json

log = structlog.get_logger()

API = "/apis/resource.k8s.io/v1"
_PATH = f"{API}/resourceslices"
_RETRY_SECONDS = 1


class _Pool(Part, frozen=True):
    generation: int
    resource_slice_count: int


class _Spec(Part, frozen=True):
    pool: _Pool = _Pool(generation=0, resource_slice_count=0)
    devices: tuple[Json, ...] = ()


class _Slice(Object, frozen=True):
    spec: _Spec = _Spec()


class _SliceList(Part, frozen=True):
    items: list[_Slice]


class SliceWriter:
    """`devices` is told whether the cluster supports device taints."""

    def __init__(self, kube: Kube, node: str, devices: Callable[[bool], list[Json]]) -> None:
        self._kube = kube
        self._node = node
        self._devices = devices
        self._ours = {"fieldSelector": f"spec.nodeName={node},spec.driver={DRIVER}"}
        self._woken = asyncio.Event()
        self.watch = Watch(kube, _PATH, Object, self.wake, self.wake, self._ours)

    def wake(self, _: object = None) -> None:
        self._woken.set()

    async def run(self) -> NoReturn:
        while True:
            self._woken.clear()
            try:
                await self._write()
                await self._woken.wait()
            except ApiError as error:
                log.warning("cannot publish ResourceSlices", cause=str(error))
                await asyncio.sleep(_RETRY_SECONDS)

    async def _write(self) -> None:
        devices = self._devices(await self._can_taint())
        starts = range(0, len(devices), MAX_DEVICES_PER_SLICE)
        wanted = {self._name(n): devices[n : n + MAX_DEVICES_PER_SLICE] for n in starts}
        found = (await self._kube.get(_PATH, _SliceList, self._ours)).items
        pools = {one.spec.pool for one in found}
        whole = len(pools) <= 1 and all(p.resource_slice_count == len(found) for p in pools)
        if whole and {one.metadata.name: _undated(one.spec.devices) for one in found} == wanted:
            return
        generation = 1 + max((pool.generation for pool in pools), default=0)
        versions = {one.metadata.name: one.metadata.resource_version for one in found}
        node = await self._kube.get(f"/api/v1/nodes/{self._node}", Object)
        owner = {"apiVersion": "v1", "kind": "Node", "name": self._node, "uid": node.metadata.uid}
        for name, part in wanted.items():
            body = self._slice(
                name, part, _Pool(generation=generation, resource_slice_count=len(wanted))
            )
            body["metadata"]["ownerReferences"] = [owner | {"controller": True}]
            if name in versions:
                body["metadata"]["resourceVersion"] = versions[name]
                await self._kube.request("PUT", f"{_PATH}/{name}", body)
            else:
                await self._kube.request("POST", _PATH, body)
        for name in versions.keys() - wanted.keys():
            await self._kube.request("DELETE", f"{_PATH}/{name}")
        log.info("published ResourceSlices", devices=len(devices), generation=generation)

    async def _can_taint(self) -> bool:
        """Without the feature, the API server drops taints in silence."""
        tainted = [{"name": "probe", "taints": [UNHEALTHY_TAINT]}]
        body = self._slice(
            self._name("probe"), tainted, _Pool(generation=1, resource_slice_count=1)
        )
        answer = await self._kube.request("POST", _PATH, body, query={"dryRun": "All"})
        return "taints" in msgspec.json.decode(answer, type=_Slice).spec.devices[0]

    def _name(self, part: object) -> str:
        digest = hashlib.sha256(f"{self._node}/{part}".encode()).hexdigest()[:10]
        return f"{self._node[:200].rstrip('.-')}-gpubus-{digest}"

    def _slice(self, name: str, devices: list[Json], pool: _Pool) -> Json:
        spec = {
            "driver": DRIVER,
            "nodeName": self._node,
            "pool": {"name": self._node, **msgspec.to_builtins(pool)},
            "devices": devices,
        }
        return {"metadata": {"name": name}, "spec": spec}


def _undated(devices: tuple[Json, ...]) -> list[Json]:
    """The API server adds the time to each taint."""
    return [one | {"taints": [UNHEALTHY_TAINT]} if "taints" in one else one for one in devices]
