"""The `gpubus` command. A subcommand's code loads only when it is run."""

import os
import signal
import sys
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

# By section of the help. name: (a function that takes one Settings struct, its line in the help)
SECTIONS = {
    "Try it": {
        "demo": ("gpubus_cli.commands.demo:demo", "Run a short story on a simulated fleet."),
        "up": ("gpubus_cli.commands.up:up", "Run NATS and the three services on this machine."),
    },
    "Look": {
        "status": ("gpubus_cli.commands.status:status", "Show each card's health, use and pods."),
        "top": ("gpubus_cli.commands.top:top", "Show what pods really use of what they booked."),
        "dashboard": ("gpubus_cli.dashboard.server:dashboard", "Serve a live page of the fleet."),
        "watch": ("gpubus_cli.commands.faults:watch", "Follow health messages live."),
        "history": ("gpubus_cli.commands.history:history", "List what has happened to a GPU."),
        "scan": ("gpubus_cli.commands.scan:scan", "Explain the Xids in a saved kernel log."),
        "doctor": ("gpubus_cli.doctor.command:doctor", "Check the installation."),
    },
    "Pods": {
        "explain": (
            "gpubus_cli.commands.explain:explain",
            "Say why a pod waits, or what it was given.",
        ),
        "plan": ("gpubus_cli.commands.plan:plan", "Show where pods would go, booking nothing."),
        "submit": (
            "gpubus_cli.commands.pods:submit",
            "Send pods to an allocator that has no cluster.",
        ),
        "release": ("gpubus_cli.commands.pods:release", "Free a submitted pod's devices."),
    },
    "Maintenance": {
        "repair": ("gpubus_cli.commands.repair:repair", "Drain, reset, test and return a GPU."),
        "hold": ("gpubus_cli.commands.faults:hold", "Take a GPU out of service."),
        "clear": ("gpubus_cli.commands.faults:clear", "Return a GPU to service."),
        "pause": ("gpubus_cli.commands.faults:pause", "Make a node's agent let go of the driver."),
        "resume": ("gpubus_cli.commands.faults:resume", "End a pause."),
        "forget": ("gpubus_cli.commands.forget:forget", "Retire a node that is gone for good."),
        "inject": ("gpubus_cli.commands.faults:inject", "Raise an Xid on a simulated GPU."),
    },
    "Services and set-up": {
        "node-agent": ("gpubus_node_agent.main:run", "Report a node's GPUs and their faults."),
        "health": ("gpubus_health.main:run", "Turn hardware events into device health."),
        "allocator": ("gpubus_allocator.main:run", "Place pods and write their annotations."),
        "credentials": (
            "gpubus_cli.commands.credentials:credentials",
            "Make or renew the chart's Secrets.",
        ),
        "completion": (
            "gpubus_cli.commands.completion:completion",
            "Print a shell's completion script.",
        ),
    },
}
COMMANDS = {name: entry for section in SECTIONS.values() for name, entry in section.items()}
# A signal is how these end, so it is no failure.
_UNTIL_STOPPED = ("up", "dashboard", "watch", "node-agent", "health", "allocator")
_EXIT_ON_SIGNAL = 128  # plus the signal's number, as shells report it


class _LazyGroup(click.Group):
    """Imports a subcommand only when it is run, which keeps `--help` fast."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in COMMANDS:
            from gpubus_cli.from_settings import build_command

            return build_command(cmd_name, *COMMANDS[cmd_name])
        if ctx.resilient_parsing or cmd_name.startswith("-"):
            return None
        from gpubus.base.errors import suggest

        raise click.UsageError(f"no command is named {cmd_name}{suggest(cmd_name, COMMANDS)}", ctx)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, COMMANDS))
        for title, section in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), s) for name, (_, s) in section.items()])

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list["CompletionItem"]:
        """From the table: click would load every command for its summary."""
        from click.shell_completion import CompletionItem

        names = (name for name in COMMANDS if name.startswith(incomplete))
        commands = [CompletionItem(name, help=COMMANDS[name][1]) for name in names]
        return commands + click.Command.shell_complete(self, ctx, incomplete)

    def invoke(self, ctx: click.Context) -> None:
        stopped_by: Any
        try:
            stopped_by = super().invoke(ctx)
            sys.stdout.flush()
        except KeyboardInterrupt:
            stopped_by = signal.SIGINT
        except OSError as error:
            # Otherwise Python fails on the same unwritten output again as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            if isinstance(error, BrokenPipeError):
                ctx.exit(_EXIT_ON_SIGNAL + signal.SIGPIPE)
            raise click.ClickException(str(error)) from error
        if stopped_by and ctx.invoked_subcommand not in _UNTIL_STOPPED:
            ctx.exit(_EXIT_ON_SIGNAL + stopped_by)


@click.group("gpubus", cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="gpubus", prog_name="gpubus")
def main() -> None:
    """Share GPUs and NPUs between Kubernetes pods, and keep pods off broken ones.

    Every flag can also be set as a variable: --nats-url is GPUBUS_NATS_URL.
    """
