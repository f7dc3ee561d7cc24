"""What only the allocator knows: bookings, cordons, waiting pods and quotas."""

from msgspec import Struct

from gpubus.bus.booked_cards import booked_card_pages
from gpubus.bus.connection import Bus
from gpubus.protocol import subjects
from gpubus.protocol.allocator import (
    WHO,
    BookedCard,
    Closed,
    GangSize,
    QuotaLine,
    QuotaLines,
    QuotaQuery,
    WaitingPod,
    WaitingPods,
    WaitingQuery,
)


class NodeBookings(Struct, frozen=True, gc=False):
    booked: list[BookedCard] = []
    reserved: list[BookedCard] = []
    closed: Closed = Closed()


_NOTHING_BOOKED = NodeBookings()


class AllocatorState(Struct):
    nodes: dict[str, NodeBookings] = {}
    waiting: list[WaitingPod] = []  # the highest priority first, then the oldest
    gangs: dict[str, GangSize] = {}
    quotas: list[QuotaLine] = []

    def on(self, node: str) -> NodeBookings:
        return self.nodes.get(node, _NOTHING_BOOKED)


async def read_allocator_state(bus: Bus, node: str | None = None) -> AllocatorState:
    """Raises `NobodyAnsweredError`."""
    state = AllocatorState(await _read_bookings(bus, node))
    after: int | None = -1
    while after is not None:
        page = await bus.ask(subjects.WAITING(), WaitingQuery(after=after), WaitingPods, WHO)
        state.waiting += page.pods
        state.gangs |= page.gangs
        after = page.last
    state.waiting.sort(key=lambda pod: (-pod.priority, pod.created or ""))
    more = True
    while more:
        query = QuotaQuery(after=state.quotas[-1].namespace if state.quotas else "")
        lines = await bus.ask(subjects.QUOTAS(), query, QuotaLines, WHO)
        state.quotas += lines.lines
        more = lines.more
    return state


async def _read_bookings(bus: Bus, node: str | None) -> dict[str, NodeBookings]:
    return {
        name: NodeBookings(
            page.nodes.get(name, []), page.reserved.get(name, []), page.closed.get(name, Closed())
        )
        async for page in booked_card_pages(bus, node)
        for name in page.nodes.keys() | page.reserved.keys() | page.closed.keys()
    }
