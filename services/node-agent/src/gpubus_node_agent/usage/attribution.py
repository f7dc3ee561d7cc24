"""From the driver's processes to pods and containers. What is not known stays None."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from gpubus.cards import Card
from gpubus.protocol.usage import PodUse
from gpubus_node_agent.driver.samples import GpuProcess, Sampled
from gpubus_node_agent.usage.processes import Owner

Number = TypeVar("Number", int, float)


class Located(Struct, frozen=True, gc=False):
    """A process, with its card or MIG instance and its container."""

    process: GpuProcess
    card: str
    owner: Owner | None  # None: it cannot be traced
    pod: str = ""  # namespace/name


def card_of(gpu: str, process: GpuProcess, cards: Mapping[str, Card]) -> str:
    for card in cards.values() if process.gi is not None else ():
        ids = card.devices[0].gi, card.devices[0].ci
        if card.gpu.uuid == gpu and ids == (process.gi, process.ci):
            return card.uuid
    return gpu


def attribute(
    booked: Iterable[PodUse], processes: Iterable[Located], samples: Mapping[str, Sampled]
) -> tuple[list[PodUse], list[Located]]:
    """The bookings with their use, and the processes that belong to none of them.

    `samples` has, by card, the sample of each one whose processes are known.
    """
    unclaimed: defaultdict[tuple[str, str, str], list[Located]] = defaultdict(list)
    untraced = set()
    for one in processes:
        if one.owner is None:
            untraced.add(one.card)
        else:
            unclaimed[one.card, one.pod, one.owner.container].append(one)
    pods = []
    for use in booked:
        if (sample := samples.get(use.card)) is None:
            pods.append(use)
            continue
        pod = f"{use.namespace}/{use.name}"
        # Of a container that kubelet has not reported yet: they count for the pod alone.
        unnamed = unclaimed.pop((use.card, pod, ""), [])
        in_pod, containers = list(unnamed), []
        for container in use.containers:
            own = unclaimed.pop((use.card, pod, container.name), [])
            in_pod += own
            used_mib, used_cores = _figures(own, sample, use.card in untraced or bool(unnamed))
            containers.append(replace(container, used_mib=used_mib, used_cores=used_cores))
        used_mib, used_cores = _figures(in_pod, sample, use.card in untraced)
        pods.append(
            replace(use, used_mib=used_mib, used_cores=used_cores, containers=tuple(containers))
        )
    return pods, [one for some in unclaimed.values() for one in some]


def _figures(
    own: list[Located], sample: Sampled, in_doubt: bool
) -> tuple[int | None, float | None]:
    """`in_doubt`: a process that is nobody's for sure might be this one's."""
    if in_doubt and not own:
        return None, None
    cores = total([one.process.used_cores for one in own]) if sample.tells_cores else None
    return total([one.process.used_mib for one in own]), cores


def total(parts: list[Number | None]) -> Number | None:
    known = [part for part in parts if part is not None]
    return sum(known) if len(known) == len(parts) else None
