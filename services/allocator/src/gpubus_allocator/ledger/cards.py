"""What can be booked, and at what price. A card is a GPU, an Ascend chip or one MIG instance."""

from collections.abc import Iterable
from functools import lru_cache

from msgspec import Struct

from gpubus.cards import Card, read_cards
from gpubus.model.devices import ALL_CORES
from gpubus.offers import counted_as
from gpubus.pods.assignment import CardUse
from gpubus.pods.preferences import Preferences, names_model
from gpubus.pods.requests import Ask
from gpubus.pods.resource_names import ASCEND_PREFIX, ResourceNames, mig_resource
from gpubus.protocol.inventory import Inventory


class MigSlot(Struct, frozen=True, gc=False):
    """What one logical device of a MIG instance amounts to. It cannot be divided further."""

    resource: str
    memory_mib: int
    cores: int


class Replica(Struct, frozen=True, gc=False):
    """What one slot of a replicated card is booked as."""

    memory_mib: int
    cores: int
    one_each: bool


class Kind(Struct, frozen=True, kw_only=True, gc=False, cache_hash=True):
    """What cards that are priced alike have in common."""

    resource: str
    family: str  # nvidia, or the Ascend model: what a pod's UUID lists apply to
    model: str
    memory_mib: int  # of the whole GPU, after scaling; 0 when unknown
    shareable_mib: int  # less what the driver keeps for itself
    mode: str
    limits_enforced: bool
    counted_as: str  # the resource that asks for it by a count alone
    mig: MigSlot | None = None
    replica: Replica | None = None


class Price(Struct, frozen=True, gc=False, cache_hash=True):
    """What an ask takes of one card."""

    memory_mib: int
    cores: int
    exclusive: bool
    extra_mib: int = 0  # of the driver's reserve, which a pod that is alone is given as well

    @property
    def given_mib(self) -> int:
        return self.memory_mib + self.extra_mib


class CardState:
    """One card, and what is left of it."""

    __slots__ = (
        "cores", "degraded", "devices", "free_cores", "free_mib", "free_slots", "gpu",
        "has_instance", "indexed", "kind", "memory_mib", "out", "slices", "taken", "total_mib",
        "uuid", "xid",
    )  # fmt: skip

    def __init__(self, card: Card, kind: Kind):
        self.gpu = card.gpu
        self.uuid = card.uuid
        self.kind = kind
        self.slices = card.slices
        self.has_instance = card.devices[0].gi is not None
        self.devices = tuple(device.id for device in card.devices)
        self.total_mib = card.memory_mib
        self.memory_mib = self.free_mib = card.shareable_mib if kind.mig else kind.shareable_mib
        self.cores = self.free_cores = card.cores
        self.free_slots = len(self.devices)
        self.taken: tuple[str, ...] = ()
        self.out: str | None = "unknown"  # why it takes no pods: unhealthy, unknown or cordoned
        self.degraded = False
        self.xid: int | None = None
        self.indexed = False

    @property
    def idle(self) -> bool:
        return self.free_slots == len(self.devices)

    def slots_taken_by(self, use: CardUse) -> int:
        """An exclusive use fills every slot, as does one of a whole GPU that was since split."""
        whole = use.exclusive or (self.kind.mig and use.devices == (self.gpu.uuid,))
        return len(self.devices) if whole else use.slots

    def charge(self, use: CardUse, sign: int) -> None:
        """Adds a use, or with a sign of -1 takes it off. What is free falls below zero while room
        is reserved that a pod has yet to leave."""
        self.free_slots -= sign * self.slots_taken_by(use)
        self.indexed = False
        self.free_mib -= sign * use.memory_mib
        self.free_cores -= sign * use.cores
        if sign > 0:
            self.taken += use.devices
            return
        taken = list(self.taken)
        for device in use.devices:
            taken.remove(device)
        self.taken = tuple(taken)

    def allows(self, preferences: Preferences) -> bool:
        """Whether a pod's UUID lists do."""
        for pin in preferences.pins:
            uuids = {self.uuid, self.gpu.uuid}
            if pin.applies_to == self.kind.family and (
                uuids & pin.avoid or (pin.use and not uuids & pin.use)
            ):
                return False
        return True


def busy_gpus(cards: Iterable[CardState]) -> set[str]:
    return {card.gpu.uuid for card in cards if card.out or not card.idle}


