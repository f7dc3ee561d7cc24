"""The sums that `status` and the dashboard both show, and how both write them. No I/O."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import TypeVar

from msgspec import Struct

from gpubus.protocol.allocator import QuotaLine, WaitingPod
from gpubus_cli.output.allocator_state import AllocatorState
from gpubus_cli.output.card_status import CardStatus

K = TypeVar("K")


class ModelFigures(Struct, kw_only=True):
    """What is free counts only cards that take pods now. None: the allocator has not said."""

    model: str
    cards: int
    healthy: int
    memory_mib: int
    cores: int
    booked_mib: int | None = None
    booked_cores: int | None = None
    free_mib: int | None = None
    free_cards: int | None = None
    most_free_cards_on_a_node: int | None = None
    most_free_mib_on_a_card: int | None = None


class NamespaceFigures(Struct, kw_only=True):
    namespace: str
    pods: int
    waiting: int
    booked_mib: int
    booked_cores: int
    quotas: list[QuotaLine]


class Sums:
    """Running totals over nodes, so that a change to one node costs only that node's work."""

    def __init__(self) -> None:
        self.fleet: Counter[str] = Counter()
        self._models: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._namespaces: defaultdict[str, Counter[str]] = defaultdict(Counter)
        # By model: how many nodes have each number of free cards, and cards each amount free.
        self._free_cards: defaultdict[str, Counter[int]] = defaultdict(Counter)
        self._free_mib: defaultdict[str, Counter[int]] = defaultdict(Counter)

    def add_node(self, cards: Sequence[CardStatus], sign: int = 1) -> None:
        """A sign of -1 takes the same cards off again."""
        free_cards: Counter[str] = Counter()
        pods = set()
        for card in cards:
            free_mib, is_free = card.free_mib, card.is_free
            self.fleet[card.verdict.state] += sign
            self.fleet["degraded"] += sign * (card.label == "degraded")
            model = self._models[card.model]
            model["cards"] += sign
            model["healthy"] += sign * (card.verdict.state == "healthy")
            model["memory_mib"] += sign * card.memory_mib
            model["cores"] += sign * card.cores
            model["free_mib"] += sign * free_mib
            model["free_cards"] += sign * is_free
            free_cards[card.model] += is_free
            _count(self._free_mib[card.model], free_mib, sign)
            for booking in card.bookings:
                pods.add(booking.pod)
                for sums in (model, self._namespaces[booking.pod.partition("/")[0]]):
                    sums["booked_mib"] += sign * booking.memory_mib
                    sums["booked_cores"] += sign * booking.cores
        for name, count in free_cards.items():
            _count(self._free_cards[name], count, sign)
        self.fleet["pods"] += sign * len(pods)
        for pod in pods:
            namespace = pod.partition("/")[0]
            self._namespaces[namespace]["pods"] += sign
        for namespace in {pod.partition("/")[0] for pod in pods}:
            if not self._namespaces[namespace]["pods"]:
                del self._namespaces[namespace]

    def of_models(self, name: str) -> int:
        return sum(model[name] for model in self._models.values())

    def by_model(self, allocator: AllocatorState | None) -> list[ModelFigures]:
        rows = []
        for model, sums in sorted(self._models.items()):
            figures = {name: sums[name] for name in ("cards", "healthy", "memory_mib", "cores")}
            if allocator:
                for name in ("booked_mib", "booked_cores", "free_mib", "free_cards"):
                    figures[name] = sums[name]
                figures["most_free_cards_on_a_node"] = max(self._free_cards[model], default=0)
                figures["most_free_mib_on_a_card"] = max(self._free_mib[model], default=0)
            if sums["cards"]:
                rows.append(ModelFigures(model=model, **figures))
        return rows

    def by_namespace(self, allocator: AllocatorState) -> list[NamespaceFigures]:
        """The largest first."""
        waiting = Counter(pod.namespace for pod in allocator.waiting)
        quotas: defaultdict[str, list[QuotaLine]] = defaultdict(list)
        for line in allocator.quotas:
            quotas[line.namespace].append(line)
        rows = []
        for name in self._namespaces.keys() | waiting.keys() | quotas.keys():
            sums = self._namespaces.get(name, Counter())
            rows.append(
                NamespaceFigures(
                    namespace=name,
                    pods=sums["pods"],
                    waiting=waiting[name],
                    booked_mib=sums["booked_mib"],
                    booked_cores=sums["booked_cores"],
                    quotas=quotas[name],
                )
            )
        return sorted(rows, key=lambda row: (-row.booked_mib, row.namespace))


class WaitingGroup(Struct):
    """A gang's waiting members, or one pod that is in no gang."""

    pods: list[WaitingPod]
    gang: str | None = None
    size: str = ""  # of the gang, in words


def waiting_groups(pods: Iterable[WaitingPod], allocator: AllocatorState) -> list[WaitingGroup]:
    groups: list[WaitingGroup] = []
    gangs: dict[str, WaitingGroup] = {}
    for pod in pods:
        if pod.gang in gangs:
            gangs[pod.gang].pods.append(pod)
            continue
        groups.append(WaitingGroup([pod], pod.gang))
        if pod.gang:
            gangs[pod.gang] = groups[-1]
    members = Counter(pod.gang for pod in allocator.waiting) if gangs else Counter()
    for name, group in gangs.items():
        size = allocator.gangs[name]
        needs = f", {size.minimum} needed to start" if size.minimum else ""
        group.size = f"{members[name]} waiting, {size.running} placed{needs}"
    return groups


def gib(mib: int) -> str:
    return f"{round(mib / 1024, 1):g}" if mib < 10 * 1024 else f"{mib / 1024:,.0f}"


def percent(part: int, whole: int) -> int:
    """0 only for nothing, and 100 only for all."""
    rounded = round(100 * part / whole) if whole else 0
    return min(max(rounded, 1), 99) if 0 < part < whole else rounded


def memory_text(card: CardStatus) -> str:
    """Booked of all, in GiB."""
    booked = gib(card.booked_mib) if card.pods_known else "?"
    return f"{booked}/{gib(card.memory_mib) if card.memory_mib else '?'}"


def cores_text(card: CardStatus) -> str:
    return f"{card.booked_cores}%" if card.pods_known else "?"


def quota_text(line: QuotaLine) -> str:
    return f"{gib(line.used)}/{gib(line.hard)} GiB" if line.in_mib else f"{line.used}/{line.hard}"


def age(since: datetime | str | None, now: datetime) -> str:
    """In its largest unit, or nothing if the start is not known."""
    if since is None:
        return ""
    start = datetime.fromisoformat(since) if isinstance(since, str) else since
    seconds = max(0, int(now.timestamp() - start.timestamp()))
    for unit, length in (("d", 86400), ("h", 3600)):
        if seconds >= 2 * length:
            return f"{seconds // length} {unit}"
    return f"{seconds // 60 or '<1'} min"


def _count(counts: Counter[K], key: K, change: int) -> None:
    counts[key] += change
    if not counts[key]:
        del counts[key]
