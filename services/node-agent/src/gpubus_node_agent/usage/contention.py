"""Decides which containers keep to their core limit, may exceed it, or must wait."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from msgspec import Struct

from gpubus.protocol.usage import Throttle

HIGH_PRIORITY, LOW_PRIORITY = 0, 1


class Contender(Struct, frozen=True, kw_only=True, gc=False):
    """A container that has GPU processes, or a process that is in none."""

    key: str
    cards: frozenset[str]
    priority: int | None = None  # None: it has booked nothing, and outranks nobody
    busy: bool | None = None  # None: not known
    steerable: bool = False  # Its HAMi-core listens to us.
    booked_cores: bool = False


def decide(
    contenders: Iterable[Contender], unknown_cards: Collection[str], *, pause: bool, lift: bool
) -> dict[str, Throttle]:
    """By key, for the steerable. Where use is not known, limits hold and nobody is paused."""
    contenders = list(contenders)
    working: defaultdict[str, list[Contender]] = defaultdict(list)
    for one in contenders:
        for card in one.cards if one.busy is not False else ():
            working[card].append(one)

    def outranks(one: Contender, other: Contender) -> bool:
        return pause and (one.priority, other.priority) == (HIGH_PRIORITY, LOW_PRIORITY)

    def throttle(one: Contender) -> Throttle:
        others = [other for card in one.cards for other in working[card] if other is not one]
        if any(other.busy and outranks(other, one) for other in others):
            return "paused"
        # A lower priority is no rival, unless it was promised cores and cannot be paused.
        rivals = any(
            not outranks(one, other) or (other.booked_cores and not other.steerable)
            for other in others
        )
        alone = not rivals and one.cards.isdisjoint(unknown_cards)
        return "unlimited" if lift and alone else "limited"

    return {one.key: throttle(one) for one in contenders if one.steerable}
