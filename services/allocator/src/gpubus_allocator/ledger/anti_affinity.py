"""The required anti-affinity of pods that are already placed, which binds newcomers too."""

from collections import Counter
from collections.abc import Iterator, Mapping

import msgspec

from gpubus.kube.objects import LabelSelector, PodAffinityTerm
from gpubus_allocator.ledger.entries import Booking, Candidate


class AntiAffinity:
    def __init__(self) -> None:
        self.namespace_labels: dict[str, dict[str, str]] = {}
        self.label_keys: set[str] = set()  # every pod label that a term has looked at
        self._terms: dict[tuple[str, bytes], tuple[PodAffinityTerm, Counter[str]]] = {}

    def charge(self, booking: Booking, sign: int) -> None:
        for term in booking.anti_affinity:
            key = (booking.scope.namespace, msgspec.json.encode(term))
            _, nodes = self._terms.setdefault(key, (term, Counter()))
            nodes[booking.node] += sign
            if not nodes[booking.node]:
                del nodes[booking.node]
            if not nodes:
                del self._terms[key]
            if selector := term.label_selector:
                self.label_keys.update(selector.match_labels)
                self.label_keys.update(rule.key for rule in selector.match_expressions)

    def against(self, candidate: Candidate) -> Iterator[tuple[str, str]]:
        """The topology key and the node of each placed pod that repels this one."""
        for (namespace, _), (term, nodes) in self._terms.items():
            if self.repels(term, namespace, candidate.scope.namespace, candidate.labels):
                for node in nodes:
                    yield term.topology_key, node

    def repels(
        self, term: PodAffinityTerm, own_namespace: str, namespace: str, labels: Mapping[str, str]
    ) -> bool:
        """Whether a term of a pod in `own_namespace` matches a pod in `namespace`."""
        if not _matches(term.label_selector, labels):
            return False
        if not term.namespaces and term.namespace_selector is None:
            return namespace == own_namespace
        selected = _matches(term.namespace_selector, self.namespace_labels.get(namespace, {}))
        return selected or namespace in term.namespaces


def _matches(selector: LabelSelector | None, labels: Mapping[str, str]) -> bool:
    """No selector matches nothing, and an empty one everything."""
    if selector is None or not selector.match_labels.items() <= labels.items():
        return False
    for rule in selector.match_expressions:
        found = labels.get(rule.key) in rule.values if rule.values else rule.key in labels
        if found != (rule.operator in ("In", "Exists")):
            return False
    return True
