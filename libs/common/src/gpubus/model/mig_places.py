"""Places: where on a GPU a MIG instance can be made on demand.

Each legal position of each profile is a logical device, whether or not an instance stands there.
Its id says all that is needed to tell which places exclude each other, so a booking keeps its
meaning whatever becomes of the inventory: `<gpu>::3g.20gb@4-7` covers memory slices 4 to 7.
"""

import re
from collections.abc import Container, Iterable
from functools import lru_cache

from msgspec import Struct

from gpubus.model.devices import LogicalDevice

# Other variants (+gfx, -me, +me.all) exclude each other by engines, which NVML does not spell out.
OFFERED_PROFILE = re.compile(r"[0-9]+g\.[0-9]+gb(\+me)?")
# A GPU has one set of media extensions, so it counts as one more slice.
MEDIA_SLICE = 1 << 32
NOT_MADE = -1  # as the GI and CI of a place that has no instance

_ID = re.compile(r"(.+)::([0-9][^:@]*)@([12]?[0-9])-([12]?[0-9])")


class MigProfile(Struct, frozen=True, gc=False):
    name: str
    memory_mib: int
    size: int  # in memory slices
    starts: tuple[int, ...]


class Place(Struct, frozen=True, gc=False):
    gpu: str
    profile: str
    start: int
    size: int

    @property
    def id(self) -> str:
        return f"{self.gpu}::{self.position}"

    @property
    def position(self) -> str:
        return f"{self.profile}@{self.start}-{self.start + self.size - 1}"

    @property
    def slices(self) -> int:
        """A bit for each that it covers."""
        return (1 << self.size) - 1 << self.start | MEDIA_SLICE * ("+me" in self.profile)

    def overlaps(self, other: "Place") -> bool:
        return self.gpu == other.gpu and bool(self.slices & other.slices)


def read_place(device_id: str) -> Place | None:
    """None for any other kind of device."""
    return _read(device_id) if "@" in device_id else None


@lru_cache(maxsize=2**14)
def _read(device_id: str) -> Place | None:
    match = _ID.fullmatch(device_id)
    if match is None or int(match[4]) < int(match[3]):
        return None
    return Place(match[1], match[2], int(match[3]), int(match[4]) - int(match[3]) + 1)


def read_places(device_ids: Iterable[str]) -> list[Place]:
    return [place for place in map(read_place, device_ids) if place]


def overlaps_any(device_id: str, places: Iterable[Place]) -> bool:
    place = read_place(device_id)
    return place is not None and any(map(place.overlaps, places))


def one_layout(cards: Iterable[str], *preferred: Container[str]) -> set[str]:
    """Of these UUIDs, those to show and add up: no two places that overlap, and all other cards.

    The places that are in each of `preferred` go first in turn, and else the largest.
    """
    kept, places = set(), []
    for uuid in cards:
        if place := read_place(uuid):
            later = [uuid not in some for some in preferred]
            places.append(((later, -place.size, "+" in uuid, -int(place.profile[0])), place))
        else:
            kept.add(uuid)
    taken: dict[str, int] = {}  # by GPU
    for _, place in sorted(places, key=lambda pair: pair[0]):
        if not place.slices & taken.get(place.gpu, 0):
            taken[place.gpu] = taken.get(place.gpu, 0) | place.slices
            kept.add(place.id)
    return kept


def place_devices(gpu: str, profiles: Iterable[MigProfile]) -> list[LogicalDevice]:
    """The places of a GPU that has no instance yet."""
    return [
        LogicalDevice(
            Place(gpu, profile.name, start, profile.size).id, memory_mib=profile.memory_mib
        )
        for profile in profiles
        if OFFERED_PROFILE.fullmatch(profile.name)
        for start in profile.starts
    ]
