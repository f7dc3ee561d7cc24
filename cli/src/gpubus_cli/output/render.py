"""Tables and JSON on standard output; notes and progress on standard error."""

import os
import shutil
import sys
import textwrap
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import click
import msgspec

T = TypeVar("T")

_COLOURS = {
    **dict.fromkeys(("healthy", "placed", "ok"), "green"),
    **dict.fromkeys(("unhealthy", "refused", "failed"), "red"),
    **dict.fromkeys(("unknown", "degraded", "pending", "warning"), "yellow"),
}
# Names and messages come from the cluster, and must not steer the terminal.
_CONTROL_CHARACTERS = dict.fromkeys([*range(0x20), *range(0x7F, 0xA0)], "?")
_NARROWEST_COLUMN = 56  # a device's name and its size
_PROGRESS_AFTER_SECONDS = 0.5
_PROGRESS_EVERY_SECONDS = 0.1


def print_json(value: object) -> None:
    text = msgspec.json.encode(value)
    click.echo(msgspec.json.format(text) if sys.stdout.isatty() else text)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Plain columns, as kubectl prints them. The last may hold a sentence: a terminal wraps it."""
    table = [[printable(str(cell)) for cell in row] for row in (headers, *rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)][:-1]
    margin = sum(widths) + 2 * len(widths)
    columns = terminal_columns()
    lines = []
    for *cells, last in table:
        start = "".join(f"{coloured(c, width)}  " for c, width in zip(cells, widths, strict=True))
        if not columns or margin + len(last) <= columns:
            lines.append((start + coloured(last)).rstrip())
        elif columns - margin >= _NARROWEST_COLUMN:
            lines.append(start + wrapped(last, " " * margin)[margin:])
        else:
            lines += [start.rstrip(), wrapped(last, "    ")]
    click.echo("\n".join(lines))


def terminal_columns() -> int:
    """0 off a terminal."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else 0


def wrapped(text: str, indent: str = "", first: str | None = None) -> str:
    """Lines that fit the terminal, broken between words only. Off a terminal, one line."""
    first = indent if first is None else first
    if not (columns := terminal_columns()):
        return first + printable(text)
    return textwrap.fill(
        printable(text),
        columns,
        initial_indent=first,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def coloured(word: str, width: int = 0) -> str:
    """A state in its colour, and any other word as it is."""
    shown = _styled(word, fg=_COLOURS[word]) if word in _COLOURS else word
    return shown + " " * (width - len(word))


def bold(text: str) -> str:
    return _styled(printable(text), bold=True)


def _styled(text: str, fg: str | None = None, bold: bool | None = None) -> str:
    plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return text if plain else click.style(text, fg=fg, bold=bold)  # click.echo strips it for files


def printable(text: str) -> str:
    return text if text.isprintable() else text.translate(_CONTROL_CHARACTERS)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def note(text: str) -> None:
    click.echo(printable(text), err=True)


def heading(text: str) -> None:
    click.echo("\n" + "\n".join(map(bold, wrapped(text).splitlines())))


def with_progress(items: Iterable[T], label: str, total: int | None = None) -> Iterator[T]:
    """Counts the items on a terminal once they take a while, and wipes the count at the end."""
    if not sys.stderr.isatty():
        yield from items
        return
    due, line = time.monotonic() + _PROGRESS_AFTER_SECONDS, ""
    try:
        for done, item in enumerate(items):
            if time.monotonic() > due:
                due = time.monotonic() + _PROGRESS_EVERY_SECONDS
                line = f"{label}: {done}" + (f" of {total}" if total else "")
                click.echo(f"\r{line}", err=True, nl=False)
            yield item
    finally:
        if line:
            click.echo(f"\r{' ' * len(line)}\r", err=True, nl=False)
