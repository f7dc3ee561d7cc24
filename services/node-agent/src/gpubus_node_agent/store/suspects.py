"""Which unjudged events may take a card out of service. No I/O."""

from collections.abc import Iterable

from msgspec.structs import asdict

from gpubus.model.devices import MigInstance
from gpubus.protocol.agent import Event, Reading
from gpubus.xids import meaning

LastReading = tuple[str, Reading]  # with its boot

_MILD_ACTIONS = ("ignore", "restart_app")
_NO_INSTANCE = (None, 0xFFFFFFFF)


def may_be_grave(event: Event, before: LastReading | None = None) -> bool:
    """Goes by NVIDIA's catalog, since the agent does not know health's overrides."""
    if event.kind == "check":
        # Health opens a fault only for a change, so that an operator's clear stands.
        known = before[1] if before and before[0] == event.boot else Reading()
        now = asdict(event.reading or known)
        changed = {name: value for name, value in now.items() if value != getattr(known, name)}
        return Reading(**changed).may_be_grave
    if event.kind == "xid" and event.xid is not None:
        _, action, decided_by = meaning(event.xid)
        if decided_by == "driver" and event.recovery_action is not None:
            return event.recovery_action != 0
        return action not in _MILD_ACTIONS
    if event.repair:
        return event.repair.active or event.repair.step == "failed"
    return event.kind not in ("reset", "clear", "gone")  # A card that is gone is not given out.


def find_suspects(events: Iterable[Event], before: LastReading | None) -> list[Event]:
    """Of one GPU's events in order, the first that may be grave for each MIG scope."""
    suspects: dict[tuple[int | None, int | None], Event] = {}
    for event in events:
        if may_be_grave(event, before):
            suspects.setdefault((event.gi, event.ci), event)
        if event.reading:
            before = event.boot, event.reading
    return list(suspects.values())


def may_reach(event: Event, mig: MigInstance | None) -> bool:
    return mig is None or (
        event.gi in (*_NO_INSTANCE, mig.gi) and event.ci in (*_NO_INSTANCE, mig.ci)
    )


def describe(event: Event) -> str:
    if event.kind == "xid":
        return f"Xid {event.xid}"
    if event.kind == "repair":
        return "a step of its repair"
    return "an operator's hold" if event.kind == "hold" else "a sign of a fault"
