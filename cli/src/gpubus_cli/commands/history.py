"""`gpubus history`."""

from typing import Annotated

from gpubus.base.settings import BusSettings, Output, about
from gpubus.bus.connection import Bus, connect
from gpubus.protocol import subjects
from gpubus.protocol.health import Judgement
from gpubus.protocol.messages import decode
from gpubus_cli.commands.gpu_names import known_uuid
from gpubus_cli.output.render import print_json, print_table


class HistorySettings(BusSettings, frozen=True, kw_only=True):
    gpu: Annotated[str | None, about("Only this GPU, on whichever nodes it has been.")] = None
    node: Annotated[str | None, about("Only what happened on this node.")] = None
    output: Output = "table"


async def history(settings: HistorySettings) -> None:
    """List what has happened to GPUs: each one's last 200 grave and last 200 mild events."""
    async with connect(settings, "gpubus-history") as bus:
        gpu = settings.gpu and await known_uuid(bus, settings.gpu, settings.node)
        events = [e for e in await read_history(bus, gpu) if settings.node in (None, e.node)]
    if settings.output == "json":
        print_json({"events": events})
    elif not events:
        print("Nothing is recorded.")
    else:
        print_table(
            ("TIME", "NODE", "GPU", "STATE", "DEVICES", "WHAT HAPPENED"),
            [
                (f"{e.time:%F %T}Z", e.node, e.gpu, e.state, str(len(e.devices)), e.message)
                for e in events
            ],
        )


async def read_history(bus: Bus, gpu: str | None) -> list[Judgement]:
    entries: list[Judgement] = []
    await bus.read(
        subjects.HISTORY_STREAM,
        subjects.HISTORY(gpu),
        lambda message: entries.append(decode(message.data, Judgement)),
    )
    # After a crash, health may have told of an event twice.
    return list({entry.event_id: entry for entry in entries}.values())
