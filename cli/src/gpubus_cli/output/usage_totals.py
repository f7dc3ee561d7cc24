"""Use against booking, summed by pod, namespace or node."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from gpubus.model.devices import ALL_CORES
from gpubus.protocol.usage import NodeUsage, PodUse

Grouping = Literal["pod", "namespace", "node"]


class Total(Struct, frozen=True, kw_only=True, gc=False):
    """Used and idle amounts cover only what was measured, and are None if nothing was."""

    name: str
    pods: int
    unmeasured_pods: int  # those with a figure missing
    booked_gpus: float
    used_gpus: float | None
    idle_gpus: float | None  # booked, and not computing
    booked_mib: int
    used_mib: int | None
    idle_mib: int | None
    simulated: bool


def totals(reports: Iterable[NodeUsage], by: Grouping) -> list[Total]:
    """Those with the most idle GPUs first."""
    groups: dict[str, list[PodUse]] = {}
    simulated = set()
    for report in reports:
        for use in report.pods:
            name = pod_key(use) if by == "pod" else report.node if by == "node" else use.namespace
            groups.setdefault(name, []).append(use)
            if report.simulated:
                simulated.add(name)
    found = (_total(name, uses, name in simulated) for name, uses in groups.items())
    return sorted(found, key=lambda t: (t.idle_gpus is None, -(t.idle_gpus or 0), t.name))


def pod_key(use: PodUse) -> str:
    return f"{use.namespace}/{use.name}"


def _total(name: str, uses: list[PodUse], simulated: bool) -> Total:
    gpus = [u.used_cores / ALL_CORES for u in uses if u.used_cores is not None]
    memory = [(u.booked_mib, u.used_mib) for u in uses if u.used_mib is not None]
    return Total(
        name=name,
        pods=len(set(map(pod_key, uses))),
        unmeasured_pods=len({pod_key(u) for u in uses if None in (u.used_mib, u.used_cores)}),
        booked_gpus=round(sum(use.booked_gpus for use in uses), 3),
        used_gpus=round(sum(gpus), 3) if gpus else None,
        # One pod's excess does not make up for another's idleness.
        idle_gpus=round(sum(use.idle_gpus or 0 for use in uses), 3) if gpus else None,
        booked_mib=sum(use.booked_mib for use in uses),
        used_mib=sum(used for _, used in memory) if memory else None,
        idle_mib=sum(max(0, had - used) for had, used in memory) if memory else None,
        simulated=simulated,
    )
