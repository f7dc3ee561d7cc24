"""Seeded random pods on cards and MIG instances under a quota, judged by brute force."""

import random
from collections import Counter
from itertools import combinations, product
from typing import NamedTuple

import pytest

from tests.allocator.builders import (
    candidate,
    card,
    container,
    feasible,
    make_ledger,
    node,
    plan_one,
    pod,
    quota,
    set_quota,
)

PROFILES = {"1g.10gb": 10, "2g.20gb": 20, "3g.40gb": 40}


class Place(NamedTuple):
    """A whole card, or a MIG instance."""

    uuid: str
    gpu: str
    mib: int
    profile: str | None


def random_node(rng, name):
    devices, places = [], []
    for gpu in (f"{name}{number}" for number in range(3)):
        if rng.random() < 0.4:
            devices.append(card(gpu, mib := rng.choice([24, 48])))
            places.append(Place(gpu, gpu, mib, None))
            continue
        profiles = rng.choice([["1g.10gb"] * 3, ["3g.40gb", "2g.20gb"], ["3g.40gb", "1g.10gb"]])
        here = [Place(f"MIG-{gpu}-{n}", gpu, PROFILES[one], one) for n, one in enumerate(profiles)]
        instances = [
            {"uuid": one.uuid, "profile": one.profile, "gi": gi, "memory": one.mib}
            for gi, one in enumerate(here)
        ]
        devices.append(card(gpu, 80, "NVIDIA A100", mig=instances))
        places += here
    return node(name, *devices), places


def random_ask(rng):
    """A count, and MiB, a profile, or None for whole cards."""
    return rng.choice([1, 1, 1, 2]), rng.choice([None, *PROFILES, *rng.sample(range(4, 42), 4)])


def resources(count, size):
    if size in PROFILES:
        return {f"nvidia.com/mig-{size}": count}
    return {"nvidia.com/gpu": count} | ({"nvidia.com/gpumem": size} if size else {})


def taken_mib(size, place):
    """None if the place is of no use for that size."""
    if size in PROFILES:
        return place.mib if size == place.profile else None
    if size is None:
        return None if place.profile else place.mib
    if size > place.mib:
        return None
    return place.mib if place.profile else size


def arrangements(asks, places):
    """Each is the MiB taken of each place."""

    def options(count, size):
        sets = combinations([place for place in places if taken_mib(size, place)], count)
        return [one for one in sets if size in PROFILES or len({p.gpu for p in one}) == count]

    for chosen in product(*(options(*ask) for ask in asks)):
        mib = Counter()
        for (_, size), some in zip(asks, chosen, strict=True):
            mib.update({place: taken_mib(size, place) for place in some})
        yield mib


def is_allowed(mib, used, limits):
    total = mib + used
    small = sum(place.profile == "1g.10gb" for place in total)
    return (
        all(total[p] <= p.mib for p in total) and total.total() <= limits[0] and small <= limits[1]
    )


@pytest.mark.parametrize("seed", range(20))
def test_placed_exactly_when_some_arrangement_fits_the_cards_and_the_quota(seed):
    rng = random.Random(seed)
    nodes, places = zip(*(random_node(rng, name) for name in "abc"), strict=True)
    ledger, limits = make_ledger(*nodes), (rng.randint(120, 300), rng.randint(1, 4))
    hard = {"limits.nvidia.com/gpumem": limits[0], "limits.nvidia.com/mig-1g.10gb": limits[1]}
    set_quota(ledger, quota(hard={key: str(value) for key, value in hard.items()}))
    by_uuid = {place.uuid: place for some in places for place in some}
    running, reasons = {}, set()
    for number in range(60):
        if running and rng.random() < 0.3:
            ledger.release(gone := rng.choice(sorted(running)))
            del running[gone]
        asks = [random_ask(rng) for _ in range(rng.choice([1, 1, 2]))]
        made = pod(
            f"p{number}", *(container(f"c{n}", resources(*ask)) for n, ask in enumerate(asks))
        )
        used = sum(running.values(), Counter())
        allowed = {
            name: [mib for mib in arrangements(asks, here) if is_allowed(mib, used, limits)]
            for name, here in zip("abc", places, strict=True)
        }
        assert feasible(ledger, candidate(made)) == {name for name in allowed if allowed[name]}
        result = plan_one(ledger, made)
        reasons.add(result.reason)
        assert (result.status == "placed") == any(allowed.values()), result.message
        if result.node:
            given = running[result.uid] = Counter()
            for device in (one for some in result.containers.values() for one in some):
                given[by_uuid[device.device.partition("::")[0]]] += device.memory_mib
            assert given in allowed[result.node]
    assert reasons >= {"placed", "quota_exceeded"}
