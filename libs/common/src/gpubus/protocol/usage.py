"""What a node's pods really use. None always means "not measured", and never "nothing"."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from gpubus.model.devices import ALL_CORES
from gpubus.protocol.messages import Message

MAX_SPREAD_SECONDS = 3

# What HAMi-core has been told: keep to the core limit, ignore it, or launch no kernel for now.
Throttle = Literal["limited", "unlimited", "paused"]


class UsageCall(Message, frozen=True, kw_only=True):
    """Asks agents for a `NodeUsage`. They send none unasked."""

    node: str | None = None  # only this one
    spread_seconds: Annotated[float, Meta(ge=0, le=MAX_SPREAD_SECONDS)] = 0


class _Figures(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    used_mib: int | None = None
    used_cores: float | None = None  # percent of the whole GPU


class GpuUse(_Figures, frozen=True, kw_only=True):
    uuid: str


class ContainerUse(_Figures, frozen=True, kw_only=True):
    name: str
    booked_mib: int
    booked_cores: int
    throttle: Throttle | None = None


class PodUse(_Figures, frozen=True, kw_only=True):
    """One pod on one card or MIG instance."""

    namespace: str
    name: str
    card: str
    booked_mib: int
    booked_cores: int
    booked_gpus: float  # the larger of its parts of the GPU's memory and cores
    containers: tuple[ContainerUse, ...] = ()  # those that run

    @property
    def idle_gpus(self) -> float | None:
        """Booked, and not computing."""
        if self.used_cores is None:
            return None
        return max(0, self.booked_gpus - self.used_cores / ALL_CORES)


class UnassignedProcess(_Figures, frozen=True, kw_only=True):
    """A process on a card that its container was not given, or one that is in no pod."""

    card: str
    pid: int
    command: str
    pod: str = ""  # namespace/name
    container: str = ""


class NodeUsage(Message, frozen=True, kw_only=True):
    node: str
    simulated: bool = False
    knows_pods: bool = False  # If not, `pods` is empty whatever runs there.
    problems: tuple[str, ...] = ()  # why something is not measured or not steered, for people
    gpus: tuple[GpuUse, ...] = ()
    pods: tuple[PodUse, ...] = ()
    unassigned: tuple[UnassignedProcess, ...] = ()
