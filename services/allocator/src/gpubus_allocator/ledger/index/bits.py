"""Sets of nodes as bits of an integer, so that one operation tests thousands of them."""

import heapq
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Generic, TypeVar

T = TypeVar("T")
K = TypeVar("K")


class Members(Generic[T]):
    """Gives each member a position, and reuses those of members that have left."""

    def __init__(self) -> None:
        self.mask = 0
        self._members: dict[int, T] = {}
        self._spare: list[int] = []

    def add(self, member: T) -> int:
        position = heapq.heappop(self._spare) if self._spare else len(self._members)
        self._members[position] = member
        self.mask |= 1 << position
        return position

    def remove(self, position: int) -> None:
        del self._members[position]
        heapq.heappush(self._spare, position)
        self.mask &= ~(1 << position)

    def first(self, mask: int) -> T:
        return self._members[(mask & -mask).bit_length() - 1]

    def within(self, mask: int) -> Iterator[T]:
        digits = f"{mask & self.mask:b}"[::-1]
        position = digits.find("1")
        while position >= 0:
            yield self._members[position]
            position = digits.find("1", position + 1)


class Column:
    """A whole number at each position, kept as one mask for each binary digit.

    Comparing all of them with a value then takes one operation a digit, however many there are.
    """

    __slots__ = ("_planes", "_values")

    def __init__(self) -> None:
        self._planes: list[int] = []
        self._values: dict[int, int] = {}

    def set(self, position: int, value: int) -> None:
        """Negative values count as 0."""
        if value < 0:
            value = 0
        changed = self._values.get(position, 0) ^ value
        if not changed:
            return
        if value:
            self._values[position] = value
        else:
            del self._values[position]
        planes, bit = self._planes, 1 << position
        planes += [0] * (changed.bit_length() - len(planes))
        while changed:
            digit = changed.bit_length() - 1
            planes[digit] ^= bit
            changed ^= 1 << digit

    def __getitem__(self, position: int) -> int:
        return self._values.get(position, 0)

    def add(self, position: int, amount: int) -> None:
        self.set(position, self._values.get(position, 0) + amount)

    @property
    def nonzero(self) -> int:
        return union(self._planes)

    def total(self, among: int) -> int:
        return sum((plane & among).bit_count() << n for n, plane in enumerate(self._planes))

    def by_value(self, among: int) -> dict[int, int]:
        """The positions that have each value."""
        parts = {0: among}
        for digit, plane in enumerate(self._planes):
            for value, mask in list(parts.items()):
                if high := mask & plane:
                    parts[value], parts[value | 1 << digit] = mask ^ high, high
        return {value: mask for value, mask in parts.items() if mask}

    def at_least(self, value: int, among: int) -> int:
        if value <= 0 or not among:
            return among
        if value.bit_length() > len(self._planes):
            return 0
        lowest, digits = _digits(value, len(self._planes))
        passing = among
        for plane, digit in zip(self._planes[lowest:], digits):  # noqa: B905 (strict costs time)
            passing = passing & plane if digit else passing | plane
        return passing & among

    def at_most(self, value: int, among: int) -> int:
        return among ^ self.at_least(value + 1, among)

    def highest(self, among: int) -> int:
        for plane in reversed(self._planes):
            among = among & plane or among
        return among

    def lowest(self, among: int) -> int:
        for plane in reversed(self._planes):
            among = among ^ (among & plane) or among
        return among

    def first_value(self, mask: int) -> int:
        return self._values.get((mask & -mask).bit_length() - 1, 0)


@lru_cache(maxsize=1024)
def _digits(value: int, width: int) -> tuple[int, list[int]]:
    """Where the lowest 1 is, and the binary digits from there up."""
    lowest = (value & -value).bit_length() - 1
    return lowest, [value >> digit & 1 for digit in range(lowest, width)]


class Tags(Generic[K]):
    """For each tag, the mask of the positions that carry it."""

    __slots__ = ("_carried", "masks")

    def __init__(self) -> None:
        self.masks: dict[K, int] = {}
        self._carried: dict[int, tuple[K, ...]] = {}

    def __getitem__(self, tag: K) -> int:
        return self.masks.get(tag, 0)

    def carried(self, position: int) -> tuple[K, ...]:
        return self._carried.get(position, ())

    def set(self, position: int, tags: tuple[K, ...]) -> None:
        before = self._carried.get(position, ())
        if before == tags:
            return
        self._carried[position] = tags
        bit = 1 << position
        for tag in {*before} ^ {*tags}:
            if mask := self.masks.pop(tag, 0) ^ bit:
                self.masks[tag] = mask


def union(masks: Iterable[int]) -> int:
    result = 0
    for mask in masks:
        result |= mask
    return result


def in_at_least(count: int, masks: list[int]) -> int:
    """The positions that are set in `count` or more of the masks."""
    if count == 1:
        return union(masks)
    if count > len(masks):
        return 0
    reached = [-1] + [0] * count
    for mask in masks:
        for times in range(count, 0, -1):
            reached[times] |= reached[times - 1] & mask
    return reached[count]
