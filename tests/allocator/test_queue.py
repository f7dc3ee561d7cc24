"""The order in which waiting pods are served, and what wakes them."""

import pytest

from gpubus_allocator.admission.rules import read_supported
from gpubus_allocator.ledger.entries import make_booking, make_candidate
from gpubus_allocator.placement.place import place
from gpubus_allocator.scheduling.queue import WaitQueue
from gpubus_allocator.scheduling.starvation import FIRST_HOLD_SECONDS, Starvation
from tests.allocator.builders import DEFAULTS, NAMES, card, make_ledger, node, pod, typed

PATIENCE_SECONDS = 30


class Waiters:
    """The engine's loop, with the time passed in and every write landing at once."""

    def __init__(self, *nodes):
        self.ledger = make_ledger(*nodes)
        self.queue = WaitQueue(self.ledger)
        self.starvation = Starvation(self.ledger, self.queue, PATIENCE_SECONDS)
        self.pods = {}
        self.attempts = 0

    def add(self, manifest):
        made = typed(manifest, uid=manifest["metadata"]["name"])
        self.pods[made.metadata.uid] = made
        self.queue.add(make_candidate(made, read_supported(made, NAMES), len(self.pods)))

    def serve(self, now=0):
        placed = []
        while candidate := self.queue.first():
            self.attempts += 1
            if record := place(self.ledger, candidate, DEFAULTS.policies):
                made = self.pods[record.uid]
                self.ledger.book(
                    record.uid, make_booking(made, record.node, record.containers, NAMES)
                )
                self.queue.discard(record.uid)
                self.starvation.served(record.uid)
                placed.append(record.uid)
            else:
                self.queue.park(candidate)
                self.starvation.waiting(candidate.uid, now)
        return placed

    def end(self, name, now=0):
        booking = self.ledger.release(name)
        self.starvation.turned_over |= self.ledger.nodes[booking.node].bit
        self.starvation.expire(now)
        self.starvation.protect(now)
        return self.serve(now)


def test_priority_then_age():
    waiters = Waiters(node("n", card()))
    waiters.add(pod("tenant", gpu=1))
    waiters.serve()
    for name, priority, mib in [("old", 0, 20000), ("young", 0, 20001), ("urgent", 9, 20002)]:
        waiters.add(pod(name, mib=mib, spec={"priority": priority}))
    assert waiters.serve() == []
    assert [waiters.end(name) for name in ("tenant", "urgent", "old")] == [
        ["urgent"],
        ["old"],
        ["young"],
    ]


def test_a_release_tries_only_pods_that_it_could_satisfy():
    waiters = Waiters(node("n", card()), node("full", card(), labels={"a": "b"}))
    waiters.add(pod("filler", gpu=1, spec={"nodeSelector": {"a": "b"}}))
    waiters.add(pod("large", mib=20000))
    waiters.add(pod("small", mib=4000))
    for n in range(200):
        waiters.add(pod(f"too-big-{n}", mib=5000 + n))
        waiters.add(pod(f"elsewhere-{n}", mib=1 + n, spec={"nodeSelector": {"a": "b"}}))
        waiters.add(pod(f"alike-{n}", mib=3000, labels={"index": str(n)}))
    waiters.serve()
    waiters.attempts = 0
    assert waiters.end("small") == ["alike-0"]
    assert waiters.attempts == 2


def test_a_pod_is_not_stuck_behind_a_twin_that_is_repelled():
    term = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"a": "b"}}}
    rule = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    waiters = Waiters(node("n", card()))
    waiters.add(pod("touchy", spec={"affinity": rule}))
    waiters.add(pod("repelled", mib=1, labels={"a": "b"}))
    waiters.add(pod("welcome", mib=1, labels={"a": "c"}))
    assert waiters.serve() == ["touchy", "welcome"]
    assert waiters.end("touchy") == ["repelled"]


@pytest.mark.parametrize("job_seconds", [80, 8 * FIRST_HOLD_SECONDS])
def test_small_pods_cannot_starve_an_eight_card_pod(job_seconds):
    waiters = Waiters(node("n", card(count=8)))
    for n in range(8):
        waiters.add(pod(f"small-{n}", gpu=1))
    running = waiters.serve()
    waiters.add(pod("large", gpu=8))
    for step in range(1, 200):
        waiters.add(pod(f"later-{step}", gpu=1))
        running += waiters.end(running.pop(0), now=step * job_seconds / 8)
        if "large" in running:
            break
    assert running == ["large"]
    assert not waiters.ledger.holds


def test_a_hold_that_gets_nowhere_lapses():
    waiters = Waiters(node("n", card(count=2)))
    for name, cards in [("for-ever", 1), ("brief", 1), ("large", 2)]:
        waiters.add(pod(name, gpu=cards))
    waiters.serve()
    waiters.add(pod("small", gpu=1))
    assert waiters.end("brief", now=PATIENCE_SECONDS) == []
    waiters.starvation.expire(PATIENCE_SECONDS + FIRST_HOLD_SECONDS)
    assert waiters.serve() == ["small"]


def test_nothing_is_held_for_a_pod_that_could_never_fit():
    waiters = Waiters(node("n", card(count=2)))
    waiters.add(pod("brief", gpu=2))
    waiters.add(pod("absurd", gpu=3))
    waiters.add(pod("small", gpu=1))
    waiters.serve()
    assert waiters.end("brief", now=1000) == ["small"]
