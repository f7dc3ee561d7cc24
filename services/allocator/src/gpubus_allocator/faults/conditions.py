"""Shows device health where people look: a condition on the Node, and Events on the pods."""

import time
from collections import OrderedDict

from gpubus.kube.client import STRATEGIC_PATCH, Kube
from gpubus.kube.events import timestamp
from gpubus.kube.objects import Condition, Node, find_condition
from gpubus.kube.status_writer import StatusWriter
from gpubus.model.mig_places import one_layout
from gpubus.protocol.health import DeviceGroup, Judgement
from gpubus_allocator.ledger.ledger import Ledger
from gpubus_allocator.ledger.node import NodeState
from gpubus_allocator.scheduling.loop import PodStore
from gpubus_allocator.scheduling.scheduler import Scheduler

CONDITION = "GPUUnhealthy"
REPEAT_EVENT_SECONDS = 300.0

_CLEAR = Condition(CONDITION, "False", "NoOpenFaults", "no GPU on this node has an open fault")


class NodeConditions:
    """A node that has never had a fault gets no condition, and so costs no write."""

    def __init__(
        self, kube: Kube, ledger: Ledger, writer: StatusWriter, condition_type: str = CONDITION
    ) -> None:
        self.type = condition_type
        self._kube = kube
        self._nodes = ledger.nodes
        self._writer = writer
        self._shown: dict[str, Condition] = {}

    def observe(self, node: Node) -> None:
        name = node.metadata.name
        if shown := find_condition(node.status.conditions, self.type):
            self._shown[name] = shown
        else:
            self._shown.pop(name, None)
        self.update(name)

    def update(self, name: str) -> None:
        if self._due(name):
            self._writer.put((self.type, name), lambda: self._write(name))

    def _due(self, name: str) -> Condition | None:
        node, shown = self._nodes.get(name), self._shown.get(name)
        if node is None or node.facts is None or node.health is None:
            return None
        wanted = self._wanted(node, shown)
        return None if wanted == shown else wanted

    def _wanted(self, node: NodeState, shown: Condition | None) -> Condition | None:
        wanted = _condition(node)
        return None if wanted == _CLEAR and shown is None else wanted

    async def _write(self, name: str) -> None:
        wanted = self._due(name)
        if wanted is None:
            return
        shown, now = self._shown.get(name), timestamp()
        condition = {
            "type": self.type,
            "status": wanted.status,
            "reason": wanted.reason,
            "message": wanted.message,
            "lastHeartbeatTime": now,
        } | ({} if shown and shown.status == wanted.status else {"lastTransitionTime": now})
        patch = {"status": {"conditions": [condition]}}
        path = f"/api/v1/nodes/{name}/status"
        await self._kube.request("PATCH", path, patch, content_type=STRATEGIC_PATCH)
        self._shown[name] = wanted
        self.update(name)


def _condition(node: NodeState) -> Condition:
    groups = node.health.groups if node.health else ()
    faults = [group for group in groups if group.state == "unhealthy"]
    if not faults:
        return _CLEAR
    lost = sum(len(group.devices) for group in faults)
    total = sum(len(group.devices) for group in groups)
    out = one_layout(card.uuid for card in node.cards if card.out == "unhealthy")
    lost_mib = sum(card.total_mib for card in node.cards if card.uuid in out)
    capacity = f"{lost} of {total} devices{f' ({lost_mib} MiB)' if lost_mib else ''} out of service"
    message = ". ".join([capacity, *(_fault(node, group).rstrip(".") for group in faults)])
    reason = "HeldByOperator" if all(one.reason == "held" for one in faults) else "UnderRepair"
    if any(group.is_fault for group in faults):
        reason = "DeviceFault"
    return Condition(CONDITION, "True", reason, message)


def _fault(node: NodeState, group: DeviceGroup) -> str:
    gpu = next((card.gpu for card in node.cards if card.gpu.uuid == group.gpu), None)
    return f"{group.gpu}{f' ({gpu.model} at {gpu.pci})' if gpu else ''}: {group.message}"


class PodWarnings:
    """Warns exactly the pods that have a device which a fault reached, mild faults included."""

    def __init__(self, scheduler: Scheduler, store: PodStore) -> None:
        self._scheduler = scheduler
        self._store = store
        self._warned_at: OrderedDict[tuple[str, str, str, int | None], float] = OrderedDict()

    def judge(self, judgement: Judgement) -> None:
        if judgement.xid is not None and judgement.mild:
            self._warn(judgement.node, judgement, "GPUXid")

    def update(self, name: str) -> None:
        """Standing faults come from the summary, so none is missed while we are away."""
        node = self._scheduler.ledger.nodes.get(name)
        for group in node.health.groups if node and node.health else ():
            if group.state == "unhealthy":
                self._warn(name, group, "GPUUnhealthy")

    def _warn(self, name: str, group: DeviceGroup, reason: str) -> None:
        if not self._scheduler.leading:
            return
        node, now = self._scheduler.ledger.nodes.get(name), time.monotonic()
        warned_at = self._warned_at
        while warned_at and next(iter(warned_at.values())) < now - REPEAT_EVENT_SECONDS:
            warned_at.popitem(last=False)
        for uid, booking in node.bookings.items() if node else ():
            key = (uid, group.gpu, reason, group.xid)
            reached = any(group.reaches(use.gpu, card) for card, use in booking.uses.items())
            if reached and key not in warned_at:
                warned_at[key] = now
                self._store.warn(
                    self._scheduler.states.pods[uid], reason, f"{group.gpu}: {group.message}"
                )
