"""`gpubus status`."""

import gc
from collections.abc import Iterator
from typing import Annotated

from msgspec.structs import asdict

from gpubus.base.errors import UserError, suggest
from gpubus.base.settings import BusSettings, Output, Settings, about
from gpubus.bus.connection import Bus, NobodyAnsweredError, connect
from gpubus.bus.fleet_view import FleetView
from gpubus.model.devices import LogicalDevice
from gpubus.protocol.health import DeviceHealth, State
from gpubus_cli.output.allocator_state import read_allocator_state
from gpubus_cli.output.card_status import CardStatus, node_status
from gpubus_cli.output.fleet_report import MAX_CARDS_LISTED, Fleet, print_fleet
from gpubus_cli.output.render import note, print_json


class StatusSettings(Settings, frozen=True, kw_only=True):
    node: Annotated[str | None, about("Only this node.")] = None
    namespace: Annotated[str | None, about("Only what this namespace's pods hold.", short="-n")] = (
        None
    )
    state: Annotated[State | None, about("Only devices in this state.")] = None
    all: Annotated[
        bool, about(f"List all: cards beyond {MAX_CARDS_LISTED}, and every waiting pod.")
    ] = False
    bus: BusSettings = BusSettings()
    output: Output = "table"


class DeviceStatus(DeviceHealth, frozen=True, kw_only=True):
    pods: list[str]


async def status(options: StatusSettings) -> None:
    """Show each card's health, bookings and pods, problems first, then namespaces and waiting pods.

    A large fleet is summed up by model. -o json lists every logical device.
    """
    gc.disable()
    async with connect(options.bus, "status") as bus:
        fleet = await read_fleet(bus, options.node)
    fleet.namespace, fleet.only_some_cards = options.namespace, bool(options.node or options.state)
    for node in fleet.nodes.values():
        node.cards = [card for card in node.cards if _is_wanted(card, options)]
    if fleet.allocator and options.namespace:
        waiting = fleet.allocator.waiting
        fleet.allocator.waiting = [pod for pod in waiting if pod.namespace == options.namespace]
    if options.output == "json":
        print_json(_as_json(fleet, options))
    else:
        print_fleet(fleet, in_full=options.all or bool(options.node))


async def read_fleet(bus: Bus, node: str | None = None) -> Fleet:
    view = FleetView(node=node)
    await view.read(bus)
    if node and node not in view.inventories:
        await (view := FleetView()).read(bus)
        raise UserError(f"no agent has reported a node {node}{suggest(node, view.inventories)}")
    allocator = None
    try:
        allocator = await read_allocator_state(bus, node)
    except NobodyAnsweredError as error:
        if view.inventories:
            note(f"Pods are not shown: {error}")
    nodes = {
        name: node_status(one, view.current_health(name), allocator.on(name) if allocator else None)
        for name, one in sorted(view.inventories.items())
    }
    return Fleet(nodes, allocator, view.problem)


def _is_wanted(card: CardStatus, options: StatusSettings) -> bool:
    if options.state and all(v.state != options.state for v in (card.verdict, *card.verdicts)):
        return False
    return not options.namespace or _any_in(options.namespace, [b.pod for b in card.bookings])


def _as_json(fleet: Fleet, options: StatusSettings) -> dict[str, object]:
    """What the allocator has not said is null."""
    sums = fleet.sums()
    return {
        "devices": list(_devices(fleet, options)),
        "cards": list(map(_card, fleet.cards)),
        "nodes": [
            {"node": node.name, "cordoned": node.cordoned, "problem": node.problem or None}
            for node in fleet.nodes.values()
        ],
        "models": sums.by_model(fleet.allocator),
        "namespaces": fleet.namespaces(sums),
        "waiting": fleet.allocator.waiting if fleet.allocator else None,
    }


def _card(card: CardStatus) -> dict[str, object]:
    booked = {
        "booked_mib": card.booked_mib,
        "booked_cores": card.booked_cores,
        "free_mib": card.free_mib,
        "cordoned": card.cordoned,
        "pods": list(map(asdict, card.bookings)),
    }
    return {
        "node": card.node,
        "card": card.uuid,
        "gpu": card.verdict.gpu,
        "model": card.model,
        "state": card.verdict.state,
        "memory_mib": card.memory_mib,
        "cores": card.cores,
    } | (booked if card.pods_known else dict.fromkeys(booked))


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
