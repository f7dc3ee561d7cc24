"""What a pod's devices count against a quota. Admission, placement and booking all use this."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gpubus.kube.objects import Pod
from gpubus.pods.assignment import ContainerDevices
from gpubus.pods.demand import Role, peak, roles
from gpubus.pods.requests import Ask, read_container
from gpubus.pods.resource_names import RefusedError, ResourceNames

UNLIMITED = 2**62


class Amounts(NamedTuple):
    """What quotas count."""

    memory_mib: int = 0
    cores: int = 0

    def less(self, other: "Amounts") -> "Amounts | None":
        """None if `other` is the larger in any part."""
        left = Amounts(self.memory_mib - other.memory_mib, self.cores - other.cores)
        return left if min(left) >= 0 else None


NO_CHARGE = Amounts()
NO_LIMIT = Amounts(UNLIMITED, UNLIMITED)


def device_charge(names: ResourceNames, resource: str, memory_mib: int, cores: int) -> Amounts:
    """Quotas count what is asked for through the GPU resource, not MIG profiles or Ascend."""
    return Amounts(memory_mib, cores) if resource == names.gpu else NO_CHARGE


def asked_charge(names: ResourceNames, sized: Iterable[tuple[Ask, int, int]]) -> Amounts:
    """For a pod whose every ask gets that many MiB and cores on each of its cards."""
    by_container: dict[tuple[str, Role], list[Amounts]] = {}
    for ask, memory_mib, cores in sized:
        charge = device_charge(names, ask.resource, memory_mib, cores)
        by_container.setdefault((ask.container, ask.role), []).extend([charge] * ask.count)
    return _peak((role, charges) for (_, role), charges in by_container.items())


def booked_charge(names: ResourceNames, pod: Pod, devices: ContainerDevices) -> Amounts:
    return _peak(_booked(names, pod, devices))


def _booked(
    names: ResourceNames, pod: Pod, devices: ContainerDevices
) -> Iterator[tuple[Role, list[Amounts]]]:
    for container, role in roles(pod):
        given = devices.get(container.name, ())
        try:
            asks = read_container(container, role, names)[0]
        except RefusedError:  # Another scheduler placed it, by other rules.
            asks = ()
        # A container's devices stand in the order of its asks.
        resources = [ask.resource for ask in asks for _ in range(ask.count)]
        resources += [names.gpu] * (len(given) - len(resources))
        yield (
            role,
            [
                device_charge(names, resource, device.memory_mib, device.cores)
                for resource, device in zip(resources, given, strict=False)
            ],
        )


def _peak(containers: Iterable[tuple[Role, list[Amounts]]]) -> Amounts:
    most = peak(
        (role, dict(zip(Amounts._fields, map(sum, zip(*charges, strict=True)), strict=False)))
        for role, charges in containers
    )
    return Amounts(**most)
