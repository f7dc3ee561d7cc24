"""A gang's members choose victims in turn, so a later choice may make an earlier one needless."""

from collections.abc import Iterator, Mapping

from gpubus_allocator.ledger.entries import Booking
from gpubus_allocator.ledger.ledger import Ledger
from gpubus_allocator.ledger.node import NodeState
from gpubus_allocator.placement.victims import Room, may_conflict, oldest_first, remove


def spare_victims(ledger: Ledger, rooms: Mapping[str, tuple[Room, Booking]]) -> Iterator[list[str]]:
    """For each node in turn, the victims that can stay with every member where it is reserved."""
    victims = {uid for room, _ in rooms.values() for uid in room.victims}
    gone = {uid for room, _ in rooms.values() for uid in (*room.awaits, *room.displaced)}
    by_node: dict[str, list[Booking]] = {}
    for _, booking in rooms.values():
        by_node.setdefault(booking.node, []).append(booking)
    for name, members in by_node.items():
        node, spare = ledger.nodes[name], []
        here = [uid for uid in victims & node.bookings.keys() if not _goes_with_gang(ledger, uid)]
        if not here or len(gone & node.bookings.keys()) < 2:
            continue
        bookings = {uid: node.bookings[uid] for uid in oldest_first(ledger, here)}
        with ledger.what_if():
            remove(ledger, gone & {*node.bookings, *node.reservations})
            for uid, booking in bookings.items():
                ledger.book(uid, booking)
                if all(_is_undisturbed(ledger, node, member, booking) for member in members):
                    spare.append(uid)
                else:
                    ledger.release(uid)
        yield spare


def _goes_with_gang(ledger: Ledger, uid: str) -> bool:
    gang = ledger.bookings[uid].pod.gang
    return gang is not None and not ledger.staying_members(gang.key)


def _is_undisturbed(ledger: Ledger, node: NodeState, member: Booking, other: Booking) -> bool:
    others = node.uses_of(other)
    cards = (card for card in node.cards if card.uuid in member.uses and card.uuid in others)
    return (
        all(min(card.free_slots, card.free_mib, card.free_cores - 1) >= 0 for card in cards)
        and all((node.free(name) or 0) >= 0 for name in member.pod.demand)
        and not may_conflict(ledger, member.pod, other.pod)
    )
