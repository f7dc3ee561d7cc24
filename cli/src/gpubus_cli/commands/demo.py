"""`gpubus demo`: a short story, played on the real services with a simulated fleet."""

import asyncio
import os
from pathlib import Path
from typing import Annotated

import click

from gpubus.base.errors import UserError
from gpubus.base.settings import BusSettings, Settings, about
from gpubus.bus.connection import Bus, connect
from gpubus.bus.fleet_view import FleetView
from gpubus.protocol import subjects
from gpubus.protocol.agent import Command, Outcome
from gpubus.protocol.allocations import Allocation
from gpubus.protocol.allocator import WHO
from gpubus.protocol.health import DeviceHealth
from gpubus_cli.commands.faults import describe
from gpubus_cli.commands.pods import pod_name, submit_pods
from gpubus_cli.commands.status import read_fleet
from gpubus_cli.commands.up import UpSettings, with_services
from gpubus_cli.manifests import read_manifests
from gpubus_cli.output.allocations import print_allocations
from gpubus_cli.output.fleet_report import print_fleet
from gpubus_cli.output.render import heading

_STORY = Path(__file__).with_name("story")
_TIMEOUT_SECONDS = 90


class DemoSettings(Settings, frozen=True, kw_only=True):
    nats_url: Annotated[str | None, about("Use this NATS server; do not start one.")] = None


async def demo(options: DemoSettings) -> None:
    """Start the three services on a simulated fleet, place pods, break GPUs, and exit."""
    if options.nats_url:
        await _require_unused(options.nats_url)
    heading("Starting NATS, the node agent, the health service and the allocator")
    # The story must not reach a real cluster through the caller's settings.
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("GPUBUS_", "KUBERNETES_"))
    }
    services = UpSettings(fleet=_STORY / "fleet.yaml", nats_url=options.nats_url, nats_port=0)
    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            await with_services(services, environment, lambda _: None, _play)
    except TimeoutError:
        raise UserError(f"the demo did not finish within {_TIMEOUT_SECONDS} s") from None


async def _require_unused(url: str) -> None:
    """GPUBUS_NATS_URL may name a bus in real use, where made-up nodes must not appear."""
    view = FleetView()
    advice = "for a server of the demo's own, leave out --nats-url and unset GPUBUS_NATS_URL"
    try:
        async with connect(BusSettings(nats_url=url), "demo") as bus:
            await view.read(bus)
    except UserError as error:
        raise UserError(f"{str(error).partition('; ')[0]}; {advice}") from error
    if view.inventories:
        raise UserError(f"that NATS server has a fleet already; {advice}")


async def _play(url: str) -> None:
    async with connect(BusSettings(nats_url=url), "demo") as bus:
        await _Story(bus).play()


class _Story:
    """Plays the demo's steps through the same commands that a user would type."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._health: asyncio.Queue[DeviceHealth] = asyncio.Queue()
        self._allocations: asyncio.Queue[Allocation] = asyncio.Queue()

    async def play(self) -> None:
        bus = self._bus
        *chat, notebook = read_manifests([_STORY / "pods.yaml"]).pods
        await self._until_healthy()
        async with (
            bus.listen(subjects.HEALTH(), DeviceHealth, self._health.put_nowait),
            bus.listen(subjects.ALLOCATIONS(), Allocation, self._allocations.put_nowait),
        ):
            heading("Two pods share one simulated L4")
            first = await submit_pods(bus, chat[:2])
            print_allocations(first, "table")
            for key, text in first[0].annotations.items():
                click.echo(f"  {key}: {text}")
            card = first[0].containers["server"][0].gpu

            heading(
                "Xid 13 is the application's fault. A subscriber hears of it; the card stays in"
            )
            await self._command("l4", Command(kind="inject", gpu=card, xid=13), messages=4)

            heading("Xid 79: the card falls off the bus, and takes all four replicas with it")
            await self._command("l4", Command(kind="inject", gpu=card, xid=79), messages=4)

            heading("Xid 48 in GPU instance 0 of the A100 reaches its two compute instances only")
            await self._command(
                "a100", Command(kind="inject", gpu="GPU-a100", xid=48, gi=0), messages=2
            )

            heading("The next pod avoids the failed card, and one that needs a whole card waits")
            print_allocations(await submit_pods(bus, [chat[2], notebook]), "table")

            heading("The fleet")
            print_fleet(await read_fleet(bus))

            heading(
                "The card's pods end and an operator clears it. The waiting pod gets it at once"
            )
            for pod in chat[:2]:
                await bus.ask(subjects.RELEASE(), pod_name(pod.key), Allocation, WHO)
            await self._command("l4", Command(kind="clear", gpu=card), messages=4)
            print_allocations([await self._until(notebook.key, "placed")], "table")
            await self._gangs()

    async def _gangs(self) -> None:
        pods = read_manifests([_STORY / "gangs.yaml"]).pods
        batch, train, urgent = pods[0], pods[1:3], pods[3:]
        heading("A gang starts whole or not at all. This one is a card short, and holds nothing")
        print_allocations(await submit_pods(self._bus, [batch, *train]), "table")

        heading("An urgent gang of the same size preempts the batch pod, and starts")
        placed = await submit_pods(self._bus, urgent)
        print_allocations([await self._until(batch.key, "released"), *placed], "table")

    async def _until(self, key: str, status: str) -> Allocation:
        while True:
            one = await self._allocations.get()
            if (f"{one.namespace}/{one.name}", one.status) == (key, status):
                return one

    async def _until_healthy(self) -> None:
        view = FleetView()
        while not all(
            any(view.healthy_devices(node)) for node in ("l4", "a100", "h100-0", "h100-1")
        ):
            await asyncio.sleep(0.05)
            await view.read(self._bus)

    async def _command(self, node: str, command: Command, messages: int) -> None:
        outcome = await self._bus.ask(subjects.COMMANDS(node), command, Outcome, "the agent")
        while messages:
            health = await self._health.get()
            if health.event_id == outcome.event_id:
                click.echo(describe(health))
                messages -= 1
