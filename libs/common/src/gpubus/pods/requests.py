"""What a pod asks for. Admission, placement and the agent all read pods through `read_request`.

This is the only place that knows the vendors' rules: the rest sees constraints.
"""

from collections.abc import Iterator, Mapping
from functools import lru_cache

from msgspec import Struct

from gpubus.base.errors import UserError
from gpubus.base.quantities import device_memory_mib, parse_quantity
from gpubus.kube.objects import Container, Pod
from gpubus.model.ascend import Chip
from gpubus.model.devices import ALL_CORES
from gpubus.pods.demand import Role, roles
from gpubus.pods.preferences import Preferences, read_preferences
from gpubus.pods.resource_names import MIG_PREFIX, PRIORITY_RESOURCE, RefusedError, ResourceNames

MAX_COUNT = 1024
MAX_ASKS = 64
# From here up, MiB written back into the pod would be read as bytes.
MAX_MEMORY_MIB = 4 * 2**20 - 1


class Ask(Struct, frozen=True, kw_only=True, gc=False, cache_hash=True):
    """One container's request for `count` cards of one resource. Sizes apply to each card."""

    container: str
    role: Role
    resource: str
    count: int
    memory_mib: int = 0  # 0: `memory_percent` applies
    memory_percent: int = 100
    cores: int = 0
    template: str | None = None
    paired: bool = False
    plain: bool = False  # only a count, so a node may answer it with replicas or MIG instances


class Request(Struct, frozen=True, gc=False, cache_hash=True):
    asks: tuple[Ask, ...] = ()
    preferences: Preferences = Preferences()


NOTHING = Request()


def read_request(pod: Pod, names: ResourceNames) -> Request:
    """Raises `RefusedError`. A pod reads the same before admission and after it."""
    asks = tuple(
        ask for container, role in roles(pod) for ask in read_container(container, role, names)[0]
    )
    if len(asks) > MAX_ASKS:
        raise RefusedError(
            "bad_request",
            f"its containers make {len(asks)} device requests; use at most {MAX_ASKS}",
        )
    return Request(asks, read_preferences(pod.metadata, names)) if asks else NOTHING


def read_container(
    container: Container, role: Role, names: ResourceNames
) -> tuple[tuple[Ask, ...], Mapping[str, int]]:
    """The container's asks, and its device resources as admission writes them back."""
    given = container.resources.requests | container.resources.limits
    ours = tuple(item for item in given.items() if names.is_ours(item[0]))
    return _read(container.name, role, ours, names) if ours else ((), {})


@lru_cache(maxsize=8192)
def _read(
    name: str, role: Role, given: tuple[tuple[str, str], ...], names: ResourceNames
) -> tuple[tuple[Ask, ...], Mapping[str, int]]:
    reader = _Reader(name, role, dict(given), names)
    return tuple(reader.asks()), reader.written


