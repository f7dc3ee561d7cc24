"""Makes the MIG instances that the node's pods were given places for.

Each is noted as the agent's own before it is made, and all else is read from the driver each time.
So a crash at any point leaves at worst a GPU instance of ours with no compute instance, which the
next round destroys. After a reset or a reboot, the same rounds make the instances again.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn, Protocol, TypeVar

import structlog
from msgspec.structs import replace

from gpubus.cards import read_cards
from gpubus.model.mig_places import Place, read_places
from gpubus_node_agent.driver.base import BackendError, GpuCommand, PolledGpu
from gpubus_node_agent.driver.mig import (
    AwaitEvents,
    DestroyInstances,
    MakeInstance,
    MigDemand,
    SwitchMigOn,
)
from gpubus_node_agent.driver.worker import Polled
from gpubus_node_agent.hardware.mig_plan import Changes, plan, with_places
from gpubus_node_agent.node import Node
from gpubus_node_agent.settings import Sharing

log = structlog.get_logger()

T = TypeVar("T")

_RETRY_SECONDS = 1
_NO_CHANGES = Changes((), (), {})


class Driver(Protocol):
    async def run_command(self, gpu: str, command: GpuCommand, answer: type[T]) -> T: ...

    async def poll_afresh(self, gpu: str) -> PolledGpu: ...


class MigInstances:
    """Looks after the node's on-demand cards. It changes nothing until it knows the demand."""

    def __init__(
        self,
        node: Node,
        driver: Driver,
        sharing: Sharing,
        owned: set[str],
        save: Callable[[], bool],
    ) -> None:
        """`owned` holds the places of the agent's instances; `save` says whether it is on disk."""
        self.problems: dict[str, str] = {}  # why a wanted place has no instance, by id
        self._node, self._driver, self._sharing = node, driver, sharing
        self._owned, self._save = owned, save
        self._making: set[str] = set()  # The driver has yet to say whether these are ours.
        self._demand: MigDemand | None = None
        self._cards: dict[str, PolledGpu] = {}
        self._woken: dict[str, asyncio.Event] = {}  # by GPU
        self._new_gpus: asyncio.Queue[str] = asyncio.Queue()
        self._switch_tried: set[str] = set()
        self._warned: dict[str, str] = {}

    async def run(self) -> None:
        """Each card has a task, so that one which hangs keeps no other waiting."""
        if self._sharing.mig == "on-demand":
            self._node.on_health(self._wake_all)
            async with asyncio.TaskGroup() as tasks:
                while True:
                    tasks.create_task(self._look_after(await self._new_gpus.get()))

    def want(self, demand: MigDemand | None) -> None:
        if demand != self._demand:
            self._demand = demand
            self._wake_all()

    def describe(self, poll: Polled) -> Polled:
        """The poll, with an on-demand card's places as its devices."""
        card = poll.card
        layout = card and card.mig_layout
        if not card or not layout or not self._sharing.is_on_demand(card.gpu):
            return poll
        uuid = card.gpu.uuid
        if layout.problem or (card.gpu.mig is None and not layout.can_switch_on):
            turn_on = f"MIG mode is off; drain the card, and run `nvidia-smi -i {uuid} -mig 1`"
            self._warn(uuid, layout.problem or turn_on)
            self._cards.pop(uuid, None)
            return poll
        standing = {one.place.id for one in layout.instances} | self._making
        # A reset destroys them, and what stands there later may be someone else's.
        if gone := {p.id for p in read_places(self._owned) if p.gpu == uuid} - standing:
            self._owned -= gone
            self._save()
        self._cards[uuid] = card
        if uuid not in self._woken:
            self._woken[uuid] = asyncio.Event()
            self._new_gpus.put_nowait(uuid)
        self._woken[uuid].set()
        if card.gpu.mig is None:  # It must take no pod until it is in MIG mode.
            return replace(poll, card=replace(card, gpu=replace(card.gpu, mig=())))
        self._switch_tried.discard(uuid)
        fixed = self._sharing.with_devices(card.gpu, self._node.inventory.nvidia_plugin).devices
        return replace(poll, card=with_places(card, layout, fixed, self._owned - self._making))

    async def make(self, place: Place) -> None:
        """Raises `BackendError`."""
        self._owned.add(place.id)
        self._making.add(place.id)
        if not self._save():
            raise BackendError("the agent cannot write its journal, to note it first")
        made = await self._driver.run_command(place.gpu, MakeInstance(place), bool)
        self._making.discard(place.id)
        if not made:
            self._owned.discard(place.id)
            self._save()
            raise BackendError("its slices are taken")
        log.info("MIG instance made", place=place.id)

    def _wake_all(self) -> None:
        for woken in self._woken.values():
            woken.set()

    def _warn(self, gpu: str, problem: str) -> None:
        if self._warned.get(gpu) != problem:
            log.warning("MIG on demand", gpu=gpu, problem=problem)
        self._warned[gpu] = problem

    async def _look_after(self, gpu: str) -> NoReturn:
        while True:
            await self._woken[gpu].wait()
            self._woken[gpu].clear()
            try:
                problems = await self._round(gpu)
            except BackendError as error:
                problems = {place.id: str(error) for place in self._changes(gpu).make}
                self._warn(gpu, str(error))
            for place in read_places(list(self.problems)):
                if place.gpu == gpu:
                    del self.problems[place.id]
            self.problems |= problems
            if problems or self._has_work(gpu):
                await asyncio.sleep(_RETRY_SECONDS)
                self._woken[gpu].set()

    def _has_work(self, gpu: str) -> bool:
        changes = self._changes(gpu)
        return bool(changes.destroy or changes.make or self._may_switch_on(gpu))

    async def _round(self, gpu: str) -> dict[str, str]:
        """Returns why places are left without their instances."""
        await self._adopt(gpu)
        if not self._has_work(gpu):
            return self._changes(gpu).blocked
        if self._changes(gpu).destroy:  # An Xid on its way may yet forbid it.
            await self._driver.run_command(gpu, AwaitEvents(), bool)
        await self._driver.poll_afresh(gpu)
        self._making -= {place.id for place in read_places(self._making) if place.gpu == gpu}
        if self._may_switch_on(gpu):
            await self._switch_on(gpu)
        problems, refusal = {}, "its slices are taken"
        if unwanted := self._changes(gpu).destroy:
            try:
                await self._driver.run_command(gpu, DestroyInstances(unwanted), bool)
                log.info("MIG instances destroyed", places=[one.place.id for one in unwanted])
            except BackendError as error:
                refusal = f"the instance on its slices cannot be destroyed: {error}"
                self._warn(gpu, refusal)
            # Health must see them go before their ids are used again.
            await self._driver.poll_afresh(gpu)
        changes = self._changes(gpu)
        for place in changes.make:
            try:
                if any(one.place.overlaps(place) for one in changes.destroy):
                    problems[place.id] = refusal
                else:
                    await self.make(place)
            except BackendError as error:
                problems[place.id] = str(error)
                self._warn(gpu, f"{place.position}: {error}")
        await self._driver.poll_afresh(gpu)
        return changes.blocked | problems

    def _changes(self, gpu: str) -> Changes:
        card, demand = self._cards.get(gpu), self._demand
        if not (card and card.mig_layout and card.gpu.mig is not None and demand):
            return _NO_CHANGES
        wanted = [place for place in read_places(sorted(demand.places)) if place.gpu == gpu]
        inventory = self._node.inventory
        own = replace(inventory, gpus=tuple(one for one in inventory.gpus if one.uuid == gpu))
        withheld = {u for u, one in read_cards(own).items() if self._node.why_withheld(one)}
        return plan(card, card.mig_layout, wanted, self._owned, withheld)

    async def _adopt(self, gpu: str) -> None:
        """With its journal lost, the agent knows its instances by the containers that have them."""
        card, demand = self._cards.get(gpu), self._demand
        if card and card.mig_layout and demand:
            standing = {one.place.id for one in card.mig_layout.instances}
            if found := standing & demand.running - self._owned:
                self._owned |= found
                self._save()
                with suppress(BackendError):
                    await self._driver.poll_afresh(gpu)

    def _may_switch_on(self, gpu: str) -> bool:
        card, demand = self._cards.get(gpu), self._demand
        if not (card and card.gpu.mig is None and demand) or gpu in self._switch_tried:
            return False
        if gpu in demand.unsplit_gpus:
            self._warn(gpu, "MIG mode stays off until the pods that have the card have ended")
        return gpu not in demand.unsplit_gpus

    async def _switch_on(self, gpu: str) -> None:
        self._switch_tried.add(gpu)  # until it is seen to be on: trying again may cost the card
        if await self._driver.run_command(gpu, SwitchMigOn(), bool):
            log.info("MIG mode switched on", gpu=gpu)
            await self._driver.poll_afresh(gpu)
        else:
            self._warn(gpu, "MIG mode stays off while a process uses the card")
            self._switch_tried.discard(gpu)
