"""Which gangs are complete enough to be tried, and what happens to one that is partly bound."""

import math
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpubus.kube.objects import Pod
from gpubus_allocator.ledger.entries import Candidate, first_of_priority
from gpubus_allocator.ledger.gangs import LEADER_WORKER_SET, Gang
from gpubus_allocator.ledger.ledger import Ledger
from gpubus_allocator.placement.topology import confined
from gpubus_allocator.placement.wait_reasons import Waiting
from gpubus_allocator.scheduling.actions import Evict
from gpubus_allocator.scheduling.pod_states import Entry, PodState, PodStates
from gpubus_allocator.scheduling.queue import WaitQueue

PARTLY_BOUND_SECONDS = 60.0
_GATHER_SECONDS = 1.0  # members come in a burst, and each would have the others' status rewritten
_MEMBERS_PER_SECOND = 50
_TRIABLE = (PodState.GATHERING, PodState.QUEUED)


@dataclass
class WaitingGang:
    members: dict[str, Entry] = field(default_factory=dict)  # those without a node
    needed: int = 0  # how many of them must start together; 0 once each may start alone
    partly_bound_at: float = math.inf
    # A failed search of a large gang is costly, so it is not repeated at every change.
    full_search_at: float = 0.0
    any_search_at: float = 0.0

    def candidates(self) -> list[Candidate]:
        members = self.members.values()
        return [one.candidate for one in members if one.candidate and one.state is PodState.QUEUED]


