"""What the command line asks the allocator over the bus, and the answers."""

from msgspec import Struct

from gpubus.kube.objects import Pod
from gpubus.protocol.allocations import Allocation, AssignedDevice
from gpubus.protocol.health import State
from gpubus.protocol.messages import Message

WHO = "the allocator"
MAX_LIVE_PLAN_PODS = 200  # so that the answer fits one message


class Submission(Message, frozen=True, kw_only=True):
    pods: tuple[Pod, ...]


class PlanQuery(Submission, frozen=True, kw_only=True):
    daemon_sets: frozenset[str] = frozenset()  # the UIDs of pods that stand for one on each node


class PodName(Message, frozen=True, kw_only=True):
    namespace: str
    name: str


class Allocations(Message, frozen=True, kw_only=True):
    pods: tuple[Allocation, ...]


class WaitingPods(Allocations, frozen=True, kw_only=True):
    total: int  # `pods` lists only the oldest


class GivenDevice(Struct, frozen=True, gc=False):
    container: str
    device: AssignedDevice
    state: State
    message: str


class Explanation(Message, frozen=True, kw_only=True):
    pod: Allocation
    devices: tuple[GivenDevice, ...] = ()
    nearest_node: str | None = None
    in_the_way: tuple[str, ...] = ()  # the pods there whose end would make room
    advice: str = ""


class BookedCardsQuery(Message, frozen=True, kw_only=True):
    after: str = ""  # a node name; the answer comes in pages
    node: str | None = None  # only this one


class BookedCard(Struct, frozen=True, array_like=True, gc=False):
    pod: str
    card: str
    devices: tuple[str, ...]
    memory_mib: int
    cores: int


class BookedCards(Message, frozen=True, kw_only=True):
    nodes: dict[str, list[BookedCard]]
    more: bool
