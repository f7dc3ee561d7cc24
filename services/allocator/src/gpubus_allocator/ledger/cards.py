"""What can be booked, and at what price. A card is a GPU, an Ascend chip or one MIG instance."""

from functools import lru_cache

from msgspec import Struct

from gpubus.cards import read_cards
from gpubus.model.devices import ALL_CORES, Gpu, owner_uuid
from gpubus.pods.assignment import CardUse
from gpubus.pods.preferences import Preferences, names_model
from gpubus.pods.requests import Ask
from gpubus.pods.resource_names import ASCEND_PREFIX, mig_resource
from gpubus.protocol.inventory import Inventory


class MigSlot(Struct, frozen=True, gc=False):
    """What one logical device of a MIG instance amounts to. It cannot be divided further."""

    resource: str
    memory_mib: int
    cores: int


class Kind(Struct, frozen=True, kw_only=True, gc=False, cache_hash=True):
    """What cards that are priced alike have in common."""

    resource: str
    family: str  # nvidia, or the Ascend model: what a pod's UUID lists apply to
    model: str
    memory_mib: int  # of the whole GPU, after scaling; 0 when unknown
    mode: str
    limits_enforced: bool
    mig: MigSlot | None = None


class Price(Struct, frozen=True, gc=False, cache_hash=True):
    memory_mib: int
    cores: int
    exclusive: bool


class CardState:
    """One card, and what is left of it."""

    __slots__ = (
        "cores", "devices", "free_cores", "free_mib", "free_slots", "gpu", "indexed", "kind",
        "memory_mib", "out", "taken", "uuid", "xid",
    )  # fmt: skip

    def __init__(self, gpu: Gpu, kind: Kind, devices: tuple[str, ...], memory_mib: int, cores: int):
        self.gpu = gpu
        self.uuid = owner_uuid(devices[0])
        self.kind = kind
        self.devices = devices
        self.memory_mib = self.free_mib = memory_mib
        self.cores = self.free_cores = cores
        self.free_slots = len(devices)
        self.taken: tuple[str, ...] = ()
        self.out: str | None = "unknown"  # why it takes no pods: unhealthy, unknown or cordoned
        self.xid: int | None = None
        self.indexed = False

    @property
    def idle(self) -> bool:
        return self.free_slots == len(self.devices)

    def charge(self, claim: CardUse, sign: int) -> None:
        """Adds a claim, or with a sign of -1 takes it off. An exclusive one fills every slot, as
        does one on a whole GPU that has since been split."""
        whole = claim.exclusive or (self.kind.mig and claim.devices == (self.gpu.uuid,))
        self.free_slots -= sign * (len(self.devices) if whole else claim.slots)
        self.indexed = False
        self.free_mib -= sign * claim.memory_mib
        self.free_cores -= sign * claim.cores
        taken = list(self.taken)
        for device in claim.devices:
            if sign > 0:
                taken.append(device)
            else:
                taken.remove(device)
        self.taken = tuple(taken)

    def emptied(self) -> "CardState":
        card = CardState(self.gpu, self.kind, self.devices, self.memory_mib, self.cores)
        card.out = self.out
        return card


def make_cards(inventory: Inventory, gpu_resource: str, *, in_cluster: bool) -> list[CardState]:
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
        kind = Kind(
            resource=gpu_resource if nvidia else ASCEND_PREFIX + gpu.model,
            family="nvidia" if nvidia else gpu.model,
            model=gpu.model,
            memory_mib=(gpu.memory_mib or 0) if slot else card.memory_mib,
            mode="mig" if slot else "mps" if enforcement == "mps" else "hami-core",
            limits_enforced=enforced or not card.divisible,
            mig=slot,
        )
        devices = tuple(device.id for device in card.devices)
        states.append(CardState(gpu, _shared(kind), devices, card.memory_mib, card.cores))
    return states


@lru_cache(maxsize=4096)
def _shared(kind: Kind) -> Kind:
    """One object for each kind: it compares by identity, which is fastest."""
    return kind


@lru_cache(maxsize=2**16)
def price(ask: Ask, preferences: Preferences, kind: Kind) -> Price | str:
    """What one card of this kind would be charged, or the reason why it will not do."""
    by_profile = kind.mig is not None and ask.resource == kind.mig.resource
    if ask.resource != kind.resource and not by_profile:
        return "no_such_device"
    if kind.family == "nvidia" and (mismatch := _mismatch(preferences, kind)):
        return mismatch
    whole = ask.memory_percent == 100
    memory_mib = ask.memory_mib or max(1, kind.memory_mib * ask.memory_percent // 100)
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
    return Price(memory_mib, ask.cores, exclusive)


def _mismatch(preferences: Preferences, kind: Kind) -> str | None:
    wanted = preferences.use_models
    if (wanted and not any(names_model(name, kind.model) for name in wanted)) or any(
        names_model(name, kind.model) for name in preferences.avoid_models
    ):
        return "model_mismatch"
    if preferences.modes and kind.mode not in preferences.modes:
        return "mode_mismatch"
    return None
