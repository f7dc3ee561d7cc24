"""What the health service says of each device."""

from datetime import datetime
from typing import Annotated, Literal, TypeVar

from msgspec import Meta, Struct
from msgspec.structs import replace

from gpubus.model.devices import owner_uuid
from gpubus.protocol.messages import VERSION, Message
from gpubus.protocol.repair import Repair

State = Literal["healthy", "unhealthy", "unknown"]

WHO = "the health service"
DEFAULT_SILENCE_SECONDS = 30
UNCONFIRMED = "unconfirmed"  # the reason of a healthy verdict that has expired
HEALTH_AWAY = (
    "Health has stopped confirming its verdicts: it is not running, or NATS cannot store them. "
    "`gpubus doctor` tells which."
)
BUS_AWAY = "NATS cannot be reached, so a fault would go unheard."


class Verdict(Struct, frozen=True, kw_only=True, gc=False):
    """A state and why."""

    state: State
    xid: Annotated[int | None, Meta(description="Of this event.")] = None
    action: Annotated[str, Meta(description="What to do, such as restart_app or reset_gpu.")]
    reason: Annotated[str, Meta(description="A stable code, such as xid or held.")]
    message: Annotated[str, Meta(description="A sentence for people.")]
    event_id: Annotated[str | None, Meta(description="The raw event that caused this.")] = None
    time: datetime


V = TypeVar("V", bound=Verdict)


def expired(verdict: V, problem: str) -> V:
    """The verdict as it stands once nothing confirms it. A fault does not expire."""
    if verdict.state != "healthy":
        return verdict
    return replace(verdict, state="unknown", reason=UNCONFIRMED, message=problem)


class DeviceHealth(Verdict, frozen=True, kw_only=True):
    """The state of one logical device. `gi` and `ci` are its own MIG ids, and null off MIG."""

    version: int = VERSION
    node: str
    gpu: str
    device: str
    gi: int | None = None
    ci: int | None = None
    term: Annotated[
        int, Meta(description="Rises with each new leader. Ignore a message of a lower one.")
    ] = 0


class DeviceGroup(Verdict, frozen=True, kw_only=True):
    """The devices of one GPU that share a verdict."""

    gpu: str
    devices: tuple[str, ...]
    # Only for devices that are out of service:
    repair: Repair | None = None  # the GPU's latest
    held: bool = False  # by an operator, whatever else is wrong
    unheard: bool = False  # The agent is silent or in a clash, so no repair can move.

    @property
    def is_fault(self) -> bool:
        """A sound card may also be out, for an operator or for a repair."""
        return self.state == "unhealthy" and self.reason != "held" and self.action != "none"

    def reaches(self, gpu: str, card: str) -> bool:
        """Goes by card, since a pod that another plugin served names no logical device."""
        return gpu == self.gpu and (card == gpu or card in map(owner_uuid, self.devices))


class NodeHealth(Message, frozen=True, kw_only=True):
    """Every device of a node in one message, so that a fleet replays quickly.

    A group gives the gravest open fault, not the latest event. A device that no group lists is
    unknown; one whose card has vanished is listed here though the inventory lacks it.
    """

    node: str
    groups: tuple[DeviceGroup, ...]
    forgotten: bool = False  # the last summary of a node that has long been silent


class Confirmation(Message, frozen=True, kw_only=True):
    """Health hears the agents and can store its verdicts, so those that it has sent are current."""

    valid_seconds: Annotated[
        float, Meta(description="Without another for this long, no device is healthy.", gt=0)
    ]


class StoredConfirmation(NodeHealth, frozen=True, kw_only=True):
    """A confirmation that is stored among the summaries, so that whoever reads it has read them.

    To a reader from before confirmations, it is the summary of a forgotten node.
    """

    node: str = ""
    groups: tuple[DeviceGroup, ...] = ()
    forgotten: bool = True
    valid_seconds: float
    term: int


class DiskFull(Message, frozen=True, kw_only=True):
    """Sent, and never stored, while JetStream refuses health's writes for lack of room."""

    cause: str  # in NATS's words


class Forget(Message, frozen=True, kw_only=True):
    """Asks health to drop a node that is gone."""

    node: str
    even_if_running: bool = False  # its agent, which then brings it back


class Forgotten(Message, frozen=True, kw_only=True):
    node: str
    remembered: tuple[str, ...]  # the GPUs that have a fault or a hold


class Judgement(DeviceGroup, frozen=True, kw_only=True):
    """What health made of one event: an entry in a GPU's history. `devices` are those reached."""

    version: int = VERSION
    node: str
    gi: int | None = None
    ci: int | None = None
    detail: str = ""  # the kernel log's words

    @property
    def mild(self) -> bool:
        return self.action in ("ignore", "restart_app")
