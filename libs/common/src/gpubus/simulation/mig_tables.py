"""The MIG profiles of simulated cards. Real cards are asked through NVML instead.

Names, counts and positions follow NVIDIA's MIG user guide. Sizes are those that `nvidia-smi mig
-lgip` lists, which are less than the names say and vary a little with the driver.
"""

from msgspec.structs import replace

from gpubus.base.errors import UserError
from gpubus.model.devices import Gpu, MigInstance
from gpubus.model.mig_places import MigProfile, place_devices, read_places
from gpubus.pods.preferences import names_model

Profiles = tuple[MigProfile, ...]
_Size = tuple[int, int]  # the GB in a profile's name, and its MiB


def _seven_slices(one: _Size, two: _Size, four: _Size, eight: _Size) -> Profiles:
    """Seven compute slices share eight of memory. The sizes are those of 1, 2, 4 and 8 of these."""
    return (
        MigProfile(f"1g.{one[0]}gb", one[1], 1, (0, 1, 2, 3, 4, 5, 6)),
        MigProfile(f"1g.{one[0]}gb+me", one[1], 1, (0, 1, 2, 3, 4, 5, 6)),
        MigProfile(f"1g.{two[0]}gb", two[1], 2, (0, 2, 4, 6)),
        MigProfile(f"2g.{two[0]}gb", two[1], 2, (0, 2, 4)),
        MigProfile(f"3g.{four[0]}gb", four[1], 4, (0, 4)),
        MigProfile(f"4g.{four[0]}gb", four[1], 4, (0,)),
        MigProfile(f"7g.{eight[0]}gb", eight[1], 8, (0,)),
    )


# By model and GB.
TABLES: dict[tuple[str, int], Profiles] = {
    ("A30", 24): (
        MigProfile("1g.6gb", 5952, 1, (0, 1, 2, 3)),
        MigProfile("1g.6gb+me", 5952, 1, (0, 1, 2, 3)),
        MigProfile("2g.12gb", 11968, 2, (0, 2)),
        MigProfile("2g.12gb+me", 11968, 2, (0, 2)),
        MigProfile("4g.24gb", 24000, 4, (0,)),
    ),
    ("A100", 40): _seven_slices((5, 4864), (10, 9856), (20, 19968), (40, 40192)),
    ("A100", 80): _seven_slices((10, 9728), (20, 19968), (40, 40192), (80, 80896)),
    ("H100", 80): _seven_slices((10, 9984), (20, 20096), (40, 40448), (80, 81152)),
    ("H100", 94): _seven_slices((12, 10880), (24, 22016), (47, 47232), (94, 94848)),
    ("H200", 141): _seven_slices((18, 16384), (35, 33024), (71, 71168), (141, 143360)),
    ("B200", 180): _seven_slices((23, 20992), (45, 45312), (90, 91648), (180, 182784)),
}
MOST_PLACES = max(sum(len(one.starts) for one in table) for table in TABLES.values())
_MEMORY_TOLERANCE = 0.08  # People write 80Gi, 80G, 80000 or 81559 for the same card.


def profiles_of(model: str, memory_mib: int) -> Profiles:
    for (name, size_gb), profiles in TABLES.items():
        if names_model(name, model) and abs(memory_mib / 1024 / size_gb - 1) < _MEMORY_TOLERANCE:
            return profiles
    known = ", ".join(f"{name} ({size_gb}Gi)" for name, size_gb in TABLES)
    raise UserError(
        f"mig: on-demand has no profiles for {model} with {memory_mib} MiB; it knows {known}"
    )


def on_demand(gpu: Gpu) -> Gpu:
    """Nothing has to be made on a simulated card, so each place has its instance from the start,
    with a GI id by which an Xid can be injected."""
    devices = place_devices(gpu.uuid, profiles_of(gpu.model, gpu.memory_mib or 0))
    numbered = list(enumerate(zip(devices, read_places(one.id for one in devices), strict=True)))
    return replace(
        gpu,
        mig=tuple(
            MigInstance(device.id, place.profile, gi, 0, device.memory_mib)
            for gi, (device, place) in numbered
        ),
        devices=tuple(replace(device, gi=gi, ci=0) for gi, (device, _) in numbered),
    )
