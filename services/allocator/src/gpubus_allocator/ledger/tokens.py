"""How many stand-ins a node needs, so that its free tokens are its free cards. No I/O."""

from collections import Counter

from gpubus.pods.resource_names import ResourceNames
from gpubus_allocator.ledger.node import NodeState


def stand_ins_wanted(node: NodeState, names: ResourceNames) -> int:
    """One for each card that is in use, healthy or not, by pods that hold no card's token.

    Where MIG instances count as cards, it is one for each such slot. The pods themselves come
    first, so a caller makes no more than `node.free(names.gpu)`.
    """
    cards = {card.uuid: card for card in node.cards if card.kind.counted_as == names.gpu}
    unshown: Counter[str] = Counter()
    shown = set()
    for booking in node.bookings.values():
        demand = booking.pod.demand
        for uuid in booking.uses.keys() & cards.keys():
            use = booking.uses[uuid]
            if names.gpu in demand and (use.exclusive or names.share not in demand):
                shown.add(uuid)
            else:
                unshown[uuid] += cards[uuid].slots_taken_by(use)
    return sum(
        slots if cards[uuid].kind.mig or cards[uuid].kind.replica else uuid not in shown
        for uuid, slots in unshown.items()
    )
