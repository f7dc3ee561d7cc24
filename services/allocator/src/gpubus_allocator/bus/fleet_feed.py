"""Feeds the scheduler with inventories and health from the bus."""

import time
from collections.abc import Callable

from gpubus.bus.fleet_view import FleetView
from gpubus_allocator.scheduling.loop import SchedulerLoop

_CUT_OFF = "The allocator cannot reach NATS, and so would not hear of a fault."


def fleet_view(loop: SchedulerLoop, *observers: Callable[[str], None]) -> FleetView:
    """`observers` get the node's name once the ledger is up to date."""
    scheduler = loop.scheduler

    def on_change(name: str) -> None:
        if inventory := view.inventories.get(name):
            scheduler.set_inventory(inventory, time.monotonic())
        if health := view.health.get(name):
            scheduler.ledger.set_health(health)
        if not (inventory or health):
            scheduler.ledger.forget_agent(name)
        loop.wake()
        for observer in observers:
            observer(name)

    view = FleetView(on_change, on_trust_change=loop.wake)
    loop.stalled_by = lambda: view.problem if view.following else _CUT_OFF
    return view
