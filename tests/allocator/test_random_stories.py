"""Seeded random stories, in which anything may happen between two steps of the core."""

import os
import random
from collections import Counter

import pytest

from gpubus_allocator.queries.explanation import explain_pod
from gpubus_allocator.scheduling.pod_states import PodState
from gpubus_allocator.scheduling.writes import Failure
from tests.allocator.builders import card, feasible, node
from tests.allocator.story import EXTENDED, Story, affinity, member, owned, ranked

NODES = "abcd"
MEMORY_MIB = 24


class RandomStory(Story):
    def __init__(self, seed):
        self.rng, self.hurried, self.made = random.Random(seed), True, 0
        cards = [[card(f"{name}{n}", MEMORY_MIB) for n in range(3)] for name in NODES]
        racks = ({"rack": str(n // 2)} for n in range(len(NODES)))
        super().__init__(
            *(node(n, *c, labels=next(racks)) for n, c in zip(NODES, cards, strict=True))
        )

    def run(self):
        if not self.hurried:
            return super().run()
        for _ in range(self.rng.choice([0, 1, 3, 10, 40])):
            self.scheduler.step(self.now)
            self._act()
        return []

    def arrive(self):
        rng, self.made = self.rng, self.made + 1
        name, priority = f"p{self.made}", rng.choice([0, 0, 1, 2])

        def fields():
            size = rng.choice([{"gpu": rng.choice([1, 1, 2, 3])}, {"mib": rng.randint(4, 16)}])
            special = [
                EXTENDED,
                {"nodeName": rng.choice(NODES)},
                affinity("podAntiAffinity", app="x"),
            ]
            return size | {"spec": dict(rng.choice([{}] * 6 + special))}

        if rng.random() < 0.7:
            one = ranked(name, priority, labels={"app": rng.choice("xyz")}, **fields())
            self.create(owned(one) if rng.random() < 0.3 else one)
            return
        size, rack = rng.randint(2, 4), rng.choice([{}, {"gpubus.dev/require-topology": "rack"}])
        for n in range(size + rng.choice([0, 0, 0, 1, -1])):
            self.create(member(f"{name}-{n}", size, name, priority, rack, **fields()))

    def call(self, name):
        """As kube-scheduler would, which now and then rules nodes out."""
        entry = self.scheduler.states.entries.get(name)
        if entry and entry.state is not PodState.WRITING and self.calls.is_ready_for(entry):
            offered = NODES if self.rng.random() < 0.8 else self.rng.sample(NODES, 2)
            if isinstance(self.filter(name, *offered), str):
                self.bind(name)

    def happen(self):
        rng, names = self.rng, sorted(self.pods)
        name, draw = rng.choice(names or [None]), rng.random()
        if draw < 0.25 or not name:
            self.arrive()
        elif draw < 0.5:
            self.end(rng.choice([n for n in self.evicted if n in self.pods] or names))
        elif draw < 0.55:
            self.change(name, metadata={"deletion_timestamp": "soon"})
        elif draw < 0.6:
            self.change(name, metadata={"labels": self.pods[name].metadata.labels | {"app": "x"}})
        elif draw < 0.65:
            self.fail(there := rng.choice(NODES), f"{there}{rng.randrange(6)}")
        elif draw < 0.7:
            self.failures = {
                name: rng.choice(list(Failure)) for name in rng.sample(names, len(names) // 3)
            }
            self.protected = set(rng.sample(names, len(names) // 8))
        elif draw < 0.71:
            self.new_leader()
        elif draw < 0.72:
            self.scheduler.stand_by(), self.scheduler.lead()
        elif draw < 0.75:
            explain_pod(self.scheduler, self.pods[name])
        elif draw < 0.85:
            self.now += rng.choice([0.3, 1, 5, 40])
            self.run()
        else:
            for theirs in (
                n for n in names if self.pods[n].spec.scheduler_name == EXTENDED["schedulerName"]
            ):
                self.call(theirs)

    def check_cards(self):
        mib, tenants, whole = Counter(), Counter(), set()
        for booking in self.ledger.bookings.values():
            for uuid, use in booking.uses.items():
                mib[uuid] += use.memory_mib
                tenants[uuid] += 1
                whole |= {uuid} if use.exclusive else set()
        assert max(mib.values(), default=0) <= MEMORY_MIB
        assert all(tenants[uuid] == 1 for uuid in whole)

    def come_to_rest(self):
        self.hurried, self.failures, self.protected = False, {}, set()
        for _ in range(8):
            self.end(*(name for name, one in self.pods.items() if one.metadata.deletion_timestamp))
            self.wait(20), self.check_cards()


@pytest.mark.parametrize("seed", range(int(os.environ.get("STORIES", "25"))))
def test_no_card_is_overcommitted_no_pod_is_forgotten_and_nothing_is_left(seed):
    story = RandomStory(seed)
    for _ in range(300):
        story.happen()
        story.check_cards()
    theirs = [
        n for n, one in story.pods.items() if one.spec.scheduler_name == EXTENDED["schedulerName"]
    ]
    story.end(*theirs)
    story.come_to_rest()
    for name, entry in story.scheduler.states.entries.items():
        assert entry.waiting or name in story.ledger.reservations, name
        if entry.candidate and not entry.candidate.pod.gang and entry.state is PodState.QUEUED:
            assert not feasible(story.ledger, entry.candidate), name

    story.end(*list(story.pods))
    ledger, scheduler = story.ledger, story.scheduler
    assert not (ledger.bookings or ledger.reservations or ledger.fates or ledger.priorities)
    assert not (scheduler.states.entries or scheduler.queue.classes or scheduler.gangs.waiting)
    assert all(
        one.free_mib == MEMORY_MIB and one.idle for n in ledger.nodes.values() for one in n.cards
    )
