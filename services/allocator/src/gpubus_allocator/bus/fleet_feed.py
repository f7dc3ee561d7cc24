"""Feeds the engine with inventories and health from the bus."""

from collections.abc import Callable

from gpubus.bus.fleet_view import FleetView
from gpubus_allocator.scheduling.engine import Engine


def fleet_view(engine: Engine, *observers: Callable[[str], None]) -> FleetView:
    """`observers` get the node's name once the ledger is up to date."""

    def on_change(name: str) -> None:
        if inventory := view.inventories.get(name):
            engine.set_inventory(inventory)
        if health := view.health.get(name):
            engine.ledger.set_health(health)
        if not (inventory or health):
            engine.ledger.forget_agent(name)
        engine.wake()
        for observer in observers:
            observer(name)

    view = FleetView(on_change)
    return view
