"""The node's cards as DRA devices. No I/O."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from gpubus.cards import Card

Json = dict[str, Any]

UNHEALTHY_TAINT = {"key": "gpubus.dev/unhealthy", "effect": "NoSchedule"}
MAX_DEVICES_PER_SLICE = 64  # where any has a taint
_MAX_ATTRIBUTE_LENGTH = 64


def named_cards(cards: Iterable[Card]) -> dict[str, Card]:
    """By device name. Chips that share a PCI address have no stable name, and are left out."""
    named = [(_name(card), card) for card in cards]
    uses = Counter(name for name, _ in named)
    return {name: card for name, card in sorted(named, key=lambda n: n[0]) if uses[name] == 1}


def describe(name: str, card: Card, driver_version: str | None) -> Json:
    gpu, mig = card.gpu, card.mig
    texts = {
        "type": "mig" if mig else "gpu",
        "vendor": gpu.vendor,
        "uuid": card.uuid,
        "model": gpu.model,
        "architecture": gpu.architecture,
        "driverVersion": driver_version,
        "pciAddress": gpu.pci,
        "parentUUID": gpu.uuid if mig else None,
        "profile": mig.profile if mig else None,
    }
    attributes = {k: {"string": v[:_MAX_ATTRIBUTE_LENGTH]} for k, v in texts.items() if v}
    device: Json = {"name": name, "attributes": attributes}
    if memory_mib := card.whole().memory_mib:
        device["capacity"] = {"memory": {"value": _canonical(memory_mib)}}
    return device


def offered(
    cards: Mapping[str, Card], unusable: Iterable[str], driver_version: str | None, can_taint: bool
) -> list[Json]:
    unusable = set(unusable)
    return [
        describe(name, card, driver_version)
        | ({"taints": [UNHEALTHY_TAINT]} if card.uuid in unusable else {})
        for name, card in cards.items()
        if can_taint or card.uuid not in unusable
    ]


def _name(card: Card) -> str:
    if not card.mig:
        return card.gpu.slot
    profile = re.sub("[^a-z0-9]", "-", card.mig.profile.lower())
    return f"{card.gpu.slot}-mig-{profile}-gi{card.mig.gi}-ci{card.mig.ci}"


def _canonical(memory_mib: int) -> str:
    """As the API server will write it, so that what it returns can be compared."""
    return f"{memory_mib}Mi" if memory_mib % 1024 else f"{memory_mib // 1024}Gi"
