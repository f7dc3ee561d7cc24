"""Writes the flags in docs/configuration.md from the settings: `python -m tests.cli.reference`."""

import click

from gpubus.base.settings import BusSettings
from gpubus_cli.from_settings import build_command
from gpubus_cli.main import COMMANDS
from tests.cli.services import ROOT

PAGE = ROOT / "docs/configuration.md"
MARKER = "<!-- The rest is written by `python -m tests.cli.reference`. -->\n"


def current_page():
    commands = [build_command(name, *entry) for name, entry in COMMANDS.items()]
    status = next(command for command in commands if command.name == "status")
    bus = [option for option in status.params if option.name in BusSettings.__struct_fields__]
    bus_rows = list(map(_row, bus))
    parts = [PAGE.read_text().partition(MARKER)[0] + MARKER, "### The bus\n", _table(bus_rows)]
    for command in commands:
        rows = [_row(one) for one in command.params if isinstance(one, click.Option)]
        arguments = (one.metavar for one in command.params if isinstance(one, click.Argument))
        summary = COMMANDS[command.name][1]
        if set(bus_rows) <= set(rows):
            rows = [row for row in rows if row not in bus_rows]
            summary += " Takes [the bus's flags](#the-bus)."
        parts += [f"### {' '.join(['gpubus', command.name, *arguments])}\n", f"{summary}\n"]
        parts += [_table(rows)] if rows else []
    return "\n".join(parts)


def _row(option):
    flags = ", ".join(f"`{flag}`" for flag in option.opts + option.secondary_opts)
    default = option.to_info_dict()["default"]
    shown = "required" if option.required else f"`{default}`" if option.show_default else ""
    choices = getattr(option.type, "choices", ())
    meaning = option.help + (f" One of {', '.join(f'`{c}`' for c in choices)}." if choices else "")
    shown = shown.lower() if option.is_flag else shown
    return f"| {flags} | `{option.envvar}` | {shown} | {meaning.replace('|', '&#124;')} |\n"


def _table(rows):
    return "| Flag | Variable | Default | Meaning |\n|---|---|---|---|\n" + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(current_page())
