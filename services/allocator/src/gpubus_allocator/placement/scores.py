"""A pod's preferences among nodes, scored as kube-scheduler's four plugins for them do.

Scores are kept as the set of nodes that has each, since even a large fleet has few of them.
"""

import math
from collections.abc import Callable

from gpubus_allocator.ledger.entries import Candidate
from gpubus_allocator.ledger.index.bits import Column
from gpubus_allocator.ledger.index.pods import REPELS
from gpubus_allocator.ledger.ledger import Ledger
from gpubus_allocator.placement.budget import Budget
from gpubus_allocator.placement.pod_filters import added, by_domain_total, counted_nodes, selected

Scores = dict[int, int]

_BEST = 100
_TAINT_WEIGHT, _WEIGHT = 3, 2
_HOSTNAME = "kubernetes.io/hostname"


def by_preference(ledger: Ledger, candidate: Candidate, nodes: int, budget: Budget) -> list[int]:
    """The nodes in sets of equal score, the best first."""
    total = {0: nodes}
    for plugin in (_taints, _node_affinity, _pod_affinity, _spread):
        if len(scores := plugin(ledger, candidate, nodes, budget)) > 1:
            total = added(total, scores, budget)
    return [total[score] for score in sorted(total, reverse=True)]


def _taints(ledger: Ledger, candidate: Candidate, nodes: int, budget: Budget) -> Scores:
    counts = {0: nodes}
    for tainted in ledger.node_index.tainted_for(candidate, ("PreferNoSchedule",)):
        counts = added(counts, {1: tainted}, budget)
    return _scaled(counts, lambda n, _, most: _TAINT_WEIGHT * (_BEST - _BEST * n // most))


def _node_affinity(ledger: Ledger, candidate: Candidate, nodes: int, budget: Budget) -> Scores:
    sums = {0: nodes}
    for term in candidate.node_affinity.preferred:
        matching = ledger.node_index.matching_term(term.preference, nodes)
        sums = added(sums, {max(0, term.weight): matching}, budget)
    return _scaled(sums, lambda n, _, most: _WEIGHT * (_BEST * n // most))


def _pod_affinity(ledger: Ledger, candidate: Candidate, nodes: int, budget: Budget) -> Scores:
    """Both its own terms, and those of placed pods that match it."""
    terms: list[tuple[str, int, list[Column]]] = [
        (key, weight, [owners])
        for key, weight, owners in ledger.pod_index.terms_about(candidate.pod)
        if weight is not REPELS
    ]
    for term in candidate.pod.rules.preferred:
        running, terminating, _ = selected(ledger, term.selector, budget).by_presence
        terms.append((term.topology_key, term.weight, [running, terminating]))
    index, sums = ledger.node_index, {0: nodes}
    for key, weight, columns in terms:
        totals = by_domain_total(index, key, columns, index.known, budget)
        sums = added(sums, {weight * pods: some for pods, some in totals.items()}, budget)
    return _scaled(
        sums, lambda n, least, most: _WEIGHT * int(_BEST * ((n - least) / (most - least)))
    )


def _spread(ledger: Ledger, candidate: Candidate, nodes: int, budget: Budget) -> Scores:
    index, rules = ledger.node_index, candidate.pod.rules.preferred_spread
    if not rules:
        return {}
    labelled = nodes
    for rule in rules:
        labelled &= index.having(rule.topology_key)
    sums = {float(sum(rule.max_skew - 1 for rule in rules)): labelled} if labelled else {}
    for rule in (rule for rule in rules if rule.selector.rules):
        key, per_node = rule.topology_key, rule.topology_key == _HOSTNAME
        counted = labelled if per_node else counted_nodes(index, candidate, rule, rules)
        running = selected(ledger, rule.selector, budget).by_presence[0]
        totals = by_domain_total(index, key, [running], counted, budget)
        weight = math.log(2 + index.count_domains(key, labelled))
        sums = added(sums, {weight * pods: some for pods, some in totals.items()}, budget)
    rounded: Scores = {}
    for score, some in sums.items():
        rounded[int(score + 0.5)] = rounded.get(int(score + 0.5), 0) | some
    scores = _scaled(rounded, lambda n, least, most: _WEIGHT * (_BEST * (most + least - n) // most))
    scores = scores or {_WEIGHT * _BEST: labelled}
    return scores | {0: scores.get(0, 0) | nodes ^ labelled}


def _scaled(raw: Scores, scale: Callable[[int, int, int], int]) -> Scores:
    """`scale` gets a raw score, the least and the most. Nothing, if all nodes score alike."""
    scores: Scores = {}
    if len(raw) > 1:
        least, most = min(raw), max(raw)
        for value, nodes in raw.items():
            score = scale(value, least, most)
            scores[score] = scores.get(score, 0) | nodes
    return scores
