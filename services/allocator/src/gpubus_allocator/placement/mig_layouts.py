"""How much choice is left on a GPU whose MIG instances are made on demand."""

from collections import Counter
from functools import lru_cache

OpenPlaces = tuple[int, ...]  # the slices of each place that a GPU could still fill


def without(places: OpenPlaces, slices: int) -> OpenPlaces:
    return tuple(one for one in places if not one & slices)


@lru_cache(maxsize=2**14)
def count_layouts(places: OpenPlaces) -> int:
    """In how many ways the GPU can still be filled so that nothing more fits."""
    ways = Counter({0: 1})  # by the slices taken
    for slices in places:
        for taken in [taken for taken in ways if not taken & slices]:
            ways[taken | slices] += ways[taken]
    return sum(count for taken, count in ways.items() if not without(places, taken))


@lru_cache(maxsize=2**14)
def most_instances(places: OpenPlaces) -> int:
    if not places:
        return 0
    first, rest = places[0], places[1:]
    return max(1 + most_instances(without(rest, first)), most_instances(rest))


@lru_cache(maxsize=2**14)
def rank_place(places: OpenPlaces, slices: int, packing: bool) -> tuple[int, int]:
    """Lowest for the place that keeps the most layouts open, and then the most places.

    Between GPUs, packing goes by what is lost, which is least on a GPU that is nearly full.
    """
    after = without(places, slices)
    before = places if packing else ()
    return count_layouts(before) - count_layouts(after), len(before) - len(after)
