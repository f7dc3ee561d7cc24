"""Everything that is booked, and everything that can be."""

from itertools import islice
from typing import Any, Literal

from gpubus.kube.objects import PodDisruptionBudget, PriorityClass, ResourceQuota
from gpubus.kube.storage import (
    CsiNode,
    PersistentVolume,
    PersistentVolumeClaim,
    StorageClass,
    VolumeAttachment,
)
from gpubus.pods.resource_names import ResourceNames
from gpubus.protocol.health import NodeHealth
from gpubus.protocol.inventory import Inventory
from gpubus_allocator.ledger.cards import CardState, make_cards
from gpubus_allocator.ledger.counts import Counts, count
from gpubus_allocator.ledger.disruption_budgets import DisruptionBudgets
from gpubus_allocator.ledger.entries import Booking, Reservation
from gpubus_allocator.ledger.gangs import Declaration, DeclarationKey, Gang
from gpubus_allocator.ledger.index.bits import Members
from gpubus_allocator.ledger.index.cards import CardIndex
from gpubus_allocator.ledger.index.nodes import NodeIndex
from gpubus_allocator.ledger.index.pods import EXPECTED, RUNNING, TERMINATING, PodIndex
from gpubus_allocator.ledger.index.victims import LEAVING, VictimIndex
from gpubus_allocator.ledger.node import NodeFacts, NodeState, facts_of_inventory
from gpubus_allocator.ledger.openings import Openings
from gpubus_allocator.ledger.quotas import Quotas
from gpubus_allocator.ledger.selectors import Labels
from gpubus_allocator.ledger.volumes import NO_VOLUMES, Volumes
from gpubus_allocator.ledger.what_if import Change, WhatIf

# evicted: it is about to terminate. stuck: its eviction was refused, or it does not end.
Fate = Literal["evicted", "stuck"]


