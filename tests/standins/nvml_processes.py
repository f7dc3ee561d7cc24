"""The processes that the stand-in NVML reports."""

from typing import NamedTuple

from tests.standins.nvml import NOT_GIVEN

COMPUTE, GRAPHICS, MPS_CLIENT = 1, 2, 4
_NOT_AVAILABLE = 2**64 - 1


class OnGpu(NamedTuple):
    pid: int
    mib: int | None
    percent: int = 0
    kinds: int = COMPUTE
    gi: int = NOT_GIVEN
    ci: int = NOT_GIVEN


def set_processes(machine, gpu, *processes, error=0):
    """Replace the card's processes. With `error`, every query about them fails so."""
    lines = [str(error)]
    for one in processes:
        used_bytes = _NOT_AVAILABLE if one.mib is None else one.mib << 20
        lines.append(f"{one.pid} {used_bytes} {one.gi} {one.ci} {one.kinds} {one.percent}")
    card = next(card for card in machine.driver.cards if card.uuid.decode() == gpu)
    card.used_mib = sum(one.mib or 0 for one in processes)
    draft = machine.folder / "processes.draft"
    draft.write_text("\n".join(lines))
    draft.rename(machine.folder / f"processes-{gpu}")
