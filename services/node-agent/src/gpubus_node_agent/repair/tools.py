"""What a repair needs of the hardware, real or simulated."""

from collections.abc import Sequence
from typing import Protocol

from gpubus.model.devices import Gpu
from gpubus.protocol.repair import Repair

REPAIR = "a repair"  # as the owner of a pause

_BEFORE_AMPERE = ("Kepler", "Maxwell", "Pascal", "Volta", "Turing")


class Tools(Protocol):
    """Any of these may be called again after a crash. The last three raise `StepError`."""

    def gpus_to_reset(self, gpu: Gpu) -> tuple[str, ...]:
        """This one first. Raises `UserError` if a repair could not succeed here."""

    async def obstacle(self, repair: Repair) -> str | None:
        """Why the cards must not be reset yet."""

    async def with_settings(self, repair: Repair) -> Repair:
        """Adds what a reset will undo, and must be put back."""

    async def reset(self, repair: Repair) -> None:
        """Records the reset as an event. Leaves persistence mode to `restore`."""

    async def restore(self, repair: Repair) -> None:
        """Puts persistence mode back, and opens the driver again."""

    async def test(self, repair: Repair) -> str:
        """Ends with the start-up checks, recorded as events. Returns what was run."""


def reset_together(gpu: Gpu, gpus: Sequence[Gpu], unmanaged_switches: bool) -> tuple[str, ...]:
    """Before Ampere, and behind NVSwitches with no Fabric Manager, the driver resets a card only
    with all that NVLink reaches from it."""
    group = [gpu.uuid]
    if unmanaged_switches or gpu.architecture in _BEFORE_AMPERE:
        peers = {one.uuid: one.peers for one in gpus}
        for member in group:  # The list grows as it is walked.
            group += [peer for peer in peers.get(member, ()) if peer not in group]
    return tuple(group)


def why_paused(paused_by: set[str]) -> str | None:
    """Whoever has paused the agent may be working on the driver or the cards."""
    others = sorted(paused_by - {REPAIR})
    return f"The agent is paused by {' and '.join(others)}" if others else None
