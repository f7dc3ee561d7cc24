"""GPUs (physical cards or chips) and the logical devices that containers are given."""

from typing import Literal

from msgspec import Struct

ALL_CORES = 100  # percent
DEFAULT_REPLICAS = 10

Vendor = Literal["nvidia", "ascend"]


class MigInstance(Struct, frozen=True, gc=False):
    uuid: str
    profile: str
    gi: int
    ci: int
    memory_mib: int


class LogicalDevice(Struct, frozen=True, omit_defaults=True, gc=False):
    id: str
    gi: int | None = None
    ci: int | None = None
    memory_mib: int = 0  # only of a place, where a MIG instance can be made on demand


class Gpu(Struct, frozen=True, kw_only=True, gc=False):
    uuid: str
    vendor: Vendor = "nvidia"
    model: str
    memory_mib: int | None  # None where the driver cannot say, as with unified memory
    reserved_mib: int = 0  # the part of `memory_mib` that the driver keeps for itself
    pci: str  # domain, bus and device: 0000:4e:00
    numa: int | None = None
    architecture: str | None = None
    peers: tuple[str, ...] = ()  # UUIDs of the GPUs that NVLink or HCCS reaches
    pair: str | None = None  # opaque; the same on the two chips of one Ascend 910C module
    mig: tuple[MigInstance, ...] | None = None  # None when MIG mode is off
    devices: tuple[LogicalDevice, ...]

    @property
    def slot(self) -> str:
        """A DNS label that outlives a hardware swap."""
        return "pci-" + self.pci.replace(":", "-")


def card_replicas(uuid: str, replicas: int) -> tuple[LogicalDevice, ...]:
    return tuple(LogicalDevice(f"{uuid}::{n}") for n in range(replicas))


def mig_devices(instance: MigInstance, replicas: int) -> tuple[LogicalDevice, ...]:
    """An instance that is not shared goes by its own UUID."""
    if replicas == 1:
        return (LogicalDevice(instance.uuid, instance.gi, instance.ci),)
    return tuple(
        LogicalDevice(f"{instance.uuid}::{n}", instance.gi, instance.ci) for n in range(replicas)
    )


def owner_uuid(device_id: str) -> str:
    """The UUID of the card or MIG instance that a logical device is, or is a replica of.

    A place for a MIG instance is a card of its own, and goes by its whole id.
    """
    return device_id if "@" in device_id else device_id.partition("::")[0]
