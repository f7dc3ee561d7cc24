"""Finds the GPU that an operator means, by whichever of its names they have at hand."""

import re
from collections.abc import Iterator
from contextlib import suppress

from msgspec import Struct

from gpubus.base.errors import UserError, suggest
from gpubus.bus.connection import BUS_ERRORS, Bus
from gpubus.bus.fleet_view import FleetView
from gpubus.model.devices import owner_uuid
from gpubus_cli.output.render import note

GPU_HELP = "The GPU: its UUID, a unique start of that, or its PCI address."

# As lspci, nvidia-smi and the kernel's Xid lines write it.
_PCI = re.compile(r"(?:pci:)?(?:([0-9a-f]{4,8}):)?([0-9a-f]{2}:[0-9a-f]{2})(?:\.[0-7])?")
_WHOLE_UUID = re.compile(r"GPU-[0-9a-f-]{36}")
_CHOICES_LISTED = 5


class NamedGpu(Struct, frozen=True, order=True):
    node: str
    uuid: str


async def resolve_gpu(bus: Bus, text: str, node: str | None = None) -> NamedGpu:
    """A name that the bus does not know is passed on if a node is given: its agent may know."""
    if node:
        return NamedGpu(node, await known_uuid(bus, text, node))
    await (view := FleetView()).read(bus)
    if not (found := _matching(view, text)):
        raise UserError(f"no GPU is named {text!r}; `gpubus status --all` lists them")
    return _only(found, text)


async def known_uuid(bus: Bus, text: str, node: str | None = None) -> str:
    """For a GPU that may be gone, or yet to come."""
    view = FleetView(node=node)
    if not _WHOLE_UUID.fullmatch(text):
        with suppress(*BUS_ERRORS):  # as for the login `subscriber`, which cannot read the fleet
            await view.read(bus)
    found = list({one.uuid: one for one in _matching(view, text)}.values())
    return _only(found, text).uuid if found else text.strip()


async def gpus_of(bus: Bus, node: str) -> list[str]:
    """Without those that have vanished: writing one off should take its name."""
    view = FleetView()
    await view.read(bus)
    if node not in view.inventories:
        raise UserError(f"no agent has reported a node {node}{suggest(node, view.inventories)}")
    present = [gpu.uuid for gpu in view.inventories[node].gpus]
    for gpu in sorted({gpu for gpu, _, _ in _names(view, node)} - {*present}):
        note(f"Left out {gpu}, which the node no longer lists; name it with --gpu.")
    if not present:
        raise UserError(f"node {node} lists no GPU")
    return present


def _matching(view: FleetView, text: str) -> list[NamedGpu]:
    """Raises for a part of a GPU: a command would reach the other parts."""
    wanted = text.strip().lower()
    if wanted in ("", "gpu", "gpu-"):  # as from a shell variable that is not set
        raise UserError(f"{text!r} is too little to name a GPU")
    if address := _PCI.fullmatch(wanted):
        wanted = f"{int(address[1] or '0', 16):04x}:{address[2]}"
    if "::" in text or text.startswith("MIG-"):
        for listed in (one for inventory in view.inventories.values() for one in inventory.gpus):
            if any(owner_uuid(text) == owner_uuid(device.id) for device in listed.devices):
                raise UserError(f"{text} is a device of the GPU {listed.uuid}; name the GPU")
    exact, starting = set(), set()
    for node in view.inventories:
        for uuid, name, is_address in _names(view, node):
            name = name.lower()
            if name == wanted:
                exact.add(NamedGpu(node, uuid))
            elif not (address or is_address) and (
                name.startswith(wanted) or name.startswith(wanted, len("gpu-"))
            ):
                starting.add(NamedGpu(node, uuid))
    return sorted(exact or starting)


def _only(found: list[NamedGpu], text: str) -> NamedGpu:
    if len(found) == 1:
        return found[0]
    choices = ", ".join(f"{one.uuid} on {one.node}" for one in found[:_CHOICES_LISTED])
    rest = ", ..." if len(found) > _CHOICES_LISTED else ""
    is_whole_name = _PCI.fullmatch(text.strip().lower()) or found[0].uuid == found[-1].uuid
    fix = "add --node" if is_whole_name else "give more of the UUID"
    raise UserError(f"{text} names {len(found)} GPUs ({choices}{rest}); {fix}")


def _names(view: FleetView, node: str) -> Iterator[tuple[str, str, bool]]:
    """A GPU's UUID, one of its names, and whether that is a PCI address."""
    for gpu in view.inventories[node].gpus:
        yield gpu.uuid, gpu.uuid, False
        yield gpu.uuid, gpu.pci, True
    for group in health.groups if (health := view.health.get(node)) else ():
        yield group.gpu, group.gpu, "@" in group.gpu
        if "@" in group.gpu:  # A card that never gave its UUID goes by its address and node.
            yield group.gpu, group.gpu.partition("@")[0], True
