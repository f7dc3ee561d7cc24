"""Host ports, pod affinity and topology spread, as kube-scheduler's filters apply them."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from gpubus_allocator.ledger.entries import Candidate
from gpubus_allocator.ledger.index.bits import Column, union
from gpubus_allocator.ledger.index.nodes import NodeIndex
from gpubus_allocator.ledger.index.pods import EXPECTED, REPELS, RUNNING, TERMINATING, Selection
from gpubus_allocator.ledger.ledger import Ledger
from gpubus_allocator.ledger.pod_rules import NO_RULES, Spread
from gpubus_allocator.ledger.selectors import PodSelector
from gpubus_allocator.placement.budget import Budget

N = TypeVar("N", int, float)

_PODS_PER_UNIT = 10


def stages(
    ledger: Ledger, candidate: Candidate, nodes: int, budget: Budget
) -> Iterator[tuple[str, int]]:
    index, rules = ledger.node_index, candidate.pod.rules
    if repelling := repelled_from(ledger, candidate):
        yield "anti_affinity", (nodes := nodes & ~repelling)
    if rules is NO_RULES:
        return
    for port in rules.ports:
        yield f"host_port:{port.number}", (nodes := nodes & ~ledger.pod_index.using(port))
    for term in rules.anti_affinity:
        there = selected(ledger, term.selector, budget).nodes(RUNNING, TERMINATING, EXPECTED)
        yield "own_anti_affinity", (nodes := nodes & ~index.around(term.topology_key, there))
    if rules.affinity:
        yield "pod_affinity", (nodes := nodes & _attracting(ledger, candidate, budget))
    for rule in rules.spread:
        nodes = _within_skew(ledger, candidate, rule, nodes, budget)
        yield f"topology_spread:{rule.topology_key}", nodes


def repelled_from(ledger: Ledger, candidate: Candidate) -> int:
    """The nodes that other pods' anti-affinity closes to this one."""
    by_key: dict[str, int] = {}
    for key, weight, owners in ledger.pod_index.terms_about(candidate.pod):
        if weight is REPELS:
            by_key[key] = by_key.get(key, 0) | owners.nonzero
    return union(ledger.node_index.around(*item) for item in by_key.items()) if by_key else 0


def selected(ledger: Ledger, selector: PodSelector, budget: Budget) -> Selection:
    """The first use of a selector counts its pods, which may be all of the cluster's."""
    pods = ledger.pod_index
    before, selection = pods.work, pods.selected(selector)
    budget.spend(5 + (pods.work - before) // _PODS_PER_UNIT)
    return selection


def counted_nodes(
    index: NodeIndex, candidate: Candidate, rule: Spread, all_rules: Sequence[Spread]
) -> int:
    """The nodes whose pods count for a spread rule."""
    nodes = index.known
    for other in all_rules:
        nodes &= index.having(other.topology_key)
    if rule.honours_affinity:
        nodes = index.selected_by(candidate, nodes)
    return nodes & ~index.repelling(candidate) if rule.honours_taints else nodes


def by_domain_total(
    index: NodeIndex, key: str, columns: Sequence[Column], counted: int, budget: Budget
) -> dict[int, int]:
    """For each number of pods, the nodes whose domain has that many on `counted` nodes."""
    if index.is_per_node(key):
        totals = {0: index.having(key)}
        for column in columns:
            totals = added(totals, column.by_value(counted), budget)
        return totals
    occupied = counted & union(column.nonzero for column in columns)
    totals, domains = {}, index.domains(key).values()
    budget.spend(len(domains))
    for domain in domains:
        some = domain & occupied
        total = sum(column.total(some) for column in columns) if some else 0
        totals[total] = totals.get(total, 0) | domain
    return totals


def added(scores: dict[N, int], more: dict[N, int], budget: Budget) -> dict[N, int]:
    """Both give the nodes that have each number. A node that `more` leaves out gains nothing."""
    budget.spend(len(scores) * len(more) // 2)
    sums: dict[N, int] = {}
    for score, nodes in scores.items():
        for extra, gaining in more.items():
            if extra and (both := nodes & gaining):
                sums[score + extra] = sums.get(score + extra, 0) | both
                nodes ^= both
        if nodes:
            sums[score] = sums.get(score, 0) | nodes
    return sums


def _attracting(ledger: Ledger, candidate: Candidate, budget: Budget) -> int:
    """Only a pod that matches all the terms counts for any of them."""
    index, terms = ledger.node_index, candidate.pod.rules.affinity
    selector = PodSelector(
        tuple(rule for term in terms for rule in term.selector.rules),
        tuple(scope for term in terms for scope in term.selector.scopes),
    )
    there = selected(ledger, selector, budget).nodes(RUNNING, TERMINATING)
    keys = [term.topology_key for term in terms]
    # The first of several pods that want to be together may go anywhere.
    first = not there & union(map(index.having, keys))
    first = first and ledger.pod_index.matches(selector, candidate.pod)
    nodes = index.known
    for key in keys:
        nodes &= index.having(key) if first else index.around(key, there)
    return nodes


def _within_skew(
    ledger: Ledger, candidate: Candidate, rule: Spread, nodes: int, budget: Budget
) -> int:
    index, key = ledger.node_index, rule.topology_key
    nodes &= index.having(key)
    if not rule.selector.rules:  # Kubernetes counts no pod for an empty selector.
        return nodes
    counted = counted_nodes(index, candidate, rule, candidate.pod.rules.spread)
    running, _, expected = selected(ledger, rule.selector, budget).by_presence
    too_few_domains = rule.min_domains > 1 and index.count_domains(key, counted) < rule.min_domains
    slack = rule.max_skew - ledger.pod_index.matches(rule.selector, candidate.pod)
    # The rule must hold whether or not the pods come for which room is reserved.
    for columns in ([running], [running, expected])[: 1 + bool(expected.nonzero)]:
        totals = by_domain_total(index, key, columns, counted, budget)
        fewest = min((pods for pods, some in totals.items() if some & counted), default=0)
        most = slack + (0 if too_few_domains else fewest)
        nodes &= union(some for pods, some in totals.items() if pods <= most)
    return nodes
