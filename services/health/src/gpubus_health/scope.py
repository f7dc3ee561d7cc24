"""Which logical devices of a GPU an event reaches."""

from gpubus.model.devices import LogicalDevice, MigInstance
from gpubus.model.mig_places import read_place

NOT_GIVEN = 0xFFFFFFFF


def given(instance_id: int | None) -> int | None:
    return None if instance_id == NOT_GIVEN else instance_id


def reaches(gi: int | None, ci: int | None, device: LogicalDevice | MigInstance) -> bool:
    """Every device, except one on MIG whose GI or CI differs from a given one."""
    if device.gi is None:  # An event of an instance does not reach a place that has none.
        return (gi, ci) == (None, None) or not (
            isinstance(device, LogicalDevice) and read_place(device.id)
        )
    return gi in (None, device.gi) and ci in (None, device.ci)
