"""Which scheduler a pod needs. Direct placement takes only the rules that it knows."""

from collections.abc import Iterable

from gpubus.kube.objects import Pod
from gpubus_allocator.ledger.volumes import Volumes, read_volumes

DIRECT = "gpubus"
EXTENDED = "gpubus-extended"
DEFAULT = "default-scheduler"
HAMI = "hami-scheduler"

# Every PodSpec field up to Kubernetes 1.34, and a gang's. A later one may bear on scheduling.
_KNOWN_FIELDS = frozenset(
    """activeDeadlineSeconds affinity automountServiceAccountToken containers dnsConfig dnsPolicy
    enableServiceLinks ephemeralContainers hostAliases hostIPC hostNetwork hostPID hostUsers
    hostname hostnameOverride imagePullSecrets initContainers nodeName nodeSelector os overhead
    preemptionPolicy priority priorityClassName readinessGates resourceClaims resources
    restartPolicy runtimeClassName schedulerName schedulingGates schedulingGroup securityContext
    serviceAccount serviceAccountName setHostnameAsFQDN shareProcessNamespace subdomain
    terminationGracePeriodSeconds tolerations topologySpreadConstraints volumes""".split()  # noqa: SIM905
)
_KNOWN_VOLUMES = frozenset(
    """name configMap csi downwardAPI emptyDir hostPath image nfs persistentVolumeClaim projected
    secret""".split()  # noqa: SIM905
)


def beyond_direct(pod: Pod, volumes: Volumes, spec_fields: Iterable[str] = ()) -> str | None:
    """What the pod uses that only kube-scheduler handles, if anything."""
    if feature := unchecked_rule(pod):
        return feature
    if not all(map(volumes.bound_volume, read_volumes(pod).claims)):
        return "a claim that is not bound"
    return next((f"the field {name}" for name in spec_fields if name not in _KNOWN_FIELDS), None)


def unchecked_rule(pod: Pod) -> str | None:
    """A rule of the pod's that direct placement could break, whatever the cluster has."""
    spec = pod.spec
    if any(volume.keys() - _KNOWN_VOLUMES for volume in spec.volumes):
        return "a volume that must be made or attached for it"
    if spec.resource_claims:
        return "a resource claim"
    if any(toleration.operator not in ("", "Equal", "Exists") for toleration in spec.tolerations):
        return "a toleration that compares numbers"
    return None
