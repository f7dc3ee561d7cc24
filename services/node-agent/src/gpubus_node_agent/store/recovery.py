"""Makes a journal safe to use after damage: no fault is dropped, none is healed."""

import secrets
from typing import Any

import msgspec
import structlog
from msgspec import Struct
from msgspec.structs import replace

from gpubus.protocol.agent import Event, Progress
from gpubus.protocol.messages import BadMessageError, decode, encode
from gpubus.protocol.repair import Repair
from gpubus_node_agent.store.event_queue import PROGRESS, READING
from gpubus_node_agent.store.journal import Journal
from gpubus_node_agent.store.suspects import LastReading, may_be_grave

log = structlog.get_logger()

_PLAIN_VALUES: dict[str, Any] = {
    "unhealthy": dict[str, str],
    "repairs": dict[str, Repair],  # not salvaged: health has a copy of each that is under way
    "reboot_asked": tuple[str, float],
    "gpu_clients": dict[str, float],
}


def recover(journal: Journal, hardware_state: type[Struct]) -> None:
    """Call it before anything else reads the journal. Afterwards every row can be decoded."""
    for node in journal.nodes:
        named = {n: _value(n, body, hardware_state) for n, body in journal.named(node).items()}
        events = [_event(body, node) for body in journal.events(node)]
        if journal.was_damaged or None in named.values() or None in events:
            _salvage(journal, node, named, [event for event in events if event])


def _salvage(journal: Journal, node: str, named: dict[str, Any], events: list[Event]) -> None:
    """Starts the node's journal again under a new id, with whatever speaks against a card.

    The kernel log is then read from its start, which finds lost Xids. The new id tells health to
    skip the lines that it has judged.
    """
    journal.forget(node)
    journal_id = secrets.token_hex(6)
    for name, value in named.items():
        if isinstance(value, Progress):
            journal.put(node, name, encode(replace(value, judged=0)))
        elif name == "hardware" and value:
            journal.put(node, name, encode(replace(value, log_position=-1, missing_slots=set())))
        elif name in ("unhealthy", "reboot_asked") and value:
            journal.put(node, name, encode(value))
    # A reset, a clear or a clean reading may have come before a fault that is lost. A check still
    # tells health of the boot, which must not seem to come after the faults.
    salvaged = [event for event in events if event.kind == "check" or may_be_grave(event)]
    for event in salvaged:
        # Health would take a log position as proof that the lines before it have been judged.
        source = "driver" if event.source == "kernel_log" else event.source
        kept = replace(event, journal=journal_id, source=source, log_position=-1, reading=None)
        journal.add_event(node, event.gpu, event.seq, encode(kept))
    journal.put(node, "id", journal_id.encode())
    log.error("journal is damaged; salvaged", node=node, unjudged_events=len(salvaged))


def _value(name: str, body: bytes, hardware_state: type[Struct]) -> Any:
    """None if it is unreadable."""
    if name == "id":
        return body if body.isalnum() else None
    if name.startswith(PROGRESS):
        progress = _decoded(body, Progress)
        return progress if progress and name == PROGRESS + progress.gpu else None
    if name.startswith(READING):
        return _decoded(body, LastReading)
    if name == "hardware":
        return _decoded(body, hardware_state)
    return _decoded(body, _PLAIN_VALUES[name]) if name in _PLAIN_VALUES else None


def _decoded(body: bytes, kind: Any) -> Any:
    try:
        return msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


def _event(body: bytes, node: str) -> Event | None:
    try:
        event = decode(body, Event)
    except BadMessageError:
        return None
    return event if event.node == node else None
