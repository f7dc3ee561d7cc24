"""Pods as placement sees them: one that wants a place, and one that has one."""

from functools import lru_cache

from msgspec import Struct

from gpubus.kube.objects import NodeSelector, Pod, PodAffinityTerm, Toleration
from gpubus.pods.assignment import CardUse, ContainerDevices, card_uses
from gpubus.pods.demand import pod_demand
from gpubus.pods.requests import Request
from gpubus.pods.resource_names import ResourceNames
from gpubus_allocator.ledger.quota_charge import NO_CHARGE, Amounts, booked_charge

# Lower goes first: higher priority, then age, then order of arrival.
Rank = tuple[int, str, int]


class QuotaScope(Struct, frozen=True, gc=False):
    """What decides which ResourceQuotas count a pod."""

    namespace: str
    priority_class: str
    terminating: bool


class Candidate(Struct, kw_only=True, gc=False):
    uid: str
    rank: Rank
    scope: QuotaScope
    labels: dict[str, str]
    request: Request
    demand: dict[str, int]
    node_selector: dict[str, str]
    node_affinity: NodeSelector | None
    tolerations: tuple[Toleration, ...]
    bound_to: str
    nominated_to: str
    offered: int | None = None  # the nodes that passed kube-scheduler's own rules

    @property
    def priority(self) -> int:
        return -self.rank[0]


class Booking(Struct, frozen=True, kw_only=True, gc=False):
    pod: str  # namespace/name
    node: str
    scope: QuotaScope
    demand: dict[str, int]
    claims: dict[str, CardUse]
    quota_charge: Amounts = NO_CHARGE
    anti_affinity: tuple[PodAffinityTerm, ...] = ()
    unreadable: str | None = None  # why we cannot tell which devices it holds


_shared_scope = lru_cache(maxsize=4096)(QuotaScope)


def make_candidate(pod: Pod, request: Request, arrival: int = 0) -> Candidate:
    return Candidate(
        uid=pod.metadata.uid,
        rank=(-(pod.spec.priority or 0), pod.metadata.creation_timestamp or "", arrival),
        scope=_scope(pod),
        labels=pod.metadata.labels,
        request=request,
        demand=_node_demand(pod),
        node_selector=pod.spec.node_selector,
        node_affinity=pod.spec.affinity.node_affinity.required,
        tolerations=pod.spec.tolerations,
        bound_to=pod.spec.node_name,
        nominated_to=pod.status.nominated_node_name,
    )


def make_booking(
    pod: Pod,
    node: str,
    assignment: ContainerDevices,
    names: ResourceNames,
    unreadable: str | None = None,
) -> Booking:
    return Booking(
        pod=pod.key,
        node=node,
        scope=_scope(pod),
        demand=_node_demand(pod),
        claims=card_uses(pod, assignment) if assignment else {},
        quota_charge=booked_charge(names, pod, assignment) if assignment else NO_CHARGE,
        anti_affinity=pod.spec.affinity.pod_anti_affinity.required,
        unreadable=unreadable,
    )


def _scope(pod: Pod) -> QuotaScope:
    spec = pod.spec
    terminating = spec.active_deadline_seconds is not None
    return _shared_scope(pod.metadata.namespace, spec.priority_class_name, terminating)


def _node_demand(pod: Pod) -> dict[str, int]:
    return {name: amount for name, amount in pod_demand(pod).items() if amount} | {"pods": 1}
