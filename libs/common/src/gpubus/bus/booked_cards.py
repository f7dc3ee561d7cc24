"""Asks the allocator which pods hold which cards."""

from collections.abc import AsyncIterator

from gpubus.bus.connection import Bus
from gpubus.protocol import subjects
from gpubus.protocol.allocator import WHO, BookedCard, BookedCards, BookedCardsQuery


async def read_booked_cards(bus: Bus, node: str | None = None) -> dict[str, list[BookedCard]]:
    """By node."""
    pages = booked_card_pages(bus, node)
    return {name: booked async for page in pages for name, booked in page.nodes.items()}


async def booked_card_pages(bus: Bus, node: str | None = None) -> AsyncIterator[BookedCards]:
    after = ""
    while True:
        query = BookedCardsQuery(after=after, node=node)
        yield (page := await bus.ask(subjects.HOLDERS(), query, BookedCards, WHO))
        if not page.more:
            return
        after = page.last or max(page.nodes)
