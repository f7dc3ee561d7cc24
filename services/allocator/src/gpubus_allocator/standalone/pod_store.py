"""The entrance without a cluster: pods come from the bus, and a stream is their store."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime
from typing import NoReturn
from uuid import uuid4

from msgspec.structs import replace
from nats.aio.msg import Msg

from gpubus.base.errors import UserError
from gpubus.bus.connection import BUS_ERRORS, RETRY_SECONDS, Bus
from gpubus.kube.objects import Pod, PodStatus
from gpubus.pods.hami import is_assignment_annotation
from gpubus.pods.resource_names import RefusedError
from gpubus.protocol import subjects
from gpubus.protocol.allocations import Allocation
from gpubus.protocol.allocator import Allocations, PodName, Submission
from gpubus.protocol.messages import Message, decode
from gpubus_allocator.admission.refusals import read_supported
from gpubus_allocator.bus.announcer import Announcer
from gpubus_allocator.queries.explanation import current_state
from gpubus_allocator.scheduling import outcomes
from gpubus_allocator.scheduling.actions import Assign, Report, Touch
from gpubus_allocator.scheduling.loop import SchedulerLoop, WriteError
from gpubus_allocator.scheduling.plan import admit_without_cluster, obstacle_without_cluster
from gpubus_allocator.scheduling.scheduler import Scheduler
from gpubus_allocator.scheduling.writes import Failure

_DECISION_SECONDS = 5.0


class StoredPod(Message, frozen=True, kw_only=True):
    pod: Pod


class StandalonePods:
    """The `PodStore` on the bus, and the requests that feed it."""

    def __init__(self, bus: Bus, announcer: Announcer, scheduler: Scheduler) -> None:
        self.loop = SchedulerLoop(scheduler, self)
        self._scheduler = scheduler
        self._bus = bus
        self._announcer = announcer
        self._pods: dict[str, Pod] = {}  # by namespace/name
        self._undecided: set[str] = set()
        self._decided = asyncio.Event()
        self._lock = asyncio.Lock()  # orders a pod's release against its writes

    async def load(self) -> None:
        def restore(message: Msg) -> None:
            self._accept(decode(message.data, StoredPod).pod)

        await self._bus.read(subjects.POD_STREAM, subjects.PODS(), restore)
        await self._bus.answer(subjects.SUBMIT(), Submission, self._submit)
        await self._bus.answer(subjects.RELEASE(), PodName, self._release)

    async def run(self) -> NoReturn:
        reconnected = self._bus.next_reconnect()
        while True:
            await reconnected.wait()
            following = self._bus.next_reconnect()
            try:
                # The server may have lost its storage.
                await self._bus.create_streams()
                async with self._lock:
                    for pod in self._pods.values():
                        await self._store(pod)
                reconnected = following
            except BUS_ERRORS:
                await asyncio.sleep(RETRY_SECONDS)

    async def assign(self, write: Assign) -> None:
        pod, node, annotations = write.pod, write.node, write.annotations
        metadata = replace(pod.metadata, annotations=pod.metadata.annotations | annotations)
        await self._update(
            pod, replace(pod, metadata=metadata, spec=replace(pod.spec, node_name=node))
        )

    async def touch(self, touch: Touch) -> None:
        await self._update(touch.pod, touch.pod)

    async def evict(self, pod: Pod, *, dry_run: bool = False) -> None:
        """Nothing runs here, so the pod ends at once."""
        async with self._lock:
            stored = self._pods.get(pod.key)
            if stored and stored.metadata.uid == pod.metadata.uid and not dry_run:
                try:
                    await self._remove(stored)
                except BUS_ERRORS as error:
                    raise WriteError(repr(error), Failure.REFUSED) from error

    def report(self, report: Report) -> None:
        self._announcer.announce(report.allocation)
        self._undecided.discard(report.pod.metadata.uid)
        if not self._undecided:
            self._decided.set()

    def warn(self, pod: Pod, reason: str, message: str) -> None:
        """There are no Events without a cluster; the loop has logged it."""

    async def _update(self, pod: Pod, changed: Pod) -> None:
        version = str(int(pod.metadata.resource_version) + 1)
        changed = replace(changed, metadata=replace(changed.metadata, resource_version=version))
        async with self._lock:
            if self._pods.get(pod.key) is not pod:
                raise WriteError("the pod has changed", Failure.UNKNOWN)
            try:
                await self._store(changed)
            except BUS_ERRORS as error:
                raise WriteError(repr(error), Failure.UNKNOWN) from error
            self._accept(changed)

    async def _store(self, pod: Pod) -> None:
        subject = subjects.PODS(pod.metadata.namespace, pod.metadata.name)
        await self._bus.store(subject, StoredPod(pod=pod))

    async def _remove(self, pod: Pod) -> None:
        subject = subjects.PODS(pod.metadata.namespace, pod.metadata.name)
        await self._bus.jetstream.purge_stream(subjects.POD_STREAM.name, subject=subject)
        del self._pods[pod.key]
        self.loop.forget(pod.metadata.uid)

    def _accept(self, pod: Pod) -> None:
        self._pods[pod.key] = pod
        self.loop.observe(pod)

    async def _submit(self, submission: Submission) -> Allocations:
        self._undecided.clear()
        refusals: dict[int, Allocation] = {}
        for index, manifest in enumerate(submission.pods):
            try:
                await self._create(manifest)
            except RefusedError as refusal:
                refusals[index] = outcomes.not_placed(
                    manifest, "refused", refusal.reason, str(refusal)
                )
                if manifest.key not in self._pods:
                    self._announcer.announce(refusals[index])
            except BUS_ERRORS as error:
                raise UserError(f"cannot store {manifest.key}: {error!r}") from error
        if self._undecided:
            self._decided.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(_DECISION_SECONDS):
                    await self._decided.wait()
        return Allocations(
            pods=tuple(
                refusals.get(index) or self._state(manifest)
                for index, manifest in enumerate(submission.pods)
            )
        )

    async def _create(self, manifest: Pod) -> None:
        """Submitting the same pod again changes nothing."""
        pod = admit_without_cluster(manifest, self._scheduler.ledger)
        if existing := self._pods.get(pod.key):
            if not _is_repeat(pod, existing):
                raise RefusedError(
                    "already_exists",
                    f"{pod.key} exists with another spec or annotations; release it first",
                )
            return
        metadata = replace(
            pod.metadata,
            uid=str(uuid4()),
            resource_version="1",
            creation_timestamp=datetime.now(UTC).isoformat(timespec="microseconds"),
            deletion_timestamp=None,
        )
        pod = replace(pod, metadata=metadata, status=PodStatus())
        await self._store(pod)
        self._undecided.add(metadata.uid)
        self._accept(pod)
        ledger = self._scheduler.ledger
        needs_nothing = pod.spec.node_name and not read_supported(pod, ledger.names).asks
        if needs_nothing or obstacle_without_cluster(pod, ledger):
            self.report(Report(pod, self._state(pod)))

    def _state(self, manifest: Pod) -> Allocation:
        pod = self._pods.get(manifest.key)
        if pod is None:
            return outcomes.not_placed(manifest, "released", "released", "the pod has ended")
        if obstacle := obstacle_without_cluster(pod, self._scheduler.ledger):
            return outcomes.not_placed(pod, "pending", obstacle.reason, obstacle.message)
        return current_state(self._scheduler, pod)

    async def _release(self, name: PodName) -> Allocation:
        async with self._lock:
            pod = self._pods.get(f"{name.namespace}/{name.name}")
            if pod is None:
                raise UserError(f"no pod {name.namespace}/{name.name} has been submitted")
            try:
                await self._remove(pod)
            except BUS_ERRORS as error:
                raise UserError(f"cannot release {pod.key}: {error!r}") from error
        return outcomes.not_placed(pod, "released", "released", "the pod has ended")


def _is_repeat(pod: Pod, existing: Pod) -> bool:
    """Whether they differ only in what placement has added."""
    spec = replace(pod.spec, node_name=pod.spec.node_name or existing.spec.node_name)
    own = {
        k: v for k, v in existing.metadata.annotations.items() if not is_assignment_annotation(k)
    }
    return (spec, pod.metadata.annotations) == (existing.spec, own)
