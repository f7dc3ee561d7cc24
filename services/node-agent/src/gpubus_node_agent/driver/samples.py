"""What the driver says that a GPU's processes use. None means that it cannot say."""

from msgspec import Struct


class GpuProcess(Struct, frozen=True, array_like=True, gc=False):
    pid: int
    used_mib: int | None
    used_cores: float | None  # percent of the GPU
    gi: int | None = None
    ci: int | None = None


class Sampled(Struct, frozen=True, tag=True, gc=False):
    gpu: str
    used_mib: int | None = None
    used_cores: float | None = None
    processes: tuple[GpuProcess, ...] = ()
    tells_cores: bool = False  # whether it can say of a process how much it computes
    problem: str = ""  # why the processes are not known
