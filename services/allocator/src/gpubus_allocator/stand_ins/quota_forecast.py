"""What quotas would leave once the earlier waiting pods ran. No I/O."""

from collections import Counter

from gpubus_allocator.ledger.entries import Candidate
from gpubus_allocator.ledger.ledger import Ledger
from gpubus_allocator.ledger.quota_charge import (
    Allowance,
    Measure,
    asked_charge,
    booked_charge,
    card_charge,
)
from gpubus_allocator.stand_ins.machines import Machine, NewNode


class QuotaForecast:
    """A hundred waiting pods may each be within a quota that lets only four of them run."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.promised: Counter[tuple[str, str, str]] = Counter()  # by namespace, quota and line
        self._first_workloads: dict[str, str] = {}  # by namespace

    def admit(self, candidate: Candidate, machine: Machine | None) -> bool:
        """Charges the pod if it is within quota. One with a reservation is charged already."""
        ledger, names, scope = self._ledger, self._ledger.names, candidate.pod.scope
        limits = list(ledger.quotas.limits(scope))
        if not (limits and candidate.request.asks) or candidate.uid in ledger.reservations:
            return True
        lines = [(scope.namespace, limit.quota, limit.key) for limit in limits]
        measures = tuple(limit.measure for limit in limits)
        left = (one.left - self.promised[line] for one, line in zip(limits, lines, strict=True))
        if machine and (booking := NewNode(machine, names).fit(candidate)):
            charge = booked_charge(names, measures, booking.given, machine.cards)
        elif self._must_wait_for_first_node(candidate, measures):
            return False
        else:  # what holds on any card
            charge = asked_charge(
                (ask, card_charge(names, measures, ask, None, ask.memory_mib, ask.cores))
                for ask in candidate.request.asks
            )
        if Allowance(measures, tuple(max(0, one) for one in left)).less(charge) is None:
            return False
        self.promised.update(dict(zip(lines, charge, strict=True)))
        return True

    def _must_wait_for_first_node(self, one: Candidate, measures: tuple[Measure, ...]) -> bool:
        """Where the charge depends on a card that nobody has seen, one workload goes ahead."""
        memory = self._ledger.names.memory
        unsized = not all(ask.memory_mib for ask in one.request.asks)
        if not any(m.model or (unsized and m.resource == memory) for m in measures):
            return False
        workload = one.pod.gang.key if one.pod.gang else one.uid
        return self._first_workloads.setdefault(one.pod.scope.namespace, workload) != workload
