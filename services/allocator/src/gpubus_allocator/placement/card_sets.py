"""The sets of cards that one container could be given, best first. Cards go by position."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import combinations

from gpubus.pods.requests import Ask
from gpubus_allocator.ledger.cards import CardState

Choice = tuple[int, ...]


def choices(
    ask: Ask,
    cards: Sequence[CardState],
    ranked: list[int],
    likeness: Callable[[int], Hashable],
    *,
    same_numa: bool,
    prefer_neighbours: bool,
) -> Iterator[Choice]:
    """Every choice from `ranked`, but only one among cards of the same likeness."""
    if ask.count == 1:
        if not ranked:
            return
        yield (ranked[0],)  # usually the last that is needed, so nothing is compared before it
        seen = {likeness(ranked[0])}
        for index in ranked[1:]:
            if (key := likeness(index)) not in seen:
                seen.add(key)
                yield (index,)
        return

    def apart(index: int) -> str:
        # A count of GPUs means different GPUs, even where MIG instances stand in for them.
        card = cards[index]
        return card.gpu.uuid if ask.resource == card.kind.resource else card.uuid

    pools = _grouped(ranked, lambda index: cards[index].gpu.numa) if same_numa else [ranked]
    pools = [pool for pool in pools if len({*map(apart, pool)}) >= ask.count]
    if ask.paired:
        for pool in pools:
            yield from _whole_pairs(cards, pool, ask.count)
        return
    if prefer_neighbours and sum(map(len, pools)) > ask.count:
        sound = [[index for index in pool if not cards[index].degraded] for pool in pools]
        sound = [pool for pool in sound if len({*map(apart, pool)}) >= ask.count] or pools
        grown = [one for pool in sound for one in _neighbourhoods(cards, pool, ask.count, apart)]
        if grown:
            yield max(grown, key=lambda found: found[0])[1]
    for pool in pools:
        groups = _grouped(pool, lambda index: (likeness(index), cards[index].degraded))
        yield from _selections(groups, ask.count, apart, ())


def _grouped(indexes: list[int], key: Callable[[int], Hashable]) -> list[list[int]]:
    groups: dict[Hashable, list[int]] = {}
    for index in indexes:
        groups.setdefault(key(index), []).append(index)
    return list(groups.values())


def _whole_pairs(cards: Sequence[CardState], pool: list[int], count: int) -> Iterator[Choice]:
    modules = _grouped(pool, lambda index: cards[index].gpu.pair or index)
    for pairs in combinations([module for module in modules if len(module) == 2], count // 2):
        yield tuple(index for pair in pairs for index in pair)


def _selections(
    groups: list[list[int]], count: int, apart: Callable[[int], str], chosen: Choice
) -> Iterator[Choice]:
    if len(chosen) == count:
        yield chosen
        return
    taken = {*map(apart, chosen)}
    if len(taken.union(apart(index) for group in groups for index in group)) < count:
        return
    # Cards in a group are interchangeable: all that matters is how many to take.
    first = list({apart(i): i for i in reversed(groups[0]) if apart(i) not in taken}.values())[::-1]
    for many in range(min(len(first), count - len(chosen)), -1, -1):
        yield from _selections(groups[1:], count, apart, (*chosen, *first[:many]))


def _neighbourhoods(
    cards: Sequence[CardState], pool: list[int], count: int, apart: Callable[[int], str]
) -> Iterator[tuple[int, Choice]]:
    """Grows a set from each card by adding the closest one, and gives its total closeness."""
    gpus = {index: cards[index].gpu for index in pool}
    if len(
        {(gpu.numa, frozenset((gpu.uuid, *gpu.peers))) for gpu in gpus.values()}
    ) == 1 or not any(gpu.peers or gpu.numa is not None for gpu in gpus.values()):
        return  # all are equally close
    for seed in pool:
        chosen, total = [seed], 0
        closeness = dict.fromkeys(pool, 0)
        while len(chosen) < count:
            last = gpus[chosen[-1]]
            closeness = {
                index: score
                + 4 * (gpus[index].uuid in last.peers)
                + (gpus[index].numa == last.numa)
                for index, score in closeness.items()
                if apart(index) != apart(chosen[-1])
            }
            chosen.append(max(closeness, key=closeness.__getitem__))
            total += closeness[chosen[-1]]
        yield total, tuple(chosen)
