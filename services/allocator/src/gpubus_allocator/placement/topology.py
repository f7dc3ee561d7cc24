"""The sets of nodes in which a gang is tried, from the tightest to the whole cluster."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from gpubus_allocator.ledger.entries import ALL_NODES, Candidate
from gpubus_allocator.ledger.gangs import PREFER_TOPOLOGY, REQUIRE_TOPOLOGY
from gpubus_allocator.ledger.index.bits import in_at_least, union
from gpubus_allocator.ledger.index.cards import largest_first
from gpubus_allocator.ledger.ledger import Ledger
from gpubus_allocator.placement.node_filters import suitable

# What clouds and NVIDIA's tools call a node's place in the network. The order does not matter.
WELL_KNOWN_LABELS = (
    "nvidia.com/gpu.clique",
    "accelerator.topograph.run/domain",
    "accelerator.topograph.run/sub-domain",
    *(f"fabric.topograph.run/tier-{tier}" for tier in range(3)),
    *(f"network.topology.nvidia.com/{level}" for level in ("accelerator", "leaf", "spine", "core")),
    *(f"cloud.google.com/gce-topology-{level}" for level in ("subblock", "block")),
    *(f"topology.k8s.aws/network-node-layer-{layer}" for layer in (3, 2, 1)),
    "topology.k8s.aws/ultraserver-id",
    "oci.oraclecloud.com/host.rack_id",
    "oci.oraclecloud.com/host.network_block_id",
    "topology.kubernetes.io/zone",
)


def required_label(members: Sequence[Candidate]) -> str | None:
    return _annotation(members, REQUIRE_TOPOLOGY)


def allowed_domains(ledger: Ledger, members: Sequence[Candidate]) -> list[int]:
    """Where the gang may be at all. Members that already have a node settle that."""
    key = required_label(members)
    if key is None:
        return [ALL_NODES]
    placed = _placed_on(ledger, members)
    return [one for one in ledger.node_index.domains(key).values() if one & placed or not placed]


def confined(ledger: Ledger, members: Sequence[Candidate]) -> Sequence[Candidate]:
    """For members that come one by one, once their gang has started."""
    if not members or (domains := allowed_domains(ledger, members)) == [ALL_NODES]:
        return members
    return [replace(member, among=member.among & union(domains)) for member in members]


def free_cards(ledger: Ledger, nodes: int) -> int:
    return sum((lane.states["idle"] & nodes).bit_count() for lane in ledger.card_index.lanes)


def domains_with_room(
    ledger: Ledger, members: Sequence[Candidate], needed: int, labels: Sequence[str]
) -> Iterator[int]:
    """Those that may have room for `needed` members: the tightest level first, and in each level
    the smallest first. A label with more values is the tighter."""
    index, placed = ledger.node_index, _placed_on(ledger, members)
    room, allowed = _Room(ledger, members), allowed_domains(ledger, members)
    if room.members(ALL_NODES) < needed:
        return
    preferred = _annotation(members, PREFER_TOPOLOGY)
    keys = sorted(labels, key=lambda key: -len(index.domains(key)))
    if preferred:
        wider = [key for key in keys if len(index.domains(key)) < len(index.domains(preferred))]
        keys = [preferred, *wider]
    tried: set[int] = set()
    for domains in (*(index.domains(key).values() for key in keys), [ALL_NODES]):
        roomy = [one for one in domains if one & room.nodes and one & placed == placed]
        roomy = [one for one in roomy if room.members(one) >= needed]
        parts = {part for one in roomy for limit in allowed if (part := one & limit & room.nodes)}
        for part in sorted(parts - tried, key=lambda part: (room.size(part), part & -part)):
            if room.members(part) >= needed:
                tried.add(part)
                yield part


class _Room:
    """An upper bound on how many members a set of nodes has room for, by its free cards."""

    def __init__(self, ledger: Ledger, members: Sequence[Candidate]) -> None:
        self.nodes = 0
        # For each kind of member: how many there are, and how many fit at each bit of the masks.
        self._kinds: list[tuple[int, int, list[int]]] = []
        index, alike = ledger.card_index, dict[object, list[Candidate]]()
        for one in members:
            alike.setdefault(one.likeness, []).append(one)
        for one, *others in alike.values():
            nodes, request = suitable(ledger, one), one.request
            if not request.asks:
                self._kinds.append((1 + len(others), 1 + len(others), [nodes]))
                self.nodes |= nodes
                continue
            ask = largest_first(request)[0]
            prices = index.prices(ask, request.preferences)
            cards = index.cards_for(prices, request.preferences, nodes)
            self.nodes |= in_at_least(ask.count, cards)
            if all(cost.exclusive for cost in prices.values()):
                wholes = range(ask.count, len(cards) + 1, ask.count)
                self._kinds.append((1 + len(others), 1, [in_at_least(n, cards) for n in wholes]))
            else:
                most = max(k.memory_mib // max(1, p.memory_mib) for k, p in prices.items())
                self._kinds.append((1 + len(others), max(1, most), cards))

    def members(self, nodes: int) -> int:
        return sum(
            min(members, each * sum((nodes & mask).bit_count() for mask in masks))
            for members, each, masks in self._kinds
        )

    def size(self, nodes: int) -> int:
        """By which the smallest domain is told."""
        return sum((nodes & mask).bit_count() for _, _, masks in self._kinds for mask in masks)


def _placed_on(ledger: Ledger, members: Sequence[Candidate]) -> int:
    gang = members[0].pod.gang
    placed = ledger.staying_members(gang.key) if gang else []
    # A member that asks for no device is placed by another scheduler, which knows no such rule.
    bookings = (ledger.bookings[uid] for uid in placed)
    return union(ledger.node_index.named(one.node) for one in bookings if one.uses)


def _annotation(members: Sequence[Candidate], key: str) -> str | None:
    given = (one.source.metadata.annotations.get(key, "").strip() for one in members)
    return next(filter(None, given), None)
