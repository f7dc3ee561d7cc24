"""What each card can hold. The allocator, the agent and the command line all count by this."""

from collections import Counter
from collections.abc import Iterator

from msgspec import Struct

from gpubus.model.devices import ALL_CORES, Gpu, LogicalDevice, MigInstance, owner_uuid
from gpubus.model.mig_places import NOT_MADE, read_place
from gpubus.protocol.allocations import AssignedDevice
from gpubus.protocol.inventory import Inventory, NvidiaPlugin


class Card(Struct, frozen=True, kw_only=True, gc=False):
    """What a container can be given all or part of: a GPU, an Ascend chip or one MIG instance."""

    uuid: str
    gpu: Gpu
    mig: MigInstance | None
    devices: tuple[LogicalDevice, ...]
    # What may be booked, scaling included.
    memory_mib: int  # 0 where the driver cannot say
    cores: int
    plugin: NvidiaPlugin = NvidiaPlugin()

    @property
    def replicated(self) -> bool:
        """Whether it is handed out as NVIDIA's plugin would: by the slot, to pods with no size."""
        return self.gpu.vendor == "nvidia" and self.plugin.replicas_of(self.mig) is not None

    @property
    def replica_size(self) -> tuple[int, int]:
        """The MiB and cores booked for one slot. Only under MPS are they limits too."""
        slots = len(self.devices)
        if self.mig:
            return self.memory_mib // slots, self.cores // slots
        return max(1, self.shareable_mib // slots), ALL_CORES // slots if self.plugin.mps else 0

    @property
    def slices(self) -> int:
        """0 unless it is a place, where an instance is made on demand. Places overlap."""
        place = read_place(self.uuid)
        return place.slices if place else 0

    @property
    def divisible(self) -> bool:
        """Whether its pods' limits are a matter of software."""
        return self.gpu.vendor == "nvidia" and self.mig is None

    @property
    def shareable_mib(self) -> int:
        """What shares may add up to. A pod that is alone on the card may have all `memory_mib`."""
        return self.memory_mib - self.gpu.reserved_mib * self.divisible

    def whole(self) -> AssignedDevice:
        memory_mib = self.mig.memory_mib if self.mig else self.gpu.memory_mib or 0
        return AssignedDevice(
            gpu=self.gpu.uuid, device=self.uuid, memory_mib=memory_mib, cores=ALL_CORES
        )

    def is_part(self, device: AssignedDevice) -> bool:
        less_memory = device.memory_mib != 0 and (
            not self.memory_mib or device.memory_mib < self.memory_mib
        )
        return self.divisible and (less_memory or 0 < device.cores < ALL_CORES)


def read_cards(inventory: Inventory) -> dict[str, Card]:
    """By UUID, in the inventory's order."""
    cards = (card for gpu in inventory.gpus for card in _cards_on(gpu, inventory))
    return {card.uuid: card for card in cards if card.devices}


def _cards_on(gpu: Gpu, inventory: Inventory) -> list[Card]:
    if gpu.mig is None:
        scaled = gpu.vendor == "nvidia"
        card = Card(
            uuid=gpu.uuid,
            gpu=gpu,
            mig=None,
            devices=gpu.devices,
            memory_mib=int((gpu.memory_mib or 0) * (inventory.memory_scaling if scaled else 1)),
            cores=int(ALL_CORES * (inventory.core_scaling if scaled else 1)),
            plugin=inventory.nvidia_plugin,
        )
        return [card]
    # The compute instances of a GPU instance, and their replicas, each get an equal part of it.
    parts = Counter(device.gi for device in gpu.devices)
    cards = []
    for mig in (mig for mig in gpu.mig if not read_place(mig.uuid)):
        if devices := tuple(one for one in gpu.devices if owner_uuid(one.id) == mig.uuid):
            card = Card(
                uuid=mig.uuid,
                gpu=gpu,
                mig=mig,
                devices=devices,
                memory_mib=mig.memory_mib // parts[mig.gi] * len(devices),
                cores=max(1, ALL_CORES // parts[mig.gi]) * len(devices),
                plugin=inventory.nvidia_plugin,
            )
            cards.append(card)
    return cards + list(_places_on(gpu))


def _places_on(gpu: Gpu) -> Iterator[Card]:
    for device in gpu.devices:
        if place := read_place(device.id):
            gi, ci = (NOT_MADE if one is None else one for one in (device.gi, device.ci))
            yield Card(
                uuid=device.id,
                gpu=gpu,
                mig=MigInstance(device.id, place.profile, gi, ci, device.memory_mib),
                devices=(device,),
                memory_mib=device.memory_mib,
                cores=ALL_CORES,
            )
