"""`gpubus status`."""

import gc
from collections.abc import Iterator
from typing import Annotated

from gpubus.base.errors import UserError, suggest
from gpubus.base.settings import BusSettings, Output, Settings, about
from gpubus.bus.connection import Bus, NobodyAnsweredError, connect
from gpubus.bus.fleet_view import FleetView
from gpubus.model.devices import LogicalDevice
from gpubus.protocol import subjects
from gpubus.protocol.allocator import WHO, BookedCard, WaitingPods
from gpubus.protocol.health import DeviceHealth, State
from gpubus.protocol.messages import Message
from gpubus_cli.output.card_status import node_cards, read_booked_cards
from gpubus_cli.output.fleet_report import MAX_CARDS_LISTED, Fleet, print_fleet
from gpubus_cli.output.render import note, print_json


class StatusSettings(Settings, frozen=True, kw_only=True):
    node: Annotated[str | None, about("Only this node.")] = None
    namespace: Annotated[str | None, about("Only what this namespace's pods hold.", short="-n")] = (
        None
    )
    state: Annotated[State | None, about("Only devices in this state.")] = None
    all: Annotated[bool, about(f"List every card, also beyond {MAX_CARDS_LISTED}.")] = False
    bus: BusSettings = BusSettings()
    output: Output = "table"


class DeviceStatus(DeviceHealth, frozen=True, kw_only=True):
    pods: list[str]


async def status(options: StatusSettings) -> None:
    """Show each card's health, use and pods, problems first.

    A large fleet is summed up by model. -o json lists every logical device.
    """
    gc.disable()
    async with connect(options.bus, "status") as bus:
        fleet = await read_fleet(bus, options.node)
    if options.state:
        fleet.cards = [
            c
            for c in fleet.cards
            if any(v.state == options.state for v in (c.verdict, *c.verdicts))
        ]
    if namespace := options.namespace:
        fleet.cards = [c for c in fleet.cards if _any_in(namespace, [b.pod for b in c.bookings])]
    if options.output == "json":
        print_json({"devices": list(_devices(fleet, options))})
    else:
        print_fleet(fleet, in_full=options.all or bool(options.node))


async def read_fleet(bus: Bus, node: str | None = None) -> Fleet:
    view = FleetView(node=node)
    await view.read(bus)
    if node and node not in view.inventories:
        await (view := FleetView()).read(bus)
        raise UserError(f"no agent has reported a node {node}{suggest(node, view.inventories)}")
    bookings: dict[str, list[BookedCard]] = {}
    waiting = 0
    try:
        if view.inventories:
            bookings = await read_booked_cards(bus, node)
            waiting = (await bus.ask(subjects.WAITING(), Message(), WaitingPods, WHO)).total
    except NobodyAnsweredError as error:
        note(f"Pods are not shown: {error}")
    cards = [
        card
        for name, inventory in sorted(view.inventories.items())
        for card in node_cards(inventory, view.current_health(name), bookings.get(name, ()))
    ]
    return Fleet(view.inventories, cards, waiting, view.problem)


def _any_in(namespace: str, pods: list[str]) -> bool:
    return any(pod.startswith(f"{namespace}/") for pod in pods)


def _devices(fleet: Fleet, options: StatusSettings) -> Iterator[DeviceStatus]:
    for card in fleet.cards:
        # A card in MIG mode with no instance has no device, and is listed under its own UUID.
        devices = card.devices or (LogicalDevice(card.uuid),)
        for device, verdict in zip(devices, card.verdicts or [card.verdict], strict=True):
            pods = card.pods_on(device)
            if options.state not in (None, verdict.state):
                continue
            if options.namespace and not _any_in(options.namespace, pods):
                continue
            yield DeviceStatus(
                node=card.node,
                gpu=verdict.gpu,
                device=device.id,
                gi=device.gi,
                ci=device.ci,
                state=verdict.state,
                xid=verdict.xid,
                action=verdict.action,
                reason=verdict.reason,
                message=verdict.message,
                event_id=verdict.event_id,
                time=verdict.time,
                pods=pods,
            )
