"""Which stand-ins for shared cards each node should have, and which it may have. No I/O."""

from gpubus_allocator.ledger.ledger import Ledger
from gpubus_allocator.ledger.node import NodeState
from gpubus_allocator.ledger.tokens import stand_ins_wanted
from gpubus_allocator.stand_ins.manifests import card_stand_in_names

_NODES_SWEPT = 50


class CardStandIns:
    """A card stand-in requests the token of a card which carries shares."""

    def __init__(self, ledger: Ledger) -> None:
        self._changed: set[str] = set()  # nodes
        self._unswept: list[str] = []
        self._ledger = ledger
        self._names: dict[str, set[str]] = {}  # by node: seen, or sent and perhaps created

    def on(self, node: str) -> set[str]:
        return self._names.get(node, set())

    def note(self, node: str, name: str) -> None:
        self._names.setdefault(node, set()).add(name)

    def discard(self, node: str, name: str) -> None:
        self.on(node).discard(name)
        if not self.on(node):
            self._names.pop(node, None)

    def review(self, node: str) -> None:
        if node in self._ledger.nodes or node in self._names:
            self._changed.add(node)

    def review_all(self) -> None:
        self._changed.update(self._ledger.nodes, self._names)

    def due(self) -> set[str]:
        """The nodes that have changed, and a few more in turn, for what no pod or Node shows."""
        self._unswept = self._unswept or [*self._ledger.nodes, *self._names]
        nodes, self._changed = self._changed | {*self._unswept[-_NODES_SWEPT:]}, set()
        del self._unswept[-_NODES_SWEPT:]
        return nodes

    def wanted(self, name: str) -> set[str]:
        node = self._ledger.nodes.get(name)
        if node is None or node.facts is None:
            return set()
        if node.inventory is None:  # Nothing is known against those that it has.
            return set(self.on(name)) if any(b.uses for b in node.bookings.values()) else set()
        count = stand_ins_wanted(node, self._ledger.names)
        return card_stand_in_names(name, count and min(count, self._room(node)))

    def may_add(self, name: str) -> bool:
        """A stand-in that came back after each eviction would keep a drain from ending."""
        node = self._ledger.nodes.get(name)
        return bool(node and node.facts and node.inventory and not node.facts.cordoned)

    def are_in_the_way(self, name: str) -> bool:
        """Whether they and the pods that are booked there ask for more than the node has."""
        node = self._ledger.nodes.get(name)
        return bool(node and name in self._names and len(self.on(name)) > self._room(node))

    def _room(self, node: NodeState) -> int:
        """Kubelet knows nothing of reservations, so they take nothing here."""
        reserved = [one.booking.pod.demand for one in node.reservations.values()]
        free = (
            (node.free(resource) or 0) + sum(demand.get(resource, 0) for demand in reserved)
            for resource in (self._ledger.names.gpu, "pods")
        )
        return max(0, min(free))
