"""Admission: HAMi's defaults, the token of a share, and the choice of scheduler."""

from collections.abc import Iterable

from msgspec.structs import replace

from gpubus.kube.objects import Container, EnvVar, Pod, Resources
from gpubus.model.devices import ALL_CORES
from gpubus.pods.demand import Role, roles
from gpubus.pods.hami import is_assignment_annotation
from gpubus.pods.requests import Ask, Request, read_container
from gpubus.pods.resource_names import PRIORITY_RESOURCE, RefusedError, ResourceNames
from gpubus_allocator.admission.refusals import (
    OPT_OUT_LABEL,
    check_pod,
    check_quota,
    read_supported,
)
from gpubus_allocator.admission.routing import DEFAULT, DIRECT, EXTENDED, HAMI, beyond_direct
from gpubus_allocator.ledger import gangs
from gpubus_allocator.ledger.ledger import Ledger


def admit(pod: Pod, ledger: Ledger, spec_fields: Iterable[str] = ()) -> Pod:
    """The pod as it is to be stored. Raises `RefusedError`."""
    spec, names, quotas = pod.spec, ledger.names, ledger.quotas
    if not spec.containers:
        raise RefusedError("no_containers", "spec.containers is empty; give at least one")
    opted_out = pod.metadata.labels.get(OPT_OUT_LABEL) == "ignore"
    if opted_out or spec.scheduler_name not in ("", DEFAULT, HAMI, DIRECT, EXTENDED):
        return pod
    request = read_supported(pod, names)
    if request.asks:
        check_pod(pod, request)
        check_quota(pod, request, names, quotas)
    containers = tuple(
        _admit_container(container, role, names, request) for container, role in roles(pod)
    )
    scheduler = DEFAULT if spec.scheduler_name == HAMI else spec.scheduler_name
    if request.asks or scheduler == DIRECT or gangs.LABEL in pod.metadata.labels:
        extended = scheduler == EXTENDED or beyond_direct(pod, ledger.volumes, spec_fields)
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


def _is_share(ask: Ask, request: Request) -> bool:
    """A pod that accepts a MIG instance in place of a card may take less than a card too."""
    return ask.memory_percent < 100 or ask.cores < ALL_CORES or "mig" in request.preferences.modes


def _admit_container(
    container: Container, role: Role, names: ResourceNames, request: Request
) -> Container:
    asks, written = read_container(container, role, names)
    ours = {name: str(amount) for name, amount in written.items()}
    for ask in asks:
        if ask.resource == names.gpu and _is_share(ask, request):
            ours[names.share] = ours.pop(names.gpu)
            if ask.cores:
                ours[names.cores] = str(ask.cores)

    def side(given: dict[str, str]) -> dict[str, str]:
        return {name: text for name, text in given.items() if not names.is_ours(name)} | ours

    variables = {"NVIDIA_VISIBLE_DEVICES": "void"} if request.asks else {}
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
