"""Seeded random urgent pods on full fleets, judged by trying every set of victims."""

import random
from itertools import combinations

import pytest

from tests.allocator.builders import candidate, card, container, feasible, node, pod
from tests.allocator.story import Story, affinity

PROTECTED = {"budget": "yes"}


def random_pod(rng, name, priority, scale):
    def app(name):
        size = rng.choice([{}, {"mib": rng.randint(2, 8) * scale}, {"mib": rng.randint(2, 5)}])
        cores = {"cores": rng.choice([0, 0, 30, 60])} if size else {}
        count = rng.choice([1, 1, 1, 2])
        return container(name, gpu=count, cpu=rng.choice([1, 1, 3]), **size, **cores)

    apps = [app(f"c{n}") for n in range(rng.choice([1, 1, 1, 2]))]
    init = [app("init")] if rng.random() < 0.1 else []
    labels = (PROTECTED if rng.random() < 0.3 else {}) | {"app": rng.choice("abcd")}
    apart = affinity("podAntiAffinity", app=rng.choice("abcd")) if rng.random() < 0.1 else {}
    return pod(name, *apps, init=init, labels=labels, spec={"priority": priority} | apart)


def cost(story, names):
    pods = [story.ledger.bookings[name].pod for name in names]
    return max(one.priority for one in pods), len(pods), -min(one.created_at for one in pods)


def fits_without(story, urgent, names):
    with story.ledger.what_if():
        for name in names:
            story.ledger.release(name)
        return bool(feasible(story.ledger, candidate(urgent)))


def best_cost(story, urgent, allowed):
    costs = []
    for state in story.ledger.nodes.values():
        lower = [
            n for n, one in state.bookings.items() if one.pod.priority < urgent["spec"]["priority"]
        ]
        sets = (some for size in range(1, len(lower) + 1) for some in combinations(lower, size))
        for some in sets:
            protected = sum("budget" in state.bookings[name].pod.labels for name in some)
            better = not costs or cost(story, some) < min(costs)
            if protected <= allowed and better and fits_without(story, urgent, some):
                costs.append(cost(story, some))
    return min(costs, default=None)


@pytest.mark.parametrize("seed", range(12))
def test_the_victims_are_the_best_that_would_do(seed):
    rng = random.Random(seed)
    story = Story(*(node(name, card(memory=16, count=3), cpu=10) for name in "abcd"))
    preempted = 0
    for round_ in range(15):
        for n in range(25 if round_ == 0 else 6):
            tenant = random_pod(rng, f"t{round_}-{n}", rng.choice([0, 0, 1, 2]), scale=1)
            tenant["spec"]["preemptionPolicy"] = "Never"
            if not story.create(tenant):
                story.end(f"t{round_}-{n}")
        story.budget(allowed := rng.choice([0, 1, 9]), **PROTECTED)
        urgent = random_pod(rng, "urgent", rng.choice([1, 2, 3, 3]), scale=2)
        expected = None if fits_without(story, urgent, []) else best_cost(story, urgent, allowed)
        story.evicted = []
        story.create(urgent), story.wait(1)
        assert (cost(story, story.evicted) if story.evicted else None) == expected
        if story.evicted:
            preempted += 1
            assert story.end(*story.evicted) == ["urgent"]
        story.end("urgent")
    assert preempted >= 3
