"""The interchangeable tokens that kubelet counts. None of them names a card."""

from collections import Counter
from collections.abc import Iterable, Mapping

from gpubus.cards import Card
from gpubus.pods.resource_names import ASCEND_PREFIX, ResourceNames, mig_resource
from gpubus_node_agent.delivery.kubelet.checkpoint import Entry


def token_counts(cards: Iterable[Card], names: ResourceNames) -> Counter[str]:
    counts: Counter[str] = Counter()
    for card in cards:
        ascend = card.gpu.vendor == "ascend"
        counts[ASCEND_PREFIX + card.gpu.model if ascend else names.gpu] += len(card.devices)
        if card.mig:
            counts[mig_resource(card.mig.profile)] += len(card.devices)
    return counts


def advertised(counts: Mapping[str, int], in_use: Iterable[Entry]) -> dict[str, frozenset[str]]:
    """By resource. Ids in use stay, whoever issued them: kubelet fails a pod that loses one."""
    tokens = {name: frozenset(f"token-{n}" for n in range(count)) for name, count in counts.items()}
    for entry in in_use:
        tokens[entry.resource] = tokens.get(entry.resource, frozenset()) | entry.tokens
    return tokens
