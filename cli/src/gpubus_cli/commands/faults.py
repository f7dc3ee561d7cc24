"""Commands that raise, clear and follow faults."""

from contextlib import aclosing
from typing import Annotated

import click

from gpubus.base.errors import UserError
from gpubus.base.settings import BusSettings, Output, about
from gpubus.bus.connection import connect
from gpubus.protocol import subjects
from gpubus.protocol.agent import MAX_TEXT_LENGTH, Command, Outcome
from gpubus.protocol.health import DeviceHealth
from gpubus.protocol.messages import encode
from gpubus.subscriber import subscribe
from gpubus_cli.output.render import coloured, print_json, printable, terminal_columns, wrapped

_Node = Annotated[str, about("The node's name.", min_length=1)]
_Gpu = Annotated[str, about("The GPU's UUID.", min_length=1)]
_MAX_ID = 0xFFFFFFFF


class NodeSettings(BusSettings, frozen=True, kw_only=True):
    node: _Node
    output: Output = "table"


class InjectSettings(NodeSettings, frozen=True, kw_only=True):
    gpu: _Gpu
    xid: Annotated[int, about("The Xid to raise.", ge=0, le=_MAX_ID)]
    gi: Annotated[int | None, about("Name this GPU instance.")] = None
    ci: Annotated[int | None, about("Name this compute instance.")] = None

    def __post_init__(self) -> None:
        for flag, value in (("--gi", self.gi), ("--ci", self.ci)):
            if value is not None and not 0 <= value <= _MAX_ID:
                raise UserError(f"{flag} {value}: an instance id is from 0 to {_MAX_ID}")


class ClearSettings(NodeSettings, frozen=True, kw_only=True):
    gpu: _Gpu
    reason: Annotated[str, about("Why, for the history.", max_length=MAX_TEXT_LENGTH)] = ""


class HoldSettings(NodeSettings, frozen=True, kw_only=True):
    gpu: _Gpu
    reason: Annotated[str, about("Why.", min_length=1, max_length=MAX_TEXT_LENGTH)]


class ResumeSettings(NodeSettings, frozen=True, kw_only=True):
    reset: Annotated[str, about("The UUID of a GPU that you have reset.")] = ""


class WatchSettings(BusSettings, frozen=True, kw_only=True):
    node: Annotated[str | None, about("Only this node.")] = None
    gpu: Annotated[str | None, about("Only this GPU.")] = None
    last_state: Annotated[bool, about("Start with each device's last message.")] = False
    durable: Annotated[str | None, about("Go on where the last watch of this name ended.")] = None
    output: Output = "table"


async def inject(settings: InjectSettings) -> None:
    """Raise exactly one Xid on a simulated GPU, as a drill."""
    gpu, xid = settings.gpu, settings.xid
    command = Command(kind="inject", gpu=gpu, xid=xid, gi=settings.gi, ci=settings.ci)
    await _send(settings, command, f"Raised Xid {xid} on {gpu}.")


async def clear(settings: ClearSettings) -> None:
    """Return a GPU to service, ending its faults and any hold.

    A GPU that has vanished is written off instead.
    """
    command = Command(kind="clear", gpu=settings.gpu, text=_one_line(settings.reason))
    await _send(settings, command, f"Cleared {settings.gpu}.")


async def hold(settings: HoldSettings) -> None:
    """Take a GPU out of service until `gpubus clear`. A reboot does not end a hold."""
    command = Command(kind="hold", gpu=settings.gpu, text=_one_line(settings.reason))
    await _send(settings, command, f"Holding {settings.gpu}.")


async def pause(settings: NodeSettings) -> None:
    """Make a node's agent let go of the driver, for a GPU reset or a driver upgrade.

    The node's devices are unknown until `gpubus resume` or a reboot.
    """
    done = f"The agent of {settings.node} has let go of the driver."
    await _send(settings, Command(kind="pause"), done)


async def resume(settings: ResumeSettings) -> None:
    """End a pause: the agent opens the driver and runs its start-up checks.

    The driver does not show every reset. The GPU that --reset names loses its faults if it passes
    the checks; a hold stays. For several GPUs, run the command once for each.
    """
    done = f"Ended the pause of {settings.node}."
    if not settings.reset:
        done += " If you reset a GPU and it stays out, run this again with --reset GPU."
    await _send(settings, Command(kind="resume", gpu=settings.reset), done)


async def _send(settings: NodeSettings, command: Command, done: str) -> None:
    async with connect(settings, f"gpubus-{command.kind}") as bus:
        who = f"the agent of node {settings.node}"
        outcome = await bus.ask(subjects.COMMANDS(settings.node), command, Outcome, who)
    if settings.output == "json":
        print_json(outcome)
    elif outcome.judged:
        print(done)
    else:
        print("The agent has recorded it. It takes effect once `gpubus health` is running.")


async def watch(settings: WatchSettings) -> None:
    """Follow health messages live. With -o json, each is one line of JSON."""
    messages = subscribe(
        settings,
        node=settings.node,
        gpu=settings.gpu,
        last_state=settings.last_state,
        durable=settings.durable,
    )
    async with aclosing(messages):
        async for health in messages:
            line = encode(health).decode() if settings.output == "json" else describe(health)
            click.echo(line)


def describe(health: DeviceHealth) -> str:
    where = f"{health.node}  {health.device}"
    if health.gi is not None:
        where += f" (GI {health.gi}, CI {health.ci})"
    start = f"{health.time:%T}Z  {coloured(health.state, 9)}  {printable(where)}"
    if 0 < terminal_columns() < len(click.unstyle(start)) + 2 + len(health.message):
        return f"{start}\n{wrapped(health.message, '    ')}"
    return f"{start}  {printable(health.message)}"


def _one_line(text: str) -> str:
    return printable(" ".join(text.split()))
