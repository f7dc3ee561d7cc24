"""What each service asks of the API server. A test holds the chart's roles to this table."""

from typing import NamedTuple

from gpubus_allocator.cluster_service import LEASE


class Right(NamedTuple):
    verb: str
    resource: str  # may end in /subresource
    group: str = ""
    name: str = ""
    own_namespace: bool = False

    def __str__(self) -> str:
        return f"{self.verb} {self.resource}"


def _each(verbs: str, resources: str, group: str = "") -> tuple[Right, ...]:
    return tuple(Right(verb, one, group) for one in resources.split() for verb in verbs.split())


_LEASES, _DRA = "coordination.k8s.io", "resource.k8s.io"

# By the name of the service account.
RIGHTS = {
    "gpubus-allocator": (
        *_each("list watch", "pods nodes namespaces resourcequotas"),
        *_each("list watch", "persistentvolumeclaims persistentvolumes"),
        *_each("list watch", "storageclasses csinodes volumeattachments", "storage.k8s.io"),
        *_each("list watch", "poddisruptionbudgets", "policy"),
        *_each("list watch", "priorityclasses podgroups", "scheduling.k8s.io"),
        *_each("list watch", "podgroups", "scheduling.x-k8s.io"),
        *_each("list watch", "podgroups", "scheduling.volcano.sh"),
        *_each("list watch", "leaderworkersets", "leaderworkerset.x-k8s.io"),
        *_each("patch", "pods pods/status nodes/status"),
        *_each("create", "pods/binding pods/eviction events"),
        *(Right(verb, "podtemplates", own_namespace=True) for verb in ("list", "watch")),
        *(Right(verb, "pods", own_namespace=True) for verb in ("create", "delete")),
        Right("create", "leases", _LEASES, own_namespace=True),
        Right("get", "leases", _LEASES, LEASE, own_namespace=True),
        Right("update", "leases", _LEASES, LEASE, own_namespace=True),
    ),
    "gpubus-agent": _each("list watch", "pods nodes"),
}
DRA_RIGHTS = {
    "gpubus-agent": (
        Right("get", "nodes"),
        Right("get", "resourceclaims", _DRA),
        *_each("list create update delete", "resourceslices", _DRA),
    )
}
