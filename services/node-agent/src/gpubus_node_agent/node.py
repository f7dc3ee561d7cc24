"""One node, real or simulated: its inventory, its events and the commands that it takes."""

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Protocol, TypeVar

import msgspec
from msgspec.structs import replace

from gpubus.base.errors import UserError, suggest
from gpubus.cards import Card
from gpubus.model.ascend import Chip
from gpubus.model.devices import Gpu, LogicalDevice, owner_uuid
from gpubus.pods.tenants import Tenant
from gpubus.protocol.agent import Command, Event, EventKind, Outcome, Receipt, Source
from gpubus.protocol.health import NodeHealth
from gpubus.protocol.inventory import Delivery, Inventory, NvidiaPlugin
from gpubus.protocol.messages import encode
from gpubus.protocol.repair import Rehearsal, RepairOrders
from gpubus_node_agent.driver.mig import MigDemand
from gpubus_node_agent.driver.samples import Sampled
from gpubus_node_agent.store.event_queue import EventQueue
from gpubus_node_agent.store.journal import Journal
from gpubus_node_agent.store.suspects import describe, may_reach

T = TypeVar("T")

JUDGEMENT_WAIT_SECONDS = 5
OPERATOR = "an operator"


class Repairs(Protocol):
    """The repairs of a node's cards. `start` and `cancel` return the repair's id."""

    def start(self, gpu: str, rehearsal: Rehearsal | None = None) -> str: ...

    def cancel(self, gpu: str) -> str: ...

    def before_clear(self, gpu: str) -> None:
        """Refuses while the GPU is being repaired."""

    def on_orders(self, message: RepairOrders) -> None: ...


class Hardware(Protocol):
    """The cards behind a node. It tells the node of them through `record` and `set_gpus`."""

    @property
    def repairs(self) -> Repairs: ...

    makes_mig_instances: bool

    async def run(self) -> None: ...

    def want_mig_instances(self, demand: MigDemand | None) -> None: ...

    async def pause(self, by: str, paused: bool) -> None:
        """Returns once the driver has been let go of, if anyone's pause stands."""

    def before_clear(self, gpu: str) -> None:
        """Records whatever has already happened, so that the clear comes after it."""

    def record_reset(self, gpu: str, evidence: str) -> None:
        """This GPU has been reset, though the driver may not show it."""

    def poll_all(self) -> None:
        """Reads every card again, without waiting for its turn."""

    def account_for(self, gpu: str) -> None:
        """Health expects this GPU here."""

    def device_nodes(self, uuid: str) -> list[str]: ...


class Signal:
    """Wakes all who wait for a condition to look at it again."""

    def __init__(self) -> None:
        self._event: asyncio.Event | None = None

    def notify(self) -> None:
        if self._event:
            self._event.set()
            self._event = None

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            self._event = self._event or asyncio.Event()
            await self._event.wait()


