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


class WaitingQuery(Message, frozen=True, kw_only=True):
    after: int = -1  # the page before's `last`


class WaitingPod(Struct, frozen=True, kw_only=True, gc=False):
    namespace: str
    name: str
    reason: str
    message: str
    created: str | None = None  # RFC 3339
    priority: int = 0
    gang: str | None = None  # namespace/name
    nominated_node: str | None = None  # where room is being made for it

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"


class GangSize(Struct, frozen=True, gc=False):
    minimum: int | None  # None while the object that declares it is missing
    running: int


class WaitingPods(Message, frozen=True, kw_only=True):
    pods: tuple[WaitingPod, ...]
    total: int  # of all pages, given on the first
    gangs: dict[str, GangSize] = {}
    last: int | None = None  # set if there may be another page


class QuotaQuery(Message, frozen=True, kw_only=True):
    after: str = ""  # a namespace; the answer comes in pages


class QuotaLine(Struct, frozen=True, gc=False):
    namespace: str
    quota: str
    key: str  # as the ResourceQuota writes it
    used: int
    hard: int
    in_mib: bool


class QuotaLines(Message, frozen=True, kw_only=True):
    lines: list[QuotaLine]
    more: bool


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
    whole: bool = False  # No other pod may join it.


class Closed(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """What keeps new pods off a node or some of its cards, apart from their health."""

    cordoned: bool = False
    cordoned_cards: frozenset[str] = frozenset()
    unreadable_pod: str = ""  # one whose devices are not known
    not_in_cluster: bool = False


class BookedCards(Message, frozen=True, kw_only=True):
    """Each table is by node."""

    nodes: dict[str, list[BookedCard]]
    reserved: dict[str, list[BookedCard]] = {}  # for pods that are about to be placed
    closed: dict[str, Closed] = {}
    more: bool
    last: str = ""  # the last node that this page covers
