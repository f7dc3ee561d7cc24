"""What an agent says that its node has."""

from typing import Literal

from msgspec import Struct

from gpubus.model.devices import Gpu, MigInstance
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
    # By resource: how many tokens kubelet is sure to have. The Node's status lags behind this.
    tokens: dict[str, int] = {}


class NvidiaPlugin(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """What the node takes over from the configuration of NVIDIA's device plugin."""

    mig_single: bool = False  # MIG instances are counted as cards
    replicas: dict[str, int] = {}  # by `gpu` or like `mig-1g.5gb`
    mps: bool = False  # replicas are equal parts under MPS, not time slices
    renamed: bool = False  # replicas are asked for with the suffix `.shared`
    one_replica_each: bool = False  # a container may not ask for several

    def replicas_of(self, mig: MigInstance | None) -> int | None:
        if mig is None or self.mig_single:
            return self.replicas.get("gpu")
        return self.replicas.get("mig-" + mig.profile.replace("+", "."))


class Inventory(Message, frozen=True, kw_only=True):
    node: str
    gpus: tuple[Gpu, ...]
    simulated: bool = False
    driver_version: str | None = None
    driver_problem: str = ""  # why the agent does not have the driver open, for people
    memory_scaling: float = 1.0
    core_scaling: float = 1.0
    delivery: Delivery = Delivery()
    nvidia_plugin: NvidiaPlugin = NvidiaPlugin()
    machine: Machine = Machine()
