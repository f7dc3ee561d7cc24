"""Commands that raise, clear and follow faults."""

from contextlib import aclosing
from typing import Annotated

import click
from msgspec import Meta
from msgspec.structs import replace

from gpubus.base.errors import UserError
from gpubus.base.settings import BusSettings, Output, about
from gpubus.bus.connection import Bus, connect
from gpubus.protocol import subjects
from gpubus.protocol.agent import MAX_TEXT_LENGTH, Command, Outcome
from gpubus.protocol.health import DeviceHealth
from gpubus.protocol.messages import encode
from gpubus.subscriber import subscribe
from gpubus_cli.commands.gpu_names import GPU_HELP, gpus_of, known_uuid, resolve_gpu
from gpubus_cli.output.render import coloured, print_json, printable, terminal_columns, wrapped

_Node = Annotated[str, about("The node's name.", min_length=1)]
_Name = Annotated[str, Meta(min_length=1)]
_MAX_ID = 0xFFFFFFFF


class NodeSettings(BusSettings, frozen=True, kw_only=True):
    node: _Node
    output: Output = "table"


class GpuSettings(BusSettings, frozen=True, kw_only=True):
    node: Annotated[_Name | None, about("The GPU's node. Alone, it means all its GPUs.")] = None
    gpu: Annotated[_Name | None, about(GPU_HELP)] = None
    output: Output = "table"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.node or self.gpu):
            raise click.UsageError("give --gpu, or --node for all of a node's GPUs")


class OneGpuSettings(BusSettings, frozen=True, kw_only=True):
    gpu: Annotated[str, about(GPU_HELP, min_length=1)]
    node: Annotated[_Name | None, about("Its node, if --gpu alone is ambiguous.")] = None
    output: Output = "table"


class InjectSettings(OneGpuSettings, frozen=True, kw_only=True):
    xid: Annotated[int, about("The Xid to raise.", ge=0, le=_MAX_ID)]
    gi: Annotated[int | None, about("Name this GPU instance.")] = None
    ci: Annotated[int | None, about("Name this compute instance.")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for flag, value in (("--gi", self.gi), ("--ci", self.ci)):
            if value is not None and not 0 <= value <= _MAX_ID:
                raise UserError(f"{flag} {value}: an instance id is from 0 to {_MAX_ID}")


class ClearSettings(GpuSettings, frozen=True, kw_only=True):
    reason: Annotated[str, about("Why, for the history.", max_length=MAX_TEXT_LENGTH)] = ""


class HoldSettings(GpuSettings, frozen=True, kw_only=True):
    reason: Annotated[str, about("Why.", min_length=1, max_length=MAX_TEXT_LENGTH)]


class ResumeSettings(NodeSettings, frozen=True, kw_only=True):
    reset: Annotated[str, about("A GPU that you have reset, named as for --gpu.")] = ""


class WatchSettings(BusSettings, frozen=True, kw_only=True):
    node: Annotated[str | None, about("Only this node.")] = None
    gpu: Annotated[str | None, about("Only this GPU, named as for `gpubus hold`.")] = None
    last_state: Annotated[bool, about("Start with each device's last message.")] = False
    durable: Annotated[str | None, about("Go on where the last watch of this name ended.")] = None
    output: Output = "table"


async def inject(settings: InjectSettings) -> None:
    """Raise exactly one Xid on a simulated GPU, as a drill."""
    command = Command(kind="inject", xid=settings.xid, gi=settings.gi, ci=settings.ci)
    await _send_to_gpus(settings, command, f"Raised Xid {settings.xid} on")


async def clear(settings: ClearSettings) -> None:
    """Return a GPU or a whole node to service, ending its faults and any hold.

    A GPU that has vanished is written off instead.
    """
    command = Command(kind="clear", text=_one_line(settings.reason))
    await _send_to_gpus(settings, command, "Cleared")


async def hold(settings: HoldSettings) -> None:
    """Take a GPU or a whole node out of service until `gpubus clear`.

    A reboot does not end a hold.
    """
    command = Command(kind="hold", text=_one_line(settings.reason))
    await _send_to_gpus(settings, command, "Holding")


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
        if command.gpu:
            command = replace(command, gpu=await known_uuid(bus, command.gpu, settings.node))
        _report(await _ask(bus, settings.node, command), done, settings.output)


async def _send_to_gpus(
    settings: GpuSettings | OneGpuSettings, command: Command, done: str
) -> None:
    """Each GPU gets a line as it is done, so that a failure shows how far the command came."""
    async with connect(settings, f"gpubus-{command.kind}") as bus:
        if settings.gpu:
            found = await resolve_gpu(bus, settings.gpu, settings.node)
            node, gpus = found.node, [found.uuid]
        else:
            assert settings.node
            node, gpus = settings.node, await gpus_of(bus, settings.node)
        where = "" if settings.node else f" of node {node}"
        for gpu in gpus:
            outcome = await _ask(bus, node, replace(command, gpu=gpu))
            _report(outcome, f"{done} {gpu}{where}.", settings.output)


async def _ask(bus: Bus, node: str, command: Command) -> Outcome:
    return await bus.ask(subjects.COMMANDS(node), command, Outcome, f"the agent of node {node}")


def _report(outcome: Outcome, done: str, output: str) -> None:
    if output == "json":
        print_json(outcome)
    elif outcome.judged:
        print(printable(done))
    else:
        print("The agent has recorded it. It takes effect once `gpubus health` is running.")


async def watch(settings: WatchSettings) -> None:
    """Follow health messages live. With -o json, each is one line of JSON."""
    gpu = settings.gpu
    if gpu:
        async with connect(settings, "gpubus-watch") as bus:
            gpu = await known_uuid(bus, gpu, settings.node)
    messages = subscribe(
        settings,
        node=settings.node,
        gpu=gpu,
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
