"""The fleet as text that fits 80 columns: card by card or, when it is large, by model."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping

import click
from msgspec import Struct

from gpubus.protocol.inventory import Inventory
from gpubus_cli.output.card_status import CardStatus, delivery_problem, gravity
from gpubus_cli.output.render import bold, coloured, counted, print_table, printable, wrapped

MAX_CARDS_LISTED = 100
_PROBLEMS_LISTED = 10
_BAR_WIDTH = 5
_DETAIL = "    "


class Fleet(Struct):
    inventories: Mapping[str, Inventory]
    cards: list[CardStatus]
    waiting_pods: int
    problem: str = ""  # why no card can be called healthy


def print_fleet(fleet: Fleet, *, in_full: bool = False) -> None:
    cardless = {n: delivery_problem(one) for n, one in fleet.inventories.items() if not one.gpus}
    if stuck := sorted((name, problem) for name, problem in cardless.items() if problem):
        print_table(("NODE", "PROBLEM"), stuck[:_PROBLEMS_LISTED])
        _print_rest(len(stuck), "nodes that report no card")
    if not fleet.cards:
        nothing = "No agent has reported a node. Start one with `gpubus node-agent`."
        click.echo("No card matches." if fleet.inventories else nothing)
        return
    cards = sorted(fleet.cards, key=lambda card: gravity(card.verdict))
    if in_full or len(cards) <= MAX_CARDS_LISTED:
        click.echo("\n".join(_listing(fleet, cards)) + "\n")
    else:
        _print_overview(fleet, cards)
    states = Counter(card.label for card in cards)
    click.echo(
        wrapped(
            f"{counted(len(cards), 'card')} on {counted(len({c.node for c in cards}), 'node')}: "
            + ", ".join(f"{count} {state}" for state, count in states.items())
            + "."
        )
    )
    if fleet.problem:
        click.echo(wrapped(fleet.problem))
    if fleet.waiting_pods:
        click.echo(f"{counted(fleet.waiting_pods, 'pod')} waiting; `gpubus explain` says why.")


def _print_overview(fleet: Fleet, cards: list[CardStatus]) -> None:
    problems = [card for card in cards if card.has_problem]
    if problems:
        click.echo("\n".join(_listing(fleet, problems[:_PROBLEMS_LISTED])))
        _print_rest(len(problems), "cards with a problem")
    nodes = dict.fromkeys(card.node for card in cards)
    if stuck := [(n, why) for n in nodes if (why := delivery_problem(fleet.inventories[n]))]:
        print_table(("NODE", "PROBLEM"), stuck[:_PROBLEMS_LISTED])
        _print_rest(len(stuck), "nodes that take no pods")
    print_table(
        ("MODEL", "CARDS", "HEALTHY", "IDLE", "MEMORY", "CORES"),
        (
            (
                model,
                len(same),
                len(healthy := [card for card in same if card.verdict.state == "healthy"]),
                sum(not card.bookings for card in healthy),
                _share(sum(c.booked_mib for c in same), sum(c.memory_mib for c in same)),
                _share(sum(c.booked_cores for c in same), sum(c.cores for c in same)),
            )
            for model, same in sorted(_grouped(cards, lambda card: card.model).items())
        ),
    )
    click.echo("\nNarrow this with --node, --namespace or --state, or list every card with --all.")


def _print_rest(total: int, what: str) -> None:
    if total > _PROBLEMS_LISTED:
        click.echo(f"... and {total - _PROBLEMS_LISTED} more {what}.")
    click.echo()


def _listing(fleet: Fleet, cards: list[CardStatus]) -> Iterator[str]:
    width = max(len("NODE, CARD") - 2, *(len(card.uuid) for card in cards))
    yield f"{'NODE, CARD':<{width + 2}}  STATE      MEMORY (GiB)   CORES"
    by_node = _grouped(cards, lambda card: card.node)
    problems = {name: delivery_problem(fleet.inventories[name]) for name in by_node}
    for name in sorted(by_node, key=lambda n: (gravity(by_node[n][0].verdict), not problems[n])):
        simulated = ", simulated" if fleet.inventories[name].simulated else ""
        models = ", ".join(dict.fromkeys(card.model for card in by_node[name]))
        title = wrapped(f"{name}  {models}{simulated}", _DETAIL, first="")
        yield bold(name) + title[len(name) :]
        if problems[name]:
            yield wrapped(problems[name], _DETAIL)
        for card in by_node[name]:
            yield from _card_lines(card, width, fleet.problem)


def _card_lines(card: CardStatus, width: int, said_once: str) -> Iterator[str]:
    booked_mib, booked_cores = card.booked_mib, card.booked_cores
    memory = f"{_gib(booked_mib)}/{_gib(card.memory_mib) if card.memory_mib else '?'}"
    yield (
        f"  {printable(card.uuid):<{width}}  {coloured(card.label, 9)}  "
        f"{_bar(booked_mib, card.memory_mib)} {memory:<7}  "
        f"{_bar(booked_cores, card.cores)} {booked_cores}%"
    )
    if card.has_problem and card.verdict.message != said_once:
        parent = "" if card.verdict.gpu == card.uuid else f" (Part of {card.verdict.gpu}.)"
        yield wrapped(card.verdict.message + parent, _DETAIL)
    if card.bookings:
        yield wrapped(", ".join(booking.pod for booking in card.bookings), _DETAIL)


def _grouped(
    cards: list[CardStatus], key: Callable[[CardStatus], str]
) -> dict[str, list[CardStatus]]:
    groups: dict[str, list[CardStatus]] = {}
    for card in cards:
        groups.setdefault(key(card), []).append(card)
    return groups


def _gib(mib: int) -> str:
    gib = mib / 1024
    return f"{round(gib, 1 if gib < 10 else 0):g}"


def _share(used: int, total: int) -> str:
    return f"{_bar(used, total)} {used / (total or 1):.0%}"


def _bar(used: int, total: int) -> str:
    """Empty only when nothing is used, and full only when everything is."""
    if not (used and total):
        return "░" * _BAR_WIDTH
    partly = min(max(round(_BAR_WIDTH * used / total), 1), _BAR_WIDTH - 1)
    return ("█" * (_BAR_WIDTH if used >= total else partly)).ljust(_BAR_WIDTH, "░")
