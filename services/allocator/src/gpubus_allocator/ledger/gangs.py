"""The ways in which a pod can say that it belongs to a gang, and how large that gang is."""

from typing import Any

from msgspec import Struct

from gpubus.kube.objects import Object, Part, Pod
from gpubus.pods.resource_names import RefusedError

LABEL = "gpubus.dev/gang"
SIZE = "gpubus.dev/gang-size"
REQUIRE_TOPOLOGY = "gpubus.dev/require-topology"
PREFER_TOPOLOGY = "gpubus.dev/prefer-topology"
MAX_SIZE = 10_000

# The API groups whose objects declare gangs.
COSCHEDULING = "scheduling.x-k8s.io"
VOLCANO = "scheduling.volcano.sh"
KUBERNETES = "scheduling.k8s.io"
LEADER_WORKER_SET = "leaderworkerset.x-k8s.io"

_KUEUE_LABEL, _KUEUE_SIZE = "kueue.x-k8s.io/pod-group-name", "kueue.x-k8s.io/pod-group-total-count"
_VOLCANO_ANNOTATIONS = ("scheduling.k8s.io/group-name", "scheduling.volcano.sh/group-name")
_LWS = "leaderworkerset.sigs.k8s.io/"

# API group, namespace and name.
DeclarationKey = tuple[str, str, str]


class Gang(Struct, frozen=True, gc=False):
    """What one pod says of its gang."""

    key: str  # namespace/name
    size: int = 0  # 0: its declaration says
    declared_by: DeclarationKey | None = None


class _GangPolicy(Part, frozen=True):
    min_count: int = 1


class _Policy(Part, frozen=True):
    gang: _GangPolicy = _GangPolicy()


class _DeclarationSpec(Part, frozen=True):
    min_member: int = 0
    scheduling_policy: _Policy = _Policy()
    startup_policy: Any = None


class Declaration(Object, frozen=True):
    """A PodGroup of any of the three kinds, or a LeaderWorkerSet."""

    spec: _DeclarationSpec = _DeclarationSpec()

    def minimum(self, gang: Gang) -> int:
        if not gang.size:
            return self.spec.min_member or self.spec.scheduling_policy.gang.min_count
        # In these two cases a LeaderWorkerSet makes no worker until the leader has been placed.
        exclusive = f"{_LWS}exclusive-topology" in self.metadata.annotations
        return 1 if exclusive or self.spec.startup_policy == "LeaderReady" else gang.size


def read_gang(pod: Pod) -> Gang | None:
    """Raises `RefusedError`."""
    own, group = pod.metadata, pod.spec.scheduling_group
    labels, annotations, namespace = own.labels, own.annotations, own.namespace

    def declared(api_group: str, name: str) -> Gang:
        return Gang(f"{namespace}/{name}", declared_by=(api_group, namespace, name))

    if name := labels.get(LABEL):
        return Gang(f"{namespace}/{name}", _size(pod, LABEL, SIZE))
    if SIZE in annotations:
        raise RefusedError("bad_annotation", f"annotation {SIZE} needs the label {LABEL}")
    if group and group.pod_group_name:
        return declared(KUBERNETES, group.pod_group_name)
    if name := labels.get(f"{COSCHEDULING}/pod-group"):
        return declared(COSCHEDULING, name)
    for key in _VOLCANO_ANNOTATIONS:
        if name := annotations.get(key):
            return declared(VOLCANO, name)
    if name := labels.get(_KUEUE_LABEL):
        return Gang(f"{namespace}/{name}", _size(pod, _KUEUE_LABEL, _KUEUE_SIZE))
    if f"{_LWS}group-key" in labels and (name := labels.get(f"{_LWS}name")):
        return Gang(
            f"{namespace}/{name}-{labels.get(f'{_LWS}group-index') or labels[f'{_LWS}group-key']}",
            _size(pod, f"{_LWS}group-key", f"{_LWS}size"),
            (LEADER_WORKER_SET, namespace, name),
        )
    return None


def _size(pod: Pod, label: str, key: str) -> int:
    text = pod.metadata.annotations.get(key, "").strip()
    if text.isdecimal() and len(text) < 10 and 1 <= int(text) <= MAX_SIZE:
        return int(text)
    found = f"is {text[:40]!r}" if text else "is missing"
    raise RefusedError(
        "bad_annotation",
        f"annotation {key} {found}; with the label {label}, "
        f"give the number of pods that must start together, from 1 to {MAX_SIZE}",
    )
