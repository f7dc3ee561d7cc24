"""One decision on a fleet that is 90% full, at 500 and at 5,000 nodes.

It times the allocator's own `decide`, from a read pod to its devices or its reason, including the
index updates left by the booking and the releases before it.
"""

import gc
import random
import statistics
import time

from benchmarks.figures import alternating, judge, p99, run, show
from benchmarks.workload import CARD_MIB, CARDS_PER_NODE, demanding_pod, fleet
from gpubus.pods.assignment import Assignment
from gpubus_allocator.admission.refusals import read_supported
from gpubus_allocator.ledger.entries import make_booking, make_candidate
from gpubus_allocator.placement.place import decide, fit_node
from tests.allocator.builders import DEFAULTS, NAMES, make_ledger, pod, typed

PODS_PER_NODE = 20
FULL = 0.9
SIZES = (500, 5000)
DECISIONS = 2000


def read(manifest):
    made = typed(manifest)
    return made, make_candidate(made, read_supported(made, NAMES))


def filled(nodes, rng):
    """Every card is partly taken, which is the hard case: many nodes nearly fit."""
    ledger, pods = make_ledger(*fleet(nodes)), {}
    for state in ledger.nodes.values():
        for number, card in enumerate(state.cards):
            tenants = 2 + number % 2  # 20 pods on 8 cards
            used_mib = CARD_MIB * min(1.0, rng.uniform(FULL - 0.15, FULL + 0.2))
            if rng.random() < 0.02:
                used_mib *= rng.random()
            for _ in range(tenants):
                pin = {"nvidia.com/use-gpuuuid": card.uuid}
                sizes = {
                    "mib": max(1, int(used_mib / tenants)),
                    "cores": rng.choice([0, 10, 20, 30]),
                }
                made, candidate = read(pod(f"t{len(pods)}", annotations=pin, cpu=1, gpu=1, **sizes))
                record = fit_node(ledger, state, candidate, DEFAULTS.policies)
                ledger.book(record.uid, make_booking(made, state.name, record.containers, NAMES))
                pods[record.uid] = made, record
    return ledger, pods


def decisions_ms(ledger, rng):
    samples, placed = [], []
    ledger.refresh_indexes()
    for number in range(DECISIONS):
        made, candidate = read(demanding_pod(rng, f"p{number}"))
        began = time.thread_time()
        outcome = decide(ledger, candidate, DEFAULTS.policies)
        samples.append((time.thread_time() - began) * 1e3)
        if isinstance(outcome, Assignment):
            ledger.book(outcome.uid, make_booking(made, outcome.node, outcome.containers, NAMES))
            placed.append(outcome.uid)
        if len(placed) > 20:
            ledger.release(placed.pop(rng.randrange(len(placed))))
    for uid in placed:
        ledger.release(uid)
    return samples


def main(seed=101, rounds=3):
    rng = random.Random(seed)
    ledgers = {nodes: filled(nodes, rng)[0] for nodes in SIZES}
    gc.freeze()
    runs = {nodes: [] for nodes in SIZES}
    for nodes in alternating(SIZES, rounds):
        runs[nodes].append(decisions_ms(ledgers[nodes], rng))
    tails = []
    for nodes, ledger in ledgers.items():
        free_mib = sum(card.free_mib for state in ledger.nodes.values() for card in state.cards)
        full = 1 - free_mib / (nodes * CARDS_PER_NODE * CARD_MIB)
        what = f"{nodes} nodes, {len(ledger.bookings)} pods, {full:.0%} full"
        show(f"{what}: median", list(map(statistics.median, runs[nodes])), "ms", 2)
        tails.append(show(f"{what}: p99", list(map(p99, runs[nodes])), "ms", 2))
    judge("p99 at 5,000 nodes, in ms", tails[1], at_most=1)
    judge("p99 at 5,000 nodes over p99 at 500", tails[1] / tails[0], at_most=2)


if __name__ == "__main__":
    run(main)
