"""Which scheduler a pod needs. Direct placement takes only what it knows to be simple."""

from collections.abc import Iterable, Mapping

from gpubus.kube.objects import Pod

DIRECT = "gpubus"
EXTENDED = "gpubus-extended"
DEFAULT = "default-scheduler"
HAMI = "hami-scheduler"

# Every PodSpec field up to Kubernetes 1.34. One that a later release adds may bear on scheduling.
_KNOWN_FIELDS = frozenset(
    """activeDeadlineSeconds affinity automountServiceAccountToken containers dnsConfig dnsPolicy
    enableServiceLinks ephemeralContainers hostAliases hostIPC hostNetwork hostPID hostUsers
    hostname hostnameOverride imagePullSecrets initContainers nodeName nodeSelector os overhead
    preemptionPolicy priority priorityClassName readinessGates resourceClaims resources
    restartPolicy runtimeClassName schedulerName schedulingGates securityContext serviceAccount
    serviceAccountName setHostnameAsFQDN shareProcessNamespace subdomain
    terminationGracePeriodSeconds tolerations topologySpreadConstraints volumes""".split()  # noqa: SIM905
)
_LOCAL_VOLUMES = frozenset(
    "name configMap downwardAPI emptyDir hostPath image nfs projected secret".split()  # noqa: SIM905
)


def has_preferences(pod: Pod) -> bool:
    """Whether the pod has asked kube-scheduler to rank nodes, beyond ruling some out."""
    affinity = pod.spec.affinity
    return bool(
        affinity.node_affinity.preferred
        or affinity.pod_affinity.preferred
        or affinity.pod_anti_affinity.preferred
        or any(
            rule.get("whenUnsatisfiable") == "ScheduleAnyway"
            for rule in pod.spec.topology_spread_constraints
        )
    )


def beyond_direct(pod: Pod, spec_fields: Iterable[str] = ()) -> str | None:
    """What the pod uses that only kube-scheduler handles, if anything."""
    spec = pod.spec
    # The API server resolves a class to a priority; a manifest in a file has only the name.
    raised = spec.priority > 0 if spec.priority is not None else bool(spec.priority_class_name)
    features = {
        "a scheduling preference": has_preferences(pod),
        "a priority that may preempt": raised and spec.preemption_policy != "Never",
        **{f"the field {name}": True for name in spec_fields if name not in _KNOWN_FIELDS},
    }
    return unchecked_rule(pod) or _first(features)


def unchecked_rule(pod: Pod) -> str | None:
    """A rule of the pod's that direct placement could break."""
    spec, affinity = pod.spec, pod.spec.affinity
    ports = [port for container in pod.all_containers for port in container.ports]
    return _first({
        "a volume that must be claimed or attached": any(
            volume.keys() - _LOCAL_VOLUMES for volume in spec.volumes
        ),
        "pod affinity": affinity.pod_affinity.required or affinity.pod_anti_affinity.required,
        "topology spread": spec.topology_spread_constraints,
        "a host port": any(port.host_port or spec.host_network for port in ports),
        "a resource claim": spec.resource_claims,
        "a toleration that compares numbers": any(
            toleration.operator not in ("", "Equal", "Exists") for toleration in spec.tolerations
        ),
    })  # fmt: skip


def _first(features: Mapping[str, object]) -> str | None:
    return next((feature for feature, used in features.items() if used), None)
