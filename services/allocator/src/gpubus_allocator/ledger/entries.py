"""Pods as the ledger sees them: one that wants a place, one that has one, and one that will."""

from collections.abc import Hashable
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Literal

from msgspec import Struct

from gpubus.kube.objects import NodeAffinity, Pod, Toleration
from gpubus.pods.assignment import Assignment, CardUse, ContainerDevices, card_uses
from gpubus.pods.demand import pod_demand
from gpubus.pods.requests import Request
from gpubus.pods.resource_names import RefusedError, ResourceNames
from gpubus_allocator.ledger.gangs import Gang, read_gang
from gpubus_allocator.ledger.pod_rules import PodRules, read_rules
from gpubus_allocator.ledger.quota_charge import Given, read_given
from gpubus_allocator.ledger.volumes import PodVolumes, read_volumes

# Lower goes first: higher priority, then age, then order of arrival.
Rank = tuple[int, float, int]

ALL_NODES = -1

_REPLICATED = ("ReplicaSet", "StatefulSet", "ReplicationController")


class QuotaScope(Struct, frozen=True, gc=False):
    """What decides which ResourceQuotas count a pod."""

    namespace: str
    priority_class: str
    terminating: bool


class PodFacts(Struct, frozen=True, kw_only=True, gc=False):
    """What matters of a pod to other pods, wherever it runs."""

    key: str  # namespace/name
    scope: QuotaScope
    labels: dict[str, str]
    demand: dict[str, int]
    rules: PodRules
    volumes: PodVolumes
    priority: int
    created_at: float
    grace_seconds: int
    gang: Gang | None
    replica_of: str  # the UID of a controller whose pods stand in for each other
    endless: bool  # a controller restarts it whenever it ends


class Booking(Struct, frozen=True, kw_only=True, gc=False):
    """What one pod takes of one node."""

    pod: PodFacts
    node: str
    uses: dict[str, CardUse]  # by card UUID
    given: tuple[Given, ...] = ()  # for quotas
    terminating: bool = False
    unreadable: str | None = None  # why we cannot tell which devices it has


# binding: the room is free, and the pod waits for its gang or for kube-scheduler.
# preemption, starvation: the room is still taken, by pods that are evicted or expected to end.
# nominated: another scheduler is making room. replacement: a gang has lost this member.
Cause = Literal["binding", "preemption", "starvation", "nominated", "replacement"]


class Reservation(Struct, frozen=True, kw_only=True, gc=False):
    """These cards, for this workload, until then. It is charged like a booking, also where other
    pods have yet to leave, so that what they free is not free for anybody else."""

    booking: Booking
    workload: str  # a gang's key, or else the pod's UID
    cause: Cause
    rank: Rank  # pods that go before this may take the room all the same
    until: float
    awaits: frozenset[str] = frozenset()  # the pods that must leave first

    @property
    def counts_as_placed(self) -> bool:
        """Whether others' affinity may rely on the pod. A gang's members rely on each other."""
        return self.cause == "binding" or self.booking.pod.gang is not None


class Candidate(Struct, kw_only=True, gc=False):
    """A pod that wants a place."""

    uid: str
    rank: Rank
    source: Pod
    pod: PodFacts
    request: Request
    node_selector: dict[str, str]
    node_affinity: NodeAffinity
    tolerations: tuple[Toleration, ...]
    bound_to: str
    may_preempt: bool
    among: int = ALL_NODES  # what kube-scheduler, or its gang's topology, leaves it
    needs_bound_claims: bool = False  # only kube-scheduler can have a volume made

    @property
    def likeness(self) -> Hashable:
        """Equal for pods that placement cannot tell apart, unless by their labels."""
        pod = self.pod
        return (
            (pod.priority, pod.scope, pod.rules, pod.volumes, *pod.demand.items()),
            (self.request, self.node_affinity, self.tolerations, *self.node_selector.items()),
            (self.bound_to, self.may_preempt, self.among, self.needs_bound_claims),
        )

    def booking(self, assignment: Assignment, names: ResourceNames) -> Booking:
        return _booking(self.source, self.pod, assignment.node, assignment.containers, names)


def first_of_priority(priority: int) -> Rank:
    return -priority, -1.0, 0


def make_candidate(
    pod: Pod, request: Request, arrival: int = 0, created_at: float | None = None
) -> Candidate:
    facts, spec = pod_facts(pod, created_at), pod.spec
    return Candidate(
        uid=pod.metadata.uid,
        rank=(-facts.priority, facts.created_at, arrival),
        source=pod,
        pod=facts,
        request=request,
        node_selector=spec.node_selector,
        node_affinity=spec.affinity.node_affinity,
        tolerations=spec.tolerations,
        bound_to=spec.node_name,
        may_preempt=spec.preemption_policy != "Never",
    )


def make_booking(
    pod: Pod,
    node: str,
    devices: ContainerDevices,
    names: ResourceNames,
    unreadable: str | None = None,
) -> Booking:
    return _booking(pod, pod_facts(pod), node, devices, names, unreadable)


def _booking(
    pod: Pod,
    facts: PodFacts,
    node: str,
    devices: ContainerDevices,
    names: ResourceNames,
    unreadable: str | None = None,
) -> Booking:
    return Booking(
        pod=facts,
        node=node,
        uses=card_uses(pod, devices) if devices else {},
        given=read_given(names, pod, devices) if devices else (),
        terminating=pod.metadata.deletion_timestamp is not None,
        unreadable=unreadable,
    )


def pod_facts(pod: Pod, created_at: float | None = None) -> PodFacts:
    own, spec, gang = pod.metadata, pod.spec, None
    with suppress(RefusedError):  # We would not place such a pod, but another scheduler may have.
        gang = read_gang(pod)
    controller, created = own.controller, own.creation_timestamp
    if created_at is None:
        created_at = datetime.fromisoformat(created).timestamp() if created else 0.0
    demand = [item for item in pod_demand(pod).items() if item[1]]
    return PodFacts(
        key=pod.key,
        scope=quota_scope(pod),
        labels=_shared_labels(*own.labels.items()),
        demand=_shared_demand(*demand),
        rules=read_rules(pod),
        volumes=read_volumes(pod),
        priority=spec.priority or 0,
        created_at=created_at,
        grace_seconds=spec.termination_grace_period_seconds,
        gang=gang,
        replica_of=controller.uid if controller and controller.kind in _REPLICATED else "",
        endless=controller is not None and spec.restart_policy == "Always",
    )


def quota_scope(pod: Pod) -> QuotaScope:
    spec = pod.spec
    terminating = spec.active_deadline_seconds is not None
    return _shared_scope(pod.metadata.namespace, spec.priority_class_name, terminating)


# Pods are many and mostly alike, so equal values are kept once.
_shared_scope = lru_cache(maxsize=4096)(QuotaScope)


@lru_cache(maxsize=1024)
def _shared_labels(*items: tuple[str, str]) -> dict[str, str]:
    return dict(items)


@lru_cache(maxsize=1024)
def _shared_demand(*items: tuple[str, int]) -> dict[str, int]:
    return dict(items) | {"pods": 1}
