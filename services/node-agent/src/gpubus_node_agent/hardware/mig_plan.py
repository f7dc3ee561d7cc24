"""What an on-demand card offers, and which of its instances to destroy and make. No I/O."""

from collections.abc import Container, Iterable

from msgspec import Struct
from msgspec.structs import replace

from gpubus.model.devices import LogicalDevice, MigInstance
from gpubus.model.mig_places import Place, overlaps_any, place_devices
from gpubus_node_agent.driver.base import PolledGpu
from gpubus_node_agent.driver.mig import GpuInstance, MigLayout


class Changes(Struct, frozen=True):
    destroy: tuple[GpuInstance, ...]
    make: tuple[Place, ...]
    blocked: dict[str, str]  # why a wanted place cannot have its instance, by id


def finished(card: PolledGpu, layout: MigLayout) -> dict[str, MigInstance]:
    """By place, the GPU instances that have one compute instance, and that over all of it."""
    parts = {(part.gi, part.profile): part for part in card.gpu.mig or ()}
    found = ((one.place.id, parts.get((one.gi, one.place.profile))) for one in layout.instances)
    return {place: part for place, part in found if part}


def with_places(
    card: PolledGpu, layout: MigLayout, fixed: Iterable[LogicalDevice], owned: Container[str]
) -> PolledGpu:
    """`fixed` are the devices that the card's instances would be, were it not on demand. Those
    that others made stay so, and no place on their slices is offered."""
    foreign = [one for one in layout.instances if one.place.id not in owned]
    foreign_ids = {one.gi for one in foreign}
    devices = [device for device in fixed if device.gi in foreign_ids]
    nodes, made = dict(card.device_nodes), finished(card, layout)
    for device in place_devices(card.gpu.uuid, layout.profiles):
        if overlaps_any(device.id, (one.place for one in foreign)):
            continue
        part = made.get(device.id)
        devices.append(replace(device, gi=part.gi, ci=part.ci) if part else device)
        if part is None or part.uuid in nodes:
            nodes[device.id] = nodes[part.uuid] if part else ()
    return replace(card, gpu=replace(card.gpu, devices=tuple(devices)), device_nodes=nodes)


def plan(
    card: PolledGpu,
    layout: MigLayout,
    wanted: list[Place],
    owned: Container[str],
    withheld: Container[str],
) -> Changes:
    """An idle instance stays until its slices are needed. One that is `withheld`, for a fault,
    stays even then, since its fault would end with it."""
    made = finished(card, layout)
    half_made = [i for i in layout.instances if i.place.id in owned and i.place.id not in made]
    # A divided instance is someone's work, though we made its GPU instance.
    with_parts = {part.gi for part in card.gpu.mig or ()}
    destroy = [one for one in half_made if one.gi not in with_parts]
    standing = [one for one in layout.instances if one not in destroy]
    make: list[Place] = []
    blocked = {}
    for place in wanted:
        if place.id in withheld or (place.id in made and place.id in owned):
            continue
        in_the_way = [one for one in standing if one.place.overlaps(place)]
        for one in in_the_way:
            if one.place.id not in owned or one in half_made:
                blocked[place.id] = f"someone else has made GPU instance {one.gi} on its slices"
            elif one.place in wanted or one.place.id in withheld:
                blocked[place.id] = f"{one.place.position} still stands on its slices"
        if place.id not in blocked:
            destroy += [one for one in in_the_way if one not in destroy]
            make.append(place)
    return Changes(tuple(destroy), tuple(make), blocked)
