"""What the node's pods need of its on-demand MIG cards, and whether we may provide it. No I/O."""

from collections.abc import Iterable, Mapping

from gpubus.kube.objects import Pod
from gpubus.model.mig_places import read_place
from gpubus.pods.assignment import ContainerDevices
from gpubus_node_agent.driver.mig import MigDemand

_DEPLOY_LABEL = "nvidia.com/gpu.deploy.mig-manager"
_CONFIG_LABEL = "nvidia.com/mig.config"


def why_not_ours(node: str, labels: Mapping[str, str] | None) -> str | None:
    """NVIDIA's mig-manager replaces any layout but its own, and stops the pods to do so.

    The GPU Operator runs it by the first label. Installed alone, it goes by the second.
    """
    if labels is None:
        return "the agent has not read its Node's labels yet"
    if labels.get(_DEPLOY_LABEL, "true" if _CONFIG_LABEL in labels else "false") == "false":
        return None
    return (
        "NVIDIA's mig-manager may run here, and would destroy MIG instances made on demand; run "
        f"`kubectl label node {node} {_DEPLOY_LABEL}=false --overwrite`"
    )


def read_demand(
    grants: Iterable[tuple[Pod, ContainerDevices]],
    tenants: Iterable[tuple[Pod, ContainerDevices]],
    gpus: Iterable[str],
) -> MigDemand:
    """Only what the guard has granted gets an instance. Any tenant keeps MIG mode from a card."""
    places, running = set(), set()
    for pod, grant in grants:
        started = {status.name for status in pod.all_statuses if status.state.running}
        for container, devices in grant.items():
            own = {one.device for one in devices if read_place(one.device)}
            places |= own
            running |= own if container in started else set()
    held = [devices for _, given in tenants for devices in given.values()]
    unsplit = {one.gpu for devices in held for one in devices if not read_place(one.device)}
    return MigDemand(
        places=frozenset(places),
        running=frozenset(running),
        # Another plugin's pod whose devices cannot be told may have any card.
        unsplit_gpus=frozenset(unsplit if all(held) else gpus),
    )