class Node:
    """What the agent knows of one node, whichever hardware is behind it."""

    def __init__(
        self,
        inventory: Inventory,
        journal: Journal,
        boot: str,
        chips: Mapping[str, Chip],
        make_hardware: Callable[["Node"], Hardware],
    ) -> None:
        self.name = inventory.node
        self.boot = boot
        self.inventory = inventory
        self.events = EventQueue(self.name, journal, boot)
        self.delayed_xids: Counter[str] = Counter()  # by GPU: seen, but not yet recorded
        self.chips = chips
        self.surveyed = asyncio.Event()  # The first inventory and start-up checks are recorded.
        self.knows_health = asyncio.Event()  # Only a node that serves a kubelet follows it.
        self.on_event: Callable[[Node], None] = lambda _: None
        self.samples: dict[str, tuple[float, Sampled]] = {}  # by GPU, with the monotonic time
        self.tenants: Callable[[], list[Tenant] | None] = lambda: None  # None: not known
        self._published: Inventory | None = None
        self._progressed = Signal()
        self._journal = journal
        # Remembered, so that a restart while the bus is away hands out no broken card.
        self._unhealthy = self.stored("unhealthy", dict[str, str]) or {}
        self._inventory_callbacks: list[Callable[[], None]] = []
        self._health_callbacks: list[Callable[[], None]] = []
        self.hardware = make_hardware(self)

    def record(self, gpu: str, kind: EventKind, source: Source = "driver", **fields: Any) -> Event:
        event = self.events.add(gpu, kind, source, **fields)
        self.on_event(self)
        self._notify_health()
        return event

    def stored(self, name: str, kind: type[T]) -> T | None:
        body = self._journal.named(self.name).get(name)
        return msgspec.json.decode(body, type=kind) if body else None

    def store(self, name: str, value: object) -> None:
        """Commits it at once, with the events recorded so far. `recovery` must know the name."""
        self._journal.put(self.name, name, encode(value))
        self._journal.commit()

    async def until_judged(self, gpus: Sequence[str], seconds: float) -> bool:
        """Whether health has, within that time, judged all that these GPUs have recorded."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._progressed.until(lambda: not any(map(self.events.has_unjudged, gpus)))
                return True
        return False

    def set_gpus(self, gpus: tuple[Gpu, ...], driver_version: str | None) -> None:
        self._set_inventory(replace(self.inventory, gpus=gpus, driver_version=driver_version))
        self.surveyed.set()

    def _set_inventory(self, inventory: Inventory) -> None:
        self.inventory = inventory
        for callback in self._inventory_callbacks:
            callback()

    def mark_published(self, inventory: Inventory) -> None:
        self._published = inventory
        self._progressed.notify()

    def is_published(self) -> bool:
        return self._published == self.inventory

    def receive(self, receipt: Receipt) -> None:
        if receipt.journal == self.events.id:
            known = self.events.gpus
            for progress in receipt.gpus:
                self.events.acknowledge(progress)
                if progress.gpu not in known:
                    self.hardware.account_for(progress.gpu)
            self._progressed.notify()
            self._notify_health()

    def receive_health(self, summary: NodeHealth) -> None:
        failed = (group for group in summary.groups if group.state == "unhealthy")
        self._unhealthy = {device: group.message for group in failed for device in group.devices}
        self._journal.put(self.name, "unhealthy", encode(self._unhealthy))
        self._notify_health()

    def _notify_health(self) -> None:
        for callback in self._health_callbacks:
            callback()

    async def obey(self, command: Command) -> Outcome:
        if command.kind == "resume" and command.gpu:
            self._require_gpu(command.gpu)
            self.hardware.record_reset(command.gpu, "an operator says so")
        if command.kind in ("pause", "resume"):
            await self.hardware.pause(OPERATOR, command.kind == "pause")
            return Outcome(judged=True)
        if command.kind in ("repair", "cancel_repair"):
            return await self._obey_repair(command)
        event = self._record_command(command)
        with suppress(TimeoutError):
            async with asyncio.timeout(JUDGEMENT_WAIT_SECONDS):
                await self._progressed.until(lambda: self.events.is_judged(event))
        return Outcome(event_id=event.id, judged=self.events.is_judged(event))

    async def _obey_repair(self, command: Command) -> Outcome:
        gpu, repairs = command.gpu, self.hardware.repairs
        self._require_gpu(gpu)
        cancels = command.kind == "cancel_repair"
        repair_id = repairs.cancel(gpu) if cancels else repairs.start(gpu, command.rehearsal)
        judged = await self.until_judged([gpu], JUDGEMENT_WAIT_SECONDS)
        return Outcome(event_id=repair_id, judged=judged)

    def _record_command(self, command: Command) -> Event:
        gpu = command.gpu
        self._require_gpu(gpu)
        if self.events.is_overfull(gpu):
            raise UserError(f"too many events of {gpu} are waiting; is `gpubus health` running?")
        if command.kind == "clear":
            self.hardware.repairs.before_clear(gpu)
            self.hardware.before_clear(gpu)
        if command.kind != "inject":
            kind: EventKind = "hold" if command.kind == "hold" else "clear"
            return self.record(gpu, kind, "operator", text=command.text)
        if not self.inventory.simulated:
            raise UserError(f"{self.name} has real GPUs; only a simulated agent accepts inject")
        if command.xid is None:
            raise UserError("inject needs an Xid")
        return self.record(
            gpu, "xid", "operator", xid=command.xid, gi=command.gi, ci=command.ci, text=command.text
        )

    def _require_gpu(self, name: str) -> None:
        if name not in self.events.gpus:
            raise UserError(self._no_such_gpu(name))

    def _no_such_gpu(self, name: str) -> str:
        for gpu in self.inventory.gpus:
            if owner_uuid(name) in (gpu.uuid, *(part.uuid for part in gpu.mig or ())):
                return f"{name} is a device of the GPU {gpu.uuid}; name the GPU"
        present = [gpu.uuid for gpu in self.inventory.gpus]
        hint = suggest(name, present) if len(present) > 8 else ""
        return f"node {self.name} has no GPU {name}{hint or '; it has ' + ', '.join(present)}"

    # What delivery asks of its host.

    def on_inventory(self, callback: Callable[[], None]) -> None:
        self._inventory_callbacks.append(callback)

    def set_delivery(self, delivery: Delivery) -> None:
        self._set_inventory(replace(self.inventory, delivery=delivery))

    def set_nvidia_plugin(self, plugin: NvidiaPlugin) -> None:
        self._set_inventory(replace(self.inventory, nvidia_plugin=plugin))
        self.hardware.poll_all()

    @property
    def makes_mig_instances(self) -> bool:
        return self.hardware.makes_mig_instances

    def want_mig_instances(self, demand: MigDemand | None) -> None:
        self.hardware.want_mig_instances(demand)

    async def inventory_published(self) -> None:
        await self._progressed.until(self.is_published)

    def on_health(self, callback: Callable[[], None]) -> None:
        self._health_callbacks.append(callback)

    def why_withheld(self, card: Card) -> str | None:
        gpu = card.gpu.uuid
        # A receipt ends the wait for judgement, and may come before the summary of its verdict.
        by_receipt = self.events.last_verdicts(gpu).get(card.uuid)
        if fault := self._unhealthy.get(card.devices[0].id, by_receipt):  # Replicas fail together.
            return f"{card.uuid} is unhealthy: {fault}"
        for event in self.events.suspects(gpu):
            if may_reach(event, card.mig):
                return f"{card.uuid} is waiting for health to judge {describe(event)}"
        if self.delayed_xids[gpu]:
            return f"{card.uuid} is waiting for health to judge an Xid"
        return None

    async def device_nodes(self, gpu: Gpu, device: LogicalDevice) -> list[str]:
        return self.hardware.device_nodes(owner_uuid(device.id))
