"""kube-scheduler's extender calls, translated into `Confirmations`."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import msgspec
from msgspec import Struct

from gpubus.kube.objects import Object
from gpubus_allocator.cluster.pod_store import OWN_REASONS
from gpubus_allocator.http.server import Handler
from gpubus_allocator.placement.wait_reasons import Waiting
from gpubus_allocator.scheduling.confirmations import Confirmations
from gpubus_allocator.scheduling.loop import SchedulerLoop
from gpubus_allocator.scheduling.pod_states import Entry, PodState

# kube-scheduler filters one pod at a time, but binds in the background.
_FILTER_SECONDS = 3.0
_BIND_SECONDS = 18.0


class _Filter(Struct, rename="pascal"):
    pod: Object
    node_names: list[str]


class _Bind(Struct, rename={"pod_uid": "PodUID", "node": "Node"}):
    pod_uid: str
    node: str


class _NotNowError(Exception):
    """kube-scheduler backs off and tries the pod again."""


class Extender:
    """Answers each call once the scheduler has come to its pod, so that no pod jumps the queue."""

    def __init__(self, loop: SchedulerLoop) -> None:
        self._loop = loop
        self._scheduler = loop.scheduler
        self._confirmations = Confirmations(loop.scheduler)

    def routes(self) -> dict[str, Handler]:
        return {"/filter": self.filter, "/bind": self.bind}

    async def filter(self, body: bytes) -> object:
        call = msgspec.json.decode(body, type=_Filter)
        try:
            async with self._call(call.pod.metadata.uid, call.node_names, _FILTER_SECONDS) as entry:
                answer = await self._answer(entry)
        except _NotNowError as error:
            return {"Error": str(error)}
        if isinstance(answer, str):
            return {"NodeNames": [answer]}
        if answer.reason in OWN_REASONS:  # After an error, it does not call the pod Unschedulable.
            return {"Error": answer.message}
        # Unresolvable, since the allocator does the preempting.
        # kube-scheduler prints "0/5 nodes are available: 5 " before it.
        nowhere = dict.fromkeys(call.node_names, f"node(s) cannot take it now ({answer.message})")
        return {"NodeNames": [], "FailedAndUnresolvableNodes": nowhere}

    async def bind(self, body: bytes) -> object:
        call = msgspec.json.decode(body, type=_Bind)
        try:
            async with self._call(call.pod_uid, [call.node], _BIND_SECONDS) as entry:
                while isinstance(answer := await self._answer(entry), str):
                    if self._confirmations.bind(entry):
                        break
                    await self._loop.progress()
        except _NotNowError as error:
            return {"Error": str(error)}
        if isinstance(answer, Waiting):
            return {"Error": f"{call.node} no longer has room: {answer.message}"}
        self._loop.act()
        # Shielded: the write and its bookkeeping go on if kube-scheduler hangs up.
        return {"Error": await asyncio.shield(self._loop.writes[call.pod_uid]) or ""}

    @asynccontextmanager
    async def _call(self, uid: str, nodes: list[str], seconds: float) -> AsyncIterator[Entry]:
        """Only the watch's copy is used: kube-scheduler's may be of a pod that has since gone."""
        states, entry = self._scheduler.states, None
        self._require_lead()
        try:
            async with asyncio.timeout(seconds):
                while not (entry := states.entries.get(uid)) and uid not in states.pods:
                    await self._loop.progress()
                while entry and not self._confirmations.is_ready_for(entry):
                    await self._loop.progress()
                if entry is None or entry.pod.spec.node_name:
                    raise _NotNowError("the pod is bound already")
                self._require_unwritten(entry)
                offered = self._scheduler.ledger.node_index.all_named(nodes)
                self._confirmations.offer(entry, offered, time.monotonic())
                self._loop.wake()
                yield entry
        except TimeoutError:
            why = "has not come to this pod yet" if entry else "knows no such unbound pod"
            raise _NotNowError(f"the allocator {why}") from None
        finally:
            if entry:
                self._confirmations.end(entry)

    async def _answer(self, entry: Entry) -> str | Waiting:
        while True:
            self._require_lead()
            self._require_unwritten(entry)
            if answer := self._confirmations.answer(entry, time.monotonic()):
                return answer
            await self._loop.progress()

    def _require_lead(self) -> None:
        if not (self._scheduler.leading and self._loop.may_decide()):
            raise _NotNowError("the allocator is catching up with the cluster")

    def _require_unwritten(self, entry: Entry) -> None:
        if entry.state is PodState.WRITING:
            raise _NotNowError("an earlier binding of this pod may still land")
