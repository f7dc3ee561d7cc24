"""The ledger and the queue in pages, each small enough for one message and a few milliseconds."""

from bisect import bisect_right
from itertools import islice

from gpubus.protocol.allocator import (
    BookedCards,
    BookedCardsQuery,
    Closed,
    GangSize,
    QuotaLine,
    QuotaLines,
    QuotaQuery,
    WaitingPod,
    WaitingPods,
    WaitingQuery,
)
from gpubus_allocator.ledger.booked_cards import booked_cards
from gpubus_allocator.ledger.ledger import Ledger
from gpubus_allocator.ledger.node import NodeState
from gpubus_allocator.scheduling.scheduler import Scheduler

# With a node's or a namespace's worth more, and the longest names, these stay within NATS's 1 MiB.
_ROWS_PER_PAGE = 1500
_TEXT_PER_PAGE = 300_000


def booked_cards_page(ledger: Ledger, query: BookedCardsQuery) -> BookedCards:
    page = BookedCards(nodes={}, more=False)
    names = ledger.nodes.keys() & {query.node} if query.node else ledger.nodes
    rows, last = 0, ""
    for name in sorted(name for name in names if name > query.after):
        if rows >= _ROWS_PER_PAGE:
            return BookedCards(
                nodes=page.nodes, reserved=page.reserved, closed=page.closed, more=True, last=last
            )
        node, last = ledger.nodes[name], name
        reserved = (one.booking for one in node.reservations.values())
        for table, bookings in ((page.nodes, node.bookings.values()), (page.reserved, reserved)):
            if found := [booked for _, booked in booked_cards(node, bookings)]:
                table[name] = found
                rows += len(found)
        if closed := _closed(node):
            page.closed[name] = closed
        rows += 1 + len(node.bookings) // 10  # Pods without a card take a little time too.
    return page


def _closed(node: NodeState) -> Closed | None:
    facts = node.facts
    unreadable = (one.pod.key for one in node.bookings.values() if one.unreadable)
    closed = Closed(
        cordoned=bool(facts and facts.cordoned),
        cordoned_cards=facts.cordoned_cards if facts else frozenset(),
        unreadable_pod=next(unreadable, "") if node.unreadable else "",
        not_in_cluster=facts is None and node.inventory is not None,
    )
    return None if closed == Closed() else closed


def waiting_page(scheduler: Scheduler, query: WaitingQuery) -> WaitingPods:
    ledger, entries = scheduler.ledger, list(scheduler.states.entries.values())
    start = bisect_right(entries, query.after, key=lambda entry: entry.arrival)
    pods: list[WaitingPod] = []
    gangs: dict[str, GangSize] = {}
    text, last = 0, None
    for entry in islice(entries, start, None):
        if not (why := entry.waits_for):
            continue
        own, facts = entry.pod.metadata, entry.candidate and entry.candidate.pod
        gang = facts.gang if facts else None
        pods.append(
            WaitingPod(
                namespace=own.namespace,
                name=own.name,
                reason=why.reason,
                message=why.message,
                created=own.creation_timestamp,
                priority=entry.pod.spec.priority or 0,
                gang=gang.key if gang else None,
                nominated_node=entry.nominated_node or None,
            )
        )
        if gang and gang.key not in gangs:
            running = len(ledger.staying_members(gang.key))
            gangs[gang.key] = GangSize(ledger.gang_minimum(gang), running)
        text += len(own.name) + len(why.message)
        if len(pods) == _ROWS_PER_PAGE or text > _TEXT_PER_PAGE:
            last = entry.arrival
            break
    total = sum(1 for entry in entries if entry.waits_for) if query.after < 0 else 0
    return WaitingPods(pods=tuple(pods), gangs=gangs, total=total, last=last)


def quota_page(ledger: Ledger, query: QuotaQuery) -> QuotaLines:
    lines: list[QuotaLine] = []
    for namespace in sorted(name for name in ledger.quotas.namespaces() if name > query.after):
        if len(lines) >= _ROWS_PER_PAGE:
            return QuotaLines(lines=lines, more=True)
        for line in ledger.quotas.lines(namespace):
            in_mib = line.measure.is_memory(ledger.names)
            lines.append(QuotaLine(namespace, line.quota, line.key, line.used, line.hard, in_mib))
    return QuotaLines(lines=lines, more=False)