class Ledger:
    """The nodes with their cards, and the pods' bookings and reservations on them.

    Every change notes in `openings` whom it might help, and marks what must be indexed again.
    """

    def __init__(self, names: ResourceNames, *, in_cluster: bool) -> None:
        self.names = names
        self.in_cluster = in_cluster
        self.nodes: dict[str, NodeState] = {}
        self.members: Members[NodeState] = Members()
        # By pod UID:
        self.bookings: dict[str, Booking] = {}
        self.reservations: dict[str, Reservation] = {}
        self.fates: dict[str, Fate] = {}
        # Pod UIDs:
        self.reserved_for: Counts[str, str] = {}  # by workload
        self.gangs: Counts[str, str] = {}  # the booked members, by gang
        self.priorities: dict[int, int] = {}  # how many booked pods have each
        self.quotas = Quotas(names, self.nodes.values)
        self.volumes = Volumes()
        self.budgets = DisruptionBudgets()
        self.priority_classes: dict[str, PriorityClass] = {}
        self.declarations: dict[DeclarationKey, Declaration] = {}
        self.node_index = NodeIndex()
        self.card_index = CardIndex()
        self.pod_index = PodIndex()
        self.victim_index = VictimIndex(self.victim_priority)
        self.openings = Openings()
        self.undo_log: list[Change] | None = None
        self._stale: set[NodeState] = set()

    def refresh_indexes(self, most_nodes: int | None = None) -> bool:
        """Indexes lag until they are read, so a burst of changes to a node costs one update.
        Returns whether they are now up to date."""
        stale, volumes = self._stale, self.volumes
        if stale:
            for node in list(islice(stale, most_nodes)):
                stale.remove(node)
                self.node_index.update(node)
                self.card_index.update(node)
        if volumes.stale:
            for name in list(islice(volumes.stale, most_nodes)):
                volumes.stale.remove(name)
                if found := self.nodes.get(name):
                    self.node_index.set_attachments(found, volumes.free_attachments(name))
        return not (stale or volumes.stale)

    def what_if(self) -> WhatIf:
        return WhatIf(self)

    # Pods. Each setter replaces what the pod had, and returns that.

    def book(self, uid: str, booking: Booking | None) -> Booking | None:
        before = self.bookings.get(uid)
        if before == booking:
            return before
        if before:
            node = self.nodes[before.node]
            del self.bookings[uid], node.bookings[uid]
            self._count(uid, node, before, -1)
        if booking:
            self.reserve(uid, None, quietly=True)
            node = self._node(booking.node)
            self.bookings[uid] = node.bookings[uid] = booking
            self._count(uid, node, booking, 1)
        if not booking or booking.terminating:
            self.budgets.settle(uid)
        if before:
            self.note_release(before)
        self._log(self.book, uid, before)
        return before

    def release(self, uid: str) -> Booking | None:
        self.set_fate(uid, None)
        return self.book(uid, None)

    def reserve(
        self, uid: str, reservation: Reservation | None, *, quietly: bool = False
    ) -> Reservation | None:
        """`quietly` wakes nobody: for room that nobody can have missed, or that is taken again."""
        before = self.reservations.get(uid)
        if before == reservation:
            return before
        for one, sign in ((before, -1), (reservation, 1)):
            if one:
                node = self._node(one.booking.node)
                if sign > 0:
                    self.reservations[uid] = node.reservations[uid] = one
                else:
                    del self.reservations[uid], node.reservations[uid]
                count(self.reserved_for, one.workload, uid, sign)
                presence = RUNNING if one.counts_as_placed else EXPECTED
                self._charge(f"for {uid}", node, one.booking, presence, sign)
        if before and not quietly:
            self.note_release(before.booking)
        self._log(self.reserve, uid, before)
        return before

    def set_fate(self, uid: str, fate: Fate | None) -> Fate | None:
        before, booking = self.fates.pop(uid, None), self.bookings.get(uid)
        if before or fate:
            self.budgets.settle(uid)
            self._log(self.set_fate, uid, before)
            if booking:
                self.victim_index.stale.add(self.nodes[booking.node])
        if fate and booking:
            self.fates[uid] = fate
            if fate == "evicted" and not booking.terminating:
                self.budgets.spend(uid, booking.pod)
        return before

    def is_in_service(self, booking: Booking) -> bool:
        """Whether all its cards still take pods."""
        cards, uses = self._node(booking.node).cards, booking.uses
        return sum(card.uuid in uses and not card.out for card in cards) == len(uses)

    def victim_priority(self, uid: str, booking: Booking) -> int | None:
        fate = self.fates.get(uid)
        if fate == "stuck":
            return None
        return LEAVING if fate or booking.terminating else booking.pod.priority

    def staying_members(self, gang: str) -> list[str]:
        """The gang's booked members, less those on their way out."""
        members, bookings = self.gangs.get(gang, ()), self.bookings
        return [
            u for u in members if not (bookings[u].terminating or self.fates.get(u) == "evicted")
        ]

    def gang_minimum(self, gang: Gang) -> int | None:
        """None while the object that declares it is missing."""
        if gang.declared_by is None:
            return gang.size
        declaration = self.declarations.get(gang.declared_by)
        return declaration.minimum(gang) if declaration else None

    # Nodes

    def set_facts(self, name: str, facts: NodeFacts | None) -> None:
        node = self._node(name)
        before, node.facts = node.facts, facts
        if before != facts:
            # Labels draw the domains of affinity and spread, which reach other nodes.
            self.openings.anywhere |= bool(before and (not facts or before.labels != facts.labels))
            self.node_index.describe(node)
            self.volumes.stale.add(name)
            node.mark_cards()
            self._changed(node)
        self._drop_if_empty(node)

    def set_inventory(self, inventory: Inventory) -> bool:
        """Whether it differs from the last."""
        node = self._node(inventory.node)
        before, node.inventory = node.inventory, inventory
        if before == inventory:
            return False
        self._set_cards(node, make_cards(inventory, self.names, in_cluster=self.in_cluster))
        node.mark_cards()
        self.card_index.describe(node)
        self._changed(node)
        if not self.in_cluster:
            self.set_facts(node.name, facts_of_inventory(inventory))
        return True

    def set_health(self, health: NodeHealth) -> None:
        node = self._node(health.node)
        node.health = health
        if node.mark_cards():
            self._changed(node)

    def forget_agent(self, name: str) -> None:
        node = self._node(name)
        node.inventory = node.health = None
        self._set_cards(node, [])
        self.card_index.describe(node)
        self._changed(node)
        self.set_facts(name, node.facts if self.in_cluster else None)

    def set_paused(self, name: str, paused: bool) -> None:
        if node := self.nodes.get(name):
            node.paused = paused
            self._changed(node)

    # Other objects, each by its name or namespace/name. None removes one.

    def set_namespace(self, name: str, labels: Labels | None) -> None:
        self.openings.anywhere |= self.pod_index.set_namespace(name, labels)

    def set_quota(self, key: str, quota: ResourceQuota | None) -> None:
        if self.quotas.set(key, quota):
            self.openings.namespaces.add(key.partition("/")[0])

    def set_budget(self, key: str, budget: PodDisruptionBudget | None) -> None:
        self.openings.budgets |= self.budgets.set(key, budget)

    def set_priority_class(self, name: str, priority_class: PriorityClass | None) -> None:
        _set(self.priority_classes, name, priority_class)

    def set_declaration(self, key: DeclarationKey, declaration: Declaration | None) -> None:
        _set(self.declarations, key, declaration)

    def set_claim(self, key: str, claim: PersistentVolumeClaim | None) -> None:
        self.volumes.set_claim(key, claim)
        self.openings.note_claim(key)

    def set_volume(self, name: str, volume: PersistentVolume | None) -> None:
        self.openings.note_claim(self.volumes.set_volume(name, volume))

    def set_storage_class(self, name: str, storage_class: StorageClass | None) -> None:
        _set(self.volumes.classes, name, storage_class)
        self.openings.anywhere = True

    def set_attach_limits(self, name: str, csi_node: CsiNode | None) -> None:
        self.volumes.set_limits(name, csi_node)
        self.openings.released |= self.node_index.named(name)

    def set_attachment(self, name: str, attachment: VolumeAttachment | None) -> None:
        self.openings.released |= self.node_index.named(
            self.volumes.set_attachment(name, attachment)
        )

    def _count(self, uid: str, node: NodeState, booking: Booking, sign: int) -> None:
        pod = booking.pod
        self._charge(uid, node, booking, TERMINATING if booking.terminating else RUNNING, sign)
        if pods := self.priorities.pop(pod.priority, 0) + sign:
            self.priorities[pod.priority] = pods
        if pod.gang:
            count(self.gangs, pod.gang.key, uid, sign)
        if sign > 0:
            self.openings.note_pod(pod)

    def _charge(self, uid: str, node: NodeState, one: Booking, presence: int, sign: int) -> None:
        node.charge(one, sign)
        self.quotas.charge(one, node, sign)
        self.pod_index.charge(uid, one, node.position, presence, sign)
        if one.pod.volumes is not NO_VOLUMES:
            self.volumes.charge(node.name, one.pod.volumes, sign)
        self._stale.add(node)
        self.victim_index.stale.add(node)

    def note_release(self, booking: Booking) -> None:
        """Also for a reservation that ended `quietly`, and is not taken again after all."""
        node, pod, openings = self._node(booking.node), booking.pod, self.openings
        openings.released |= node.bit
        openings.anywhere |= bool(booking.unreadable)
        openings.note_pod(pod)
        for claim in pod.volumes.claims:
            openings.note_claim(claim)
        if booking.given and self.quotas.limited(pod.scope.namespace):
            openings.namespaces.add(pod.scope.namespace)
        self._drop_if_empty(node)

    def _set_cards(self, node: NodeState, cards: list[CardState]) -> None:
        """What a pod counts against a quota depends on the kind of its cards."""
        for booking in node.occupants():
            self.quotas.charge(booking, node, -1)
        node.set_cards(cards)
        for booking in node.occupants():
            self.quotas.charge(booking, node, 1)

    def _log(self, setter: Any, uid: str, before: object) -> None:
        if self.undo_log is not None:
            self.undo_log.append((setter, uid, before))

    def _changed(self, node: NodeState) -> None:
        self._stale.add(node)
        self.victim_index.stale.add(node)
        self.openings.changed |= node.bit

    def _node(self, name: str) -> NodeState:
        node = self.nodes.get(name)
        if node is None:
            node = self.nodes[name] = NodeState(name)
            node.position = self.members.add(node)
        return node

    def _drop_if_empty(self, node: NodeState) -> None:
        if not (node.facts or node.inventory or node.health or node.bookings or node.reservations):
            # The next node in this position must inherit nothing.
            self._stale.discard(node)
            for index in (self.node_index, self.card_index, self.victim_index):
                index.update(node)
            del self.nodes[node.name]
            self.members.remove(node.position)


def _set(table: dict[Any, Any], key: object, value: object) -> None:
    if value is None:
        table.pop(key, None)
    else:
        table[key] = value
