"""A repair: drain a card, reset it, test it and return it.

The node's agent owns each repair, and reports every step as an event. Health holds the cards
meanwhile, and shows the repair in the node's summary. The allocator reads it there, and answers
with orders. It repeats them every second, so one that is lost or comes twice does no harm.
"""

from datetime import datetime
from typing import Literal

from msgspec import Struct

from gpubus.protocol.messages import Message

Step = Literal[
    "queued", "draining", "releasing", "resetting", "testing", "repaired", "failed", "abandoned"
]
Rehearsal = Literal["busy", "reset_unsupported", "reset_failed", "test_failed"]

ACTIVE_STEPS: tuple[Step, ...] = ("queued", "draining", "releasing", "resetting", "testing")
# The reasons of a repair's last verdict. Those before it are "repair_" and the step.
REPAIRED, REPAIR_FAILED, REPAIR_ABANDONED = "repaired", "repair_failed", "repair_abandoned"
# What a repair sets the GPU Operator's labels to. The Operator's tools and NVSentinel leave a label
# alone while it has such a value, and after any crash it says whose it is.
PAUSED_LABEL_VALUE = "paused-for-gpubus-repair"
# The labels of the components that keep every card open.
CLIENT_LABELS = tuple(
    f"nvidia.com/gpu.deploy.{component}"
    for component in (
        *("dcgm", "dcgm-exporter", "dcgm-dra", "dcgm-exporter-dra"),
        *("gpu-feature-discovery", "client"),
    )
)


class Repair(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """All that is needed to go on with a repair, or to undo it."""

    id: str
    gpus: tuple[str, ...]  # the one that was asked for, then those that reset only with it
    step: Step
    since: datetime  # when the step began
    boot: str  # in which it began
    detail: str = ""  # what it waits for, or why it ended
    fault_event: str = ""  # for an automatic repair, the id of the event that it answers
    # Under DRA the allocator books nothing, so the agent says who has the cards.
    claims: tuple[str, ...] = ()  # namespace/name
    claim_pods: tuple[str, ...] = ()  # UIDs, since a pod does not name a claim made for it
    attempts: int = 0  # to reset
    persistent: tuple[str, ...] = ()  # the GPUs whose persistence mode was on
    mig_profiles: tuple[tuple[str, str], ...] = ()  # the GPU and profile of each MIG instance
    needs_test: bool = False  # A reset was cut short or has failed, so giving up ends no hold.
    rebooted: bool = False  # after it had failed
    rehearsal: Rehearsal | None = None  # how it is to go wrong, on a simulated node

    @property
    def active(self) -> bool:
        return self.step in ACTIVE_STEPS


class Start(Struct, frozen=True, tag=True, gc=False):
    gpu: str
    fault_event: str


class Proceed(Struct, frozen=True, tag=True, gc=False):
    """Nothing that the allocator knows of keeps the repair at the step that it has seen."""

    repair: Repair


class Wait(Struct, frozen=True, tag=True, gc=False):
    repair: Repair
    why: str


class Cancel(Struct, frozen=True, tag=True, gc=False):
    repair: Repair
    why: str


Order = Start | Proceed | Wait | Cancel


class RepairOrders(Message, frozen=True, kw_only=True):
    orders: tuple[Order, ...] = ()
    reboot_needed: bool = False
