"""Admission as the API server calls it: an AdmissionReview in, a JSON patch out."""

from collections.abc import Iterator
from http import HTTPStatus
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from gpubus.base.errors import UserError
from gpubus.kube.objects import Container, Pod
from gpubus_allocator.admission.limits import MAX_POD_BYTES
from gpubus_allocator.admission.rules import admit
from gpubus_allocator.ledger.ledger import Ledger

_Operation = dict[str, Any]


class _Request(Struct):
    uid: str
    namespace: str
    operation: str
    object: Raw


class _Review(Struct):
    request: _Request


class _SpecFields(Struct):
    spec: dict[str, Raw] = {}


def review(ledger: Ledger, body: bytes) -> object:
    request = msgspec.json.decode(body, type=_Review).request
    response: dict[str, Any] = {"uid": request.uid, "allowed": True}
    try:
        if request.operation == "CREATE" and (patch := _patch(ledger, request)):
            # msgspec writes bytes as base64, which is what the API server expects.
            response |= {"patchType": "JSONPatch", "patch": msgspec.json.encode(patch)}
    except (UserError, msgspec.ValidationError) as refusal:
        status = {"code": HTTPStatus.FORBIDDEN, "message": str(refusal)}
        response |= {"allowed": False, "status": status}
    return {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}


def _patch(ledger: Ledger, request: _Request) -> list[_Operation]:
    if (size := len(request.object)) > MAX_POD_BYTES:
        raise UserError(f"the pod has {size} bytes; use at most {MAX_POD_BYTES}")
    pod = msgspec.json.decode(request.object, type=Pod)
    pod = replace(pod, metadata=replace(pod.metadata, namespace=request.namespace))
    spec_fields = msgspec.json.decode(request.object, type=_SpecFields).spec
    return list(_difference(pod, admit(pod, ledger, spec_fields)))


def _difference(before: Pod, after: Pod) -> Iterator[_Operation]:
    if before.spec.scheduler_name != after.spec.scheduler_name:
        yield _set("/spec/schedulerName", after.spec.scheduler_name)
    for key in before.metadata.annotations.keys() - after.metadata.annotations.keys():
        escaped = key.replace("~", "~0").replace("/", "~1")
        yield {"op": "remove", "path": f"/metadata/annotations/{escaped}"}
    for field, old, new in (
        ("initContainers", before.spec.init_containers, after.spec.init_containers),
        ("containers", before.spec.containers, after.spec.containers),
    ):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from _container_difference(f"/spec/{field}/{index}", *pair)


def _container_difference(path: str, before: Container, after: Container) -> Iterator[_Operation]:
    """Leaves alone the fields that our structs skip, such as a variable's `valueFrom`."""
    if before.resources != after.resources:
        yield _set(f"{path}/resources/limits", after.resources.limits)
        yield _set(f"{path}/resources/requests", after.resources.requests)
    if after.env and not before.env:
        yield _set(f"{path}/env", after.env)
        return
    for index, variable in enumerate(after.env):
        if index >= len(before.env):
            yield _set(f"{path}/env/-", variable)
        elif variable != before.env[index]:
            yield {"op": "replace", "path": f"{path}/env/{index}", "value": variable}


def _set(path: str, value: object) -> _Operation:
    return {"op": "add", "path": path, "value": value}
