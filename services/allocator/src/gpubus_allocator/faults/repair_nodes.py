"""What repairs write on Nodes: the labels that stop DCGM, and the condition that escalates."""

from collections.abc import Callable

import structlog

from gpubus.kube.client import ApiError, Kube
from gpubus.kube.objects import Condition, Node
from gpubus.kube.status_writer import StatusWriter
from gpubus.protocol.repair import PAUSED_LABEL_VALUE, REPAIR_FAILED
from gpubus_allocator.faults.conditions import NodeConditions
from gpubus_allocator.faults.repair_turns import beyond_reset
from gpubus_allocator.ledger.ledger import Ledger
from gpubus_allocator.ledger.node import NodeState

log = structlog.get_logger()

_JSON_PATCH = "application/json-patch+json"
_RUNNING = "true"
_OWN_REASONS = ("GPURepairFailed", "GPUNeedsReboot")


class ClientLabels:
    """Stops the DaemonSets that keep a node's cards open. Only "true" is ever replaced, by a value
    that is ours, so the Node alone says what to put back."""

    def __init__(self, kube: Kube, ledger: Ledger, labels: tuple[str, ...]) -> None:
        self._kube = kube
        self._nodes = ledger.nodes
        self._labels = labels
        self._paused: set[str] = set()  # nodes
        self._errors: dict[str, str] = {}

    def observe(self, node: Node) -> None:
        self._paused.discard(node.metadata.name)
        if PAUSED_LABEL_VALUE in node.metadata.labels.values():
            self._paused.add(node.metadata.name)

    async def pause_only_on(self, names: set[str]) -> None:
        self._errors = {}
        for name in names | self._paused:
            node = self._nodes.get(name)
            if node is None or node.facts is None:
                self._paused.discard(name)
            elif name in names:
                await self._replace(name, self._running(node), _RUNNING, PAUSED_LABEL_VALUE)
            else:
                ours = [k for k, value in node.facts.labels.items() if value == PAUSED_LABEL_VALUE]
                await self._replace(name, ours, PAUSED_LABEL_VALUE, _RUNNING)

    def why_not_paused(self, node: NodeState) -> str | None:
        if error := self._errors.get(node.name):
            return f"The labels that stop DCGM cannot be set: {error}"
        return "DCGM and other clients are being stopped" if self._running(node) else None

    def _running(self, node: NodeState) -> list[str]:
        labels = node.facts.labels if node.facts else {}
        return [label for label in self._labels if labels.get(label) == _RUNNING]

    async def _replace(self, name: str, labels: list[str], old: str, new: str) -> None:
        """Fails if another program has changed one of them. A Node's status takes labels too, and
        unlike the Node itself gives no right to its spec."""
        paths = [f"/metadata/labels/{label.replace('/', '~1')}" for label in labels]
        patch = [
            {"op": op, "path": path, "value": value}
            for path in paths
            for op, value in (("test", old), ("replace", new))
        ]
        try:
            if patch:
                path = f"/api/v1/nodes/{name}/status"
                await self._kube.request("PATCH", path, patch, content_type=_JSON_PATCH)
        except ApiError as error:
            self._errors[name] = str(error)
            log.warning("cannot set a node's labels", node=name, cause=str(error))


class Escalations(NodeConditions):
    """The condition on which a node is rebooted or replaced. Another program may use the same
    type, so only a condition that gpubus has raised is lowered."""

    def __init__(
        self,
        kube: Kube,
        ledger: Ledger,
        writer: StatusWriter,
        type_and_status: str,
        may_raise: Callable[[], bool],
    ) -> None:
        condition_type, _, self._raised = type_and_status.partition("=")
        super().__init__(kube, ledger, writer, condition_type)
        self._may_raise = may_raise

    def _wanted(self, node: NodeState, shown: Condition | None) -> Condition | None:
        is_raised = shown is not None and shown.status == self._raised
        if shown and is_raised and shown.reason not in _OWN_REASONS:
            return shown
        if faults := beyond_reset(node):
            if not (is_raised or self._may_raise()):
                return shown
            failed = any(group.reason == REPAIR_FAILED for group in faults)
            message = " ".join(dict.fromkeys(f"{one.gpu}: {one.message}" for one in faults))
            reason = "GPURepairFailed" if failed else "GPUNeedsReboot"
            return Condition(self.type, self._raised, reason, message)
        if not is_raised:
            return shown
        lowered = "False" if self._raised == "True" else "True"
        return Condition(self.type, lowered, "NoSuchFault", "no GPU needs more than a reset")
