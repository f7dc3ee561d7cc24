"""ResourceClaims: what the scheduler allocated, and what has been prepared of it."""

from msgspec import Struct

from gpubus.kube.objects import Object, Part, Pod
from gpubus_node_agent.delivery.files import StateFile
from gpubus_node_agent.delivery.settings import DeliverySettings

DRIVER = "gpu.gpubus.dev"
WHOLE_CLAIM = "*"  # not a valid request name


class Result(Part, frozen=True):
    request: str
    driver: str
    pool: str
    device: str


class _Devices(Part, frozen=True):
    results: tuple[Result, ...] = ()


class _Allocation(Part, frozen=True):
    devices: _Devices = _Devices()


class _Consumer(Part, frozen=True):
    uid: str


class _Status(Part, frozen=True):
    allocation: _Allocation = _Allocation()
    reserved_for: tuple[_Consumer, ...] = ()


class ResourceClaim(Object, frozen=True):
    status: _Status = _Status()


class PreparedClaim(Struct, frozen=True):
    devices: dict[str, tuple[str, ...]]  # names in the ResourceSlice, by request
    namespace: str
    name: str
    first_pods: tuple[str, ...]  # Kubelet does not tell us of those that join later.

    def serves(self, pod: Pod) -> bool:
        named = (claim.get("resourceClaimName") for claim in pod.spec.resource_claims)
        joined = pod.metadata.namespace == self.namespace and self.name in named
        return joined or pod.metadata.uid in self.first_pods


def prepared_claims(settings: DeliverySettings) -> StateFile[PreparedClaim]:
    return StateFile(settings.work_dir / "claims", PreparedClaim)


def our_part(claim: ResourceClaim, node: str) -> PreparedClaim:
    devices: dict[str, tuple[str, ...]] = {}
    for result in claim.status.allocation.devices.results:
        if (result.driver, result.pool) == (DRIVER, node):
            request = result.request.partition("/")[0]  # Containers cannot name a subrequest.
            devices[request] = (*devices.get(request, ()), result.device)
    if len(devices) > 1:
        # Each request sets GPUBUS_DEVICES, and the last one wins. Kubelet passes this last entry
        # only to containers that name no request, so that they see the whole list.
        devices[WHOLE_CLAIM] = tuple(name for names in devices.values() for name in names)
    pods = tuple(pod.uid for pod in claim.status.reserved_for)
    return PreparedClaim(devices, claim.metadata.namespace, claim.metadata.name, pods)


def cdi_name(claim_uid: str, request: str) -> str:
    return f"claim-{claim_uid}" if request == WHOLE_CLAIM else f"claim-{claim_uid}-{request}"
