"""Merges the driver's Xids and the kernel log's into one event for each fault."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

from gpubus.protocol.agent import Source
from gpubus.xids import meaning
from gpubus_node_agent.hardware.xid_duplicates import XidDuplicates, XidKey, XidSource
from gpubus_node_agent.node import Node

EVIDENCE_WAIT_SECONDS = 1.0


@dataclass(eq=False)
class _DelayedXid:
    """An Xid whose number alone does not say how grave it is."""

    key: XidKey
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
        self._duplicates = XidDuplicates()
        self._delayed: dict[str, list[_DelayedXid]] = {}

    @property
    def has_delayed(self) -> bool:
        return any(self._delayed.values())

    def add(self, key: XidKey, origin: XidSource, text: str = "") -> None:
        gpu, xid, _, _ = key
        decided_by = meaning(xid).decided_by
        if not self._duplicates.is_new(key, origin, time.monotonic()):
            if origin == "driver" or decided_by != "text":
                return
            waiting = (d for d in self._delayed.get(gpu, ()) if d.key == key and d.awaits_text)
            if delayed := next(waiting, None):
                delayed.text, delayed.awaits_poll = text, 0
                self._release(delayed)
                return
            # The words came too late for that event, and may be graver than it was.
        source: Source = "driver" if origin == "driver" else "kernel_log"
        delayed = _DelayedXid(key, source, self._node.events.log_position, text, False, 0)
        if decided_by == "code" or (decided_by == "text" and text):
            self._record(delayed)
            self._poll_now(gpu)
            return
        delayed.awaits_text = decided_by == "text" and self._has_log
        delayed.awaits_poll = self._poll_now(gpu)
        if delayed.awaits_text or delayed.awaits_poll:
            loop = asyncio.get_running_loop()
            delayed.timer = loop.call_later(EVIDENCE_WAIT_SECONDS, self._release, delayed)
            self._delayed.setdefault(gpu, []).append(delayed)
            self._node.delayed_xids[gpu] += 1
        else:
            self._record(delayed)

    def polled(self, gpu: str, request: int, recovery_action: int | None) -> None:
        self.recovery_actions[gpu] = recovery_action
        for delayed in list(self._delayed.get(gpu, ())):
            if request >= delayed.awaits_poll:
                delayed.awaits_poll = 0
                if not delayed.awaits_text:
                    self._release(delayed)

    def flush(self, gpu: str) -> None:
        """Records what is delayed, and treats whatever comes next as new."""
        for delayed in list(self._delayed.get(gpu, ())):
            self._release(delayed)
        self._duplicates.forget(gpu)

    def _release(self, delayed: _DelayedXid) -> None:
        if delayed.timer:
            delayed.timer.cancel()
        gpu = delayed.key[0]
        self._delayed[gpu].remove(delayed)
        self._node.delayed_xids[gpu] -= 1
        self._record(delayed)

    def _record(self, delayed: _DelayedXid) -> None:
        gpu, xid, gi, ci = delayed.key
        self._node.record(
            gpu,
            "xid",
            delayed.source,
            xid=xid,
            gi=gi,
            ci=ci,
            text=delayed.text,
            log_position=delayed.log_position,
            # An answer from before the Xid would excuse it wrongly.
            recovery_action=None if delayed.awaits_poll else self.recovery_actions.get(gpu),
        )
