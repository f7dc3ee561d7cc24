"""The kube-scheduler entrance: its extender calls, translated.

kube-scheduler binds in the background while it goes on to the next pod, and never says that it has
given one up. So our best node is reserved tentatively at filter time, and the choice is made again
at bind time on the node that it settled on. A pod without preferences is offered that node alone,
which spares kube-scheduler its scoring.
"""

import asyncio
import time
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from gpubus.kube.objects import Object, Pod
from gpubus.pods.resource_names import RefusedError
from gpubus_allocator.admission.routing import has_preferences
from gpubus_allocator.http.server import Handler
from gpubus_allocator.ledger.entries import Candidate
from gpubus_allocator.placement.node_filters import domain
from gpubus_allocator.placement.place import feasible
from gpubus_allocator.placement.wait_reasons import Waiting
from gpubus_allocator.scheduling.engine import Engine

_BEST_SCORE = 10
_WATCH_LAG_SECONDS = 2.0


class _Call(Struct, rename="pascal"):
    pod: Object
    node_names: list[str]


class _Bind(Struct, rename={"pod_uid": "PodUID", "node": "Node"}):
    pod_uid: str
    node: str


class _Victim(Struct, rename={"uid": "UID"}):
    uid: str


class _Victims(Struct, rename={"pods": "Pods", "violations": "NumPDBViolations"}):
    pods: list[_Victim] | None = None
    violations: int = 0


class _Preempt(Struct, rename="pascal"):
    pod: Object
    node_name_to_meta_victims: dict[str, _Victims]


class _NotNowError(Exception):
    """kube-scheduler backs off and tries the pod again."""


class Extender:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._ledger = engine.ledger
        self._pod_seen = asyncio.Event()
        engine.observers.append(lambda _: self._pod_seen.set())

    def routes(self) -> dict[str, Handler]:
        calls = (self.filter, self.prioritize, self.bind, self.preempt)
        return {f"/{call.__name__}": call for call in calls}

    async def filter(self, body: bytes) -> object:
        call, engine = msgspec.json.decode(body, type=_Call), self._engine
        try:
            pod = await self._unassigned_pod(call.pod.metadata.uid)
            candidate = self._applicant(pod, call.node_names)
        except _NotNowError as error:
            return {"Error": str(error)}
        except RefusedError as refusal:
            return _nowhere(call.node_names, str(refusal))
        outcome = engine.decide(candidate)
        if isinstance(outcome, Waiting):
            engine.park(candidate, outcome)
            return _nowhere(call.node_names, outcome.message)
        names = {outcome.node}
        if has_preferences(pod):
            nodes = feasible(self._ledger, candidate, engine.policies)
            names.update(node.name for node in self._ledger.members.within(nodes))
        engine.queue.discard(candidate.uid)
        engine.reserve_tentatively(pod, outcome)
        return {"NodeNames": sorted(names)}

    async def prioritize(self, body: bytes) -> object:
        """A node left out scores 0."""
        call = msgspec.json.decode(body, type=_Call)
        reserved = self._ledger.bookings.get(call.pod.metadata.uid)
        best = reserved.node if reserved else None
        return [{"Host": best, "Score": _BEST_SCORE}] if best in call.node_names else []

    async def bind(self, body: bytes) -> object:
        call = msgspec.json.decode(body, type=_Bind)
        try:
            pod = await self._unassigned_pod(call.pod_uid)
            candidate = self._applicant(pod, [call.node])
        except (_NotNowError, RefusedError) as error:
            return {"Error": str(error)}
        outcome = self._engine.decide(candidate)
        if isinstance(outcome, Waiting):
            return {"Error": f"{call.node} no longer has room: {outcome.message}"}
        # Shielded: the write and its bookkeeping go on if kube-scheduler hangs up.
        return {"Error": await asyncio.shield(self._engine.commit(pod, outcome)) or ""}

    async def preempt(self, body: bytes) -> object:
        """Keeps only the nodes where evicting the victims would also leave the pod its cards."""
        call = msgspec.json.decode(body, type=_Preempt)
        kept: dict[str, _Victims] = {}
        with suppress(_NotNowError, RefusedError):
            pod = await self._unassigned_pod(call.pod.metadata.uid)
            for name, victims in call.node_name_to_meta_victims.items():
                candidate = self._applicant(pod, [name])
                with self._ledger.without([victim.uid for victim in victims.pods or ()]):
                    if feasible(self._ledger, candidate, self._engine.policies):
                        kept[name] = victims
        return {"NodeNameToMetaVictims": kept}

    async def _unassigned_pod(self, uid: str) -> Pod:
        """Only the watch's copy is used: kube-scheduler's may be of a pod that has since gone."""
        engine = self._engine
        if uid not in engine.pods:
            with suppress(TimeoutError):
                async with asyncio.timeout(_WATCH_LAG_SECONDS):
                    while uid not in engine.pods:
                        self._pod_seen.clear()
                        await self._pod_seen.wait()
        if not (engine.deciding and engine.in_sync()):
            raise _NotNowError("the allocator is catching up with the cluster")
        pod = engine.pods.get(uid)
        if pod is None or pod.spec.node_name:
            raise _NotNowError("the allocator knows no such unbound pod")
        if uid in engine.writes:
            raise _NotNowError("an earlier binding of this pod may still land")
        return pod

    def _applicant(self, pod: Pod, names: list[str]) -> Candidate:
        self._engine.drop_tentative(pod.metadata.uid)
        candidate = self._engine.candidate(pod)
        candidate.offered = self._ledger.node_index.all_named(names) & ~self._just_spoilt(pod)
        return candidate

    def _just_spoilt(self, pod: Pod) -> int:
        """Where the pod's anti-affinity meets a pod that kube-scheduler may not have seen bound."""
        ledger, nodes, since = self._ledger, 0, time.monotonic() - _WATCH_LAG_SECONDS
        for term in pod.spec.affinity.pod_anti_affinity.required:
            for written_at, other in self._engine.recent:
                uid, namespace, labels = (
                    other.metadata.uid,
                    other.metadata.namespace,
                    other.metadata.labels,
                )
                if (
                    (written_at > since or uid in self._engine.writes)
                    and (booking := ledger.bookings.get(uid))
                    and ledger.anti_affinity.repels(term, pod.metadata.namespace, namespace, labels)
                ):
                    nodes |= domain(ledger, term.topology_key, booking.node)
        return nodes


def _nowhere(names: list[str], message: str) -> dict[str, Any]:
    # Unresolvable: kube-scheduler's preemption cannot make room on a card.
    return {"NodeNames": [], "FailedAndUnresolvableNodes": dict.fromkeys(names, message)}