class Gangs:
    """Puts a gang into the queue once it has enough members. Bound ones count, as do those that
    have succeeded, so that the replacement for one member does not wait for a whole new gang."""

    def __init__(self, ledger: Ledger, states: PodStates, queue: WaitQueue) -> None:
        self.waiting: dict[str, WaitingGang] = {}
        self.changed: set[str] = set()
        self._ledger, self._states, self._queue = ledger, states, queue
        self._gang_of: dict[str, str] = {}
        self._succeeded: dict[str, dict[str, str]] = {}  # by gang, then by UID: its controller
        self._succeeded_in: dict[str, str] = {}

    def join(self, entry: Entry, gang: Gang) -> None:
        if self._gang_of.get(entry.uid) != gang.key:
            self.leave(entry.uid)
            self._gang_of[entry.uid] = gang.key
        self.waiting.setdefault(gang.key, WaitingGang()).members[entry.uid] = entry
        self.changed.add(gang.key)

    def leave(self, uid: str) -> None:
        if key := self._gang_of.pop(uid, None):
            del self.waiting[key].members[uid]
            self.changed.add(key)

    def of(self, uid: str) -> str | None:
        return self._gang_of.get(uid)

    def note_finished(self, pod: Pod, gang: Gang) -> None:
        if pod.status.phase == "Succeeded" and (controller := pod.metadata.controller):
            self._succeeded.setdefault(gang.key, {})[pod.metadata.uid] = controller.uid
            self._succeeded_in[pod.metadata.uid] = gang.key
            self.changed.add(gang.key)

    def note_deleted(self, uid: str) -> None:
        if key := self._succeeded_in.pop(uid, None):
            del self._succeeded[key][uid]
            if not self._succeeded[key]:
                del self._succeeded[key]

    def started(self, gang: Gang, member: Pod) -> int:
        """Only the same controller's pods count once they have ended: a name may be used again."""
        controller = member.metadata.controller
        ended = list(self._succeeded.get(gang.key, {}).values())
        running = len(self._ledger.staying_members(gang.key))
        return running + (ended.count(controller.uid) if controller else 0)

    def update(self, key: str, now: float) -> None:
        """Gives a changed gang's members their states, and its place in the queue."""
        gang = self.waiting.get(key)
        if gang is None:
            return
        entries = [one for one in gang.members.values() if one.state is not PodState.WRITING]
        candidates = [one.candidate for one in entries if one.candidate]
        if not gang.members:
            del self.waiting[key]
        declared = [one.pod.gang for one in candidates if one.pod.gang]
        if not declared:
            return
        free = [one for one in entries if one.state in _TRIABLE]
        minimums = [self._ledger.gang_minimum(one) for one in set(declared)]
        minimum = max(one or 0 for one in minimums)
        started = self.started(declared[0], candidates[0].source)
        if gang.needed != (needed := max(0, minimum - started)):
            gang.needed, gang.full_search_at, gang.any_search_at = needed, 0.0, 0.0
        partly_bound = started and 0 < gang.needed <= len(entries)
        gang.partly_bound_at = min(gang.partly_bound_at, now) if partly_bound else math.inf
        if None in minimums:
            self._gather(free, undeclared(declared[minimums.index(None)]), now)
        elif gang.needed > len(entries):
            self._gather(free, short_of_members(started + len(entries), minimum), now)
        elif gang.needed > len(free) or any(one.state is PodState.RESERVED for one in entries):
            other = next(one for one in entries if one.state not in _TRIABLE)
            self._gather(free, Waiting("gang_incomplete", f"waits for {other.pod.key}"), now)
        else:
            self._enqueue(key, gang, free, ahead=started > 0)

    def review(self, now: float) -> None:
        """A part of a gang does no work, so it is let go if the rest cannot follow."""
        ledger = self._ledger
        for key, gang in self.waiting.items():
            making_room = any(
                ledger.reservations[uid].cause == "preemption"
                for uid in ledger.reserved_for.get(key, ())
            )
            if now < gang.partly_bound_at + PARTLY_BOUND_SECONDS or making_room:
                continue
            gang.partly_bound_at = now
            if pods := tuple(self._states.pods[uid] for uid in ledger.staying_members(key)):
                why = f"The rest of its gang found no place in {PARTLY_BOUND_SECONDS:.0f} s."
                self._states.actions.append(Evict(key, pods, "GangIncomplete", why))

    def _gather(self, entries: list[Entry], waiting: Waiting, now: float) -> None:
        tell_at = now + _GATHER_SECONDS + len(entries) / _MEMBERS_PER_SECOND
        for entry in entries:
            self._states.move(entry, PodState.GATHERING)
            self._states.tell(entry, waiting, not_before=tell_at)

    def _enqueue(self, key: str, gang: WaitingGang, entries: list[Entry], *, ahead: bool) -> None:
        queue = self._queue
        for entry in entries:
            if entry.state is not PodState.QUEUED:
                self._states.move(entry, PodState.QUEUED)
                gang.full_search_at = gang.any_search_at = 0.0
        candidates = gang.candidates()
        if not gang.needed:
            for uid in list(self._ledger.reserved_for.get(key, ())):
                self._ledger.reserve(uid, None)
            for candidate in confined(self._ledger, candidates):
                own = candidate.uid if candidate.uid in self._ledger.reservations else None
                queue.add(candidate, own)
            return
        if not candidates:
            return
        head = min(candidates, key=lambda one: one.rank)
        for candidate in candidates:
            if candidate is not head:
                queue.discard(candidate.uid)
        # Its bound members hold cards meanwhile, so it goes before others of its priority.
        queue.add(replace(head, rank=first_of_priority(head.pod.priority)) if ahead else head, key)
        if not gang.full_search_at and (own_class := queue.of_workload(key)):
            queue.make_ready(own_class)


def short_of_members(members: int, minimum: int) -> Waiting:
    has = f"its gang has {members} of the {minimum} members that it needs to start"
    return Waiting("gang_incomplete", has)


def undeclared(gang: Gang) -> Waiting:
    api_group, _, name = gang.declared_by or ("", "", "")
    kind = "LeaderWorkerSet" if api_group == LEADER_WORKER_SET else "PodGroup"
    return Waiting("gang_incomplete", f"its {kind} {name} ({api_group}) does not exist")
