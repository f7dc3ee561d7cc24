"""Keeps the stand-ins in the cluster equal to what the ledger and the queue call for."""

import asyncio
import time
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from functools import partial
from typing import NoReturn, TypeVar
from weakref import WeakValueDictionary

import structlog

from gpubus.kube.client import ApiError, Kube
from gpubus.kube.objects import Pod
from gpubus.kube.status_writer import StatusWriter
from gpubus.kube.watch import Watch
from gpubus.runtime.tasks import together
from gpubus_allocator.scheduling.actions import Assign
from gpubus_allocator.scheduling.loop import SchedulerLoop, WriteError
from gpubus_allocator.scheduling.writes import Failure
from gpubus_allocator.stand_ins import manifests
from gpubus_allocator.stand_ins.card_stand_ins import CardStandIns
from gpubus_allocator.stand_ins.machines import Machines
from gpubus_allocator.stand_ins.manifests import TEMPLATE, PodTemplate
from gpubus_allocator.stand_ins.needs import Need
from gpubus_allocator.stand_ins.shortage import ShortageSearch
from gpubus_allocator.stand_ins.store import StandInStore

log = structlog.get_logger()

T = TypeVar("T")

_ROUND_SECONDS = 0.5
_REST_FACTOR = 9  # so that rounds take a tenth of the time at most
_GIVE_WAY_SECONDS = 10.0
_SLICE_SECONDS = 0.002
_DELETERS = 4


