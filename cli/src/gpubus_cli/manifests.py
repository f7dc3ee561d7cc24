"""Manifest files, turned into the pods that a cluster would create from them."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, TypeVar
from uuid import NAMESPACE_DNS, uuid5

from msgspec import Meta, Struct
from msgspec.structs import replace

from gpubus.base.errors import UserError, suggest
from gpubus.base.settings import about
from gpubus.base.validation import check_spelling, convert
from gpubus.base.yaml_files import read_documents
from gpubus.kube import storage
from gpubus.kube.objects import (
    Metadata,
    Object,
    OwnerReference,
    Part,
    Pod,
    PodDisruptionBudget,
    PriorityClass,
    ResourceQuota,
)
from gpubus_allocator.ledger.gangs import Declaration
from gpubus_cli.output.render import note, with_progress

T = TypeVar("T")

MAX_PODS = 500_000

ManifestFiles = Annotated[tuple[Path, ...], about("Manifests.", positional="PODS")]

_WORKLOADS = ("Deployment", "StatefulSet", "ReplicaSet", "ReplicationController", "Job")
_NAMESPACED: dict[str, type[Object]] = {
    "ResourceQuota": ResourceQuota,
    "PodDisruptionBudget": PodDisruptionBudget,
    "PersistentVolumeClaim": storage.PersistentVolumeClaim,
    "PodGroup": Declaration,
}
_OTHERS = _NAMESPACED | {
    "Namespace": Object,
    "PriorityClass": PriorityClass,
    "PersistentVolume": storage.PersistentVolume,
    "StorageClass": storage.StorageClass,
    "CSINode": storage.CsiNode,
}
_KINDS = ("Pod", "ResourceQuota", "PriorityClass", "List", *_WORKLOADS)
_KIND = re.compile(r"[A-Za-z][A-Za-z0-9-]*")
_NAME = re.compile(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?")
_Count = Annotated[int, Meta(ge=0, le=MAX_PODS)]


class _WorkloadSpec(Part, frozen=True):
    template: Pod
    replicas: _Count | None = None
    parallelism: _Count = 1
    completions: Annotated[int, Meta(ge=0)] | None = None
    suspend: bool = False


class _Workload(Object, frozen=True, kw_only=True):
    spec: _WorkloadSpec


class Other(Struct, frozen=True):
    """An object that bears on where pods go."""

    kind: str
    api_group: str
    object: Object


class Manifests(Struct):
    pods: list[Pod] = []
    others: list[Other] = []


def read_manifests(paths: Iterable[Path]) -> Manifests:
    found = Manifests()
    objects = [item for path in paths for item in _objects(path)]
    skipped: Counter[str] = Counter()
    # `kubectl get all` lists a workload beside the pods that it has already made.
    owners = {
        owner.get("uid")
        for _, _, document in objects
        if isinstance(metadata := document.get("metadata"), dict)
        and isinstance(references := metadata.get("ownerReferences"), list)
        for owner in references
        if isinstance(owner, dict) and isinstance(owner.get("uid"), str)
    }
    for place, kind, document in with_progress(objects, "Reading objects", len(objects)):
        if kind == "Pod":
            pod = _read(document, Pod, place)
            if pod.finished:
                skipped["finished Pod"] += 1
            else:
                found.pods.append(_named(pod, place, len(found.pods)))
        elif kind in _WORKLOADS:
            workload = _read(document, _Workload, place)
            if not (workload.metadata.name or workload.metadata.generate_name):
                raise UserError(f"{place}: the {kind} needs a metadata.name")
            if workload.metadata.uid not in owners:
                found.pods += (_named(pod, place, 0) for pod in _replicas(kind, workload))
        elif kind in _OTHERS:
            other = _read(document, _OTHERS[kind], place)
            if kind in _NAMESPACED:
                other = replace(other, metadata=_identified(other.metadata))
            api_group = str(document.get("apiVersion", "")).rpartition("/")[0]
            found.others.append(Other(kind, api_group, other))
        elif (hint := suggest(kind, _KINDS, likeness=0.85)) or not _KIND.fullmatch(kind):
            raise UserError(f"{place}: no kind is named {kind!r}{hint}")
        else:
            skipped[kind] += 1
        if len(found.pods) > MAX_PODS:
            raise UserError(f"{place}: over the limit of {MAX_PODS} pods")
    _check_unique(found.pods)
    objects_found = (one.object for one in found.others)
    if classes := {one.key: one for one in objects_found if isinstance(one, PriorityClass)}:
        found.pods = [replace(pod, spec=pod.spec.with_priority(classes)) for pod in found.pods]
    if skipped:
        note("skipped " + ", ".join(f"{count} {kind}" for kind, count in skipped.items()))
    return found


def _read(document: dict[str, Any], kind: type[T], place: str) -> T:
    check_spelling(document, kind, place)
    return convert(document, kind, place)


def _objects(path: Path) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Each object's place in the file, its kind and itself."""

    def unpack(place: str, document: Any, kind: str | None) -> Iterator[tuple[str, str, Any]]:
        if isinstance(document, dict):
            kind = document.get("kind", kind)
        if isinstance(document, list):
            items, kind = document, None
        elif not isinstance(document, dict) or not isinstance(kind, str):
            raise UserError(f"{place}: not a Kubernetes object; it needs a `kind`, such as Pod")
        elif kind.endswith("List") and isinstance(items := document.get("items", []), list):
            kind = kind.removesuffix("List") or None
        else:
            yield place, kind, document
            return
        for number, item in enumerate(items, 1):
            yield from unpack(f"{place}, item {number}", item, kind)

    documents = list(with_progress(read_documents(path), f"Reading documents of {path.name}"))
    for number, document in enumerate(documents, 1):
        place = f"{path}, document {number}" if len(documents) > 1 else str(path)
        yield from unpack(place, document, None)


