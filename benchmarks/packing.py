"""How tightly each pair of policies packs a seeded trace of mixed requests.

HAMi's default is binpack for nodes and spread for cards, with the same scores as ours.
"""

import random

from benchmarks.figures import run, show
from benchmarks.workload import CARD_MIB, CARDS_PER_NODE, fleet, mixed_pod
from gpubus_allocator.placement.place import Policies
from tests.allocator.builders import DEFAULTS, make_ledger, plan

NODES = 100
POLICIES = {"gpubus's default": DEFAULTS.policies, "HAMi's default": Policies("binpack", "spread")}


def pack(policies, seed):
    """The share of memory in use when the first pod waits, and the idle cards at half load."""
    rng, ledger = random.Random(seed), make_ledger(*fleet(NODES))
    cards = [card for state in ledger.nodes.values() for card in state.cards]
    used_mib, total_mib, idle_at_half = 0, NODES * CARDS_PER_NODE * CARD_MIB, None
    while True:
        (result,) = plan(ledger, mixed_pod(rng, f"p{len(ledger.bookings)}"), policies=policies)
        if result.status != "placed":
            return 100 * used_mib / total_mib, idle_at_half
        used_mib += sum(use.memory_mib for use in ledger.bookings[result.uid].uses.values())
        if idle_at_half is None and used_mib >= total_mib / 2:
            idle_at_half = sum(card.idle for card in cards)


def main(seed=101, rounds=5):
    for name, policies in POLICIES.items():
        used, idle = zip(*(pack(policies, seed + n) for n in range(rounds)), strict=True)
        show(f"{name}: memory in use at the first wait", used, "%", 1)
        show(f"{name}: whole cards free at half load, of {NODES * CARDS_PER_NODE}", idle, "cards")


if __name__ == "__main__":
    run(main)
