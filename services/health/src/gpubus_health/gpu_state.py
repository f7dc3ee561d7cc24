"""All that health remembers of one GPU. It is stored in JetStream, and by the GPU's agent."""

from datetime import datetime

from msgspec import Struct, field

from gpubus.model.devices import Gpu, LogicalDevice
from gpubus.model.mig_places import overlaps_any, read_places
from gpubus.protocol.agent import Reading
from gpubus.protocol.messages import Message
from gpubus.protocol.repair import Repair
from gpubus_health.scope import reaches

# These end when their cause does. They say nothing of the card's wear, so they are no strikes.
_SELF_ENDING = ("degraded", "fabric_failed")


class UnknownCause(Struct, frozen=True, gc=False):
    """Why a device without a fault cannot be called healthy."""

    reason: str
    message: str


class Fault(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """One cause that keeps a GPU, or some of its MIG instances, out of service."""

    reason: str
    action: str
    message: str
    event_id: str
    time: datetime
    xid: int | None = None
    gi: int | None = None
    ci: int | None = None
    instances: tuple[str, ...] = ()  # UUIDs of the MIG instances that `gi` and `ci` named then
    outlived: bool = False  # a reboot or reset has followed; the next reading closes it

    @property
    def whole_card(self) -> bool:
        return self.gi is None and self.ci is None

    def reached(self, card: Gpu) -> tuple[LogicalDevice, ...]:
        if self.whole_card:
            return card.devices
        # A GI that has none of its old instances left was recreated, though its id is the same.
        old = {part.gi for part in card.mig or () if part.uuid in self.instances}
        struck = [d for d in card.devices if d.gi in old and reaches(self.gi, self.ci, d)]
        # An instance on the same slices could be made only by destroying this one, fault and all.
        places = read_places(device.id for device in struck)
        return tuple(d for d in card.devices if d in struck or overlaps_any(d.id, places))


class GpuState(Message, frozen=True, kw_only=True):
    gpu: str
    revision: int = 0  # of two copies, the higher is the truth
    judged: dict[str, int] = field(default_factory=dict)  # the last `seq` of each recent journal

    node: str | None = None  # None once it was replaced or written off, or its node forgotten
    # The boot ids of other nodes that have reported it, and have not yet said that it is gone.
    other_nodes: dict[str, str] = field(default_factory=dict)
    card: Gpu | None = None
    arrived: datetime | None = None  # on this node
    first_slot: str = ""  # its PCI address then; losing a card can shift the others'
    last_seen: datetime | None = None
    left_at: datetime | None = None  # when it last came to be on no node
    left_with: str = ""  # the node that was forgotten then, if that was why
    boot: str = ""
    log_read: int = -1  # how far this boot's kernel log has been judged
    log_floor: int = -1  # lines up to here are old

    reading: Reading | None = None  # None until the start-up checks
    read_at: datetime | None = None
    unmonitored: str | None = field(default=None, name="blind")  # why a fault would be missed
    not_ready: UnknownCause | None = None  # it has no fault, but would run no CUDA program
    degraded: str | None = None  # what slows it
    driver_asks: int = 0  # the recovery action, by poll or Xid 154
    memory_xid_at: datetime | None = None

    faults: tuple[Fault, ...] = ()
    # Each hold has one owner. Only an operator's `clear` ends another's.
    hold: Fault | None = None  # an operator's
    repair_hold: Fault | None = None
    repair: Repair | None = None  # the latest
    strikes: tuple[datetime, ...] = ()
    locked: bool = False  # out until an operator clears it

    @property
    def is_out(self) -> bool:
        return bool(self.faults or self.hold or self.repair_hold)

    @property
    def lost(self) -> bool:
        return self.has("gpu_lost")

    def has(self, reason: str) -> bool:
        return any(fault.reason == reason for fault in self.faults)

    @property
    def failing(self) -> bool:
        lasting = (fault for fault in self.faults if fault.reason not in _SELF_ENDING)
        return any(fault.whole_card or fault.instances for fault in lasting)
