"""Opening and closing the faults in a state."""

from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from typing import Any

from msgspec.structs import replace

from gpubus.model.devices import Gpu
from gpubus.protocol.agent import Event
from gpubus_health.gpu_state import Fault, GpuState
from gpubus_health.policy import ADVICE, ENDED_BY_RESET, GRAVE
from gpubus_health.scope import reaches

MAX_FAULTS = 64
# Each of these raises the ECC count and queues a remap. Its own verdict and scope cover both.
MEMORY_XIDS = frozenset({48, 94, 95})
# An Xid may name a MIG instance so new that the agent has yet to describe it.
_NEW_INSTANCE_WINDOW = timedelta(seconds=60)


def caused_by(event: Event, **fields: Any) -> Fault:
    return Fault(event_id=event.id, time=event.time, **fields)


def gravest(faults: Iterable[Fault]) -> Fault:
    """Among equals one that names an Xid, and then the first."""
    return max(faults, key=_gravity)


def _gravity(fault: Fault) -> tuple[int, bool]:
    rank = GRAVE.index(fault.action) if fault.action in GRAVE else -1
    return rank, fault.xid is not None


def add(state: GpuState, fault: Fault) -> GpuState:
    if state.card:
        fault = _bind(fault, state.card)
    kept = [old for old in state.faults if not (old.outlived and _same(old, fault))]
    if not any(_same(old, fault) for old in kept):
        kept.append(fault)
    if len(kept) > MAX_FAULTS:
        worst = replace(gravest(kept), reason="xid", gi=None, ci=None, outlived=False)
        kept = [worst, *(old for old in kept if old.reason == "gpu_lost")]
    return replace(state, faults=tuple(kept))


def _same(one: Fault, other: Fault) -> bool:
    fields = "reason", "action", "xid", "gi", "ci", "instances"
    return all(getattr(one, name) == getattr(other, name) for name in fields)


def _bind(fault: Fault, card: Gpu) -> Fault:
    if fault.whole_card or card.mig is None:
        return replace(fault, gi=None, ci=None)
    named = tuple(part.uuid for part in card.mig if reaches(fault.gi, fault.ci, part))
    return replace(fault, instances=named)


def close(state: GpuState, reason: str) -> GpuState:
    return replace(state, faults=tuple(f for f in state.faults if f.reason != reason))


def outlive(state: GpuState) -> GpuState:
    """After a reboot or a reset, the open faults last only until the start-up checks."""
    return replace(
        state,
        faults=tuple(replace(fault, outlived=True) for fault in state.faults),
        reading=None,
        driver_asks=0,
        memory_xid_at=None,
    )


def driver_now_asks(state: GpuState, recovery_action: int) -> GpuState:
    if recovery_action:
        return replace(state, driver_asks=recovery_action)
    if state.driver_asks in ENDED_BY_RESET:
        return outlive(state)
    return replace(close(state, "recovery_action") if state.driver_asks else state, driver_asks=0)


def redescribe(state: GpuState, card: Gpu, now: datetime) -> GpuState:
    """A fault of MIG instances goes when they do, unless it was in memory that others will get."""
    destroyed = _instances(state.card) - _instances(card)
    kept = []
    for fault in state.faults:
        if fault.xid in MEMORY_XIDS and destroyed.intersection(fault.instances):
            kept.append(_left_in_memory(fault))
        is_new = state.card is None or now - fault.time < _NEW_INSTANCE_WINDOW
        bound = _bind(fault, card) if is_new and not fault.instances else fault
        if bound.whole_card or bound.reached(card):
            kept.append(bound)
        elif fault.xid in MEMORY_XIDS and not fault.instances:
            # Its instance was gone before we heard of it, so it must not excuse the counters.
            state = replace(state, memory_xid_at=None)
    return replace(state, card=card, last_seen=now, faults=tuple(kept))


def _instances(card: Gpu | None) -> set[str]:
    return {part.uuid for part in card.mig or ()} if card else set()


def _left_in_memory(fault: Fault) -> Fault:
    """NVML hides pending remaps while instances exist, so one is assumed until it says none."""
    message = (
        f"Xid {fault.xid} was on a MIG instance that is gone, but its bad memory row is remapped "
        f"only by a reset. {ADVICE['reset_gpu']}"
    )
    return replace(fault, reason="remap_pending", message=message, gi=None, ci=None, instances=())


class DegradedOut:
    """Counts the fleet's GPUs that are out for being degraded, against the operator's cap."""

    def __init__(self, states: Mapping[str, GpuState], cap: int) -> None:
        self._states = states
        self._cap = cap
        self._out: set[str] = set()

    def note(self, state: GpuState) -> None:
        if state.node and state.has("degraded"):
            self._out.add(state.gpu)
        else:
            self._out.discard(state.gpu)

    def has_room(self, gpu: str) -> bool:
        """Whether this GPU may be among them. A forgotten GPU takes no place."""
        others = (other for other in self._out if other != gpu and other in self._states)
        return sum(1 for _ in others) < self._cap
