"""`gpubus repair`."""

import asyncio
from typing import Annotated

import click
from nats.aio.msg import Msg

from gpubus.base.errors import UserError
from gpubus.base.settings import about
from gpubus.bus.connection import Bus, connect
from gpubus.protocol import subjects
from gpubus.protocol.agent import Command, Outcome
from gpubus.protocol.health import Judgement
from gpubus.protocol.messages import decode, encode
from gpubus.protocol.repair import REPAIRED, Rehearsal
from gpubus.runtime.tasks import first_of
from gpubus_cli.commands.faults import OneGpuSettings
from gpubus_cli.commands.gpu_names import resolve_gpu
from gpubus_cli.output.render import printable

_HINT_SECONDS = 10


class RepairSettings(OneGpuSettings, frozen=True, kw_only=True):
    wait: Annotated[bool, about("Show each step until the repair has ended.")] = True
    cancel: Annotated[bool, about("Give the GPU's repair up, unless it is being reset.")] = False
    rehearse: Annotated[Rehearsal | None, about("On a simulated node, go wrong like this.")] = None


async def repair(settings: RepairSettings) -> None:
    """Evict one GPU's pods, reset it, test it and return it to service.

    The repair goes on if this command is stopped; run it again to follow it. It fails unless the
    GPU passes its tests. With -o json, each step is one line of JSON.
    """
    async with connect(settings, "gpubus-repair") as bus:
        found = await resolve_gpu(bus, settings.gpu, settings.node)
        node, gpu = found.node, found.uuid
        command = Command(kind="repair", gpu=gpu, rehearsal=settings.rehearse)
        if settings.cancel:
            command = Command(kind="cancel_repair", gpu=gpu)
        who = f"the agent of node {node}"
        outcome = await bus.ask(subjects.COMMANDS(node), command, Outcome, who)
        if not outcome.judged:
            click.echo("The agent has recorded it, and waits for `gpubus health`.", err=True)
        if settings.wait and not settings.cancel:
            await _follow(bus, gpu, outcome.event_id, settings.output == "json")
        elif settings.output == "json":
            click.echo(encode(outcome))
        elif settings.cancel:
            click.echo(f"Cancelled the repair of {gpu}.")
        else:
            click.echo(f"Repairing {gpu}. Run this again without --no-wait to follow it.")


async def _follow(bus: Bus, gpu: str, repair_id: str | None, as_json: bool) -> None:
    steps: dict[str | None, Judgement] = {}  # by event, since a reconnect replays them
    ended = asyncio.Event()

    def on_entry(message: Msg) -> None:
        entry = decode(message.data, Judgement)
        if entry.repair and entry.repair.id == repair_id and entry.event_id not in steps:
            steps[entry.event_id] = entry
            if as_json:
                click.echo(encode(entry))
            elif entry.repair.active or entry.reason == REPAIRED:
                click.echo(f"{entry.time:%T}Z  {printable(entry.message)}")
            if not entry.repair.active:
                ended.set()

    async def until_ended() -> None:
        try:
            await asyncio.wait_for(ended.wait(), _HINT_SECONDS)
        except TimeoutError:
            if len(steps) == 1:
                click.echo("No allocator has answered; is `gpubus allocator` running?", err=True)
            await ended.wait()

    history = subjects.HISTORY_STREAM, subjects.HISTORY(gpu)
    await first_of(bus.follow(*history, on_entry, asyncio.Event()), until_ended())
    if (last := list(steps.values())[-1]).reason != REPAIRED:
        raise UserError(printable(last.message))
