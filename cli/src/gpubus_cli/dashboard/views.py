"""What the page shows at each of its addresses. None stands for what is not known."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from typing import TypeVar

from msgspec import Struct

from gpubus.protocol.repair import ACTIVE_STEPS, REPAIR_ABANDONED, REPAIRED
from gpubus_cli.dashboard.board import card_words
from gpubus_cli.dashboard.follower import Follower
from gpubus_cli.dashboard.tiles import Json, node_tile
from gpubus_cli.output.allocator_state import AllocatorState
from gpubus_cli.output.card_status import CardStatus
from gpubus_cli.output.figures import (
    ModelFigures,
    NamespaceFigures,
    WaitingGroup,
    age,
    gib,
    percent,
    quota_text,
    waiting_groups,
)
from gpubus_cli.output.usage_totals import Total, totals

T = TypeVar("T")

_NODES_PER_PAGE = 30
_ROWS_PER_PAGE = 50
_ROWS_IN_BRIEF = 5
_MEMBERS_NAMED = 8
_REPAIR_KINDS = ("repairing", "failed", "faulty", "held", "degraded")


class Address(Struct, frozen=True):
    view: str
    search: str  # in lower case
    node: str
    reason: str
    problems_only: bool
    page: int  # from 1


def read_address(query: Mapping[str, str]) -> Address:
    page = query.get("page", "")[:9]
    return Address(
        view=query.get("view", ""),
        search=" ".join(query.get("q", "").lower().split()),
        node=query.get("node", ""),
        reason=query.get("reason", ""),
        problems_only="problems" in query,
        page=int(page) if page.isdecimal() else 1,
    )


async def page(follower: Follower, address: Address) -> Json:
    usage = None
    if address.view == "capacity":
        await (answer := follower.usage(None)).refresh()
        usage = {one.name: one for one in totals((answer.value or {}).values(), "namespace")}
    out = _out_of_service(follower)
    if usage is not None:
        view = _capacity(follower, address, usage)
    elif address.view == "waiting":
        view = _waiting(follower.allocator, address)
    elif address.view == "repairs":
        view = _repairs(follower, address, out)
    elif address.view == "events":
        entries = follower.feed.entries(address.search, with_pods=not address.problems_only)
        view = {"name": "events"} | _paged(entries, address, _ROWS_PER_PAGE)
    else:
        view = _fleet(follower, address)
    return {
        "problems": follower.problems(),
        "current": follower.is_current,
        "totals": _totals(follower, len(out)) if follower.has_fleet else {},
        "view": view,
    }


def _totals(follower: Follower, out_of_service: int) -> Json:
    sums, allocator = follower.board.sums, follower.allocator
    known: Json = {"nodes": len(follower.board.nodes), "repairs": out_of_service}
    known |= {name: sums.fleet[name] for name in ("healthy", "unhealthy", "unknown", "degraded")}
    if allocator is None:
        return known
    return known | {
        "booked_percent": percent(sums.of_models("booked_mib"), sums.of_models("memory_mib")),
        "free_cards": sums.of_models("free_cards"),
        "pods": sums.fleet["pods"],
        "waiting": len(allocator.waiting),
    }


def _paged(
    rows: Sequence[T], address: Address, size: int, show: Callable[[T], object] = lambda row: row
) -> Json:
    pages = max(1, -(-len(rows) // size))
    number = min(max(address.page, 1), pages)
    first = (number - 1) * size
    return {
        "paging": {"page": number, "pages": pages, "first": first + 1, "of": len(rows)},
        "rows": list(map(show, rows[first : first + size])),
    }


def _fleet(follower: Follower, address: Address) -> Json:
    board, allocator = follower.board, follower.allocator
    if address.node:
        nodes = [board.nodes[address.node]] if address.node in board.nodes else []
    else:
        nodes = board.matching(address.search, address.problems_only)
    waiting = _groups(allocator, address) if allocator else []
    overview = nodes if len(nodes) > _NODES_PER_PAGE else ()
    return {
        "name": "fleet",
        "map": [(one.status.name, one.state, one.booked_percent) for one in overview],
        "waiting": list(map(_group, waiting[:_ROWS_IN_BRIEF])) if allocator else None,
        "waiting_total": sum(len(group.pods) for group in waiting),
        "events": follower.feed.entries(address.search or address.node, with_pods=False)[:8],
    } | _paged(nodes, address, _NODES_PER_PAGE, lambda one: node_tile(one.status, address.search))


def _groups(allocator: AllocatorState, address: Address) -> list[WaitingGroup]:
    pods, search = allocator.waiting, address.search
    if search:
        pods = [p for p in pods if search in f"{p.key}\n{p.gang or ''}\n{p.message}".lower()]
    if address.reason:
        pods = [pod for pod in pods if pod.reason == address.reason]
    return waiting_groups(pods, allocator)


def _group(group: WaitingGroup) -> Json:
    first = group.pods[0]
    return {
        "pods": [pod.key for pod in group.pods[:_MEMBERS_NAMED]],
        "unnamed": max(0, len(group.pods) - _MEMBERS_NAMED),
        "gang": group.gang,
        "size": group.size,
        "message": first.message,
        "priority": first.priority,
        "nominated": first.nominated_node,
        "age": age(first.created, datetime.now(UTC)),
    }


def _waiting(allocator: AllocatorState | None, address: Address) -> Json:
    if allocator is None:
        return {"name": "waiting", "rows": None}
    reasons = Counter(pod.reason for pod in allocator.waiting).most_common()
    rows = _paged(_groups(allocator, address), address, _ROWS_PER_PAGE, _group)
    return {"name": "waiting", "reasons": reasons} | rows


def _capacity(follower: Follower, address: Address, usage: dict[str, Total]) -> Json:
    sums, allocator, search = follower.board.sums, follower.allocator, address.search
    models = (
        m for m in sums.by_model(allocator) if search.removeprefix("nvidia ") in m.model.lower()
    )
    view: Json = {"name": "capacity", "models": list(map(_model, models)), "rows": None}
    if allocator:
        rows = [row for row in sums.by_namespace(allocator) if search in row.namespace]
        view |= _paged(
            rows, address, _ROWS_PER_PAGE, lambda row: _namespace(row, usage.get(row.namespace))
        )
    return view


def _model(row: ModelFigures) -> Json:
    def in_gib(mib: int | None) -> str | None:
        return None if mib is None else gib(mib)

    booked = row.booked_mib
    return {
        "model": row.model,
        "cards": row.cards,
        "healthy": row.healthy,
        "free_cards": row.free_cards,
        "together": row.most_free_cards_on_a_node,
        "free_gib": in_gib(row.free_mib),
        "largest_gib": in_gib(row.most_free_mib_on_a_card),
        "memory": None
        if booked is None
        else (percent(booked, row.memory_mib), f"{gib(booked)}/{gib(row.memory_mib)} GiB"),
    }


def _namespace(row: NamespaceFigures, use: Total | None) -> Json:
    return {
        "namespace": row.namespace,
        "pods": row.pods,
        "waiting": row.waiting,
        "booked_gib": gib(row.booked_mib),
        "booked_cores": row.booked_cores,
        "used_gib": None if use is None or use.used_mib is None else gib(use.used_mib),
        "use": use,
        "quotas": [
            (
                line.quota,
                line.key,
                percent(line.used, line.hard) if line.hard else 100,
                quota_text(line),
            )
            for line in row.quotas
        ],
    }


def _out_of_service(follower: Follower) -> list[CardStatus]:
    """One for each GPU that is unhealthy or degraded, in whole or in part."""
    by_gpu = {
        (card.node, card.verdict.gpu): card
        for node in follower.board.nodes.values()
        if node.has_problem
        for label in ("degraded", "unhealthy")
        for card in node.status.cards
        if card.label == label
    }
    return list(by_gpu.values())


def _repair_kind(card: CardStatus) -> str:
    verdict = card.verdict
    if verdict.repair and verdict.repair.active:
        return "repairing"
    if verdict.repair and verdict.repair.step == "failed":
        return "failed"
    return "degraded" if card.label == "degraded" else "faulty" if verdict.is_fault else "held"


def _repairs(follower: Follower, address: Address, cards: list[CardStatus]) -> Json:
    now = datetime.now(UTC)

    def show(card: CardStatus) -> Json:
        verdict, kind = card.verdict, _repair_kind(card)
        repair = verdict.repair if kind in ("repairing", "failed") else None
        siblings = follower.board.nodes[card.node].status.cards
        pods = {b.pod for one in siblings if one.verdict.gpu == verdict.gpu for b in one.bookings}
        return {
            "kind": kind,
            "node": card.node,
            "gpu": verdict.gpu,
            "command": f"gpubus repair --gpu {verdict.gpu}"
            if kind == "faulty" and verdict.action == "reset_gpu"
            else None,
            "model": card.card.gpu.model if card.card else card.model,
            "message": verdict.message,
            "age": age(repair.since if repair else verdict.time, now),
            "step": repair and repair.step,
            "automatic": bool(repair and repair.fault_event),
            "pods": sorted(pods) if card.pods_known else None,
        }

    found = [c for c in cards if address.search in f"{c.node}\n{card_words(c)}"]
    found.sort(key=lambda card: (_REPAIR_KINDS.index(_repair_kind(card)), card.verdict.time))
    events = follower.feed.entries(address.search, with_pods=False)
    return {
        "name": "repairs",
        "steps": ACTIVE_STEPS,
        "ended": [one for one in events if one.reason in (REPAIRED, REPAIR_ABANDONED)][:20],
    } | _paged(found, address, _ROWS_PER_PAGE, show)
