"""What a pod's devices count against a quota. Admission, placement and booking all use this."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain, groupby, repeat
from typing import NamedTuple

from gpubus.kube.objects import Pod
from gpubus.model.devices import ALL_CORES, owner_uuid
from gpubus.pods.assignment import ContainerDevices
from gpubus.pods.demand import Role, peak, roles
from gpubus.pods.preferences import names_model
from gpubus.pods.requests import Ask, read_container
from gpubus.pods.resource_names import RefusedError, ResourceNames
from gpubus.protocol.allocations import AssignedDevice
from gpubus_allocator.ledger.cards import CardState, Kind

UNLIMITED = 2**62

Amounts = tuple[int, ...]  # one for each of some measures


class Measure(NamedTuple):
    """What one line of a quota counts."""

    resource: str
    model: str = ""  # only on cards whose model's name has this in it

    def is_memory(self, names: ResourceNames) -> bool:
        return self.resource == names.memory or self.resource.endswith("-memory")


class Given(NamedTuple):
    """One container's devices, in the order of its asks."""

    role: Role
    asks: tuple[Ask, ...]
    devices: tuple[AssignedDevice, ...]


class Allowance(NamedTuple):
    """What a pod may still take under its quotas."""

    measures: tuple[Measure, ...] = ()
    left: Amounts = ()

    def less(self, charge: Amounts) -> "Allowance | None":
        """None if any part of the charge is too large."""
        left = tuple(have - need for have, need in zip(self.left, charge, strict=True))
        return Allowance(self.measures, left) if min(left, default=0) >= 0 else None


NO_LIMIT = Allowance()


@lru_cache(maxsize=2**14)
def card_charge(
    names: ResourceNames,
    measures: tuple[Measure, ...],
    ask: Ask,
    kind: Kind | None,
    memory_mib: int,
    cores: int,
) -> Amounts:
    """For one card or MIG instance of which a container is given that much. While the kind of card
    is not known, this is the least that it can be."""
    amounts = _by_resource(names, ask, kind, memory_mib, cores)
    return tuple(
        amounts.get(resource, 0) if not model or (kind and names_model(model, kind.model)) else 0
        for resource, model in measures
    )


def _by_resource(
    names: ResourceNames, ask: Ask, kind: Kind | None, memory_mib: int, cores: int
) -> dict[str, int]:
    if kind and not memory_mib:  # all of it: nothing limits the container
        memory_mib, cores = kind.mig.memory_mib if kind.mig else kind.memory_mib, ALL_CORES
    if ask.resource in names.chips:
        return {ask.resource: 1, f"{ask.resource}-memory": memory_mib}
    amounts = {ask.resource: 1}
    if not ask.plain and (ask.memory_percent < 100 or ask.cores < ALL_CORES):
        amounts[names.share] = 1
    stated_cores = 0 if ask.plain else ask.cores  # A bare count may get a replica or an instance.
    if kind is None:
        percent, cores = ask.memory_percent % 100, 0  # "All" may yet be all of a MIG instance.
    elif kind.shareable_mib:
        percent = min(100, -(-100 * memory_mib // kind.shareable_mib))
    else:
        percent = 100
    if kind and kind.mig:
        amounts[kind.mig.resource] = 1
    if kind and (kind.mig or kind.replica):  # Its booked cores say nothing of its part of the card.
        cores = percent
    return amounts | {
        names.memory: memory_mib,
        names.percentage: percent,
        names.cores: max(cores, stated_cores),
    }


def asked_charge(per_card: Iterable[tuple[Ask, Amounts]]) -> Amounts:
    """For a pod each of whose asks is charged that much for each of its cards."""
    containers = groupby(per_card, lambda pair: (pair[0].container, pair[0].role))
    return _peak(
        (role, [charge for ask, charge in pairs for _ in range(ask.count)])
        for (_, role), pairs in containers
    )


def read_given(names: ResourceNames, pod: Pod, devices: ContainerDevices) -> tuple[Given, ...]:
    containers = []
    for container, role in roles(pod):
        if given := devices.get(container.name):
            try:
                asks = read_container(container, role, names)[0]
            except RefusedError:  # Another scheduler placed it, by other rules.
                asks = ()
            containers.append(Given(role, asks, given))
    return tuple(containers)


def booked_charge(
    names: ResourceNames,
    measures: tuple[Measure, ...],
    containers: Iterable[Given],
    cards: Iterable[CardState],
) -> Amounts:
    """`cards` are those of the pod's node."""
    kinds = {card.uuid: card.kind for card in cards}

    def charges(one: Given) -> Iterator[Amounts]:
        asks = (ask for ask in one.asks for _ in range(ask.count))
        for device, ask in zip(one.devices, chain(asks, repeat(None)), strict=False):
            kind = kinds.get(owner_uuid(device.device))
            resource = kind.resource if kind else names.gpu
            served = ask or Ask(container="", role=one.role, resource=resource, count=1)
            yield card_charge(names, measures, served, kind, device.memory_mib, device.cores)

    return _peak((one.role, list(charges(one))) for one in containers)


def _peak(containers: Iterable[tuple[Role, list[Amounts]]]) -> Amounts:
    most = peak(
        (role, dict(enumerate(map(sum, zip(*charges, strict=True)))))
        for role, charges in containers
    )
    return tuple(most[index] for index in range(len(most)))
