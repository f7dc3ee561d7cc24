"""The conversation between a node's agent and the health service.

The agent journals each event and sends it until a `Receipt` says that it has been judged. Each
GPU's events form a chain, and health takes only the next link, so repeats and reordering do no
harm. A receipt also carries health's record of the GPU, which the agent keeps unread and hands
back in its `Hello`. Health judges nothing from a node before that.
"""

from datetime import datetime
from typing import Annotated, Literal

from msgspec import Meta, Raw, Struct, field

from gpubus.model.devices import Gpu
from gpubus.protocol.messages import Message
from gpubus.protocol.repair import Rehearsal, Repair

MAX_TEXT_LENGTH = 500

Text = Annotated[str, Meta(max_length=MAX_TEXT_LENGTH)]
Name = Annotated[str, Meta(min_length=1, max_length=253)]
Uint32 = Annotated[int, Meta(ge=0, le=0xFFFFFFFF)]
# A health service that does not know a kind refuses the event, and the agent keeps it.
EventKind = Literal["xid", "fault", "check", "reset", "gone", "hold", "clear", "repair"]
Source = Literal["driver", "kernel_log", "operator"]


class Alarm(Struct, frozen=True, gc=False):
    """A fault that has no Xid. In a `Reading` it is reported for as long as it lasts."""

    code: str
    action: Literal["ignore", "restart_app", "reset_gpu", "reboot_node", "support"]
    text: str

    @property
    def grave(self) -> bool:
        return self.action not in ("ignore", "restart_app")


class Reading(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """Polled state. None means that the driver cannot say."""

    recovery_action: int | None = None
    ecc_uncorrectable: int | None = None
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    alarm: Alarm | None = None
    reset_required: bool = False  # the driver refused a query with that answer
    retirement_pending: bool | None = None  # of a memory page, on cards before Ampere
    sram_failed: bool | None = None  # past NVIDIA's threshold for errors in SRAM
    compute_prohibited: bool = False
    fabric_registering: bool = False
    fabric_error: str | None = None
    degraded: tuple[str, ...] = ()  # what has slowed the card for some time

    @property
    def may_be_grave(self) -> bool:
        """Whether health may take the card out for this."""
        memory = self.ecc_uncorrectable, self.remap_pending, self.remap_failed
        other = self.recovery_action, self.reset_required, self.fabric_error
        alarm = self.alarm and self.alarm.grave
        return any((*memory, self.retirement_pending, self.sram_failed, *other, alarm))


class Event(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    version: int
    id: str
    node: Name
    gpu: Name
    time: Annotated[datetime, Meta(tz=True)]
    kind: EventKind
    source: Source
    journal: str  # changes when the agent starts empty
    seq: int
    after: int  # the `seq` of this GPU's previous event in the journal, or 0
    boot: str
    log_position: int = -1  # of the kernel log record that this is, or of the last one read
    # xid
    xid: Uint32 | None = None
    gi: Uint32 | None = None
    ci: Uint32 | None = None
    recovery_action: int | None = None
    count: int = 1  # above 1 where a full journal merged repeats
    text: Text = ""  # the log's words, the evidence of a reset, or an operator's reason
    # fault
    alarm: Alarm | None = None  # its code is the verdict's reason
    # check
    card: Gpu | None = None
    reading: Reading | None = None
    unmonitored: str | None = field(default=None, name="blind")  # why a fault would be missed
    # repair
    repair: Repair | None = None


class Progress(Struct, frozen=True, kw_only=True, gc=False):
    gpu: Name
    judged: int
    last: int = 0  # in a hello: health has caught up once it has judged this one
    record: Raw = Raw(b"null")
    unhealthy: dict[str, str] = {}  # in a receipt: why each card or MIG instance is out of service


class Hello(Message, frozen=True, kw_only=True):
    node: Name
    session: str  # changes with every start and reconnect
    journal: str
    gpus: tuple[Progress, ...]


class Heartbeat(Message, frozen=True, kw_only=True):
    node: Name
    session: str
    stalled: bool = False  # events sent before the last heartbeat still have no receipt


class Receipt(Message, frozen=True, kw_only=True):
    journal: str = ""
    gpus: tuple[Progress, ...] = ()
    ask: Literal["hello", "resend"] | None = None


class Command(Message, frozen=True, kw_only=True):
    kind: Literal["inject", "hold", "clear", "pause", "resume", "repair", "cancel_repair"]
    gpu: str = ""  # with resume: one that the operator has reset
    xid: Uint32 | None = None
    gi: Uint32 | None = None
    ci: Uint32 | None = None
    text: Text = ""
    rehearsal: Rehearsal | None = None


class Outcome(Message, frozen=True, kw_only=True):
    event_id: str | None = None  # for a repair, the repair's own id
    judged: bool  # False: the journal has it, but health has not answered yet
