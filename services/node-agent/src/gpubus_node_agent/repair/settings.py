"""The agent's flags for repairs."""

from pathlib import Path
from typing import Annotated

from gpubus.base.settings import Settings, about


class RepairSettings(Settings, frozen=True, kw_only=True):
    repair_drain_seconds: Annotated[
        float, about("Give a repair up if its card still has pods after this long.", gt=0)
    ] = 3600
    repair_release_seconds: Annotated[
        float, about("Give a repair up if a process still has its card open after this long.", gt=0)
    ] = 300
    repair_step_seconds: Annotated[
        float, about("The time limit of a reset, and of a self-test.", gt=0)
    ] = 300
    nvidia_smi: Annotated[
        Path | None, about("The program that resets cards. Default: the driver root's own.")
    ] = None
    processes: Annotated[
        Path | None,
        about("The node's process table. Default: /host/proc, else /proc."),
    ] = None
    dcgm_diag_level: Annotated[
        int, about("After a reset, also run `dcgmi diag` at this level.", ge=0, le=4)
    ] = 0
    dcgmi: Annotated[Path, about("DCGM's program, of version 4 or later.")] = Path("dcgmi")
    dcgm_host: Annotated[str, about("The address of this node's DCGM host engine.")] = "localhost"
    reboot_file: Annotated[
        Path | None, about("Create this file, for kured, while a card needs a reboot.")
    ] = None
