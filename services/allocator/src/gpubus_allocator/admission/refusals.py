"""Pods that could never run as they are written, each refused with the remedy."""

from itertools import islice

from gpubus.base.errors import suggest
from gpubus.kube.objects import Pod
from gpubus.model.devices import ALL_CORES
from gpubus.pods import preferences
from gpubus.pods.hami import is_assignment_annotation
from gpubus.pods.requests import Request, read_request
from gpubus.pods.resource_names import RefusedError, ResourceNames
from gpubus_allocator.admission.limits import check_size
from gpubus_allocator.ledger import gangs
from gpubus_allocator.ledger.entries import quota_scope
from gpubus_allocator.ledger.quota_charge import asked_charge, card_charge
from gpubus_allocator.ledger.quotas import Quotas

OPT_OUT_LABEL = "hami.io/webhook"

_ANNOTATION_PREFIXES = ("hami.io/", "nvidia.com/", "huawei.com/", "gpubus.dev/")
_KEYS = preferences.KEYS | {gangs.SIZE, gangs.REQUIRE_TOPOLOGY, gangs.PREFER_TOPOLOGY}
_KEYS_COMPARED = 32  # with those that we know, which is slow
_UNSUPPORTED = {
    "huawei.com/vnpu-mode": "Ascend chips are sliced only by template",
    "nvidia.com/mig-profile-preference": "the smallest MIG instance that fits is used",
    "hami.io/numa-alignment": f"use {preferences.NUMA_BIND}",
}


def read_supported(pod: Pod, names: ResourceNames) -> Request:
    """The pod's request, once sure that nothing in it would be silently ignored."""
    check_size(pod)
    gangs.read_gang(pod)
    resources = {
        resource: container.name
        for container in pod.all_containers
        for resource in container.resources.requests | container.resources.limits
        if "/" in resource and not names.is_ours(resource)
    }
    for resource, container_name in islice(resources.items(), _KEYS_COMPARED):
        if meant := names.meant(resource):
            raise RefusedError(
                "unknown_resource",
                f"container {container_name}: no resource is named {resource}; "
                f"did you mean {meant}?",
            )
    _check_misplaced(pod, names)
    request = read_request(pod, names)
    if request.asks:
        annotations = pod.metadata.annotations.items()
        vendors = (item for item in annotations if item[0].startswith(_ANNOTATION_PREFIXES))
        for key, value in islice(vendors, _KEYS_COMPARED):
            _check_annotation(key, value, names)
    return request


def _check_misplaced(pod: Pod, names: ResourceNames) -> None:
    """Ignored, such a size would give the pod a whole card, or none."""
    if key := min(names.sizes.intersection(pod.metadata.annotations), default=None):
        raise RefusedError(
            "bad_annotation",
            f"{key} is a resource, not an annotation; "
            f"put `{key}: {pod.metadata.annotations[key]}` in the container's resources.limits",
        )


def _check_annotation(key: str, value: str, names: ResourceNames) -> None:
    if key in _UNSUPPORTED:
        raise RefusedError(
            "unsupported", f"annotation {key} ({value}) is not supported: {_UNSUPPORTED[key]}"
        )
    hami = key.startswith("hami.io/")
    if key in _KEYS or key.startswith("huawei.com/"):
        return
    pins = [
        f"{prefix}{chip.model}-uuid"
        for prefix in preferences.ASCEND_PINS
        for chip in names.chips.values()
    ]
    if key in pins or key == OPT_OUT_LABEL or is_assignment_annotation(key):
        return
    # NVIDIA's other tools use nvidia.com too, so only a near miss there is ours to refuse.
    hint = suggest(key, [*_KEYS, *pins], likeness=0.88)
    if key == gangs.LABEL:
        hint = "; give it as a label"
    if hami or hint:
        raise RefusedError("unsupported", f"annotation {key} ({value}) is not supported{hint}")


def check_pod(pod: Pod, request: Request) -> None:
    sharing = {
        ask.container
        for ask in request.asks
        if ask.memory_percent < 100 or 0 < ask.cores < ALL_CORES
    }
    asking, names = {ask.container for ask in request.asks}, set()
    for container in pod.all_containers:
        if container.name in names:
            raise RefusedError("bad_request", f"two containers are named {container.name}")
        names.add(container.name)
        if container.security_context.privileged and container.name in asking:
            raise RefusedError(
                "privileged",
                f"container {container.name}: securityContext.privileged is true, which exposes "
                "every device; use false in a container that asks for devices",
            )
        for variable in container.env if container.name in sharing else ():
            if variable.name == "CUDA_DISABLE_CONTROL" and variable.value.lower() in (
                "true",
                "t",
                "1",
            ):
                raise RefusedError(
                    "unsupported",
                    f"container {container.name}: CUDA_DISABLE_CONTROL is {variable.value}, which "
                    "would lift the limits on a shared card; remove it, or ask for a whole card",
                )


def check_quota(pod: Pod, request: Request, names: ResourceNames, quotas: Quotas) -> None:
    """Only what holds on any card counts here: placement checks the rest."""
    if not quotas.limited(pod.metadata.namespace):
        return
    limits = list(quotas.limits(quota_scope(pod)))
    measures = tuple(limit.measure for limit in limits)
    asked = asked_charge(
        (ask, card_charge(names, measures, ask, None, ask.memory_mib, ask.cores))
        for ask in request.asks
    )
    for limit, amount in zip(limits, asked, strict=True):
        if amount > limit.left:
            raise RefusedError(
                "quota_exceeded",
                f"the pod asks for {amount} {limit.key}; quota {limit}, "
                f"so at most {limit.left} would be accepted",
            )