class StandIns:
    """Every replica follows the stand-ins, which the ledger never sees. The leader writes them, in
    rounds that give way to the scheduler."""

    def __init__(self, kube: Kube, loop: SchedulerLoop, namespace: str) -> None:
        self._kube, self._loop, self._namespace = kube, loop, namespace
        self._ledger = ledger = loop.scheduler.ledger
        self.machines = Machines(ledger)
        self.on_cards = CardStandIns(ledger)
        self._store = StandInStore(kube, namespace)
        self._pending: set[str] = set()  # names: seen, or sent and perhaps created
        self._needs: dict[str, Need] = {}  # by name
        self._template: PodTemplate | None = None
        self._placing = asyncio.Event()  # a pending stand-in may have become surplus
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()  # by node

    def observe(self, pod: Pod) -> None:
        """Takes every pod of the watch, and passes on those that are no stand-ins."""
        node = pod.spec.node_name
        if not manifests.is_stand_in(pod, self._namespace):
            self._loop.observe(pod)
        elif node:
            self._store.observe(pod)
            self.on_cards.note(node, pod.metadata.name)
        else:
            self._store.observe(pod)
            self._pending.add(pod.metadata.name)
        self.on_cards.review(node)

    def forget(self, uid: str) -> None:
        if uid not in self._store.names:
            if booking := self._ledger.bookings.get(uid):
                self.on_cards.review(booking.node)
            self._loop.forget(uid)
        elif pod := self._store.forget(uid):
            self._pending.discard(pod.metadata.name)
            self.on_cards.discard(pod.spec.node_name, pod.metadata.name)
            self.on_cards.review(pod.spec.node_name)

    async def make_way(self, write: Assign) -> None:
        """Kubelet would reject a pod whose token a stand-in still has. No other Binding waits."""
        if self._pending:  # Until it has gone, an autoscaler counts the pod's CPU twice.
            self._placing.set()
        if write.pod.spec.node_name or not self.on_cards.are_in_the_way(write.node):
            return
        try:
            await self._delete_card_stand_ins(write.node)
        except ApiError as error:
            raise WriteError(f"a stand-in is in its way: {error}", Failure.REFUSED) from error

    async def run(self, on_beyond_quota: Callable[[set[str]], None]) -> None:
        """For the length of a term. Without the template there are no stand-ins."""
        path = f"/api/v1/namespaces/{self._namespace}/podtemplates"
        query = {"fieldSelector": f"metadata.name={TEMPLATE}"}
        self._template, writer = None, StatusWriter()
        watch = Watch(self._kube, path, PodTemplate, self._set_template, self._drop_template, query)
        rounds = self._rounds(watch.synced, writer, on_beyond_quota)
        await together(watch.run(), writer.run(after=self._loop.keeping_up), rounds)

    def _set_template(self, template: PodTemplate | None) -> None:
        self._template = template
        self.on_cards.review_all()

    def _drop_template(self, uid: str) -> None:
        if self._template and self._template.metadata.uid == uid:
            self._set_template(None)

    async def _rounds(
        self, synced: asyncio.Event, writer: StatusWriter, tell: Callable[[set[str]], None]
    ) -> NoReturn:
        seconds = 0.0
        while True:
            await asyncio.sleep(_REST_FACTOR * seconds)
            await _wait(self._placing, _ROUND_SECONDS)
            await _wait(self._loop.keeping_up, _GIVE_WAY_SECONDS)
            self._placing.clear()
            if not (synced.is_set() and self._loop.may_decide()):
                continue
            self._store.end_pauses(time.monotonic())
            nodes = self.on_cards.due()
            search = ShortageSearch(self._loop.scheduler, self.machines)
            shortage, seconds = await _in_slices(search.run())
            tell(shortage.beyond_quota)
            self._needs = manifests.pending_names(shortage.needs) if self._template else {}
            # Placed shares must stop asking before their cards look taken, or they count twice.
            await self._delete_pending()
            seconds += (await _in_slices(self._queue_writes(writer, nodes)))[1]

    def _queue_writes(
        self, writer: StatusWriter, nodes: Iterable[str]
    ) -> Generator[None, None, None]:
        for node in nodes:
            yield
            if self._surplus(node) or self._missing(node):
                writer.put((node,), partial(self._set_card_stand_ins, node))
        for name in self._needs:
            if not (self._store.is_marked(name) or self._store.is_paused(name)):
                writer.put(name, partial(self._add_pending, name))

    def _surplus(self, node: str) -> list[str]:
        present = self.on_cards.on(node)
        wanted = self.on_cards.wanted(node) if present and self._template else ()
        return [name for name in present if name not in wanted or self._store.has_ended(name)]

    def _missing(self, node: str) -> list[str]:
        wanted = (
            self.on_cards.wanted(node) if self._template and self.on_cards.may_add(node) else ()
        )
        return [
            one for one in wanted if not (one in self._store.seen or self._store.is_paused(one))
        ]

    async def _delete_card_stand_ins(self, node: str) -> None:
        async with self._locks.setdefault(node, asyncio.Lock()):  # after one that is being made
            for name in self._surplus(node):
                await self._store.delete(name)
                self.on_cards.discard(node, name)

    async def _set_card_stand_ins(self, node: str) -> None:
        await self._delete_card_stand_ins(node)
        for name in sorted(self._missing(node)):
            async with self._locks.setdefault(node, asyncio.Lock()):
                if self._template and name in self._missing(node):
                    self.on_cards.note(node, name)
                    gpu = self._ledger.names.gpu
                    await self._store.create(
                        manifests.card_stand_in(self._template, name, node, gpu)
                    )

    async def _delete_pending(self) -> None:
        async def work() -> None:
            for name in surplus:
                await self._store.delete(name)
                self._pending.discard(name)

        surplus = iter(self._pending - self._needs.keys())
        try:
            await together(*(work() for _ in range(_DELETERS)))
        except ApiError as error:
            log.warning("cannot delete a stand-in", cause=str(error))

    async def _add_pending(self, name: str) -> None:
        need, store = self._needs.get(name), self._store
        if need and self._template and not store.is_marked(name):
            self._pending.add(name)
            manifest = manifests.pending(self._template, name, need, self._ledger.names.gpu)
            if name in store.seen or await store.create(manifest):
                await store.mark_unschedulable(name)


async def _wait(event: asyncio.Event, most_seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(most_seconds):
            await event.wait()


async def _in_slices(steps: Generator[None, None, T]) -> tuple[T, float]:
    """Gives way to other work between slices. Also returns the seconds that the steps took."""
    seconds = 0.0
    while True:
        began = time.monotonic()
        try:
            while time.monotonic() < began + _SLICE_SECONDS:
                next(steps)
        except StopIteration as end:
            return end.value, seconds + time.monotonic() - began
        seconds += time.monotonic() - began
        await asyncio.sleep(0)