class _Reader:
    """Reads one container's device resources, and notes how admission should write them back."""

    def __init__(self, name: str, role: Role, given: dict[str, str], names: ResourceNames):
        self._name = name
        self._role = role
        self._given = given
        self._names = names
        self.written: dict[str, int] = {}

    def asks(self) -> Iterator[Ask]:
        yield from self._cards()
        for resource in sorted(self._given):
            counted = resource.startswith(MIG_PREFIX) or resource == self._names.replica
            if counted and (count := self._count(resource, 0)):
                yield Ask(
                    container=self._name,
                    role=self._role,
                    resource=resource,
                    count=count,
                    plain=True,
                )
        for resource, chip in self._names.chips.items():
            yield from self._ascend(resource, chip)

    def _cards(self) -> Iterator[Ask]:
        names, given = self._names, self._given
        sized = names.memory in given or names.percentage in given
        plain = not (sized or names.cores in given or names.share in given)
        count = self._card_count(default=0 if plain else 1)
        memory_mib = self._memory_mib(names.memory)
        percent = self._whole(names.percentage, most=100)
        cores = min(self._whole(names.cores), ALL_CORES)
        priority = self._whole(PRIORITY_RESOURCE, most=1)
        if not count:
            return
        values = {
            names.memory: memory_mib,
            names.percentage: percent,
            names.cores: cores,
            PRIORITY_RESOURCE: priority,
        }
        self.written |= {name: value for name, value in values.items() if name in given}
        if names.cores not in given and (percent == 100 or not sized):
            cores = ALL_CORES
        yield Ask(
            container=self._name,
            role=self._role,
            resource=names.gpu,
            count=count,
            memory_mib=memory_mib,
            memory_percent=0 if memory_mib else percent or 100,
            cores=cores,
            plain=plain,
        )

    def _card_count(self, default: int) -> int:
        """A stored share has it under the share token. Admission chooses the token anew."""
        names, given = self._names, self._given
        if names.share in given and self._whole(names.gpu):
            raise self._refuse(names.share, f"{names.gpu} alone")
        if default and names.replica in given and names.gpu not in given:
            raise self._refuse(names.replica, f"{names.gpu} with a size: a replica has none")
        if names.share not in given:
            return self._count(names.gpu, default)
        count = self.written[names.gpu] = self._whole(names.share, most=MAX_COUNT)
        return count

    def _ascend(self, resource: str, chip: Chip) -> Iterator[Ask]:
        memory, core = f"{resource}-memory", f"{resource}-core"
        count = self._count(resource, 1 if memory in self._given else 0)
        if self._whole(core):
            raise self._refuse(core, "0: soft slicing is not supported", "unsupported")
        if not count:
            return
        asked_mib = self._memory_mib(memory)
        if asked_mib > chip.capacity_mib:
            accepted = f"at most {chip.capacity_mib} MiB, the capacity of one {chip.model}"
            raise self._refuse(memory, accepted, "over_capacity")
        template, memory_mib = chip.round_up(asked_mib or chip.memory_mib)
        paired = chip.paired and self._names.superpod
        if paired and count == 1:
            count = 2
        if paired and count % 2:
            raise self._refuse(resource, f"1 or an even number: {chip.model} comes in pairs")
        if count > 1 and memory_mib < chip.memory_mib:
            several = "a pair" if paired else f"{count} chips"
            raise self._refuse(memory, f"{chip.memory_mib} or none: {several} cannot be sliced")
        self.written |= {resource: count, memory: memory_mib}
        yield Ask(
            container=self._name,
            role=self._role,
            resource=resource,
            count=count,
            memory_mib=memory_mib,
            memory_percent=0,
            template=template,
            paired=paired,
        )

    def _count(self, resource: str, default: int) -> int:
        count = self._whole(resource, most=MAX_COUNT) if resource in self._given else default
        if count or resource in self._given:
            self.written[resource] = count
        return count

    def _whole(self, resource: str, most: int | None = None) -> int:
        if resource not in self._given:
            return 0
        accepted = f"a whole number from 0 {f'to {most}' if most else 'up'}"
        try:
            amount = parse_quantity(self._given[resource])
        except UserError:
            raise self._refuse(resource, accepted) from None
        if amount.denominator != 1 or (most and amount > most):
            raise self._refuse(resource, accepted)
        return int(amount)

    def _memory_mib(self, resource: str) -> int:
        accepted = "a whole number of MiB, like 4096, or a size from 4Mi to below 4Ti, like 4Gi"
        try:
            memory_mib = device_memory_mib(self._given.get(resource, "0"))
        except UserError:
            raise self._refuse(resource, accepted) from None
        if memory_mib > MAX_MEMORY_MIB:
            raise self._refuse(resource, accepted, "over_capacity")
        return memory_mib

    def _refuse(self, resource: str, accepted: str, reason: str = "bad_request") -> RefusedError:
        return RefusedError(
            reason, f"container {self._name}: {resource} is {self._given[resource]}; use {accepted}"
        )
