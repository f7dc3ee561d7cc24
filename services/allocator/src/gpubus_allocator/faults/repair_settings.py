"""The allocator's flags for repairs."""

from typing import Annotated

from gpubus.base.settings import Settings, about
from gpubus.protocol.repair import CLIENT_LABELS


class RepairSettings(Settings, frozen=True, kw_only=True):
    auto_repair: Annotated[bool, about("Repair every card whose fault calls for a reset.")] = False
    max_repairs: Annotated[int, about("Repairs that may run at once in the fleet.", ge=0)] = 2
    repair_pause_labels: Annotated[
        tuple[str, ...], about("A further node label whose DaemonSet must stop for a reset.")
    ] = ()
    escalation_condition: Annotated[
        str,
        about(
            "The Node condition, and its status, for a card that no reset can mend.",
            pattern=r"\A[A-Za-z0-9][A-Za-z0-9./_-]*=(True|False)\Z",
        ),
    ] = "GPUNeedsNodeRepair=True"

    @property
    def client_labels(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*CLIENT_LABELS, *self.repair_pause_labels)))