def is_unbroken(card: CardState, busy: set[str]) -> bool:
    """Whether the card is one of a linked set that a pod could still have whole."""
    return bool(card.gpu.peers) and card.gpu.uuid not in busy and busy.isdisjoint(card.gpu.peers)


def make_cards(inventory: Inventory, names: ResourceNames, *, in_cluster: bool) -> list[CardState]:
    enforcement = inventory.delivery.enforcement
    enforced = enforcement is not None or inventory.simulated or not in_cluster
    states = []
    for card in read_cards(inventory).values():
        gpu, slots = card.gpu, len(card.devices)
        nvidia = gpu.vendor == "nvidia"
        slot = None
        if card.mig:
            resource = mig_resource(card.mig.profile)
            slot = MigSlot(resource, card.memory_mib // slots, card.cores // slots)
        replica, shareable_mib = None, card.shareable_mib
        if card.replicated:
            replica = Replica(*card.replica_size, card.plugin.one_replica_each)
            shareable_mib = shareable_mib or slots  # Where memory is unknown, each books 1 MiB.
        needs_limits = card.divisible and (not replica or card.plugin.mps)
        kind = Kind(
            resource=names.gpu if nvidia else ASCEND_PREFIX + gpu.model,
            family="nvidia" if nvidia else gpu.model,
            model=gpu.model,
            memory_mib=(gpu.memory_mib or 0) if slot else card.memory_mib,
            shareable_mib=(gpu.memory_mib or 0) if slot else shareable_mib,
            mode="mig" if slot else "mps" if enforcement == "mps" else "hami-core",
            limits_enforced=enforced or not needs_limits,
            counted_as=counted_as(card, names),
            mig=slot,
            replica=replica,
        )
        states.append(CardState(card, _shared(kind)))
    return states


@lru_cache(maxsize=4096)
def _shared(kind: Kind) -> Kind:
    """One object for each kind: it compares by identity, which is fastest."""
    return kind


@lru_cache(maxsize=2**16)
def price(ask: Ask, preferences: Preferences, kind: Kind) -> Price | str:
    """What one card of this kind would be charged, or the reason why it will not do."""
    by_profile = kind.mig is not None and ask.resource == kind.mig.resource
    by_count = ask.plain and ask.resource == kind.counted_as
    if ask.resource != kind.resource and not (by_profile or by_count):
        return "no_such_device"
    if kind.family == "nvidia" and (mismatch := _mismatch(preferences, kind)):
        return mismatch
    if kind.replica:
        # Nothing keeps a time slice to its size, so a share beside it would have no promise.
        return _replica_price(ask, preferences, kind) if by_count else "card_is_replicated"
    if kind.mig and by_count:
        return Price(kind.mig.memory_mib, kind.mig.cores, preferences.alone)
    whole = ask.memory_percent == 100
    all_mib = kind.memory_mib if whole else kind.shareable_mib
    memory_mib = ask.memory_mib or max(1, all_mib * ask.memory_percent // 100)
    exclusive = preferences.alone or ask.cores == ALL_CORES
    if kind.mig:
        if whole and not by_profile and "mig" not in preferences.modes:
            return "card_is_split"
        if not whole and memory_mib > kind.mig.memory_mib:
            return "mig_too_small"
        return Price(kind.mig.memory_mib, kind.mig.cores, exclusive)
    if not kind.memory_mib:
        return Price(0, ask.cores, True) if whole else "memory_unknown"
    if not kind.limits_enforced and (memory_mib < kind.memory_mib or 0 < ask.cores < ALL_CORES):
        return "limits_not_enforced"
    if kind.shareable_mib < memory_mib <= kind.memory_mib:
        return Price(kind.shareable_mib, ask.cores, True, memory_mib - kind.shareable_mib)
    return Price(memory_mib, ask.cores, exclusive)


def _replica_price(ask: Ask, preferences: Preferences, kind: Kind) -> Price | str:
    assert kind.replica
    if ask.count > 1 and kind.replica.one_each:
        return "one_replica_each"
    if not kind.limits_enforced:
        return "limits_not_enforced"
    return Price(kind.replica.memory_mib, kind.replica.cores, preferences.alone)


def _mismatch(preferences: Preferences, kind: Kind) -> str | None:
    wanted = preferences.use_models
    if (wanted and not any(names_model(name, kind.model) for name in wanted)) or any(
        names_model(name, kind.model) for name in preferences.avoid_models
    ):
        return "model_mismatch"
    if preferences.modes and kind.mode not in preferences.modes:
        return "mode_mismatch"
    return None
