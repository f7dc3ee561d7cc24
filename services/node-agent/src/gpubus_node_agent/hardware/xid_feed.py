"""Merges the driver's Xids and the kernel log's into one event for each fault."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

from gpubus.protocol.agent import Source
from gpubus.xids import meaning
from gpubus_node_agent.hardware.xid_duplicates import Fault, XidDuplicates, XidSource
from gpubus_node_agent.node import Node

EVIDENCE_WAIT_SECONDS = 1.0


@dataclass(eq=False)
class _DelayedXid:
    """An Xid whose number alone does not say how grave it is."""

    fault: Fault
    source: Source
    log_position: int
    text: str
    awaits_text: bool
    awaits_poll: int  # the request, or 0
    timer: asyncio.TimerHandle | None = None


class XidFeed:
    """Delays an Xid briefly, so that its two sources can be recorded as one event."""

    def __init__(self, node: Node, poll_now: Callable[[str], int], has_log: bool) -> None:
        """`poll_now` returns the request's number, or 0 if nobody will answer it."""
        self.recovery_actions: dict[str, int | None] = {}
        self._node = node
        self._poll_now = poll_now
        self._has_log = has_log
        self._sightings = XidDuplicates()
        self._held: dict[str, list[_DelayedXid]] = {}

    @property
    def holding(self) -> bool:
        return any(self._held.values())

    def add(self, fault: Fault, witness: XidSource, text: str = "") -> None:
        gpu, xid, _, _ = fault
        decided_by = meaning(xid).decided_by
        if not self._sightings.is_new(fault, witness, time.monotonic()):
            if witness == "driver" or decided_by != "text":
                return
            waiting = (h for h in self._held.get(gpu, ()) if h.fault == fault and h.awaits_text)
            if held := next(waiting, None):
                held.text, held.awaits_poll = text, 0
                self._release(held)
                return
            # The words came too late for that event, and may be graver than it was.
        source: Source = "driver" if witness == "driver" else "kernel_log"
        held = _DelayedXid(fault, source, self._node.outbox.log_position, text, False, 0)
        if decided_by == "code" or (decided_by == "text" and text):
            self._record(held)
            self._poll_now(gpu)
            return
        held.awaits_text = decided_by == "text" and self._has_log
        held.awaits_poll = self._poll_now(gpu)
        if held.awaits_text or held.awaits_poll:
            loop = asyncio.get_running_loop()
            held.timer = loop.call_later(EVIDENCE_WAIT_SECONDS, self._release, held)
            self._held.setdefault(gpu, []).append(held)
        else:
            self._record(held)

    def polled(self, gpu: str, request: int, recovery_action: int | None) -> None:
        self.recovery_actions[gpu] = recovery_action
        for held in list(self._held.get(gpu, ())):
            if request >= held.awaits_poll:
                held.awaits_poll = 0
                if not held.awaits_text:
                    self._release(held)

    def flush(self, gpu: str) -> None:
        """Records what is held, and treats whatever comes next as new."""
        for held in list(self._held.get(gpu, ())):
            self._release(held)
        self._sightings.forget(gpu)

    def _release(self, held: _DelayedXid) -> None:
        if held.timer:
            held.timer.cancel()
        self._held[held.fault[0]].remove(held)
        self._record(held)

    def _record(self, held: _DelayedXid) -> None:
        gpu, xid, gi, ci = held.fault
        self._node.record(
            gpu,
            "xid",
            held.source,
            xid=xid,
            gi=gi,
            ci=ci,
            text=held.text,
            log_position=held.log_position,
            # An answer from before the Xid would excuse it wrongly.
            recovery_action=None if held.awaits_poll else self.recovery_actions.get(gpu),
        )
