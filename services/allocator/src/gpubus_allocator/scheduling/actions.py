"""What the scheduler asks to have done. The loop does it, and tells the scheduler how it went."""

from msgspec import Struct

from gpubus.kube.objects import Pod
from gpubus.protocol.allocations import Allocation


class Assign(Struct, frozen=True, gc=False):
    """Writes the node and the annotations, if the pod still has this version."""

    pod: Pod
    node: str
    annotations: dict[str, str]


class Touch(Struct, frozen=True, gc=False):
    """Gives the pod a new version: no earlier write can land, and kube-scheduler retries it."""

    pod: Pod
    nominated_node: str = ""  # which kube-scheduler then tries first
    delay_seconds: float = 0.0


class Report(Struct, frozen=True, gc=False):
    pod: Pod
    allocation: Allocation
    nominated_node: str = ""  # where pods are being evicted for it


class Warn(Struct, frozen=True, gc=False):
    pod: Pod
    reason: str
    message: str


class Evict(Struct, frozen=True, gc=False):
    """All of the pods or, as far as can be known beforehand, none."""

    workload: str  # for whose sake
    pods: tuple[Pod, ...]
    reason: str
    message: str


Action = Assign | Touch | Report | Warn | Evict
