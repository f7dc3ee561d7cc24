"""What a repair's steps mean for a GPU: its hold, and the verdict on the start-up checks."""

from msgspec.structs import replace

from gpubus.protocol.agent import Event
from gpubus.protocol.repair import REPAIR_ABANDONED, REPAIR_FAILED, REPAIRED, Repair, Step
from gpubus_health import faults
from gpubus_health.gpu_state import Fault, GpuState
from gpubus_health.policy import ADVICE

_DOING: dict[Step, str] = {
    "queued": "Repair: waiting for its turn",
    "draining": "Repair: evicting the GPU's pods",
    "releasing": "Repair: waiting until no process has the GPU open",
    "resetting": "Repair: resetting the GPU",
    "testing": "Repair: testing the GPU",
}
# A reset has no bearing on these, so a repair that leaves them has not failed.
_BEYOND_REPAIR = ("repeated_faults", "degraded")


def judge_step(state: GpuState, event: Event, repair: Repair) -> tuple[GpuState, Fault]:
    """Returns what to say of the step too, whether or not that keeps the GPU out."""
    state = replace(state, repair=repair, repair_hold=None)
    detail = f" {repair.detail}." if repair.detail else ""

    def verdict(reason: str, message: str, action: str = "none") -> Fault:
        return faults.caused_by(event, reason=reason, message=message, action=action)

    if repair.active:
        others = ", ".join(gpu for gpu in repair.gpus if gpu != state.gpu)
        doing = _DOING[repair.step] + (f" (it resets only with {others})" if others else "")
        hold = verdict(f"repair_{repair.step}", f"{doing}.{detail}")
        return replace(state, repair_hold=hold), hold
    if repair.step == "failed":
        message = f"The repair failed.{detail} {ADVICE['reboot_node']} The GPU is then tested."
        hold = verdict(REPAIR_FAILED, message, "reboot_node")
        if repair.rebooted:
            message = f"The repair failed, also after a reboot.{detail} {ADVICE['support']}"
            hold = verdict(REPAIR_FAILED, message, "support")
        return replace(state, repair_hold=hold), hold
    if repair.step == "abandoned":
        return state, verdict(REPAIR_ABANDONED, f"The repair was given up.{detail}")
    if problem := _why_checks_fail(state):
        # A fault and no hold: the agent takes the repair for done, and would never end one.
        message = f"The repair failed: a reset did not help. {problem}. {ADVICE['reboot_node']}"
        fault = verdict(REPAIR_FAILED, message, "reboot_node")
        return faults.add(state, fault), fault
    still_out = " It stays out until `gpubus clear`." if state.hold or state.locked else ""
    return state, verdict(REPAIRED, f"Repaired: the GPU passes its tests.{detail}{still_out}")


def _why_checks_fail(state: GpuState) -> str | None:
    if remaining := [fault for fault in state.faults if fault.reason not in _BEYOND_REPAIR]:
        return faults.gravest(remaining).message.partition(". ")[0].rstrip(".")
    return "Its checks did not run" if state.reading is None else None


def shown_for_repair(state: GpuState) -> Fault | None:
    """A repair speaks for the whole card, but keeps the Xid and the action of a fault in view."""
    failed = next((fault for fault in state.faults if fault.reason == REPAIR_FAILED), None)
    shown = state.repair_hold or failed
    if shown is None or not state.faults:
        return shown
    worst = faults.gravest((*state.faults, shown))
    message = shown.message
    if shown is not failed:
        message += f" Its fault: {faults.gravest(state.faults).message.partition('. ')[0]}."
    return replace(shown, action=worst.action, xid=worst.xid, message=message)
