"""Manifest files, turned into the pods that a cluster would create from them."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, TypeVar
from uuid import NAMESPACE_DNS, uuid5

from msgspec import Struct
from msgspec.structs import replace

from gpubus.base.errors import UserError, suggest
from gpubus.base.settings import about
from gpubus.base.validation import check_spelling, convert
from gpubus.base.yaml_files import read_documents
from gpubus.kube import storage
from gpubus.kube.objects import (
    Metadata,
    Object,
    Pod,
    PodDisruptionBudget,
    PriorityClass,
    ResourceQuota,
)
from gpubus.pods.resource_names import RefusedError
from gpubus_allocator.ledger.gangs import Declaration, DeclarationKey, read_gang
from gpubus_cli.output.render import note, with_progress
from gpubus_cli.workloads import BUILT_IN, MAX_PODS, Workload, api_group, in_gang, read_workload

T = TypeVar("T")

ManifestFiles = Annotated[tuple[Path, ...], about("Manifests.", positional="PODS")]

_NAMESPACED: dict[str, type[Object]] = {
    "ResourceQuota": ResourceQuota,
    "PodDisruptionBudget": PodDisruptionBudget,
    "PersistentVolumeClaim": storage.PersistentVolumeClaim,
}
_OTHERS = _NAMESPACED | {
    "Namespace": Object,
    "PriorityClass": PriorityClass,
    "PersistentVolume": storage.PersistentVolume,
    "StorageClass": storage.StorageClass,
    "CSINode": storage.CsiNode,
}
_KINDS = ("Pod", "ResourceQuota", "PriorityClass", "List", "CronJob", "LeaderWorkerSet", *BUILT_IN)
_KIND = re.compile(r"[A-Za-z][A-Za-z0-9-]*")
_NAME = re.compile(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?")


class Other(Struct, frozen=True):
    """An object that bears on where pods go."""

    kind: str
    object: Object


class Manifests(Struct):
    pods: list[Pod] = []
    others: list[Other] = []
    daemon_sets: set[str] = set()  # the UIDs of pods that stand for one on each node


def read_manifests(paths: Iterable[Path]) -> Manifests:
    objects = [item for path in paths for item in _objects(path)]
    reader = _Reader(document for _, _, document in objects)
    for place, kind, document in with_progress(objects, "Reading objects", len(objects)):
        reader.add(place, kind, document)
    found = reader.found
    _check_unique(found.pods)
    if reader.declared:
        found.pods = [_with_gang_size(pod, reader.declared) for pod in found.pods]
    objects_found = (one.object for one in found.others)
    if classes := {one.key: one for one in objects_found if isinstance(one, PriorityClass)}:
        found.pods = [replace(pod, spec=pod.spec.with_priority(classes)) for pod in found.pods]
    if reader.skipped:
        note("skipped " + ", ".join(f"{count} {kind}" for kind, count in reader.skipped.items()))
    return found


class _Reader:
    """Sorts objects into pods, what bears on them, and the rest."""

    def __init__(self, documents: Iterable[dict[str, Any]]) -> None:
        self.found = Manifests()
        self.skipped: Counter[str] = Counter()
        self.declared: dict[DeclarationKey, Declaration] = {}
        self._kind_by_name: dict[tuple[str, str], str] = {}
        # `kubectl get all` lists a workload beside the pods that it has already made.
        self._owners = {
            owner.get("uid")
            for document in documents
            if isinstance(metadata := document.get("metadata"), dict)
            and isinstance(references := metadata.get("ownerReferences"), list)
            for owner in references
            if isinstance(owner, dict) and isinstance(owner.get("uid"), str)
        }

    def add(self, place: str, kind: str, document: dict[str, Any]) -> None:
        found = self.found
        if kind in ("PodGroup", "LeaderWorkerSet"):
            declaration = _read(document, Declaration, place)
            own = _identified(declaration.metadata)
            self.declared[api_group(document), own.namespace, own.name] = declaration
        if kind == "Pod":
            pod = _read(document, Pod, place)
            if pod.finished:
                self.skipped["finished Pod"] += 1
            else:
                found.pods.append(_named(pod, place, len(found.pods)))
        elif kind in _OTHERS:
            other = _read(document, _OTHERS[kind], place)
            if kind in _NAMESPACED:
                other = replace(other, metadata=_identified(other.metadata))
            found.others.append(Other(kind, other))
        elif (hint := _misspelt(kind, document)) or not _KIND.fullmatch(kind):
            raise UserError(f"{place}: no kind is named {kind!r}{hint}")
        elif workload := read_workload(kind, document, place):
            if workload.metadata.uid not in self._owners:
                self._add_pods(workload)
        elif kind != "PodGroup":
            self.skipped[kind] += 1
        if len(found.pods) > MAX_PODS:
            raise UserError(f"{place}: over the limit of {MAX_PODS} pods")

    def _add_pods(self, workload: Workload) -> None:
        kind, own = workload.kind, _identified(workload.metadata)
        if not (name := own.name or own.generate_name.rstrip("-")):
            raise UserError(f"{workload.place}: the {kind} needs a metadata.name")
        if self._kind_by_name.setdefault((own.namespace, name), kind) != kind:
            name = f"{name}-{kind.lower()}"
        uid = _identified(replace(workload.metadata, name=f"{kind}/{name}")).uid
        pods = [_named(pod, workload.place, 0) for pod in workload.pods(name, uid)]
        self.found.pods += pods
        if kind == "DaemonSet":
            self.found.daemon_sets.update(pod.metadata.uid for pod in pods)
        if not pods:
            self.skipped[f"{kind} that is suspended or has no replicas"] += 1


def _misspelt(kind: str, document: dict[str, Any]) -> str:
    """Others' kinds may well be named much like Kubernetes' own."""
    is_custom = "." in api_group(document).removesuffix(".k8s.io")
    return "" if kind in _KINDS else suggest(kind, _KINDS, likeness=1 if is_custom else 0.85)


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


def _with_gang_size(pod: Pod, declared: dict[DeclarationKey, Declaration]) -> Pod:
    """A PodGroup in the files counts also where the cluster does not have it yet."""
    with suppress(RefusedError):  # Admission will say so.
        gang = read_gang(pod)
        if gang and gang.declared_by in declared:
            minimum = declared[gang.declared_by].minimum(gang)
            return in_gang(pod, gang.key.partition("/")[2], minimum)
    return pod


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
