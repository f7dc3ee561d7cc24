"""The parts of Kubernetes objects that gpubus reads. Unlisted fields are skipped unparsed."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace


class Part(Struct, frozen=True, kw_only=True, rename="camel", omit_defaults=True, gc=False):
    pass


class OwnerReference(Part, frozen=True):
    kind: str = ""
    uid: str = ""
    controller: bool = False


class Metadata(Part, frozen=True):
    name: str = ""
    generate_name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    generation: int = 0
    creation_timestamp: str | None = None  # RFC 3339 in UTC, so it sorts as text
    deletion_timestamp: str | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: tuple[OwnerReference, ...] = ()

    @property
    def controller(self) -> OwnerReference | None:
        """The object that would replace this one. A Node only mirrors kubelet's static pods."""
        for owner in self.owner_references:
            if owner.controller and owner.kind != "Node":
                return owner
        return None


class Object(Part, frozen=True):
    metadata: Metadata = Metadata()

    @property
    def key(self) -> str:
        """namespace/name, or the name of an object that has no namespace."""
        own = self.metadata
        return f"{own.namespace}/{own.name}" if own.namespace else own.name


class Requirement(Part, frozen=True):
    key: str
    operator: str
    values: tuple[str, ...] = ()


class NodeSelectorTerm(Part, frozen=True):
    match_expressions: tuple[Requirement, ...] = ()
    match_fields: tuple[Requirement, ...] = ()


class NodeSelector(Part, frozen=True):
    node_selector_terms: tuple[NodeSelectorTerm, ...] = ()


class LabelSelector(Part, frozen=True):
    match_labels: dict[str, str] = {}
    match_expressions: tuple[Requirement, ...] = ()


class PodAffinityTerm(Part, frozen=True):
    topology_key: str = ""
    label_selector: LabelSelector | None = None
    namespaces: tuple[str, ...] = ()
    namespace_selector: LabelSelector | None = None
    match_label_keys: tuple[str, ...] = ()
    mismatch_label_keys: tuple[str, ...] = ()


class PreferredPodTerm(Part, frozen=True):
    weight: int = 0
    pod_affinity_term: PodAffinityTerm = PodAffinityTerm()


class PreferredNodeTerm(Part, frozen=True):
    weight: int = 0
    preference: NodeSelectorTerm = NodeSelectorTerm()


class SpreadConstraint(Part, frozen=True):
    max_skew: int = 1
    topology_key: str = ""
    when_unsatisfiable: str = "DoNotSchedule"
    label_selector: LabelSelector | None = None
    match_label_keys: tuple[str, ...] = ()
    min_domains: int | None = None
    node_affinity_policy: str | None = None
    node_taints_policy: str | None = None


_AFFINITY_NAMES = {
    "required": "requiredDuringSchedulingIgnoredDuringExecution",
    "preferred": "preferredDuringSchedulingIgnoredDuringExecution",
}


class NodeAffinity(Part, frozen=True, rename=_AFFINITY_NAMES):
    required: NodeSelector | None = None
    preferred: tuple[PreferredNodeTerm, ...] = ()


class PodAffinity(Part, frozen=True, rename=_AFFINITY_NAMES):
    required: tuple[PodAffinityTerm, ...] = ()
    preferred: tuple[PreferredPodTerm, ...] = ()


class Affinity(Part, frozen=True):
    node_affinity: NodeAffinity = NodeAffinity()
    pod_affinity: PodAffinity = PodAffinity()
    pod_anti_affinity: PodAffinity = PodAffinity()


class Toleration(Part, frozen=True):
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""


class Resources(Part, frozen=True):
    limits: dict[str, str] = {}
    requests: dict[str, str] = {}


class EnvVar(Part, frozen=True):
    name: str
    value: str = ""


class Port(Part, frozen=True):
    host_port: int = 0
    container_port: int = 0
    protocol: str = ""
    host_ip: str = field(default="", name="hostIP")


class SecurityContext(Part, frozen=True):
    privileged: bool = False


class Container(Part, frozen=True):
    name: str
    resources: Resources = Resources()
    restart_policy: str = ""
    env: tuple[EnvVar, ...] = ()
    ports: tuple[Port, ...] = ()
    security_context: SecurityContext = SecurityContext()


class PriorityClass(Object, frozen=True):
    value: int = 0
    global_default: bool = False
    preemption_policy: str = ""


