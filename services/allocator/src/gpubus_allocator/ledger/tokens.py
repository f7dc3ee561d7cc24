"""How many stand-ins a node needs, so that its free tokens are its free cards. No I/O."""

from gpubus.pods.resource_names import ResourceNames
from gpubus_allocator.ledger.node import NodeState


def stand_ins_wanted(node: NodeState, names: ResourceNames) -> int:
    """One for each card that carries shares, healthy or not.

    Where MIG instances count as cards, it is one for each slot whose pod holds no card's token.
    The pods themselves come first, so a caller makes no more than `node.free(names.gpu)`.
    """
    cards = {card.uuid: card for card in node.cards if card.kind.counted_as == names.gpu}
    shared, slots = set(), 0
    for booking in node.bookings.values():
        demand = booking.pod.demand
        # An agent that reports its tokens has one to spare on a card whose shares hold one each.
        has_spare = bool(node.tokens) and not names.sizes.isdisjoint(demand)
        for uuid in booking.uses.keys() & cards.keys():
            card, use = cards[uuid], booking.uses[uuid]
            has_token = names.gpu in demand and (use.exclusive or names.share not in demand)
            if card.kind.mig or card.kind.replica:
                slots += 0 if has_token else card.slots_taken_by(use)
            elif not has_token or (has_spare and not use.exclusive):
                shared.add(uuid)
    return len(shared) + slots
