"""The fleet as text that fits 80 columns: card by card or, when it is large, by model."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

import click
from msgspec import Struct

from gpubus_cli.output.allocator_state import AllocatorState
from gpubus_cli.output.card_status import CardStatus, NodeStatus, gravity
from gpubus_cli.output.figures import (
    NamespaceFigures,
    Sums,
    age,
    cores_text,
    gib,
    memory_text,
    percent,
    quota_text,
    waiting_groups,
)
from gpubus_cli.output.render import bold, coloured, counted, print_table, printable, wrapped

MAX_CARDS_LISTED = 100
_ROWS_LISTED = 10
_BAR_WIDTH = 5
_DETAIL = "    "


class Fleet(Struct):
    """The fleet, or the part of it that was asked for."""

    nodes: dict[str, NodeStatus]
    allocator: AllocatorState | None  # None if it is away
    problem: str = ""  # why no card can be called healthy
    namespace: str | None = None
    only_some_cards: bool = False  # Then sums by namespace would mislead.

    @property
    def cards(self) -> list[CardStatus]:
        return [card for node in self.nodes.values() for card in node.cards]

    def sums(self) -> Sums:
        sums = Sums()
        for node in self.nodes.values():
            sums.add_node(node.cards)
        return sums

    def namespaces(self, sums: Sums) -> list[NamespaceFigures] | None:
        if self.allocator is None or self.only_some_cards:
            return None
        rows = sums.by_namespace(self.allocator)
        return [row for row in rows if self.namespace in (None, row.namespace)]


def print_fleet(fleet: Fleet, *, in_full: bool = False) -> None:
    most = None if in_full else _ROWS_LISTED
    cards, sums = sorted(fleet.cards, key=_order), fleet.sums()
    listed = in_full or len(cards) <= MAX_CARDS_LISTED
    if not listed and (problems := [card for card in cards if card.has_problem]):
        click.echo("\n".join(_listing(fleet, problems[:most])))
        _print_rest(len(problems), most, "cards with a problem")
    stuck = [
        (node.name, node.problem)
        for node in fleet.nodes.values()
        if node.problem and (not node.inventory.gpus or (node.cards and not listed))
    ]
    _print_rows(("NODE", "PROBLEM"), stuck, most, "nodes that take no pods")
    if not cards:
        nothing = "No agent has reported a node. Start one with `gpubus node-agent`."
        click.echo("No card matches." if fleet.nodes else nothing)
    elif listed:
        click.echo("\n".join(_listing(fleet, cards)) + "\n")
    else:
        _print_models(sums, fleet.allocator)
    if fleet.allocator and (namespaces := fleet.namespaces(sums)):
        _print_namespaces(namespaces, most)
        _print_waiting(fleet.allocator, most)
    if not listed:
        click.echo(
            "Narrow this with --node, --namespace or --state, or list every card with --all."
        )
    if cards:
        _print_totals(fleet, cards, sums)


def _print_totals(fleet: Fleet, cards: list[CardStatus], sums: Sums) -> None:
    states = ", ".join(f"{n} {label}" for label, n in Counter(c.label for c in cards).items())
    nodes = {card.node for card in cards}
    cordoned = sum(bool(fleet.nodes[name].cordoned) for name in nodes)
    of_them = f" ({cordoned} cordoned)" if cordoned else ""
    lines = [f"{counted(len(cards), 'card')} on {counted(len(nodes), 'node')}{of_them}: {states}."]
    if fleet.allocator:
        booked, memory, free = (
            gib(sums.of_models(name)) for name in ("booked_mib", "memory_mib", "free_mib")
        )
        free_cards = counted(sums.of_models("free_cards"), "whole card")
        lines.append(f"{booked} of {memory} GiB booked. Free: {free} GiB, with {free_cards}.")
    lines.append(fleet.problem)
    if fleet.allocator and (waiting := len(fleet.allocator.waiting)):
        lines.append(f"{counted(waiting, 'pod')} waiting; `gpubus explain` says why.")
    click.echo("\n".join(map(wrapped, filter(None, lines))))


def _print_models(sums: Sums, allocator: AllocatorState | None) -> None:
    rows = [
        (
            row.model,
            row.cards,
            row.healthy,
            "?" if row.free_cards is None else row.free_cards,
            "?" if row.free_mib is None else gib(row.free_mib),
            _share(row.booked_mib, row.memory_mib),
            _share(row.booked_cores, row.cores),
        )
        for row in sums.by_model(allocator)
    ]
    _print_rows(("MODEL", "CARDS", "HEALTHY", "FREE", "FREE GiB", "MEMORY", "CORES"), rows)


def _print_namespaces(namespaces: list[NamespaceFigures], most: int | None) -> None:
    rows = [
        (
            *(row.namespace, row.pods, row.waiting, gib(row.booked_mib), f"{row.booked_cores}%"),
            ", ".join(f"{line.key} {quota_text(line)}" for line in row.quotas) or "-",
        )
        for row in namespaces
    ]
    _print_rows(("NAMESPACE", "PODS", "WAITING", "GiB", "CORES", "QUOTA"), rows, most, "namespaces")


def _print_waiting(allocator: AllocatorState, most: int | None) -> None:
    now, rows = datetime.now(UTC), []
    for group in waiting_groups(allocator.waiting, allocator):
        pod = group.pods[0]
        gang = f"gang {group.gang} ({group.size}): " if group.gang else ""
        rows.append((pod.key, age(pod.created, now) or "-", gang + pod.message))
    _print_rows(("WAITING POD", "AGE", "WHY"), rows, most, "pods or gangs")


def _print_rows(
    headers: Sequence[str],
    rows: Sequence[Sequence[object]],
    most: int | None = None,
    what: str = "",
) -> None:
    if rows:
        print_table(headers, rows[:most])
        _print_rest(len(rows), most, what)


def _print_rest(total: int, most: int | None, what: str) -> None:
    if most and total > most:
        click.echo(f"... and {total - most} more {what}.")
    click.echo()


def _order(card: CardStatus) -> tuple[object, ...]:
    return *gravity(card.verdict), not card.cordoned


def _listing(fleet: Fleet, cards: list[CardStatus]) -> Iterator[str]:
    width = max(len("NODE, CARD") - 2, *(len(card.uuid) for card in cards))
    yield f"{'NODE, CARD':<{width + 2}}  STATE      MEMORY (GiB)   CORES"
    by_node: dict[str, list[CardStatus]] = {}
    for card in cards:
        by_node.setdefault(card.node, []).append(card)
    for name in sorted(by_node, key=lambda n: (_order(by_node[n][0]), not fleet.nodes[n].problem)):
        node = fleet.nodes[name]
        simulated = ", simulated" if node.inventory.simulated else ""
        models = ", ".join(dict.fromkeys(card.model for card in by_node[name]))
        title = wrapped(f"{name}  {models}{simulated}", _DETAIL, first="")
        yield bold(name) + title[len(name) :]
        if node.problem:
            yield wrapped(node.problem, _DETAIL)
        for card in by_node[name]:
            yield from _card_lines(card, width, fleet.problem)


def _card_lines(card: CardStatus, width: int, said_once: str) -> Iterator[str]:
    yield (
        f"  {printable(card.uuid):<{width}}  {coloured(card.label, 9)}  "
        f"{_bar(card.booked_mib, card.memory_mib)} {memory_text(card):<7}  "
        f"{_bar(card.booked_cores, card.cores)} {cores_text(card)}"
    )
    if card.label != "healthy" and card.verdict.message != said_once:
        parent = "" if card.verdict.gpu == card.uuid else f" (Part of {card.verdict.gpu}.)"
        yield wrapped(card.verdict.message + parent, _DETAIL)
    if card.cordoned:
        yield wrapped("Takes no pods: the card is cordoned.", _DETAIL)
    pods = [one.pod for one in card.bookings] + [f"{one.pod} (reserved)" for one in card.reserved]
    if pods:
        yield wrapped(", ".join(pods), _DETAIL)


def _share(used: int | None, total: int) -> str:
    return "?" if used is None else f"{_bar(used, total)} {percent(used, total)}%"


def _bar(used: int, total: int) -> str:
    """Empty only when nothing is used, and full only when everything is."""
    if not (used and total):
        return "░" * _BAR_WIDTH
    partly = min(max(round(_BAR_WIDTH * used / total), 1), _BAR_WIDTH - 1)
    return ("█" * (_BAR_WIDTH if used >= total else partly)).ljust(_BAR_WIDTH, "░")
