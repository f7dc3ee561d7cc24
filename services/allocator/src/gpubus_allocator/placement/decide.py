"""The decision for one pod: free room, room that others must give up, or why it waits."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from gpubus_allocator.ledger.entries import (
    Booking,
    Candidate,
)
from gpubus_allocator.ledger.ledger import Ledger
from gpubus_allocator.placement import room as rooms
from gpubus_allocator.placement.budget import Budget
from gpubus_allocator.placement.place import Policies, place
from gpubus_allocator.placement.victims import Room
from gpubus_allocator.placement.wait_reasons import Waiting, explain

# free: only room that is free. preempt: also reservations that yield and, if it may, victims.
# drain: room that pods are expected to leave.
Means = Literal["free", "preempt", "drain"]


class Options(Struct, frozen=True):
    """What may be done to find a workload its place."""

    policies: Policies
    may_evict: bool = True
    will_end: Callable[[Booking], bool] | None = None  # given when the workload is starving


def decide_pod(
    ledger: Ledger,
    candidate: Candidate,
    options: Options,
    budget: Budget,
    known_reason: Waiting | None = None,
) -> Room | Waiting:
    """Raises `UnfinishedError`. Finding the reason for a wait can cost more than the search."""
    found = find_room(ledger, candidate, options, budget, "preempt")
    if isinstance(found, Room):
        return found
    return known_reason or with_budget(explain(ledger, candidate, budget), found)


def find_room(
    ledger: Ledger, candidate: Candidate, options: Options, budget: Budget, means: Means
) -> Room | str | None:
    """Otherwise, the disruption budget that is in the way, if one is."""
    policies = options.policies
    if assignment := place(ledger, candidate, policies, budget):
        return Room(assignment)
    if means == "drain" and options.will_end:
        return rooms.by_waiting(ledger, candidate, policies, budget, options.will_end)
    evicting = options.may_evict and rooms.can_preempt(ledger, candidate, policies)
    if means == "free" or not (evicting or ledger.reservations):
        return None
    search = rooms.by_preemption(ledger, candidate, policies, budget, evicting=evicting)
    return search.result() or search.refusing_budget


def with_budget(waiting: Waiting, refusing_budget: str | None) -> Waiting:
    if refusing_budget is None:
        return waiting
    why = f"it could preempt, but the PodDisruptionBudget {refusing_budget} forbids that"
    return Waiting("disruption_budget", f"{why}; {waiting.message}")
