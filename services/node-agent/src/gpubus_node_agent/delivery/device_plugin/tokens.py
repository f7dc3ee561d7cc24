"""The interchangeable tokens that kubelet counts. None of them names a card. No I/O.

The counts keep one rule: a node's cards' tokens, less those that its pods and stand-ins request,
are its free and healthy cards.
"""

from collections import Counter
from collections.abc import Container, Iterable, Mapping
from itertools import chain, count, filterfalse, islice

from gpubus.cards import Card
from gpubus.kube.objects import Pod
from gpubus.model.devices import owner_uuid
from gpubus.offers import card_tokens
from gpubus.pods.assignment import ContainerDevices, card_uses
from gpubus.pods.resource_names import ResourceNames
from gpubus_node_agent.delivery.kubelet.checkpoint import Entry

TOKEN_PREFIX = "token-"


def token_counts(
    cards: Mapping[str, Card],
    out: Container[str],
    tenants: Iterable[tuple[Pod, ContainerDevices]],
    names: ResourceNames,
) -> dict[str, int]:
    """By resource. Each card adds its own tokens or, if that is more, those held by its pods.

    So a failed card counts until its pods have left. Shares that were stored without
    `gpubus.dev/share` hold a card's token each. Their card has one more, for its stand-in, which
    gives it up to the next such share.
    """
    offered = {uuid: card_tokens(card, names) for uuid, card in cards.items()}
    tokens: Counter[tuple[str, str]] = Counter()  # by resource and card
    taken_slots: Counter[str] = Counter()
    with_old_shares = set()
    for pod, assignment in tenants:
        sized = any(names.sizes & one.resources.limits.keys() for one in pod.all_containers)
        for resource, devices in _by_token(pod, assignment, offered, names).items():
            for uuid, use in card_uses(pod, devices).items():
                tokens[resource, uuid] += use.slots
                taken_slots[uuid] += use.slots
                if resource == names.gpu and sized and not use.exclusive:
                    with_old_shares.add(uuid)
    for uuid, own in offered.items():
        if uuid in with_old_shares and cards[uuid].divisible and not cards[uuid].replicated:
            tokens[names.gpu, uuid] += 1
        for resource, amount in own.items():
            if uuid in out:  # Its shares have stand-ins, which need their tokens.
                amount = min(amount, taken_slots[uuid]) if resource == names.gpu else 0
            tokens[resource, uuid] = max(amount, tokens[resource, uuid])
    counts: dict[str, int] = {}
    for (resource, _), amount in tokens.items():
        counts[resource] = counts.get(resource, 0) + amount
    return counts


def _by_token(
    pod: Pod,
    assignment: ContainerDevices,
    offered: Mapping[str, Mapping[str, int]],
    names: ResourceNames,
) -> dict[str, ContainerDevices]:
    """The pod's devices, by the resource whose token each stands for."""
    sorted_devices: dict[str, ContainerDevices] = {}
    for container in pod.all_containers:
        left = Counter(_tokens_asked(container.resources.limits, names))
        for device in assignment.get(container.name, ()):
            own = offered.get(owner_uuid(device.device), {})
            if resource := next((r for r in chain(own, left) if left[r]), None):
                left[resource] -= 1
                devices = sorted_devices.setdefault(resource, {})
                devices[container.name] = (*devices.get(container.name, ()), device)
    return sorted_devices


def _tokens_asked(limits: Mapping[str, str], names: ResourceNames) -> dict[str, int]:
    return {
        resource: int(text)
        for resource, text in limits.items()
        if names.is_ours(resource) and resource not in names.sizes and text.isdecimal()
    }


class RecentCounts:
    """The highest count of each resource in the last seconds: it rises at once, and falls late."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._current: Mapping[str, int] = {}
        self._earlier: list[tuple[float, Mapping[str, int]]] = []  # each with its end

    @property
    def settled(self) -> bool:
        return not self._earlier

    def update(self, counts: Mapping[str, int], now: float) -> dict[str, int]:
        """A resource that has gone stays, at 0."""
        if any(counts.get(name, 0) < amount for name, amount in self._current.items()):
            self._earlier.append((now + self._seconds, self._current))
        self._current = dict.fromkeys(self._current, 0) | dict(counts)
        self._earlier = [(until, old) for until, old in self._earlier if until > now]
        return {
            name: max([amount, *(old.get(name, 0) for _, old in self._earlier)])
            for name, amount in self._current.items()
        }


def advertised(
    counts: Mapping[str, int],
    in_use: Iterable[Entry],
    before: Mapping[str, frozenset[str]],
) -> dict[str, frozenset[str]]:
    """By resource. Ids in use stay, whoever issued them: kubelet fails a pod that loses one.

    Free ids fill up to the count, those of `before` first, which kubelet may be handing out.
    """
    tokens = dict.fromkeys(counts, frozenset[str]())
    for entry in in_use:
        tokens[entry.resource] = tokens.get(entry.resource, frozenset()) | entry.tokens
    for resource, amount in counts.items():
        held, known = tokens[resource], before.get(resource, frozenset())
        new = filterfalse((held | known).__contains__, (f"{TOKEN_PREFIX}{n}" for n in count()))
        free = chain(sorted(known - held), new)
        tokens[resource] = held.union(islice(free, max(0, amount - len(held))))
    return tokens
