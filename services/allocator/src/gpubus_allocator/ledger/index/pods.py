"""Where the pods are that a selector matches, and whose own rules reach a newcomer."""

from collections import Counter
from collections.abc import Iterator
from typing import TypeVar

from gpubus_allocator.ledger.counts import Counts, count
from gpubus_allocator.ledger.entries import Booking, PodFacts
from gpubus_allocator.ledger.index.bits import Column, union
from gpubus_allocator.ledger.pod_rules import NO_RULES, HostPort, PodRules, Term
from gpubus_allocator.ledger.selectors import BySelector, Labels, PodSelector

K = TypeVar("K")

_SELECTIONS_KEPT = 2048
_REQUIRED_AFFINITY_WEIGHT = 1  # kube-scheduler's hardPodAffinityWeight

# A pod's presence. One that is expected has a reservation, and may never come.
RUNNING, TERMINATING, EXPECTED = range(3)
REPELS = None  # in place of a weight: the term is required anti-affinity


class Selection:
    """For each node, how many pods one selector matches."""

    __slots__ = ("by_presence",)

    def __init__(self) -> None:
        self.by_presence = (Column(), Column(), Column())

    def nodes(self, *presences: int) -> int:
        return union(self.by_presence[presence].nonzero for presence in presences)


# By topology key and weight: for each node, how many pods there have such a term.
Owners = dict[tuple[str, int | None], Column]


class PodIndex:
    """Every pod that is booked or reserved, by its labels, its terms and its host ports."""

    def __init__(self) -> None:
        self.namespaces: dict[str, Labels] = {}
        self.repelling_keys: dict[str, None] = {}  # each label that anti-affinity has looked at
        self.replicas: Counts[str, str] = {}  # by controller, then by node
        self.work = 0  # pods counted for new selectors, in all
        self._places: dict[str, tuple[int, int]] = {}  # by UID: presence, and the node's position
        self._in_namespace: dict[str, set[str]] = {}
        self._labelled: dict[str, dict[str, set[str]]] = {}
        self._selections: BySelector[Selection] = BySelector(self.namespaces)
        self._terms: BySelector[Owners] = BySelector(self.namespaces)
        self._ports: dict[tuple[str, int], dict[HostPort, Column]] = {}

    def charge(self, uid: str, booking: Booking, position: int, presence: int, sign: int) -> None:
        pod = booking.pod
        namespace = pod.scope.namespace
        if sign > 0:
            self._places[uid] = presence, position
            self._in_namespace.setdefault(namespace, set()).add(uid)
            for key, value in pod.labels.items():
                self._labelled.setdefault(key, {}).setdefault(value, set()).add(uid)
        else:
            del self._places[uid]
            _discard(self._in_namespace, namespace, uid)
            for key, value in pod.labels.items():
                _discard(values := self._labelled[key], value, uid)
                if not values:
                    del self._labelled[key]
        for selection in self._selections.matching(namespace, pod.labels):
            selection.by_presence[presence].add(position, sign)
        if pod.replica_of and presence != TERMINATING:
            count(self.replicas, pod.replica_of, booking.node, sign)
        if pod.rules is not NO_RULES:
            self._charge_rules(pod.rules, position, presence, sign)

    def set_namespace(self, name: str, labels: Labels | None) -> bool:
        """Whether selectors may now match other pods."""
        before = self.namespaces.pop(name, {})
        if labels is not None:
            self.namespaces[name] = labels
        if before == (labels or {}) or name not in self._in_namespace:
            return False
        for selector in list(self._selections.values):
            if any(scope.rules for scope in selector.scopes):
                self._selections.remove(selector)
        return True

    def selected(self, selector: PodSelector) -> Selection:
        """Counted once, and from then on kept up to date."""
        kept = self._selections
        if selection := kept.values.pop(selector, None):
            kept.values[selector] = selection  # the last to be dropped
            return selection
        if len(kept.values) >= _SELECTIONS_KEPT:
            kept.remove(next(iter(kept.values)))
        selection, uids = Selection(), self._matching(selector)
        places = Counter(map(self._places.__getitem__, uids))
        for (presence, position), pods in places.items():
            selection.by_presence[presence].set(position, pods)
        return kept.add(selector, selection)

    def matches(self, selector: PodSelector, pod: PodFacts) -> bool:
        return selector.matches(pod.scope.namespace, pod.labels, self.namespaces)

    def terms_about(self, pod: PodFacts) -> Iterator[tuple[str, int | None, Column]]:
        """The placed pods' terms that match this pod: topology key, weight and where they are."""
        for owners in self._terms.matching(pod.scope.namespace, pod.labels):
            for (key, weight), column in owners.items():
                yield key, weight, column

    def using(self, port: HostPort) -> int:
        """The nodes where the port is taken."""
        taken = self._ports.get(port[:2], {}).items()
        return union(column.nonzero for other, column in taken if port.clashes_with(other))

    def _charge_rules(self, rules: PodRules, position: int, presence: int, sign: int) -> None:
        for term in rules.anti_affinity:
            self._charge_term(term, REPELS, position, sign)
            self.repelling_keys.update((rule.key, None) for rule in term.selector.rules)
        if presence != EXPECTED:
            for term in rules.affinity:
                self._charge_term(term, _REQUIRED_AFFINITY_WEIGHT, position, sign)
            for term in rules.preferred:
                self._charge_term(term, term.weight, position, sign)
        for port in rules.ports:
            taken = self._ports.setdefault(port[:2], {})
            if not _add(taken, port, position, sign):
                del self._ports[port[:2]]

    def _charge_term(self, term: Term, weight: int | None, position: int, sign: int) -> None:
        owners = self._terms.values.get(term.selector) or self._terms.add(term.selector, {})
        if not _add(owners, (term.topology_key, weight), position, sign):
            self._terms.remove(term.selector)

    def _matching(self, selector: PodSelector) -> set[str]:
        """By set operations, which take milliseconds even for all the pods of a large cluster."""
        wanted: list[list[set[str]]] = []  # A pod must be in one set of each list,
        unwanted: list[list[set[str]]] = []  # and in none of these.
        for rule in selector.rules:
            values = self._labelled.get(rule.key, {})
            by_value = rule.operator in ("In", "NotIn")
            sets = [values[v] for v in rule.values if v in values] if by_value else values.values()
            (wanted if rule.operator in ("In", "Exists") else unwanted).append([*sets])
        for scope in selector.scopes:
            names = scope.names if scope.rules is None else self._in_namespace
            included = (name for name in names if scope.include(name, self.namespaces))
            wanted.append([self._in_namespace.get(name, set()) for name in included])
        wanted.sort(key=lambda sets: sum(map(len, sets)))
        found: set[str] = set().union(*wanted[0])
        self.work += len(found) * (len(wanted) + len(unwanted))
        for sets in wanted[1:]:
            found = set().union(*(found & some for some in sets))
        for sets in unwanted:
            found.difference_update(*(found & some for some in sets))
        return found


def _discard(sets: dict[str, set[str]], key: str, uid: str) -> None:
    sets[key].remove(uid)
    if not sets[key]:
        del sets[key]


def _add(columns: dict[K, Column], key: K, position: int, change: int) -> bool:
    """Whether any column is left."""
    column = columns.get(key) or columns.setdefault(key, Column())
    column.add(position, change)
    if change < 0 and not column.nonzero:
        del columns[key]
    return bool(columns)
