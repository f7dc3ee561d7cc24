"""Keeps a vendor's runtime from giving devices to a container that has not asked for any.

NVIDIA's and Huawei's runtimes add the devices that a variable names, and images set it to all. A
pod's own value overrides its image's. The chart states the same rule in CEL, in hiding.yaml.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from gpubus.base.quantities import parse_quantity
from gpubus.kube.objects import Part, Resources
from gpubus_allocator.admission.routing import DIRECT, EXTENDED


class _Vendor(NamedTuple):
    variable: str
    hiding: tuple[str, ...]  # values that name no device; the first is the one to set
    resources: re.Pattern[str]


_VENDORS = (
    _Vendor("NVIDIA_VISIBLE_DEVICES", ("void", "none", ""), re.compile(r"nvidia\.com/(gpu|mig-)")),
    # Older releases of Huawei's runtime refuse to start a container that has `void`.
    _Vendor("ASCEND_VISIBLE_DEVICES", ("", "void"), re.compile(r"huawei\.com/Ascend")),
)
_SIZE = re.compile(r"/gpu(mem|cores)|-(memory|core)$")


class _Variable(Part, frozen=True):
    name: str
    value: str = ""
    value_from: Part | None = None


class _Capabilities(Part, frozen=True):
    add: tuple[str, ...] = ()


class _Security(Part, frozen=True):
    privileged: bool = False
    capabilities: _Capabilities = _Capabilities()


class _Container(Part, frozen=True):
    name: str = ""
    env: tuple[_Variable, ...] = ()
    resources: Resources = Resources()
    security_context: _Security = _Security()


class _Spec(Part, frozen=True):
    node_name: str = ""
    scheduler_name: str = ""
    containers: tuple[_Container, ...] = ()
    init_containers: tuple[_Container, ...] = ()
    ephemeral_containers: tuple[_Container, ...] = ()


class _Pod(Part, frozen=True):
    spec: _Spec = _Spec()


class _Request(Part, frozen=True):
    uid: str
    object: _Pod
    old_object: _Pod | None = None


class _Review(Struct):
    request: _Request


def review_hiding(body: bytes) -> object:
    """For a pod that is created, or that gains an ephemeral container. It refuses none."""
    request = msgspec.json.decode(body, type=_Review).request
    response: dict[str, Any] = {"uid": request.uid, "allowed": True}
    if patch := list(_operations(request)):
        response |= {"patchType": "JSONPatch", "patch": msgspec.json.encode(patch)}
    return {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}


def _operations(request: _Request) -> Iterator[dict[str, Any]]:
    spec, old = request.object.spec, request.old_object
    groups = {"containers": spec.containers, "initContainers": spec.init_containers}
    if old:
        groups = {"ephemeralContainers": spec.ephemeral_containers}
    unchangeable = {one.name for one in old.spec.ephemeral_containers} if old else set()
    for field, containers in groups.items():
        for index, container in enumerate(containers):
            if container.name not in unchangeable:
                yield from _hide(f"/spec/{field}/{index}/env", container, spec)


def _hide(path: str, container: _Container, spec: _Spec) -> Iterator[dict[str, Any]]:
    security = container.security_context
    # NVIDIA's own test of privilege. The GPU Operator's pods and dcgm-exporter meet it.
    if security.privileged or "SYS_ADMIN" in security.capabilities.add:
        return
    vendors = [vendor for vendor in _VENDORS if not _is_served(vendor, container, spec)]
    if vendors and not container.env:
        yield {"op": "add", "path": path, "value": []}
    for vendor in vendors:
        hidden = {"name": vendor.variable, "value": vendor.hiding[0]}
        given = [(at, one) for at, one in enumerate(container.env) if one.name == vendor.variable]
        if not given:
            yield {"op": "add", "path": f"{path}/-", "value": hidden}
        for at, one in given:
            if one.value_from is not None or one.value not in vendor.hiding:
                yield {"op": "replace", "path": f"{path}/{at}", "value": hidden}


def _is_served(vendor: _Vendor, container: _Container, spec: _Spec) -> bool:
    """Whether a device plugin is sure to set the variable. On a node that the vendor's own plugin
    serves, a value in the pod would override the plugin's."""
    if spec.node_name:  # Kubelet ignores a request for a resource that its node lacks.
        return False
    ours = spec.scheduler_name in (DIRECT, EXTENDED)  # These bind a pod that has only sizes.
    return any(
        vendor.resources.match(name) and parse_quantity(text) and not (ours and _SIZE.search(name))
        for name, text in container.resources.requests.items()
    )
