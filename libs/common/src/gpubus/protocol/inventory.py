"""What an agent says that its node has."""

from typing import Literal

from msgspec import Struct

from gpubus.model.devices import Gpu
from gpubus.protocol.messages import Message

Enforcement = Literal["hami-core", "mps", "none"]


class Taint(Struct, frozen=True, forbid_unknown_fields=True, gc=False):
    key: str
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"]
    value: str = ""


class Machine(Struct, frozen=True, kw_only=True, gc=False):
    """What a fleet file says of a node. It stands in for the Node where there is no cluster."""

    cpu_millicores: int | None = None  # None is unlimited
    memory_bytes: int | None = None
    labels: dict[str, str] = {}
    taints: tuple[Taint, ...] = ()


class ForeignContainer(Struct, frozen=True, gc=False):
    """A container that another device plugin served, as kubelet's checkpoint records it."""

    pod_uid: str
    container: str
    # A bare card or MIG UUID is held whole; `<uuid>::<n>` is one replica. Empty: cannot tell.
    devices: tuple[str, ...]


class Delivery(Struct, frozen=True, kw_only=True, gc=False):
    """How containers on a node get their devices."""

    mode: Literal["none", "device-plugin", "dra"] = "none"  # none: there is no kubelet to serve
    serving: bool = True
    problem: str = ""  # why it is not serving, for people
    enforcement: Enforcement | None = None  # None: nothing enforces limits, and nobody chose that
    foreign: tuple[ForeignContainer, ...] = ()


class Inventory(Message, frozen=True, kw_only=True):
    node: str
    gpus: tuple[Gpu, ...]
    simulated: bool = False
    driver_version: str | None = None
    driver_problem: str = ""  # why the agent does not have the driver open, for people
    memory_scaling: float = 1.0
    core_scaling: float = 1.0
    delivery: Delivery = Delivery()
    machine: Machine = Machine()
