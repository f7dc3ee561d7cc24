"""Tells health, which knows nothing of Kubernetes, of Nodes that have been deleted."""

import asyncio
import time
from typing import NoReturn

import structlog

from gpubus.base.errors import UserError
from gpubus.bus.connection import BUS_ERRORS, Bus, NobodyAnsweredError
from gpubus.protocol import subjects
from gpubus.protocol.health import WHO, Forget, Forgotten
from gpubus_allocator.ledger.ledger import Ledger
from gpubus_allocator.ledger.node import NodeState

log = structlog.get_logger()

_ROUND_SECONDS = 0.5
_RETRY_SECONDS = 5.0
_LINGERING_SECONDS = 3600.0  # for which an agent may outlive its Node


class DeletedNodes:
    """Has a node forgotten when its Node goes. An agent that still runs brings it back, so the
    request is then repeated until that agent has stopped."""

    def __init__(self, ledger: Ledger) -> None:
        self._nodes = ledger.nodes
        self._registered: set[str] = set()  # had a Node at the last look
        self._just_deleted: set[str] = set()
        self._deleted_at: dict[str, float] = {}
        self._ask_at: dict[str, float] = {}

    async def run(self, bus: Bus) -> NoReturn:
        """Call once every Node has been seen."""
        while True:
            for name in self._due(time.monotonic()):
                await self._forget(bus, name)
            await asyncio.sleep(_ROUND_SECONDS)

    def _due(self, now: float) -> list[str]:
        nodes = self._nodes
        registered = {name for name, node in nodes.items() if node.facts}
        deleted, self._registered = self._registered - registered, registered
        self._deleted_at = {
            name: at
            for name, at in (self._deleted_at | dict.fromkeys(deleted, now)).items()
            if name not in registered and at > now - _LINGERING_SECONDS
        }
        self._ask_at = {
            name: self._ask_at.get(name, now)
            for name in nodes.keys() - registered
            if nodes[name].health and (name in self._deleted_at or _serves(nodes[name]))
        }
        self._just_deleted = (self._just_deleted | deleted) & self._ask_at.keys()
        return [name for name, due_at in self._ask_at.items() if due_at <= now]

    async def _forget(self, bus: Bus, name: str) -> None:
        if (node := self._nodes.get(name)) is None or node.facts:
            return
        self._ask_at[name] = time.monotonic() + _RETRY_SECONDS
        request = Forget(node=name, even_if_running=name in self._just_deleted)
        try:
            await bus.ask(subjects.FORGET(), request, Forgotten, WHO)
            log.info("had a deleted node forgotten", node=name)
        except (NobodyAnsweredError, *BUS_ERRORS):
            return
        except UserError as refusal:
            log.debug("a deleted node is not forgotten yet", node=name, cause=str(refusal))
        self._just_deleted.discard(name)


def _serves(node: NodeState) -> bool:
    """Whether its agent serves a kubelet. Other machines may share the bus, and have no Node."""
    return node.inventory is not None and node.inventory.delivery.mode != "none"
