"""Packs waiting shares onto new nodes, and reads off the whole cards that they take. No I/O."""

from collections import Counter
from collections.abc import Hashable, Iterator

from msgspec import Struct

from gpubus.pods.resource_names import ResourceNames
from gpubus_allocator.ledger.entries import Booking, Candidate
from gpubus_allocator.stand_ins.machines import Machine, NewNode, is_device_resource
from gpubus_allocator.stand_ins.needs import Need, Where

_NODES_TRIED = 8  # the latest; the earlier ones are all but full


class _Part(Struct):
    """Cards of one node, and the pods that are on them and on no others."""

    cards: set[str]
    pods: list[Candidate]


class Packing:
    """Pods share a new node if the same kind of node suits them. Packing whole nodes, not single
    cards, keeps each need's CPU and memory within what one node has."""

    def __init__(self, names: ResourceNames) -> None:
        self._names = names
        self._nodes: dict[tuple[Where, Hashable], list[tuple[NewNode, list[_Part]]]] = {}
        self._first_needs: dict[Where, Need] = {}

    def add(self, candidate: Candidate, where: Where, machine: Machine | None) -> None:
        if machine is None:  # The first node will show how many more are needed.
            cards = max(ask.count for ask in candidate.request.asks)
            self._first_needs.setdefault(where, self._need(cards, [candidate], where))
            return
        likeness = machine.instance_type, *(card.kind for card in machine.cards)
        nodes = self._nodes.setdefault((where, likeness), [])
        for node, parts in () if where.one_per_node else nodes[-_NODES_TRIED:]:
            roomy = node.machine.has_capacity(candidate.pod.demand, node.state.used)
            if roomy and (booking := node.fit(candidate)):
                _put(node, parts, candidate, booking)
                return
        node = NewNode(machine, self._names)
        if booking := node.fit(candidate):
            nodes.append((node, []))
            _put(*nodes[-1], candidate, booking)

    def needs(self) -> Iterator[Need]:
        yield from self._first_needs.values()
        for (where, _), nodes in self._nodes.items():
            for _, parts in nodes:
                yield from (self._need(len(part.cards), part.pods, where) for part in parts)

    def _need(self, cards: int, pods: list[Candidate], where: Where) -> Need:
        total: Counter[str] = Counter()
        for one in pods:
            total.update(one.pod.demand)
        del total["pods"]
        demand = (item for item in total.items() if not is_device_resource(item[0], self._names))
        # Cluster Autoscaler adds no node for a pod below its cutoff of priority.
        first = min(pods, key=lambda one: one.rank)
        return Need(
            cards=cards,
            demand=tuple(sorted(demand)),
            where=where,
            priority_class=first.pod.scope.priority_class,
        )


def _put(node: NewNode, parts: list[_Part], candidate: Candidate, booking: Booking) -> None:
    node.state.charge(booking, 1)
    joined = _Part(set(booking.uses), [candidate])
    for part in [part for part in parts if not part.cards.isdisjoint(booking.uses)]:
        parts.remove(part)
        joined.cards |= part.cards
        joined.pods += part.pods
    parts.append(joined)
