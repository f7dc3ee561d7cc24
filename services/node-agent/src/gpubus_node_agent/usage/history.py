"""A node's latest measurements, and the GPU time that its namespaces have booked and used."""

from collections import defaultdict, deque
from statistics import fmean
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from gpubus.model.devices import ALL_CORES
from gpubus.protocol.usage import ContainerUse, GpuUse, NodeUsage, PodUse

_AVERAGED_MEASUREMENTS = 12
_KEEP_NAMESPACE_SECONDS = 3600  # after its last pod, so that Prometheus sees the final count

Use = TypeVar("Use", GpuUse, PodUse, ContainerUse)
_Key = tuple[str, ...]


class GpuSeconds(Struct):
    booked_measured: float = 0
    booked_unmeasured: float = 0
    used: float | None = None
    last_booked_at: float = 0


class History:
    """Times are on the monotonic clock. Another thread may read while one records."""

    def __init__(self, period_seconds: float, stale_seconds: float, averaged: bool = True) -> None:
        self.by_namespace: dict[str, GpuSeconds] = {}
        self._window_seconds = period_seconds * _AVERAGED_MEASUREMENTS
        self._stale_seconds = stale_seconds
        self._latest: tuple[float, NodeUsage] | None = None
        self._cores: deque[tuple[float, dict[_Key, float]]] = deque(
            maxlen=_AVERAGED_MEASUREMENTS if averaged else 1
        )

    def record(self, usage: NodeUsage, now: float) -> None:
        self._count(usage, now - self._latest[0] if self._latest else 0, now)
        uses: list[tuple[_Key, float | None]] = [((g.uuid,), g.used_cores) for g in usage.gpus]
        for pod in usage.pods:
            uses.append((key := _key(pod), pod.used_cores))
            uses += (((*key, one.name), one.used_cores) for one in pod.containers)
        self._cores.append((now, {key: cores for key, cores in uses if cores is not None}))
        self._latest = now, usage

    def report(self, now: float) -> NodeUsage | None:
        """The latest measurement, if it is recent, with cores averaged over the last few."""
        if not (latest := self._latest) or now - latest[0] > self._stale_seconds:
            return None
        series: defaultdict[_Key, list[float]] = defaultdict(list)
        for at, measured in list(self._cores):
            for key, cores in measured.items() if latest[0] - at <= self._window_seconds else ():
                series[key].append(cores)

        def averaged(use: Use, key: _Key) -> Use:
            if use.used_cores is None or not series[key]:
                return use
            return replace(use, used_cores=round(fmean(series[key]), 1))

        def averaged_pod(pod: PodUse) -> PodUse:
            containers = tuple(averaged(one, (*_key(pod), one.name)) for one in pod.containers)
            return replace(averaged(pod, _key(pod)), containers=containers)

        usage = latest[1]
        gpus = tuple(averaged(gpu, (gpu.uuid,)) for gpu in usage.gpus)
        return replace(usage, gpus=gpus, pods=tuple(map(averaged_pod, usage.pods)))

    def _count(self, usage: NodeUsage, seconds: float, now: float) -> None:
        # A namespace's counters begin at 0, or Prometheus would miss their first increase.
        known = self.by_namespace
        counts = {
            n: c for n, c in known.items() if now - c.last_booked_at < _KEEP_NAMESPACE_SECONDS
        }
        for pod in usage.pods:
            count = counts.setdefault(pod.namespace, GpuSeconds())
            count.last_booked_at = now
            booked = pod.booked_gpus * seconds * (pod.namespace in known)
            if pod.used_cores is None or seconds > self._stale_seconds:
                count.booked_unmeasured += booked
            else:
                count.booked_measured += booked
                used = pod.used_cores / ALL_CORES * seconds * (pod.namespace in known)
                count.used = (count.used or 0) + used
        self.by_namespace = counts


def _key(pod: PodUse) -> _Key:
    return pod.namespace, pod.name, pod.card
