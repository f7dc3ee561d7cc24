"""What health has decided, and has yet to write."""

from dataclasses import dataclass, field
from typing import Literal

from gpubus.protocol.health import DeviceGroup, Judgement, NodeHealth
from gpubus_health.gpu_state import GpuState


@dataclass(slots=True)
class Reply:
    gpus: set[str] = field(default_factory=set)
    ask: Literal["hello", "resend"] | None = None


@dataclass(slots=True)
class Batch:
    """What to write, in this order. An event counts as judged once its reply is sent."""

    summaries: dict[str, NodeHealth] = field(default_factory=dict)
    notices: list[tuple[str, GpuState, DeviceGroup]] = field(default_factory=list)
    history: list[Judgement] = field(default_factory=list)
    records: dict[str, GpuState] = field(default_factory=dict)
    replies: dict[tuple[str, str], Reply] = field(default_factory=dict)  # by node and journal
