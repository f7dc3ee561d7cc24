"""The fleet's inventory and health, replayed from the bus."""

import asyncio
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NoReturn

from msgspec.structs import replace
from nats.aio.msg import Msg

from gpubus.bus.connection import Bus
from gpubus.bus.replay import Replay
from gpubus.protocol.health import (
    BUS_AWAY,
    DEFAULT_SILENCE_SECONDS,
    HEALTH_AWAY,
    NodeHealth,
    StoredConfirmation,
    expired,
)
from gpubus.protocol.inventory import Inventory
from gpubus.protocol.messages import decode
from gpubus.protocol.subjects import FLEET_STREAM, INVENTORY, STORED_CONFIRMATION, SUMMARY
from gpubus.runtime.tasks import together

_CHECK_SECONDS = 0.1
_SUMMARY_LOST = "NATS has lost this node's verdicts, and health has not judged it since."


class FleetView:
    """Every node's inventory and verdicts, and whether the verdicts can be trusted now.

    Through an outage `health` keeps what was last known, and `problem` says once that has expired.
    `on_change` gets a node's name, also when the node has been forgotten. `on_trust_change` is
    called when `problem` or `following` has changed.
    """

    def __init__(
        self,
        on_change: Callable[[str], None] = lambda _: None,
        *,
        node: str | None = None,
        on_trust_change: Callable[[], None] = lambda: None,
    ) -> None:
        self.inventories: dict[str, Inventory] = {}
        self.health: dict[str, NodeHealth] = {}
        self.caught_up = asyncio.Event()
        self._on_change = on_change
        self._on_trust_change = on_trust_change
        self._newly_heard: set[str] = set()  # nodes whose inventory is newer than their summary
        # NATS 2.9 takes one filter for each consumer, and refuses one that spans two subjects.
        self._subjects = (
            [STORED_CONFIRMATION, INVENTORY(node), SUMMARY(node)] if node else ["gpubus.*.*"]
        )
        self._replays: dict[str, Replay] = {}  # by subject
        self._not_replayed: set[str] = set()  # nodes whose summary is from an earlier replay
        self._was_read = False
        self._confirmed_until: float | None = None  # None until health has confirmed anything
        self._trusted_until = 0.0
        self._reported = False, BUS_AWAY

    @property
    def following(self) -> bool:
        """Whether what is stored reaches this view. It turns false within 2 s of a break."""
        return bool(self._replays) and all(one.is_current for one in self._replays.values())

    @property
    def problem(self) -> str:
        """Why no device can be called healthy now, as a sentence, or nothing."""
        if time.monotonic() < self._trusted_until:
            return ""
        return HEALTH_AWAY if self.following or self._was_read else BUS_AWAY

    def current_health(self, node: str) -> NodeHealth | None:
        """The node's verdicts, with healthy devices unknown while there is a `problem`."""
        health, problem = self.health.get(node), self.problem
        return _expired(health, problem) if health and problem else health

    def healthy_devices(self, node: str) -> Iterator[str]:
        for group in health.groups if (health := self.current_health(node)) else ():
            if group.state == "healthy":
                yield from group.devices

    async def read(self, bus: Bus) -> None:
        """Takes what is stored now, and does not follow."""
        for subject in self._subjects:
            receive, on_replay = partial(self._receive, subject), partial(self._begin, subject)
            await bus.read(FLEET_STREAM, subject, receive, on_replay=on_replay)
        self._was_read = True
        self._extend_trust()

    async def follow(self, bus: Bus) -> None:
        """Runs until cancelled."""
        replayed = {subject: asyncio.Event() for subject in self._subjects}

        async def keep_checking() -> NoReturn:
            for event in replayed.values():
                await event.wait()
            while True:
                self._check_trust()
                self.caught_up.set()
                await asyncio.sleep(_CHECK_SECONDS)

        parts = (
            bus.follow(FLEET_STREAM, s, partial(self._receive, s), done, partial(self._begin, s))
            for s, done in replayed.items()
        )
        await together(keep_checking(), *parts)

    def _begin(self, subject: str, replay: Replay) -> None:
        self._replays[subject] = replay
        if subject == self._subjects[-1]:
            self._not_replayed = set(self.health)

    def _check_trust(self) -> None:
        # A confirmation counts only once the summaries around it have been read.
        if self.following:
            self._extend_trust()
        if self._reported != (now := (self.following, self.problem)):
            self._reported = now
            self._on_trust_change()

    def _extend_trust(self) -> None:
        if self._confirmed_until is None:
            # Health is of a release without confirmations, so only the bus can be vouched for.
            self._trusted_until = time.monotonic() + DEFAULT_SILENCE_SECONDS
        elif self._trusted_until != self._confirmed_until:
            self._trusted_until = self._confirmed_until
            # A confirmation covers the summaries that are stored, and not those that NATS lost.
            lost, self._not_replayed = self._not_replayed, set()
            for node in lost:
                self.health[node] = _expired(self.health[node], _SUMMARY_LOST)
                self._on_change(node)

    def _receive(self, replayed_subject: str, message: Msg) -> None:
        if message.subject == STORED_CONFIRMATION:
            valid_seconds = decode(message.data, StoredConfirmation).valid_seconds
            age_seconds = self._replays[replayed_subject].age_seconds(message)
            self._confirmed_until = time.monotonic() + valid_seconds - age_seconds
        elif message.subject.startswith(INVENTORY.prefix):
            inventory = decode(message.data, Inventory)
            self.inventories[inventory.node] = inventory
            self._newly_heard.add(inventory.node)
            self._on_change(inventory.node)
        else:
            self._receive_summary(decode(message.data, NodeHealth))

    def _receive_summary(self, health: NodeHealth) -> None:
        self.health[health.node] = health
        if health.forgotten and health.node not in self._newly_heard:
            del self.health[health.node]
            self.inventories.pop(health.node, None)
        self._newly_heard.discard(health.node)
        self._not_replayed.discard(health.node)
        self._on_change(health.node)


def _expired(health: NodeHealth, problem: str) -> NodeHealth:
    return replace(health, groups=tuple(expired(group, problem) for group in health.groups))
