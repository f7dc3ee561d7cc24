"""`gpubus explain`."""

import click

from gpubus.base.settings import BusSettings, Output, Settings
from gpubus.bus.connection import connect
from gpubus.protocol import subjects
from gpubus.protocol.allocator import WHO, Explanation
from gpubus_cli.commands.pods import PodArgument, pod_name
from gpubus_cli.output.render import bold, coloured, print_json, printable, wrapped


class ExplainSettings(Settings, frozen=True, kw_only=True):
    pod: PodArgument
    bus: BusSettings = BusSettings()
    output: Output = "table"


async def explain(options: ExplainSettings) -> None:
    """Say why a pod waits and what would make it fit, or what it was given and how that fares."""
    name = pod_name(options.pod)
    async with connect(options.bus, "explain") as bus:
        explanation = await bus.ask(subjects.EXPLAIN(), name, Explanation, WHO)
    if options.output == "json":
        print_json(explanation)
        return
    pod = explanation.pod
    where = f"on {pod.node}" if pod.node else f"({pod.reason})"
    click.echo(
        f"{bold(f'{pod.namespace}/{pod.name}')} is {coloured(pod.status)} {printable(where)}"
    )
    if pod.status != "placed":
        for clause in pod.message.split("; "):
            click.echo(wrapped(clause, "    ", first="  - "))
    elif not explanation.devices:
        click.echo(wrapped(f"It is {pod.message}."))
    for given in explanation.devices:
        device = given.device
        memory = f"{device.memory_mib} MiB" if device.memory_mib else "all the memory"
        cores = f" and {device.cores}% of the cores" if device.cores else ""
        click.echo(f"  {printable(device.device)}  {coloured(given.state)}")
        click.echo(wrapped(f"{memory}{cores} for container {given.container}", "    "))
        if given.state != "healthy":
            click.echo(wrapped(given.message, "    "))
    if explanation.advice:
        click.echo(wrapped(explanation.advice))
