"""Admission: HAMi's defaults and refusals, and the choice of scheduler. No I/O."""

from collections.abc import Iterable

from msgspec.structs import replace

from gpubus.base.errors import suggest
from gpubus.kube.objects import Container, EnvVar, Pod, Resources
from gpubus.model.devices import ALL_CORES
from gpubus.pods import preferences
from gpubus.pods.demand import Role, roles
from gpubus.pods.hami import is_assignment_annotation
from gpubus.pods.requests import Request, read_container, read_request
from gpubus.pods.resource_names import PRIORITY_RESOURCE, RefusedError, ResourceNames
from gpubus_allocator.admission.routing import DEFAULT, DIRECT, EXTENDED, HAMI, beyond_direct
from gpubus_allocator.ledger.entries import make_candidate
from gpubus_allocator.ledger.quota_charge import asked_charge
from gpubus_allocator.ledger.quotas import Quotas

OPT_OUT_LABEL = "hami.io/webhook"

_GANG_LABEL = "scheduling.x-k8s.io/pod-group"
_UNSUPPORTED = {
    "huawei.com/vnpu-mode": "Ascend chips are sliced only by template",
    "nvidia.com/mig-profile-preference": "the smallest existing MIG instance that fits is used",
    "hami.io/numa-alignment": f"use {preferences.NUMA_BIND}",
}


def read_supported(pod: Pod, names: ResourceNames) -> Request:
    """The pod's request, once sure that nothing in it would be silently ignored."""
    for container in pod.all_containers:
        for resource in container.resources.requests | container.resources.limits:
            if meant := names.meant(resource):
                raise RefusedError(
                    "unknown_resource",
                    f"container {container.name}: no resource is named {resource}; "
                    f"did you mean {meant}?",
                )
    request = read_request(pod, names)
    if request.asks:
        for key, value in pod.metadata.annotations.items():
            _check_annotation(key, value, names)
    return request


def admit(pod: Pod, names: ResourceNames, quotas: Quotas, spec_fields: Iterable[str] = ()) -> Pod:
    """The pod as it is to be stored. Raises `RefusedError`."""
    spec = pod.spec
    if not spec.containers:
        raise RefusedError("no_containers", "spec.containers is empty; give at least one")
    opted_out = pod.metadata.labels.get(OPT_OUT_LABEL) == "ignore"
    if opted_out or spec.scheduler_name not in ("", DEFAULT, HAMI, DIRECT, EXTENDED):
        return pod
    request = read_supported(pod, names)
    if request.asks:
        _check_pod(pod, request)
        _check_quota(pod, request, names, quotas)
    containers = tuple(
        _admit_container(container, role, names, hide_cards=bool(request.asks))
        for container, role in roles(pod)
    )
    scheduler = DEFAULT if spec.scheduler_name == HAMI else spec.scheduler_name
    if request.asks or scheduler == DIRECT:
        extended = scheduler == EXTENDED or beyond_direct(pod, spec_fields)
        scheduler = EXTENDED if extended else DIRECT
    # A manifest copied from a running pod carries that pod's assignment.
    annotations = {
        key: value
        for key, value in pod.metadata.annotations.items()
        if not is_assignment_annotation(key)
    }
    inits = len(spec.init_containers)
    return replace(
        pod,
        metadata=replace(pod.metadata, annotations=annotations),
        spec=replace(
            spec,
            scheduler_name=scheduler,
            init_containers=containers[:inits],
            containers=containers[inits:],
        ),
    )


def _admit_container(
    container: Container, role: Role, names: ResourceNames, *, hide_cards: bool
) -> Container:
    _, written = read_container(container, role, names)
    ours = {name: str(amount) for name, amount in written.items()}

    def side(given: dict[str, str]) -> dict[str, str]:
        return {name: text for name, text in given.items() if not names.is_ours(name)} | ours

    variables = {"NVIDIA_VISIBLE_DEVICES": "void"} if hide_cards else {}
    if PRIORITY_RESOURCE in ours:
        variables["CUDA_TASK_PRIORITY"] = ours[PRIORITY_RESOURCE]
    present = {variable.name for variable in container.env}
    env = [
        EnvVar(old.name, variables[old.name]) if old.name in variables else old
        for old in container.env
    ]
    env += [EnvVar(name, value) for name, value in variables.items() if name not in present]
    resources = container.resources
    return replace(
        container,
        resources=Resources(limits=side(resources.limits), requests=side(resources.requests)),
        env=tuple(env),
    )


def _check_annotation(key: str, value: str, names: ResourceNames) -> None:
    if key in _UNSUPPORTED:
        raise RefusedError(
            "unsupported", f"annotation {key} ({value}) is not supported: {_UNSUPPORTED[key]}"
        )
    hami = key.startswith("hami.io/")
    if key in preferences.KEYS or not (hami or key.startswith("nvidia.com/")):
        return
    pins = [
        f"{prefix}{chip.model}-uuid"
        for prefix in preferences.ASCEND_PINS
        for chip in names.chips.values()
    ]
    if key in pins or key == OPT_OUT_LABEL or is_assignment_annotation(key):
        return
    # NVIDIA's other tools use nvidia.com too, so only a near miss there is ours to refuse.
    hint = suggest(key, [*preferences.KEYS, *pins], likeness=0.88)
    if hami or hint:
        raise RefusedError("unsupported", f"annotation {key} ({value}) is not supported{hint}")


def _check_pod(pod: Pod, request: Request) -> None:
    if gang := pod.metadata.labels.get(_GANG_LABEL):
        raise RefusedError(
            "unsupported",
            f"label {_GANG_LABEL} is {gang}, but gangs are not supported; remove the label",
        )
    sharing = {
        ask.container
        for ask in request.asks
        if ask.memory_percent < 100 or 0 < ask.cores < ALL_CORES
    }
    names = set()
    for container in pod.all_containers:
        if container.name in names:
            raise RefusedError("bad_request", f"two containers are named {container.name}")
        names.add(container.name)
        if container.security_context.privileged:
            raise RefusedError(
                "privileged",
                f"container {container.name}: securityContext.privileged is true, which exposes "
                "every device; use false in a pod that asks for devices",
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


def _check_quota(pod: Pod, request: Request, names: ResourceNames, quotas: Quotas) -> None:
    """Percentages count for nothing here: placement checks them once the card is known."""
    if not quotas.limited(pod.metadata.namespace):
        return
    asked = asked_charge(names, ((ask, ask.memory_mib, ask.cores) for ask in request.asks))
    for limit in quotas.limits(make_candidate(pod, request).scope):
        if (amount := getattr(asked, limit.part)) > limit.left:
            raise RefusedError(
                "quota_exceeded",
                f"the pod asks for {amount} {limit.key}; quota {limit.quota} allows {limit.hard} "
                f"and {limit.used} are in use, so at most {limit.left} would be accepted",
            )