def _replicas(kind: str, workload: _Workload) -> Iterator[Pod]:
    spec, owner = workload.spec, workload.metadata
    count = 1 if spec.replicas is None else spec.replicas
    if kind == "Job":
        wanted = spec.parallelism if spec.completions is None else spec.completions
        count = 0 if spec.suspend else min(spec.parallelism, wanted)
    name = owner.name or owner.generate_name.rstrip("-")
    uid = _identified(replace(owner, name=f"{kind}/{name}")).uid
    made_by = OwnerReference(
        kind="ReplicaSet" if kind == "Deployment" else kind, uid=uid, controller=True
    )
    template = replace(
        spec.template.metadata, namespace=owner.namespace, owner_references=(made_by,)
    )
    for ordinal in range(count):
        metadata = replace(template, name=f"{name}-{ordinal}")
        yield replace(spec.template, metadata=metadata)


def _named(pod: Pod, place: str, number: int) -> Pod:
    metadata = pod.metadata
    if metadata.generate_name and not metadata.name:
        metadata = replace(metadata, name=f"{metadata.generate_name}{number}")
    metadata = _identified(metadata)
    for field, name in (("name", metadata.name), ("namespace", metadata.namespace)):
        if not _NAME.fullmatch(name):
            raise UserError(f"{place}: metadata.{field} is {name!r}; use a-z, 0-9, '-' and '.'")
    return replace(pod, metadata=metadata)


def _identified(metadata: Metadata) -> Metadata:
    namespace = metadata.namespace or "default"
    uid = metadata.uid or str(uuid5(NAMESPACE_DNS, f"{namespace}/{metadata.name}"))
    return replace(metadata, namespace=namespace, uid=uid)


def _check_unique(pods: list[Pod]) -> None:
    names: set[str] = set()
    for index, pod in enumerate(pods):
        if pod.key in names:
            raise UserError(f"two pods are named {pod.key}")
        if pod.metadata.uid in names:  # a copy of another pod's manifest
            pods[index] = replace(pod, metadata=_identified(replace(pod.metadata, uid="")))
        names |= {pod.key, pod.metadata.uid}
