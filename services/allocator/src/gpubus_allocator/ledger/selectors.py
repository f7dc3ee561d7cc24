"""Label selectors for pods, and a way to find those that match a pod without trying them all."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Generic, TypeVar

from msgspec import Struct

from gpubus.kube.objects import LabelSelector, Requirement

T = TypeVar("T")

Labels = Mapping[str, str]
Rules = tuple[Requirement, ...]

NO_POD: Rules = (Requirement(key="", operator="In"),)


def rules_of(selector: LabelSelector | None) -> Rules:
    """No selector matches nothing, and an empty one everything."""
    if selector is None:
        return NO_POD
    exact = sorted(selector.match_labels.items())
    rules = tuple(Requirement(key=key, operator="In", values=(value,)) for key, value in exact)
    return rules + selector.match_expressions


def satisfies(labels: Labels, rules: Rules) -> bool:
    for rule in rules:
        by_value = rule.operator in ("In", "NotIn")
        found = labels.get(rule.key) in rule.values if by_value else rule.key in labels
        if found != (rule.operator in ("In", "Exists")):
            return False
    return True


class Namespaces(Struct, frozen=True, gc=False):
    """Those that are named, and those whose labels satisfy the rules."""

    names: tuple[str, ...]
    rules: Rules | None = None

    def include(self, name: str, labels: Mapping[str, Labels]) -> bool:
        if name in self.names:
            return True
        return self.rules is not None and satisfies(labels.get(name, {}), self.rules)


class PodSelector(Struct, frozen=True, gc=False, cache_hash=True):
    rules: Rules
    scopes: tuple[Namespaces, ...]  # the pod must be in every one

    def matches(self, namespace: str, labels: Labels, namespaces: Mapping[str, Labels]) -> bool:
        """`namespaces` has each namespace's labels."""
        for scope in self.scopes:
            if not scope.include(namespace, namespaces):
                return False
        return satisfies(labels, self.rules)


def in_namespace(namespace: str, rules: Rules) -> PodSelector:
    return PodSelector(rules, (Namespaces((namespace,)),))


class BySelector(Generic[T]):
    """A value for each selector. Each is filed under one label that its pods must have."""

    def __init__(self, namespaces: Mapping[str, Labels]) -> None:
        self.values: dict[PodSelector, T] = {}
        self._namespaces = namespaces
        self._files: dict[Hashable, set[PodSelector]] = {}
        self._filed_under: dict[PodSelector, list[Hashable]] = {}

    def add(self, selector: PodSelector, value: T) -> T:
        self.values[selector] = value
        # The emptiest file, since all the selectors of a large fleet may name one label as well.
        options = [
            [(rule.key, value) for value in set(rule.values)]
            for rule in selector.rules
            if rule.operator == "In"
        ]
        scope = selector.scopes[0]
        by_namespace: list[Hashable] = [*set(scope.names)] if scope.rules is None else [None]
        keys: list[Hashable] = [*min(options, key=self._size)] if options else by_namespace
        self._filed_under[selector] = keys
        for key in keys:
            self._files.setdefault(key, set()).add(selector)
        return value

    def remove(self, selector: PodSelector) -> None:
        del self.values[selector]
        for key in self._filed_under.pop(selector):
            self._files[key].remove(selector)
            if not self._files[key]:
                del self._files[key]

    def matching(self, namespace: str, labels: Labels) -> Iterator[T]:
        if not self._files:
            return
        for key in (*labels.items(), namespace, None):
            for selector in self._files.get(key, ()):
                if selector.matches(namespace, labels, self._namespaces):
                    yield self.values[selector]

    def _size(self, keys: list[tuple[str, str]]) -> int:
        return sum(len(self._files.get(key, ())) for key in keys)
