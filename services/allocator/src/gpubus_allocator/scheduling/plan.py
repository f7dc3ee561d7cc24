"""Admission and placement of manifests that no API server has seen."""

from collections.abc import Generator, Iterable

from msgspec.structs import replace

from gpubus.base.errors import UserError
from gpubus.kube.objects import Pod
from gpubus.pods.demand import pod_demand
from gpubus.pods.hami import assignment_annotations, is_assignment_annotation
from gpubus.pods.resource_names import RefusedError
from gpubus.protocol.allocations import Allocation
from gpubus_allocator.admission.refusals import read_supported
from gpubus_allocator.admission.routing import DEFAULT, DIRECT, EXTENDED, beyond_direct
from gpubus_allocator.admission.rules import admit
from gpubus_allocator.ledger.bound_pods import read_bound_devices
from gpubus_allocator.ledger.entries import Booking, Candidate, make_booking, make_candidate
from gpubus_allocator.ledger.gangs import Gang, read_gang
from gpubus_allocator.ledger.ledger import Ledger
from gpubus_allocator.placement.budget import SEARCH_UNITS, Budget, UnfinishedError
from gpubus_allocator.placement.decide import Options, decide_pod
from gpubus_allocator.placement.gang_search import GangSearch
from gpubus_allocator.placement.place import Policies
from gpubus_allocator.placement.topology import confined
from gpubus_allocator.placement.victims import Room
from gpubus_allocator.placement.wait_reasons import SEARCH_LIMIT, Waiting
from gpubus_allocator.scheduling import outcomes
from gpubus_allocator.scheduling.gangs import short_of_members, undeclared


def admit_without_cluster(manifest: Pod, ledger: Ledger) -> Pod:
    """There is no other scheduler here, so we also take the pods that the default one would."""
    pod = admit(manifest, ledger)
    request = read_supported(pod, ledger.names)
    try:
        pod_demand(pod)
    except UserError as error:
        raise RefusedError("bad_request", str(error)) from error
    scheduler = pod.spec.scheduler_name
    if scheduler == EXTENDED or (scheduler in ("", DEFAULT) and not request.asks):
        scheduler = DIRECT
    if _unserved(pod, ledger):
        scheduler = DEFAULT  # so that it is left waiting
    annotations = {
        k: v for k, v in pod.metadata.annotations.items() if not is_assignment_annotation(k)
    }
    return replace(
        pod,
        metadata=replace(pod.metadata, annotations=annotations),
        spec=replace(pod.spec.with_priority(ledger.priority_classes), scheduler_name=scheduler),
    )


def obstacle_without_cluster(pod: Pod, ledger: Ledger) -> Waiting | None:
    """Why the scheduler would not even try to place the pod."""
    if resource := _unserved(pod, ledger):
        return Waiting("no_such_device", f"asks for {resource}, which no node serves")
    if pod.spec.node_name:
        node = ledger.nodes.get(pod.spec.node_name)
        if node is None or node.inventory is None:
            return Waiting("no_nodes", f"node {pod.spec.node_name} has no gpubus agent")
    elif pod.spec.scheduling_gates:
        return Waiting("gated", "it has scheduling gates")
    elif pod.spec.scheduler_name != DIRECT:
        return Waiting("other_scheduler", f"left to the scheduler {pod.spec.scheduler_name}")
    return None


def _unserved(pod: Pod, ledger: Ledger) -> str | None:
    """A fleet file lists no other plugin's resources, so beside a device of ours they pass."""
    asked = outcomes.extended_resources(pod)
    if any(map(ledger.names.is_ours, asked)):
        return None
    nodes = ledger.nodes.values()
    return next((one for one in asked if all(node.free(one) is None for node in nodes)), None)


