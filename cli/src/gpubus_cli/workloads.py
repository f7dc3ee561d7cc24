"""The pods that a controller would make from an object of any kind.

No list of kinds could be complete, so pod templates are found by their shape, and counted by the
fields around them that controllers name alike: `replicas`, `parallelism` and a few more.
"""

import re
from collections.abc import Iterator
from math import prod
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import replace

from gpubus.base.errors import UserError
from gpubus.base.validation import check_spelling, convert
from gpubus.kube.objects import Metadata, Object, OwnerReference, Part, Pod
from gpubus_allocator.ledger import gangs

MAX_PODS = 500_000

_BUILT_IN_GROUPS = ("", "apps", "batch", "extensions")
BUILT_IN = ("Deployment", "StatefulSet", "ReplicaSet", "ReplicationController", "Job", "DaemonSet")
# These hold pod templates or patterns of them, and never make a pod.
_MAKES_NO_PODS = re.compile(r"ControllerRevision|PodMetrics|Workload|.*Policy")
_QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
_RAY_GANG_LABEL = "ray.io/gang-scheduling-enabled"
_STRUCTURAL_WORDS = re.compile(r"(pod|replica|group)?(spec|template)s?$")

_Count = Annotated[int, Meta(ge=0, le=MAX_PODS)]


class _Counts(Part, frozen=True):
    """What a mapping above a pod template may say of how many pods there are."""

    replicas: _Count | None = None
    min_replicas: _Count = 0
    num_of_hosts: _Count = 1  # of one replica of Ray's workers
    parallelism: _Count = 1
    completions: Annotated[int, Meta(ge=0)] | None = None
    suspend: bool = False

    @property
    def pods(self) -> int:
        replicas = max(1 if self.replicas is None else self.replicas, self.min_replicas)
        at_once = self.parallelism if self.completions is None else self.completions
        return replicas * self.num_of_hosts * min(self.parallelism, at_once)


class _WorkloadSpec(_Counts, frozen=True, kw_only=True):
    template: Pod


class _BuiltIn(Object, frozen=True, kw_only=True):
    spec: _WorkloadSpec


class _Minimum(Part, frozen=True):
    min_available: _Count | None = None


class _RunPolicy(Part, frozen=True):
    scheduling_policy: _Minimum = _Minimum()
    suspend: bool = False


class _Group(Part, frozen=True):
    size: Annotated[int, Meta(ge=1, le=gangs.MAX_SIZE)] = 1


class _JobSpec(_Minimum, frozen=True):
    """What Volcano's and Kubeflow's jobs and a LeaderWorkerSet say of all their pods."""

    scheduler_name: str = ""
    run_policy: _RunPolicy = _RunPolicy()
    leader_worker_template: _Group = _Group()


class _Custom(Object, frozen=True):
    spec: _JobSpec = _JobSpec()


class _Template(Struct, frozen=True):
    pod: Pod
    path: tuple[str, ...]  # keys, and for an item of a list its name
    count: int
    suspended: bool


class Workload(Struct, frozen=True):
    """An object with pod templates."""

    kind: str
    metadata: Metadata
    document: dict[str, Any]
    place: str
    templates: list[_Template]

    def pods(self, name: str, uid: str) -> list[Pod]:
        """A DaemonSet gives one pod, which stands for one on each node."""
        spec = _JobSpec()
        if not _is_built_in(self.kind, self.document):
            spec = convert(self.document, _Custom, self.place).spec
        # Kueue lets a suspended job run as soon as there is room for it.
        queued = _QUEUE_LABEL in self.metadata.labels
        templates = [
            replace(one, count=0)
            if (one.suspended or spec.run_policy.suspend) and not queued
            else one
            for one in self.templates
        ]
        group_size = spec.leader_worker_template.size
        if sum(one.count for one in templates) * group_size > MAX_PODS:
            raise UserError(f"{self.place}: over the limit of {MAX_PODS} pods")
        kind = "ReplicaSet" if self.kind == "Deployment" else self.kind
        owner = OwnerReference(kind=kind, uid=uid, controller=True)

        def pod(template: _Template, name: str) -> Pod:
            own = replace(template.pod.metadata, name=name, uid="", owner_references=(owner,))
            return replace(template.pod, metadata=replace(own, namespace=self.metadata.namespace))

        if self.kind == "DaemonSet":
            return [pod(templates[0], name)]
        if self.kind == "LeaderWorkerSet":
            by_role = {one.path[-1]: one for one in templates}
            worker = by_role.get("workerTemplate", templates[-1])
            leader = by_role.get("leaderTemplate", worker)
            declaration = convert(self.document, gangs.Declaration, self.place)
            minimum = declaration.minimum(gangs.Gang(name, group_size))
            return [
                in_gang(pod(worker, f"{group}-{n}") if n else pod(leader, group), group, minimum)
                for group in (f"{name}-{index}" for index in range(worker.count))
                for n in range(group_size)
            ]
        pods = [
            pod(template, "-".join(filter(None, (name, role, str(ordinal)))))
            for template, role in zip(templates, _roles(templates), strict=True)
            for ordinal in range(template.count)
        ]
        minimum = spec.run_policy.scheduling_policy.min_available or 0
        if api_group(self.document) == "batch.volcano.sh":
            minimum = spec.min_available or len(pods)
            pods = [_with_scheduler(one, spec.scheduler_name or "volcano") for one in pods]
        elif _RAY_GANG_LABEL in self.metadata.labels:
            minimum = len(pods)
        return [in_gang(one, name, minimum) for one in pods] if minimum else pods


