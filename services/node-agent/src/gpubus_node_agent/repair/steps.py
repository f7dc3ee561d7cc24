"""Which step of a repair follows which. No I/O."""

from datetime import datetime
from typing import Literal

from msgspec.structs import replace

from gpubus.protocol.agent import MAX_TEXT_LENGTH
from gpubus.protocol.repair import Repair, Step

# stopped: cancelled, or given up with the card untouched. retry: the card was not reset, but may be
# in a moment. interrupted: nobody knows whether it was.
Result = Literal["done", "stopped", "retry", "interrupted", "failed", "rebooted"]

MAX_RESET_ATTEMPTS = 3

TRANSITIONS: dict[Step, dict[Result, Step]] = {
    "queued": {"done": "draining", "stopped": "abandoned"},
    "draining": {"done": "releasing", "stopped": "abandoned"},
    "releasing": {"done": "resetting", "stopped": "abandoned"},
    "resetting": {
        "done": "testing",
        "retry": "releasing",
        "interrupted": "releasing",
        "stopped": "abandoned",
        "failed": "failed",
    },
    # Once it has been reset, nothing but a test returns the card.
    "testing": {"done": "repaired", "failed": "failed"},
    "failed": {"rebooted": "testing"},
    "repaired": {},
    "abandoned": {},
}


class StepError(Exception):
    """A step did not succeed. The message is shown to operators."""

    def __init__(self, result: Result, why: str) -> None:
        super().__init__(why)
        self.result = result


def advance(repair: Repair, result: Result, detail: str, now: datetime, boot: str) -> Repair:
    needs_test = repair.needs_test or result == "interrupted"
    if result in ("retry", "interrupted") and repair.attempts >= MAX_RESET_ATTEMPTS:
        result = "stopped"
    step = TRANSITIONS[repair.step][result]
    if step == "abandoned" and needs_test:
        step, detail = "failed", f"It was given up with the GPU untested: {detail}"
    return replace(
        with_detail(repair, detail),
        step=step,
        since=now,
        boot=boot,
        attempts=repair.attempts + (step == "resetting"),
        needs_test=needs_test,
        rebooted=repair.rebooted or result == "rebooted",
    )


def with_detail(repair: Repair, detail: str) -> Repair:
    return replace(repair, detail=" ".join(detail.split())[:MAX_TEXT_LENGTH].rstrip("."))
