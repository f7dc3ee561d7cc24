"""ResourceQuotas on GPU memory and cores, which the API server stores but does not enforce."""

from collections.abc import Iterator
from typing import NamedTuple

from gpubus.base.quantities import device_memory_mib, resource_amount
from gpubus.kube.objects import ResourceQuota, ScopeRequirement
from gpubus.pods.resource_names import ResourceNames
from gpubus_allocator.ledger.entries import Booking, QuotaScope
from gpubus_allocator.ledger.quota_charge import (
    NO_CHARGE,
    NO_LIMIT,
    Amounts,
)


class Limit(NamedTuple):
    """One line of a quota."""

    quota: str
    key: str  # as the quota writes it
    part: str  # the field of `Amounts` that it limits
    hard: int
    used: int

    @property
    def left(self) -> int:
        return max(0, self.hard - self.used)


class Quotas:
    """Each namespace's limits, and what its pods use of them."""

    def __init__(self, names: ResourceNames) -> None:
        self._parts = {f"limits.{names.memory}": "memory_mib", f"limits.{names.cores}": "cores"}
        self._quotas: dict[str, dict[str, ResourceQuota]] = {}
        self._used: dict[str, dict[QuotaScope, Amounts]] = {}

    def set(self, key: str, quota: ResourceQuota | None) -> bool:
        """By namespace/name. Returns whether anything that counts has changed."""
        namespace = key.partition("/")[0]
        quotas = self._quotas.pop(namespace, {})
        before = quotas.pop(key, None)
        if quota and any(line in quota.spec.hard for line in self._parts):
            quotas[key] = quota
        if quotas:
            self._quotas[namespace] = quotas
        return (before and before.spec) != (quotas[key].spec if key in quotas else None)

    def charge(self, booking: Booking, sign: int) -> None:
        if not any(booking.quota_charge):
            return
        scopes = self._used.setdefault(booking.pod.scope.namespace, {})
        pairs = zip(scopes.get(booking.pod.scope, NO_CHARGE), booking.quota_charge, strict=True)
        used = scopes[booking.pod.scope] = Amounts(*(had + sign * more for had, more in pairs))
        if not any(used):
            del scopes[booking.pod.scope]
        if not scopes:
            del self._used[booking.pod.scope.namespace]

    def limited(self, namespace: str) -> bool:
        return namespace in self._quotas

    def allowance(self, scope: QuotaScope) -> Amounts:
        """What one more pod may take."""
        left = NO_LIMIT
        for limit in self.limits(scope):
            left = left._replace(**{limit.part: min(getattr(left, limit.part), limit.left)})
        return left

    def limits(self, scope: QuotaScope) -> Iterator[Limit]:
        for quota in self._quotas.get(scope.namespace, {}).values():
            if not _covers(quota, scope):
                continue
            in_use = self._used.get(scope.namespace, {}).items()
            for key, part in self._parts.items():
                if text := quota.spec.hard.get(key):
                    whole = resource_amount(key, text)
                    hard = whole if part == "cores" else device_memory_mib(str(whole))
                    used = sum(getattr(of, part) for user, of in in_use if _covers(quota, user))
                    yield Limit(quota.metadata.name, key, part, hard, used)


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
