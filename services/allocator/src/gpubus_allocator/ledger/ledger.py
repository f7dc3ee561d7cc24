"""Everything that is booked, and everything that can be."""

from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import Struct

from gpubus.kube.objects import PodAffinityTerm, ResourceQuota
from gpubus.pods.resource_names import ResourceNames
from gpubus.protocol.health import NodeHealth
from gpubus.protocol.inventory import Inventory
from gpubus_allocator.ledger.anti_affinity import AntiAffinity
from gpubus_allocator.ledger.cards import make_cards
from gpubus_allocator.ledger.entries import Booking, Candidate, Rank
from gpubus_allocator.ledger.index.bits import Members
from gpubus_allocator.ledger.index.cards import CardIndex
from gpubus_allocator.ledger.index.nodes import NodeIndex
from gpubus_allocator.ledger.node import NodeFacts, NodeState, facts_of_inventory
from gpubus_allocator.ledger.quotas import Quotas


class Openings(Struct):
    """What has happened since the queue last looked that could let a waiting pod in."""

    released: int = 0  # nodes on which a booking ended
    changed: int = 0  # nodes whose description, cards or health changed
    namespaces: set[str] = set()  # where quota was given back
    anywhere: bool = False


class Nominee(Struct, frozen=True):
    """A pod for which kube-scheduler is making room on a node."""

    candidate: Candidate
    anti_affinity: tuple[PodAffinityTerm, ...]


class Ledger:
    def __init__(self, names: ResourceNames, *, in_cluster: bool) -> None:
        self.names = names
        self.in_cluster = in_cluster
        self.nodes: dict[str, NodeState] = {}
        self.members: Members[NodeState] = Members()
        self.bookings: dict[str, Booking] = {}
        self.nominees: dict[str, Nominee] = {}
        self.holds: dict[str, Rank] = {}  # nodes kept for the waiting pod of that rank
        self.quotas = Quotas(names)
        self.anti_affinity = AntiAffinity()
        self.node_index = NodeIndex()
        self.card_index = CardIndex()
        self.openings = Openings()
        self._stale: set[NodeState] = set()

    def refresh_indexes(self) -> None:
        """Indexes lag until they are read, so a burst of changes to a node costs one update."""
        for node in self._stale:
            self.node_index.update(node)
            self.card_index.update(node)
        self._stale.clear()

    def set_facts(self, name: str, facts: NodeFacts | None) -> None:
        node = self._node(name)
        before, node.facts = node.facts, facts
        if before != facts:
            # Labels draw the domains of anti-affinity, which reach other nodes.
            self.openings.anywhere |= bool(before and (not facts or before.labels != facts.labels))
            self.node_index.describe(node)
            node.judge_cards()
            self._changed(node)
        self._drop_if_empty(node)

    def set_inventory(self, inventory: Inventory) -> bool:
        """Whether it differs from the last."""
        node = self._node(inventory.node)
        before, node.inventory = node.inventory, inventory
        if before == inventory:
            return False
        node.set_cards(make_cards(inventory, self.names.gpu, in_cluster=self.in_cluster))
        node.judge_cards()
        self.card_index.describe(node)
        self._changed(node)
        if not self.in_cluster:
            self.set_facts(node.name, facts_of_inventory(inventory))
        return True

    def set_health(self, health: NodeHealth) -> None:
        node = self._node(health.node)
        node.health = health
        if node.judge_cards():
            self._changed(node)

    def forget_agent(self, name: str) -> None:
        node = self._node(name)
        node.inventory = node.health = None
        node.set_cards([])
        self.card_index.describe(node)
        self._changed(node)
        self.set_facts(name, node.facts if self.in_cluster else None)

    def set_paused(self, name: str, paused: bool) -> None:
        if node := self.nodes.get(name):
            node.paused = paused
            self._changed(node)

    def set_quota(self, quota: ResourceQuota) -> None:
        if self.quotas.set(quota):
            self.openings.namespaces.add(quota.metadata.namespace)

    def remove_quota(self, uid: str) -> None:
        self.quotas.remove(uid)
        self.openings.anywhere = True

    def set_nominee(self, uid: str, nominee: Nominee | None) -> None:
        before = self.nominees.pop(uid, None)
        if nominee:
            self.nominees[uid] = nominee
        if before and before != nominee:
            self.openings.changed |= self.node_index.named(before.candidate.nominated_to)

    def book(self, uid: str, booking: Booking) -> None:
        """Replaces the pod's booking, if it has one."""
        before = self.bookings.get(uid)
        if before == booking:
            return
        if before:
            self.release(uid)
        self._enter(uid, booking)

    def release(self, uid: str) -> Booking | None:
        booking = self._strike(uid)
        if booking:
            node = self.nodes[booking.node]
            self.openings.released |= node.bit
            self.openings.anywhere |= bool(booking.anti_affinity or booking.unreadable)
            if any(booking.quota_charge) and self.quotas.limited(booking.scope.namespace):
                self.openings.namespaces.add(booking.scope.namespace)
            self._drop_if_empty(node)
        return booking

    @contextmanager
    def without(self, uids: list[str]) -> Iterator[None]:
        """The ledger as it would be if these pods were gone."""
        struck = {uid: booking for uid in uids if (booking := self._strike(uid))}
        try:
            yield
        finally:
            for uid, booking in struck.items():
                self._enter(uid, booking)

    def _enter(self, uid: str, booking: Booking) -> None:
        node = self._node(booking.node)
        self.bookings[uid] = node.bookings[uid] = booking
        self._charge(node, booking, 1)

    def _strike(self, uid: str) -> Booking | None:
        booking = self.bookings.pop(uid, None)
        if booking:
            node = self.nodes[booking.node]
            del node.bookings[uid]
            self._charge(node, booking, -1)
        return booking

    def _charge(self, node: NodeState, booking: Booking, sign: int) -> None:
        node.charge(booking, sign)
        self.quotas.charge(booking, sign)
        self.anti_affinity.charge(booking, sign)
        self._stale.add(node)

    def _changed(self, node: NodeState) -> None:
        self._stale.add(node)
        self.openings.changed |= node.bit

    def _node(self, name: str) -> NodeState:
        node = self.nodes.get(name)
        if node is None:
            node = self.nodes[name] = NodeState(name)
            node.position = self.members.add(node)
        return node

    def _drop_if_empty(self, node: NodeState) -> None:
        if not (node.facts or node.inventory or node.health or node.bookings):
            self.refresh_indexes()  # so that the next node in this position inherits nothing
            del self.nodes[node.name]
            self.members.remove(node.position)
