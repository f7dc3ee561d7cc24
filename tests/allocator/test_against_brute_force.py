"""Seeded random pods on seeded random fleets, judged by trying every arrangement."""

import random
from itertools import combinations, product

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
)


def random_fleet(rng):
    return {
        name: [
            card(f"{name}{n}", rng.choice([8, 12, 16]), replicas=rng.choice([2, 3, 10]), numa=n % 2)
            for n in range(rng.randint(1, 4))
        ]
        for name in "abcd"
    }


def random_containers(rng):
    roles = rng.choices(["init", "sidecar"], k=rng.randint(0, 2)) + ["app"] * rng.randint(1, 3)
    return [
        {
            "role": role,
            "gpu": rng.choice([1, 1, 1, 2]),
            "cores": rng.choice([0, 0, 0, 30, 50, 100]),
            **rng.choice([{"mib": rng.randint(1, 9)}] * 4 + [{"percent": rng.choice([25, 50])}]),
        }
        for role in roles
    ]


def manifest(name, asks, same_numa):
    made = [
        container(
            f"c{n}",
            sidecar=ask["role"] == "sidecar",
            **{k: v for k, v in ask.items() if k != "role"},
        )
        for n, ask in enumerate(asks)
    ]
    inits = sum(ask["role"] != "app" for ask in asks)
    annotations = {"nvidia.com/numa-bind": str(same_numa)}
    return pod(name, *made[inits:], init=made[:inits], annotations=annotations)


def phases(asks):
    """Each set of containers that run together."""
    yield [n for n, ask in enumerate(asks) if ask["role"] != "init"]
    for n, ask in enumerate(asks):
        if ask["role"] == "init":
            yield [*(m for m in range(n) if asks[m]["role"] == "sidecar"), n]


def worst_use(asks, arrangement, gpu):
    """Slots, MiB and cores at the pod's worst, and whether it wants the card to itself."""
    worst = [0, 0, 0]
    for phase in phases(asks):
        here = [asks[n] for n in phase if gpu["uuid"] in arrangement[n]]
        if len(here) > 1 and any(ask["cores"] == 100 for ask in here):
            return None
        memory = sum(ask.get("mib") or gpu["memory"] * ask["percent"] // 100 for ask in here)
        use = len(here), memory, sum(ask["cores"] for ask in here)
        worst = list(map(max, worst, use))
    alone = any(
        ask["cores"] == 100 and gpu["uuid"] in on for ask, on in zip(asks, arrangement, strict=True)
    )
    return *worst, alone


def is_allowed(asks, arrangement, cards, tenants):
    for gpu in cards:
        use, others = worst_use(asks, arrangement, gpu), tenants[gpu["uuid"]].values()
        if use is None:
            return False
        if not use[0]:
            continue
        if others and (use[3] or any(other[3] for other in others)):
            return False
        if sum(other[2] for other in others) >= 100:
            return False
        for part, limit in enumerate((gpu["replicas"], gpu["memory"], 100)):
            if use[part] + sum(other[part] for other in others) > limit:
                return False
    return True


def arrangements(asks, cards, same_numa):
    def options(ask):
        sets = combinations(cards, ask["gpu"])
        return [
            {gpu["uuid"] for gpu in some}
            for some in sets
            if not same_numa or len({gpu["numa"] for gpu in some}) == 1
        ]

    return product(*map(options, asks))


@pytest.mark.parametrize("seed", range(25))
def test_placed_exactly_when_some_arrangement_fits(seed):
    rng = random.Random(seed)
    fleet = random_fleet(rng)
    ledger = make_ledger(*(node(name, *cards) for name, cards in fleet.items()))
    tenants = {gpu["uuid"]: {} for cards in fleet.values() for gpu in cards}
    devices_by_pod = {}
    outcomes = set()
    for number in range(40):
        if devices_by_pod and rng.random() < 0.3:
            ledger.release(gone := rng.choice(sorted(devices_by_pod)))
            del devices_by_pod[gone]
            for held in tenants.values():
                held.pop(gone, None)
        asks, same_numa = random_containers(rng), rng.random() < 0.2
        made = manifest(f"p{number}", asks, same_numa)
        possible = {
            name
            for name, cards in fleet.items()
            if any(
                is_allowed(asks, one, cards, tenants)
                for one in arrangements(asks, cards, same_numa)
            )
        }
        assert feasible(ledger, candidate(made)) == possible

        result = plan_one(ledger, made)
        outcomes.add(result.status)
        assert result.status == ("placed" if possible else "pending"), result.message
        if not possible:
            continue
        cards, given = fleet[result.node], [result.containers[f"c{n}"] for n in range(len(asks))]
        arrangement = tuple({one.gpu for one in some} for some in given)
        assert arrangement in arrangements(asks, cards, same_numa)
        assert is_allowed(asks, arrangement, cards, tenants)
        for phase in phases(asks):
            together = [one.device for n in phase for one in given[n]]
            assert len(together) == len(set(together))
        devices = {one.device for some in given for one in some}
        assert not any(devices & theirs for theirs in devices_by_pod.values())
        devices_by_pod[result.uid] = devices
        for gpu in cards:
            if (use := worst_use(asks, arrangement, gpu))[0]:
                tenants[gpu["uuid"]][result.uid] = use
    assert outcomes == {"placed", "pending"}
