"""Asks the allocator which pods hold which cards."""

from gpubus.bus.connection import Bus
from gpubus.protocol import subjects
from gpubus.protocol.allocator import WHO, BookedCard, BookedCards, BookedCardsQuery


async def read_booked_cards(bus: Bus, node: str | None = None) -> dict[str, list[BookedCard]]:
    """By node."""
    bookings: dict[str, list[BookedCard]] = {}
    while True:
        query = BookedCardsQuery(after=max(bookings, default=""), node=node)
        page = await bus.ask(subjects.HOLDERS(), query, BookedCards, WHO)
        bookings |= page.nodes
        if not page.more:
            return bookings
