"""A pod's demand: the most that its containers use at any one time."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Literal, TypeVar

from gpubus.base.quantities import resource_amount
from gpubus.kube.objects import Container, ContainerStatus, Pod, Resources, find_condition

Role = Literal["init", "sidecar", "app"]

K = TypeVar("K")


def roles(pod: Pod) -> Iterator[tuple[Container, Role]]:
    """The pod's containers in the order in which they start."""
    for container in pod.spec.init_containers:
        yield container, "sidecar" if container.restart_policy == "Always" else "init"
    for container in pod.spec.containers:
        yield container, "app"


def peak(uses: Iterable[tuple[Role, Mapping[K, int]]]) -> dict[K, int]:
    """The larger of all apps and sidecars, and each init container with the sidecars before it.

    `uses` has one entry for each container, in starting order.
    """
    running: dict[K, int] = {}
    most: dict[K, int] = {}
    for role, use in uses:
        if not most and role != "init":  # nothing to add up yet, which is all that most pods need
            running, most = dict(use), dict(use)
            continue
        for key, amount in use.items():
            total = running.get(key, 0) + amount
            if role != "init":
                running[key] = total
            if total >= most.get(key, 0):
                most[key] = total
    return most


def pod_demand(pod: Pod) -> dict[str, int]:
    """By resource name, as kube-scheduler counts it: CPU in millicores, memory in bytes."""
    statuses = {status.name: status for status in pod.all_statuses if status.resources}
    demand = peak(
        (role, _while_resizing(pod, container, statuses[container.name]))
        if container.name in statuses
        else (role, _requests(container.resources))
        for container, role in roles(pod)
    )
    shared = pod.spec.resources
    if shared.limits or shared.requests:
        # The API server defaults a pod's request to its containers' sum, or else to its limit.
        demand = _amounts(shared.limits) | demand | _amounts(shared.requests)
    for name, text in pod.spec.overhead.items():
        demand[name] = demand.get(name, 0) + resource_amount(name, text)
    return demand


def _amounts(quantities: Mapping[str, str]) -> dict[str, int]:
    return {name: resource_amount(name, text) for name, text in quantities.items()}


def _requests(resources: Resources) -> dict[str, int]:
    return _amounts(resources.limits | resources.requests)


def _while_resizing(pod: Pod, container: Container, status: ContainerStatus) -> dict[str, int]:
    """A resized container holds the larger of its old and new sizes, unless the new cannot fit."""
    assert status.resources is not None
    pending = find_condition(pod.status.conditions, "PodResizePending")
    amounts = {} if pending and pending.reason == "Infeasible" else _requests(container.resources)
    for held in (status.resources.requests, status.allocated_resources):
        for name, amount in _amounts(held).items():
            amounts[name] = max(amount, amounts.get(name, 0))
    return amounts
