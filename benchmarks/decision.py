"""One decision on a fleet that is 90% full, at 500 and at 5,000 nodes, by the wall clock.

It times the allocator's own `decide_pod`, from a read pod to its devices or its reason, including
the index updates left by the booking and the releases before it.
"""

import gc
import random
import statistics
import time

import msgspec

from benchmarks.figures import alternating, judge, p99, run, show
from benchmarks.workload import (
    CARD_MIB,
    CARDS_PER_NODE,
    REPLICAS,
    demanding_pod,
    fleet,
    mixed_pod,
    production_pod,
    storage,
    with_rule,
)
from gpubus.kube.storage import CsiNode, PersistentVolume, PersistentVolumeClaim
from gpubus_allocator.placement.budget import Budget
from gpubus_allocator.placement.decide import Options, decide_pod
from gpubus_allocator.placement.place import fit_node
from gpubus_allocator.placement.victims import Room
from tests.allocator.builders import DEFAULTS, NAMES, candidate, make_ledger, plan, pod

FULL = 0.9
SIZES = (500, 5000)
DECISIONS = 2000
MIXES = {
    "several containers": lambda rng, number: demanding_pod(rng, f"p{number}"),
    "production rules": production_pod,
}


def filled(nodes, rng, priorities=(0,)):
    """Every card is partly taken, which is the hard case: many nodes nearly fit."""
    ledger = make_ledger(*fleet(nodes))
    for state in ledger.nodes.values():
        for number, card in enumerate(state.cards):
            tenants = 2 + number % 2  # 20 pods on 8 cards
            used_mib = CARD_MIB * min(1.0, rng.uniform(FULL - 0.15, FULL + 0.2))
            if rng.random() < 0.02:
                used_mib *= rng.random()
            for _ in range(tenants):
                made = pod(
                    f"t{len(ledger.bookings)}",
                    annotations={"nvidia.com/use-gpuuuid": card.uuid},
                    spec={"priority": rng.choice(priorities)},
                    mib=max(1, int(used_mib / tenants)),
                    cores=rng.choice([0, 10, 20, 30]),
                    cpu=1,
                )
                rule = rng.choice(["spread", "apart", "none", "none"])
                made = with_rule(made, rule, f"old-{rule}-{rng.randrange(nodes // REPLICAS * 4)}")
                made["metadata"]["creationTimestamp"] = time.strftime(
                    "%Y-%m-%dT%H:%M:%SZ", time.gmtime(1.7e9 + rng.randrange(10**6))
                )
                tenant = candidate(made)
                assignment = fit_node(ledger, state, tenant, DEFAULTS.policies, Budget())
                ledger.book(tenant.uid, tenant.booking(assignment, NAMES))
    ledger.refresh_indexes()
    return ledger


def add_storage(ledger, rng, manifests):
    setters = {
        "csinodes": (CsiNode, ledger.set_attach_limits),
        "persistentvolumes": (PersistentVolume, ledger.set_volume),
        "persistentvolumeclaims": (PersistentVolumeClaim, ledger.set_claim),
    }
    for path, body in storage(rng, ledger.nodes, manifests):
        kind, setter = setters[path.rpartition("/")[2]]
        made = msgspec.convert(body, kind)
        setter(made.key, made)
    ledger.refresh_indexes()


def decisions_ms(ledger, rng, mix):
    samples, placed = [], []
    manifests = [MIXES[mix](rng, number) for number in range(DECISIONS)]
    add_storage(ledger, rng, manifests)
    for wanting in map(candidate, manifests):
        began = time.perf_counter()
        outcome = decide_pod(ledger, wanting, Options(DEFAULTS.policies), Budget())
        samples.append((time.perf_counter() - began) * 1e3)
        if isinstance(outcome, Room):
            ledger.book(wanting.uid, wanting.booking(outcome.assignment, NAMES))
            placed.append(wanting.uid)
        if len(placed) > 20:
            ledger.release(placed.pop(rng.randrange(len(placed))))
    for uid in placed:
        ledger.release(uid)
    return samples


def distinct_terms_seconds(nodes, rng):
    """The CPU time to place two pods a node, each pair with an anti-affinity term of its own."""
    ledger = make_ledger(*fleet(nodes))
    pods = [with_rule(mixed_pod(rng, f"p{n}"), "apart", f"app-{n // 2}") for n in range(2 * nodes)]
    began = time.process_time()
    assert all(one.status == "placed" for one in plan(ledger, *pods))
    return time.process_time() - began


def main(seed=101, rounds=3):
    rng = random.Random(seed)
    ledgers = {nodes: filled(nodes, rng) for nodes in SIZES}
    gc.freeze()
    gc.set_threshold(20_000, 20, 1000)  # as the allocator does
    for mix in MIXES:
        runs, tails = {nodes: [] for nodes in SIZES}, []
        for nodes in alternating(SIZES, rounds):
            runs[nodes].append(decisions_ms(ledgers[nodes], rng, mix))
        for nodes, ledger in ledgers.items():
            free_mib = sum(card.free_mib for one in ledger.nodes.values() for card in one.cards)
            full = 1 - free_mib / (nodes * CARDS_PER_NODE * CARD_MIB)
            what = f"{mix}, {nodes} nodes, {full:.0%} full"
            show(f"{what}: median", list(map(statistics.median, runs[nodes])), "ms", 2)
            tails.append(show(f"{what}: p99", list(map(p99, runs[nodes])), "ms", 2))
        judge("p99 at 5,000 nodes, in ms", tails[1], at_most=1)
        judge("p99 at 5,000 nodes over p99 at 500", tails[1] / tails[0], at_most=2)
    small, large = (
        show(
            f"distinct anti-affinity terms, {nodes} nodes",
            [distinct_terms_seconds(nodes, rng) for _ in range(rounds)],
            "s",
            2,
        )
        for nodes in SIZES
    )
    judge("ten times the pods and nodes, over once", large / small, at_most=12)


if __name__ == "__main__":
    run(main)