class Plan:
    """Books pods in the order given, each gang in the place of its first member. Pods that already
    have devices are booked first. A pod preempts at once, as if its victims needed no time to end.
    """

    def __init__(
        self, ledger: Ledger, manifests: Iterable[Pod], policies: Policies, created_at: float = 0.0
    ) -> None:
        self._ledger, self._options, self._created_at = ledger, Options(policies), created_at
        self._manifests = {pod.metadata.uid: pod for pod in manifests}
        self._outcomes: dict[str, Allocation] = {}
        self._read = 0
        self._searched_units = 0

    @property
    def allocations(self) -> list[Allocation]:
        return [self._outcomes[uid] for uid in self._manifests]

    def steps(self) -> Generator[None, None, None]:
        """Yields after each short piece of work."""
        gangs: dict[str, list[Pod]] = {}
        gang_of: dict[str, Gang] = {}
        for uid, pod in self._manifests.items():
            if not self._book_as_found(pod) and (gang := self._gang(pod)):
                gangs.setdefault(gang.key, []).append(pod)
                gang_of[uid] = gang
        for uid, pod in self._manifests.items():
            if uid in gang_of and uid not in self._outcomes:
                yield from self._place_gang(gang_of[uid], gangs[gang_of[uid].key])
            elif uid not in self._outcomes and (candidate := self._admit(pod)):
                yield from self._place(candidate)
            yield

    def _gang(self, pod: Pod) -> Gang | None:
        try:
            return None if pod.spec.node_name else read_gang(pod)
        except RefusedError:  # Admission will say so.
            return None

    def _book_as_found(self, pod: Pod) -> bool:
        ledger = self._ledger
        node = ledger.nodes.get(pod.spec.node_name)
        if node is None:
            return False
        devices = read_bound_devices(pod, node, ledger.names).devices
        gpus = {one.gpu for some in devices.values() for one in some}
        if not gpus or not gpus <= {card.gpu.uuid for card in node.cards}:
            return False
        ledger.book(pod.metadata.uid, make_booking(pod, node.name, devices, ledger.names))
        placed = outcomes.placed(pod, node.name, devices, pod.metadata.annotations)
        self._outcomes[pod.metadata.uid] = placed
        return True

    def _admit(self, manifest: Pod) -> Candidate | None:
        ledger, uid = self._ledger, manifest.metadata.uid
        try:
            pod = admit_without_cluster(manifest, ledger)
        except RefusedError as refusal:
            self._outcomes[uid] = outcomes.not_placed(
                manifest, "refused", refusal.reason, str(refusal)
            )
            return None
        if obstacle := obstacle_without_cluster(pod, ledger):
            self._wait(pod, obstacle)
            return None
        self._read += 1  # Each is taken to be a second younger than the one before.
        created_at = self._created_at + self._read
        return make_candidate(pod, read_supported(pod, ledger.names), created_at=created_at)

    def _place(self, candidate: Candidate) -> Generator[None, None, None]:
        budget = Budget()
        while True:
            try:
                outcome = decide_pod(self._ledger, candidate, self._options, budget)
                break
            except UnfinishedError:
                # All of a plan's hard pods together get what one pod would.
                self._searched_units += budget.used
                if not budget.renew() or self._searched_units > SEARCH_UNITS:
                    outcome = SEARCH_LIMIT
                    break
                yield
        if isinstance(outcome, Waiting):
            self._wait(candidate.source, outcome)
        else:
            self._book(
                candidate, outcome, candidate.booking(outcome.assignment, self._ledger.names)
            )

    def _place_gang(self, gang: Gang, manifests: list[Pod]) -> Generator[None, None, None]:
        ledger, members = self._ledger, list(filter(None, map(self._admit, manifests)))
        minimum, started = ledger.gang_minimum(gang), len(ledger.staying_members(gang.key))
        why = None
        if minimum is None:
            why = undeclared(gang)
        elif started + len(members) < minimum:
            why = short_of_members(started + len(members), minimum)
        elif started < minimum:
            search = GangSearch(ledger, members, minimum - started, self._options, {})
            why = yield from search.run()
            for member in members:
                if found := search.rooms.get(member.uid):
                    self._book(member, *found)
        for member in confined(ledger, [one for one in members if one.uid not in self._outcomes]):
            if why:
                self._wait(member.source, why)
            else:
                yield from self._place(member)

    def _book(self, candidate: Candidate, room: Room, booking: Booking) -> None:
        ledger, pod, assignment = self._ledger, candidate.source, room.assignment
        victims = [ledger.bookings[uid].pod.key for uid in room.victims if uid in ledger.bookings]
        for uid in room.displaced:
            ledger.reserve(uid, None)
        for uid in room.awaits:
            if ledger.release(uid) and (victim := self._manifests.get(uid)):
                self._wait(victim, Waiting("preempted", f"preempted by {pod.key}"))
        ledger.book(candidate.uid, booking)
        annotations = assignment_annotations(pod, assignment, ledger.names)
        placed = outcomes.placed(pod, assignment.node, assignment.containers, annotations)
        notes = [f"preempts {', '.join(victims)}"] if victims else []
        if not pod.spec.node_name and (feature := beyond_direct(pod, ledger.volumes)):
            notes.append(f"not checked: {feature}, which is up to kube-scheduler")
        if pod.spec.priority is None and (name := pod.spec.priority_class_name):
            notes.append(f"not checked: the PriorityClass {name}, which is not in the files")
        if notes:
            placed = replace(placed, message=f"{placed.message} ({'; '.join(notes)})")
        self._outcomes[candidate.uid] = placed

    def _wait(self, pod: Pod, why: Waiting) -> None:
        self._outcomes[pod.metadata.uid] = outcomes.not_placed(
            pod, "pending", why.reason, why.message
        )