class SchedulingGroup(Part, frozen=True):
    pod_group_name: str = ""


class PodSpec(Part, frozen=True):
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    node_name: str = ""
    scheduler_name: str = "default-scheduler"
    node_selector: dict[str, str] = {}
    affinity: Affinity = Affinity()
    tolerations: tuple[Toleration, ...] = ()
    priority: int | None = None
    priority_class_name: str = ""
    preemption_policy: str = ""
    scheduling_gates: tuple[Any, ...] = ()
    overhead: dict[str, str] = {}
    resources: Resources = Resources()
    volumes: tuple[dict[str, Any], ...] = ()
    topology_spread_constraints: tuple[SpreadConstraint, ...] = ()
    resource_claims: tuple[Any, ...] = ()
    host_network: bool = False
    active_deadline_seconds: int | None = None
    restart_policy: str = "Always"
    termination_grace_period_seconds: int = 30
    scheduling_group: SchedulingGroup | None = None

    def with_priority(self, classes: Mapping[str, PriorityClass]) -> "PodSpec":
        """As the API server fills it in from the pod's class. An unknown class leaves it open."""
        if self.priority_class_name:
            found = classes.get(self.priority_class_name)
        else:
            found = next((one for one in classes.values() if one.global_default), None)
        if found is None or self.priority is not None:
            return self
        policy = self.preemption_policy or found.preemption_policy
        return replace(self, priority=found.value, preemption_policy=policy)


class Condition(Part, frozen=True):
    type: str
    status: str = ""
    reason: str = ""
    message: str = ""


class Waiting(Part, frozen=True):
    reason: str = ""
    message: str = ""


class ContainerState(Part, frozen=True):
    waiting: Waiting | None = None
    running: Part | None = None
    terminated: Part | None = None


class ContainerStatus(Part, frozen=True):
    name: str
    state: ContainerState = ContainerState()
    restart_count: int = 0
    container_id: str = field(default="", name="containerID")  # such as containerd://ID
    allocated_resources: dict[str, str] = {}
    resources: Resources | None = None


class PodStatus(Part, frozen=True):
    phase: str = "Pending"
    reason: str = ""
    nominated_node_name: str = ""
    conditions: tuple[Condition, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()


class Pod(Object, frozen=True):
    """A pod, as the API server stores it or as a manifest describes it."""

    spec: PodSpec = PodSpec()
    status: PodStatus = PodStatus()

    @property
    def path(self) -> str:
        return f"/api/v1/namespaces/{self.metadata.namespace}/pods/{self.metadata.name}"

    @property
    def finished(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def all_containers(self) -> tuple[Container, ...]:
        """In the order in which they start."""
        return self.spec.init_containers + self.spec.containers

    @property
    def all_statuses(self) -> tuple[ContainerStatus, ...]:
        return self.status.init_container_statuses + self.status.container_statuses


class NodeTaint(Part, frozen=True):
    key: str
    effect: str
    value: str = ""


class NodeSpec(Part, frozen=True):
    unschedulable: bool = False
    taints: tuple[NodeTaint, ...] = ()


class NodeStatus(Part, frozen=True):
    allocatable: dict[str, str] = {}
    conditions: tuple[Condition, ...] = ()


class Node(Object, frozen=True):
    spec: NodeSpec = NodeSpec()
    status: NodeStatus = NodeStatus()


class ScopeRequirement(Part, frozen=True):
    scope_name: str
    operator: str = "Exists"
    values: tuple[str, ...] = ()


class ScopeSelector(Part, frozen=True):
    match_expressions: tuple[ScopeRequirement, ...] = ()


class QuotaSpec(Part, frozen=True):
    hard: dict[str, str] = {}
    scopes: tuple[str, ...] = ()
    scope_selector: ScopeSelector = ScopeSelector()


class ResourceQuota(Object, frozen=True):
    spec: QuotaSpec = QuotaSpec()


class BudgetSpec(Part, frozen=True):
    selector: LabelSelector | None = None


class BudgetStatus(Part, frozen=True):
    observed_generation: int = 0
    disruptions_allowed: int = 0


class PodDisruptionBudget(Object, frozen=True):
    spec: BudgetSpec = BudgetSpec()
    status: BudgetStatus = BudgetStatus()


def find_condition(conditions: tuple[Condition, ...], kind: str) -> Condition | None:
    return next((condition for condition in conditions if condition.type == kind), None)
