"""PodDisruptionBudgets: how many of the pods that each selects may be evicted now."""

from collections.abc import Iterable

from msgspec import Struct

from gpubus.kube.objects import PodDisruptionBudget
from gpubus_allocator.ledger.entries import PodFacts
from gpubus_allocator.ledger.selectors import Rules, rules_of, satisfies


class _Budget(Struct, frozen=True):
    rules: Rules
    allowed: int


class DisruptionBudgets:
    """Counts every selected pod, though Kubernetes would let one go that is not yet running."""

    def __init__(self) -> None:
        self._budgets: dict[str, dict[str, _Budget]] = {}  # by namespace, then by namespace/name
        self._spent: dict[str, list[str]] = {}  # by the UID of a pod whose eviction is under way

    def set(self, key: str, given: PodDisruptionBudget | None) -> bool:
        """Whether more may be evicted than before."""
        namespace = key.partition("/")[0]
        budgets = self._budgets.setdefault(namespace, {})
        before = budgets.pop(key, None)
        if given is None:
            if not budgets:
                del self._budgets[namespace]
            return True
        # The API server refuses evictions until the budget's controller has seen its last change.
        current = given.status.observed_generation >= given.metadata.generation
        budgets[key] = now = _Budget(
            rules_of(given.spec.selector), given.status.disruptions_allowed * current
        )
        return before is not None and (now.allowed > before.allowed or now.rules != before.rules)

    def covering(self, pod: PodFacts) -> list[str]:
        budgets = self._budgets.get(pod.scope.namespace)
        if not budgets:
            return []
        return [key for key, budget in budgets.items() if satisfies(pod.labels, budget.rules)]

    def spend(self, uid: str, pod: PodFacts) -> None:
        """Until `settle`, by when the budget's own status counts the eviction."""
        if keys := self.covering(pod):
            self._spent[uid] = keys

    def settle(self, uid: str) -> None:
        self._spent.pop(uid, None)

    def broken_by(self, pods: Iterable[PodFacts]) -> str | None:
        """A budget that does not allow all these evictions."""
        if not self._budgets:
            return None
        left: dict[str, int] = {}
        for pod in pods:
            keys = self.covering(pod)
            for key in keys:
                if key not in left:
                    spent = sum(key in some for some in self._spent.values())
                    left[key] = self._budgets[pod.scope.namespace][key].allowed - spent
                left[key] -= 1
                # The Eviction API refuses any pod that has two budgets.
                if left[key] < 0 or len(keys) > 1:
                    return key
        return None
