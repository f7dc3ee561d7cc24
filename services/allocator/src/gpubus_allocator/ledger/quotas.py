"""ResourceQuotas on devices. The API server ignores their `limits.` lines, and for `requests.` it
adds up only the figures that pods state: no memory for a whole card, and no card for a share."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from gpubus.base.quantities import MIB, parse_quantity
from gpubus.kube.objects import ResourceQuota, ScopeRequirement
from gpubus.pods.resource_names import ResourceNames
from gpubus_allocator.ledger.entries import Booking, QuotaScope
from gpubus_allocator.ledger.node import NodeState
from gpubus_allocator.ledger.quota_charge import NO_LIMIT, Allowance, Measure, booked_charge

_KEY = re.compile(r"(?:requests\.|limits\.)?(.+?)(?:\.model\.([A-Za-z0-9].*))?")
# A team's MiB can pass the four million from which a pod's figure means bytes.
_SMALLEST_DECIMAL_BYTES = 10**8


class Limit(NamedTuple):
    """One line of a quota."""

    quota: str
    key: str  # as the quota writes it
    measure: Measure
    hard: int
    used: int

    @property
    def left(self) -> int:
        return max(0, self.hard - self.used)

    def __str__(self) -> str:
        return f"{self.quota} allows {self.hard} {self.key} and {self.used} are in use"


class _Quota:
    """The device lines of one ResourceQuota, and what is used of each."""

    def __init__(self, source: ResourceQuota, names: ResourceNames) -> None:
        self.source = source
        hard = source.spec.hard
        self.keys = [key for key in hard if names.is_ours(_read_key(key).resource)]
        self.measures = tuple(map(_read_key, self.keys))
        self.hard = [_read_amount(hard[key], _read_key(key), names) for key in self.keys]
        self.used = [0] * len(self.keys)

    def lines(self) -> Iterator[Limit]:
        for line in zip(self.keys, self.measures, self.hard, self.used, strict=True):
            yield Limit(self.source.metadata.name, *line)


class Quotas:
    """Each namespace's limits, and what its pods use of them. Nothing is kept or computed for a
    namespace without any: when it gets one, its pods are counted then."""

    def __init__(self, names: ResourceNames, nodes: Callable[[], Iterable[NodeState]]) -> None:
        self._names = names
        self._nodes = nodes
        self._quotas: dict[str, dict[str, _Quota]] = {}
        self._uncounted: set[str] = set()  # namespaces

    def set(self, key: str, quota: ResourceQuota | None) -> bool:
        """By namespace/name. Returns whether anything that counts has changed."""
        namespace = key.partition("/")[0]
        quotas = self._quotas.get(namespace, {})
        before = quotas.get(key)
        if before and quota and before.source.spec == quota.spec:
            return False
        after = _Quota(quota, self._names) if quota else None
        if after and after.keys:
            self._quotas[namespace] = quotas | {key: after}
            self._uncounted.add(namespace)
            return True
        if quotas.pop(key, None) and not quotas:
            del self._quotas[namespace]
            self._uncounted.discard(namespace)
        return before is not None

    def charge(self, booking: Booking, node: NodeState, sign: int) -> None:
        scope = booking.pod.scope
        quotas = self._quotas.get(scope.namespace)
        if not (quotas and booking.given) or scope.namespace in self._uncounted:
            return
        for quota in quotas.values():
            if _covers(quota.source, scope):
                charge = booked_charge(self._names, quota.measures, booking.given, node.cards)
                for index, amount in enumerate(charge):
                    quota.used[index] += sign * amount

    def limited(self, namespace: str) -> bool:
        return namespace in self._quotas

    def allowance(self, scope: QuotaScope) -> Allowance:
        """What one more pod may take."""
        if scope.namespace not in self._quotas:
            return NO_LIMIT
        limits = list(self.limits(scope))
        return Allowance(tuple(one.measure for one in limits), tuple(one.left for one in limits))

    def limits(self, scope: QuotaScope) -> Iterator[Limit]:
        if scope.namespace in self._uncounted:
            self._count()
        for quota in self._quotas.get(scope.namespace, {}).values():
            if _covers(quota.source, scope):
                yield from quota.lines()

    def namespaces(self) -> Iterable[str]:
        return self._quotas.keys()

    def lines(self, namespace: str) -> Iterator[Limit]:
        """Of every scope."""
        if namespace in self._uncounted:
            self._count()
        for quota in self._quotas[namespace].values():
            yield from quota.lines()

    def _count(self) -> None:
        """One pass over the cluster serves all the quotas that have changed."""
        namespaces, self._uncounted = self._uncounted, set()
        for namespace in namespaces:
            for quota in self._quotas[namespace].values():
                quota.used = [0] * len(quota.keys)
        for node in self._nodes():
            for booking in node.occupants():
                if booking.pod.scope.namespace in namespaces:
                    self.charge(booking, node, 1)


def _read_key(key: str) -> Measure:
    match = _KEY.fullmatch(key)
    return Measure(match[1], match[2] or "") if match else Measure(key)


def _read_amount(text: str, measure: Measure, names: ResourceNames) -> int:
    """Memory in MiB."""
    amount = parse_quantity(text)
    in_bytes = amount >= (4 * MIB if text.endswith("i") else _SMALLEST_DECIMAL_BYTES)
    return math.ceil(amount / MIB) if measure.is_memory(names) and in_bytes else int(amount)


def _covers(quota: ResourceQuota, scope: QuotaScope) -> bool:
    """A scope that is not listed here counts every pod."""
    rules = (
        *(ScopeRequirement(scope_name=name) for name in quota.spec.scopes),
        *quota.spec.scope_selector.match_expressions,
    )
    for rule in rules:
        by_class = {
            "In": scope.priority_class in rule.values,
            "NotIn": scope.priority_class not in rule.values,
            "Exists": bool(scope.priority_class),
            "DoesNotExist": not scope.priority_class,
        }
        by_scope = {
            "PriorityClass": by_class.get(rule.operator, True),
            "Terminating": scope.terminating,
            "NotTerminating": not scope.terminating,
        }
        if not by_scope.get(rule.scope_name, True):
            return False
    return True
