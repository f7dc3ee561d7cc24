"""What a new node would be like, going by the nodes that the cluster has or has had. No I/O."""

from collections.abc import Iterator
from contextlib import suppress
from copy import copy

from msgspec import Struct
from msgspec.structs import replace

from gpubus.pods.assignment import Assignment
from gpubus.pods.resource_names import ResourceNames
from gpubus_allocator.ledger.cards import CardState
from gpubus_allocator.ledger.entries import Booking, Candidate
from gpubus_allocator.ledger.index.bits import union
from gpubus_allocator.ledger.ledger import Ledger
from gpubus_allocator.ledger.node import NodeState
from gpubus_allocator.ledger.quota_charge import NO_LIMIT
from gpubus_allocator.placement.budget import Budget, UnfinishedError
from gpubus_allocator.placement.card_search import Terms
from gpubus_allocator.placement.fit import fit

# Autoscalers know this label of a node before it exists.
INSTANCE_TYPE = "node.kubernetes.io/instance-type"

_MOST_REMEMBERED = 256
# Taints that a node gets on its way out, and that a new one would not have.
_PASSING_TAINTS = (
    "node.kubernetes.io/",
    "node.cloudprovider.kubernetes.io/",
    "karpenter.sh/disrupted",
    "ToBeDeletedByClusterAutoscaler",
)


class Machine(Struct, frozen=True, eq=False):
    """A kind of node, as it would be when new."""

    instance_type: str  # empty if the node does not say
    cards: list[CardState]  # all idle and healthy
    capacity: dict[str, int]  # allocatable, less what DaemonSets take

    def has_capacity(self, demand: dict[str, int], used: dict[str, int]) -> bool:
        limited = demand.keys() & self.capacity.keys()
        return all(used.get(name, 0) + demand[name] <= self.capacity[name] for name in limited)


class NewNode:
    """A machine that is being filled with waiting pods."""

    def __init__(self, machine: Machine, names: ResourceNames) -> None:
        self.machine, self._names = machine, names
        self.state = NodeState("")
        self.state.set_cards([copy(card) for card in machine.cards])

    def fit(self, candidate: Candidate) -> Booking | None:
        """Looks only at the cards."""
        names, request, budget = self._names, candidate.request, Budget()
        # The cards of a new node are on no list of UUIDs.
        request = replace(request, preferences=replace(request.preferences, pins=()))
        terms = Terms(policy="binpack", allowance=NO_LIMIT, names=names)
        with suppress(UnfinishedError):
            if containers := fit(self.state, request, terms, budget):
                models = {card.gpu.uuid: card.gpu.model for card in self.state.cards}
                made = Assignment(uid=candidate.uid, node="", containers=containers, models=models)
                return candidate.booking(made, names)
        return None


class Machines:
    """Remembers one of each kind of node that has gone, for node groups that shrink to zero."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._gone = Ledger(ledger.names, in_cluster=ledger.in_cluster)

    def remember(self, name: str) -> None:
        """Call before the ledger hears that the Node has been deleted."""
        node, gone = self._ledger.nodes.get(name), self._gone
        if not (node and node.facts and node.inventory and node.cards):
            return
        taints = tuple(one for one in node.facts.taints if not one.key.startswith(_PASSING_TAINTS))
        kinds = [card.kind for card in node.cards]
        key = str(hash((node.facts.labels.get(INSTANCE_TYPE), taints, *kinds)))
        if key not in gone.nodes and len(gone.nodes) >= _MOST_REMEMBERED:
            oldest = next(iter(gone.nodes))
            gone.forget_agent(oldest)
            gone.set_facts(oldest, None)
        gone.set_inventory(replace(node.inventory, node=key))
        gone.set_facts(key, replace(node.facts, taints=taints, allocatable=_capacity(node)))

    def allowed_for(self, candidate: Candidate) -> Iterator[Machine]:
        """One for each instance type and kind of card that its selector and tolerations allow."""
        for ledger in (self._ledger, self._gone):
            ledger.refresh_indexes()
            index, lanes = ledger.node_index, ledger.card_index.lanes
            allowed = index.selected_by(candidate, index.flags["managed"])
            allowed &= ~index.repelling(candidate)
            types = index.domains(INSTANCE_TYPE).values()
            for of_type in (*types, ~union(types)):
                for of_kind in lanes[0].kinds.masks.values() if lanes else ():
                    if nodes := allowed & of_type & of_kind:
                        yield _as_new(ledger.members.first(nodes), ledger.names)


def is_device_resource(resource: str, names: ResourceNames) -> bool:
    return names.is_ours(resource) or resource == names.share


def _as_new(node: NodeState, names: ResourceNames) -> Machine:
    assert node.facts
    empty = NodeState("")
    empty.cards = [copy(card) for card in node.cards]
    for booking in node.occupants():
        empty.charge(booking, -1)
    for card in empty.cards:
        card.out, card.degraded = None, False
    capacity = {k: v for k, v in _capacity(node).items() if not is_device_resource(k, names)}
    return Machine(node.facts.labels.get(INSTANCE_TYPE, ""), empty.cards, capacity)


def _capacity(node: NodeState) -> dict[str, int]:
    assert node.facts
    capacity = dict(node.facts.allocatable)
    for booking in node.bookings.values():
        if booking.pod.endless and not (booking.pod.replica_of or booking.uses):
            for name in booking.pod.demand.keys() & capacity.keys():
                capacity[name] -= booking.pod.demand[name]
    return capacity
