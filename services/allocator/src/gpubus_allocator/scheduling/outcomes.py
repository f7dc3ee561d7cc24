"""What became of a pod, as the bus and the command line tell it."""

from typing import Literal

from gpubus.kube.objects import Pod
from gpubus.pods.assignment import ContainerDevices
from gpubus.pods.demand import pod_demand
from gpubus.pods.hami import is_assignment_annotation
from gpubus.protocol.allocations import Allocation


def extended_resources(pod: Pod) -> list[str]:
    """Those that the pod asks for and that Kubernetes does not define itself."""
    asked = (name for name, amount in pod_demand(pod).items() if amount)
    return sorted(name for name in asked if "/" in name and "kubernetes.io/" not in name)


def placed(
    pod: Pod, node: str, assignment: ContainerDevices, annotations: dict[str, str]
) -> Allocation:
    given = "; ".join(
        f"{container} has "
        + ", ".join(
            f"{one.device} ({f'{one.memory_mib} MiB' if one.memory_mib else 'whole'})"
            for one in devices
        )
        for container, devices in assignment.items()
    )
    if not given and (others := extended_resources(pod)):
        given = f"gpubus does not serve its {', '.join(others)}"
    return Allocation(
        namespace=pod.metadata.namespace,
        name=pod.metadata.name,
        uid=pod.metadata.uid,
        status="placed",
        node=node,
        reason="placed",
        message=f"on {node}: {given or 'asks for no device'}",
        requests=pod_demand(pod),
        containers=dict(assignment),
        annotations={
            key: text for key, text in annotations.items() if is_assignment_annotation(key)
        },
    )


def not_placed(
    pod: Pod, status: Literal["pending", "refused", "released"], reason: str, message: str
) -> Allocation:
    return Allocation(
        namespace=pod.metadata.namespace,
        name=pod.metadata.name,
        uid=pod.metadata.uid,
        status=status,
        node=(pod.spec.node_name or None) if status == "released" else None,
        reason=reason,
        message=message,
        requests={} if status == "refused" else pod_demand(pod),
    )
