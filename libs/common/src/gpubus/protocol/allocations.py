"""What the allocator says became of a pod."""

from typing import Literal

from msgspec import Struct

from gpubus.protocol.messages import Message


class AssignedDevice(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    gpu: str
    device: str
    memory_mib: int  # 0 only on a card whose memory is unknown, when none was asked for
    cores: int
    slot: str | None = None
    template: str | None = None
    alone: bool = False  # a share that asked for no neighbours


class Allocation(Message, frozen=True, kw_only=True):
    namespace: str
    name: str
    uid: str = ""
    status: Literal["placed", "pending", "refused", "released"]
    node: str | None = None
    reason: str
    message: str
    requests: dict[str, int] = {}
    containers: dict[str, tuple[AssignedDevice, ...]] = {}
    annotations: dict[str, str] = {}
