"""What pods take of a node's cards, as the metrics, `status` and the dashboard all show it."""

from collections import Counter
from collections.abc import Iterable, Iterator

from gpubus.protocol.allocator import BookedCard
from gpubus_allocator.ledger.entries import Booking
from gpubus_allocator.ledger.node import NodeState


def booked_cards(node: NodeState, bookings: Iterable[Booking]) -> Iterator[tuple[str, BookedCard]]:
    """Each with its GPU's UUID.

    Nothing limits the pods that another plugin served, so together they count as all of the card.
    """
    uses = [(one.pod.key, uuid, use) for one in bookings for uuid, use in one.uses.items()]
    unlimited = Counter(uuid for _, uuid, use in uses if not use.memory_mib)
    cards = {card.uuid: card for card in node.cards}
    for pod, uuid, use in uses:
        card = cards.get(uuid)
        # A GPU may have been split under a pod that holds all of it.
        parts = [card] if card else [one for one in cards.values() if one.gpu.uuid == uuid]
        if not parts or (card and use.memory_mib):
            yield (
                use.gpu,
                BookedCard(pod, uuid, use.devices, use.memory_mib, use.cores, use.exclusive),
            )
            continue
        pods = unlimited[uuid] or 1
        for part in parts:
            memory_mib, cores = part.total_mib // pods, part.cores // pods
            yield use.gpu, BookedCard(pod, part.uuid, use.devices, memory_mib, cores, True)