def read_workload(kind: str, document: dict[str, Any], place: str) -> Workload | None:
    """None if the object has no pod template."""
    if _is_built_in(kind, document):
        check_spelling(document, _BuiltIn, place)
        found = convert(document, _BuiltIn, place)
        spec = found.spec
        templates = [_Template(spec.template, (), spec.pods, spec.suspend)]
        return Workload(kind, found.metadata, document, place, templates)
    if _MAKES_NO_PODS.fullmatch(kind):
        return None
    body = {key: value for key, value in document.items() if key not in ("metadata", "status")}
    if not (templates := list(_templates(body, (), (), place, ""))):
        return None
    return Workload(kind, convert(document, Object, place).metadata, document, place, templates)


def in_gang(pod: Pod, name: str, minimum: int) -> Pod:
    """In gpubus's own words, which need no other object. A pod that has those keeps them."""
    own = pod.metadata
    if gangs.LABEL in own.labels:
        return pod
    labels = own.labels | {gangs.LABEL: name}
    annotations = own.annotations | {gangs.SIZE: str(minimum)}
    return replace(pod, metadata=replace(own, labels=labels, annotations=annotations))


def _templates(
    value: Any, path: tuple[str, ...], above: tuple[tuple[Any, str], ...], place: str, at: str
) -> Iterator[_Template]:
    """`above` has the mappings that contain `value`, each with its place in the file."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            name = isinstance(item, dict) and (item.get("name") or item.get("groupName"))
            yield from _templates(item, (*path, str(name or index)), above, place, f"{at}[{index}]")
    if not isinstance(value, dict):
        return
    here = f"{place}, in {at}" if at else place
    above = (*above, (value, here))
    if at and _is_pod_spec(value.get("spec")):
        check_spelling(value, Pod, here)
        pod = convert(value, Pod, here)
    elif _is_pod_spec(value):  # among the controller's own fields
        check_spelling({"spec": {"containers": value["containers"]}}, Pod, here)
        pod = convert({"spec": value}, Pod, here)
    else:
        for key, item in value.items():
            yield from _templates(item, (*path, key), above, place, f"{at}.{key}".lstrip("."))
        return
    counts = [convert(mapping, _Counts, where) for mapping, where in above]
    if path[-3:-2] == ("workerGroupSpecs",) and counts[-2].replicas is None:
        counts[-2] = replace(counts[-2], replicas=0)  # Ray starts with `minReplicas`.
    yield _Template(pod, path, prod(one.pods for one in counts), any(one.suspend for one in counts))


def _is_pod_spec(value: Any) -> bool:
    containers = value.get("containers") if isinstance(value, dict) else None
    return isinstance(containers, list) and any(isinstance(one, dict) for one in containers)


def _roles(templates: list[_Template]) -> list[str]:
    """What tells each template from the others, for its pods' names: head, worker-small."""
    shared = set.intersection(*(set(one.path) for one in templates))
    roles = []
    for template in templates:
        words = (
            _STRUCTURAL_WORDS.sub("", key.lower()) for key in template.path if key not in shared
        )
        roles.append(re.sub(r"[^a-z0-9]+", "-", " ".join(words)).strip("-"))
    return roles if len(set(roles)) == len(roles) else list(map(str, range(len(roles))))


def _with_scheduler(pod: Pod, name: str) -> Pod:
    if pod.spec.scheduler_name != Pod().spec.scheduler_name:
        return pod
    return replace(pod, spec=replace(pod.spec, scheduler_name=name))


def api_group(document: dict[str, Any]) -> str:
    return str(document.get("apiVersion", "")).rpartition("/")[0]


def _is_built_in(kind: str, document: dict[str, Any]) -> bool:
    return kind in BUILT_IN and api_group(document) in _BUILT_IN_GROUPS
