"""Which repairs may go on now, and which faults call for one. No I/O."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import NamedTuple

from gpubus.kube.objects import Pod
from gpubus.protocol.health import DeviceGroup
from gpubus.protocol.repair import ACTIVE_STEPS, REPAIR_FAILED, Repair
from gpubus_allocator.ledger.node import NodeState

# From here a repair runs by itself, and can be neither delayed nor cancelled.
COMMITTED_STEPS = ("resetting", "testing")


class Job(NamedTuple):
    """A repair under way or, without one, a fault that is to have one."""

    node: str
    gpu: str
    since: datetime
    repair: Repair | None = None
    fault_event: str = ""
    unheard: bool = False

    @property
    def committed(self) -> bool:
        return self.repair is not None and self.repair.step in COMMITTED_STEPS


def jobs_on(node: NodeState, *, automatic: bool) -> list[Job]:
    jobs = []
    gpus = node.inventory.gpus if node.inventory else ()
    resettable = {gpu.uuid for gpu in gpus if gpu.vendor == "nvidia"}
    for gpu, groups in _out_by_gpu(node).items():
        first = min(groups, key=lambda group: group.time)
        repair, event = first.repair, first.event_id or ""
        if repair and repair.active:
            if gpu == repair.gpus[0]:
                jobs.append(Job(node.name, gpu, repair.since, repair, unheard=first.unheard))
        elif automatic and gpu in resettable and all(map(_calls_for_reset, groups)):
            was_tried = repair is not None and repair.fault_event == event
            if not was_tried:
                jobs.append(Job(node.name, gpu, first.time, fault_event=event))
    return jobs


def _calls_for_reset(group: DeviceGroup) -> bool:
    """A card that an operator holds may be under investigation."""
    return group.action == "reset_gpu" and not (group.held or group.unheard)


def _out_by_gpu(node: NodeState) -> dict[str, list[DeviceGroup]]:
    by_gpu: dict[str, list[DeviceGroup]] = {}
    for group in node.health.groups if node.health else ():
        if group.state == "unhealthy":
            by_gpu.setdefault(group.gpu, []).append(group)
    return by_gpu


def turns(jobs: Iterable[Job], cap: int, breaker: str | None) -> Iterator[tuple[Job, str | None]]:
    """Each job, with why it must wait. It goes by what health shows, so a new leader agrees."""
    nodes: set[str] = set()
    running = 0
    for job in sorted(jobs, key=_precedence):
        if job.committed:
            why = None  # Also with a silent agent: a reset that took a node down must not spread.
        elif job.unheard:
            why = "The node's agent is not heard"
        elif breaker:
            why = "Too many of the fleet's GPUs have failed, so the eviction breaker is open"
        elif job.node in nodes:
            why = "Another GPU of this node is being repaired"
        elif running >= cap:
            why = f"The fleet is at its limit of repairs (--max-repairs {cap})"
        else:
            why = None
        if why is None:
            nodes.add(job.node)
            running += 1
        yield job, why


def _precedence(job: Job) -> tuple[int, datetime, str]:
    progress = ACTIVE_STEPS.index(job.repair.step) if job.repair else -1
    return -progress, job.since, job.gpu


def is_all_held(node: NodeState, repair: Repair) -> bool:
    """Whether every card of the repair is shown as out for it, and so gets no new pod."""
    out = _out_by_gpu(node)
    return all(gpu in out and out[gpu][0].repair == repair for gpu in repair.gpus)


def has_claim(pod: Pod, repair: Repair) -> bool:
    names = (claim.get("resourceClaimName") for claim in pod.spec.resource_claims)
    shares = any(f"{pod.metadata.namespace}/{name}" in repair.claims for name in names)
    return shares or pod.metadata.uid in repair.claim_pods


def has_lost_its_cause(node: NodeState, repair: Repair) -> bool:
    """An automatic repair's fault may end, as by a reboot, while the repair waits."""
    groups = _out_by_gpu(node).get(repair.gpus[0], ())
    untouched = repair.step in ("queued", "draining")
    return bool(repair.fault_event) and untouched and not any(one.is_fault for one in groups)


def beyond_reset(node: NodeState) -> list[DeviceGroup]:
    """The faults that only a reboot or a new node ends. An operator's hold keeps one quiet."""
    return [
        group
        for groups in _out_by_gpu(node).values()
        for group in groups
        if group.action == "reboot_node" or group.reason == REPAIR_FAILED
        if not (group.held or (group.repair and group.repair.active))
    ]
