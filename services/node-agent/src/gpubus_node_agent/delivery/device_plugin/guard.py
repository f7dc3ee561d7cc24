"""The last check on an annotation before a container gets its devices. No I/O."""

from collections.abc import Container, Iterable, Mapping

from gpubus.base.errors import UserError
from gpubus.cards import Card
from gpubus.kube.objects import Pod
from gpubus.model.devices import owner_uuid
from gpubus.model.mig_places import overlaps_any, read_places
from gpubus.offers import counted_as
from gpubus.pods.assignment import (
    DEVICES_ANNOTATION,
    CardUse,
    ContainerDevices,
    UnreadableError,
    card_uses,
    read_assignment,
)
from gpubus.pods.requests import Ask, read_request
from gpubus.pods.resource_names import ASCEND_PREFIX, ResourceNames, mig_resource
from gpubus.protocol.allocations import AssignedDevice
from gpubus_node_agent.delivery.cdi.edits import NotYetError, WithheldError
from gpubus_node_agent.delivery.device_plugin.sizes import resized


def review(
    pods: Iterable[Pod],
    grants: Mapping[str, ContainerDevices],
    foreign: Iterable[tuple[Pod, ContainerDevices]],
    cards: Mapping[str, Card],
    names: ResourceNames,
) -> tuple[dict[str, ContainerDevices], dict[str, WithheldError]]:
    """What each pod is granted from now on, and why each refused pod gets nothing, both by pod UID.

    A pod keeps its grant even while it is refused, since its containers may be running.
    """
    ordered = sorted(pods, key=_seniority)
    kept = {pod.metadata.uid: pod for pod in ordered if pod.metadata.uid in grants}
    granted = {uid: grants[uid] for uid in kept}
    uses = {pod.metadata.uid: card_uses(pod, given) for pod, given in foreign}
    for uid, pod in kept.items():
        uses[uid] = card_uses(pod, resized(pod, grants[uid], cards, names))
    refused = {}
    for pod in ordered:
        uid = pod.metadata.uid
        try:
            assignment = _assignment(pod)
            if assignment == grants.get(uid):
                continue
            if uid in grants:
                _check_only_lost_cards_changed(grants[uid], assignment, cards)
            sized = resized(pod, assignment, cards, names)
            _check_limits(pod, sized, cards, names)
            wanted = card_uses(pod, sized)
            for uuid, use in wanted.items():
                others = [of[uuid] for other, of in uses.items() if other != uid and uuid in of]
                _check_room(cards[uuid], use, others, _has_run(pod, assignment))
                if cards[uuid].slices:
                    _check_slices(uuid, (uses | {uid: wanted}).values())
            granted[uid], uses[uid] = assignment, wanted
        except WithheldError as error:
            refused[uid] = error
    return granted, refused


def _seniority(pod: Pod) -> tuple[bool, str, str]:
    """Decides between pods that the agent first sees together, as after a reboot."""
    has_run = _has_run(pod, {container.name for container in pod.all_containers})
    return not has_run, pod.metadata.creation_timestamp or "", pod.metadata.uid


def _has_run(pod: Pod, containers: Container[str]) -> bool:
    """Whether any of these has. A pod is Running only once all its containers have started."""
    return pod.status.phase == "Running" or any(
        status.restart_count or status.state.running or status.state.terminated
        for status in pod.all_statuses
        if status.name in containers
    )


def _assignment(pod: Pod) -> ContainerDevices:
    try:
        record = read_assignment(pod)
    except UnreadableError as error:
        raise WithheldError(str(error)) from error
    if record:
        return {name: devices for name, devices in record.containers.items() if devices}
    if DEVICES_ANNOTATION in pod.metadata.annotations:
        raise NotYetError(f"{DEVICES_ANNOTATION} was written for another pod or node")
    raise NotYetError(f"the allocator has not assigned it devices (no {DEVICES_ANNOTATION})")


def _check_only_lost_cards_changed(
    old: ContainerDevices, new: ContainerDevices, cards: Mapping[str, Card]
) -> None:
    for name, devices in old.items():
        for device in devices:
            if owner_uuid(device.device) in cards and device not in new.get(name, ()):
                raise WithheldError(
                    f"{DEVICES_ANNOTATION} was changed after {name} had been given {device.device}"
                )


def _check_limits(
    pod: Pod, assignment: ContainerDevices, cards: Mapping[str, Card], names: ResourceNames
) -> None:
    try:
        asks = read_request(pod, names).asks
    except UserError as error:
        raise WithheldError(str(error)) from error
    for container in pod.all_containers:
        name = container.name
        left = [(_card_of(device, cards), device) for device in assignment.get(name, ())]
        repeats_a_card = len({card.uuid for card, _ in left}) < len(left)
        # The GPU resource accepts MIG instances too, so it chooses last.
        own = [ask for ask in asks if ask.container == name]
        for ask in sorted(own, key=lambda ask: ask.resource == names.gpu):
            answers = [pair for pair in left if _answers(ask, *pair, names)][: ask.count]
            if len(answers) < ask.count:
                raise WithheldError(
                    f"{DEVICES_ANNOTATION} does not match {name}'s limits for {ask.resource}"
                )
            left = [pair for pair in left if pair not in answers]
        if left or repeats_a_card:
            raise WithheldError(f"{DEVICES_ANNOTATION} gives {name} more than its limits ask for")
        # Huawei's runtime takes the first value, and ours comes last.
        if own and any(variable.name == "ASCEND_VNPU_SPECS" for variable in container.env):
            raise WithheldError(f"{name} sets ASCEND_VNPU_SPECS; ask for memory instead")


def _card_of(device: AssignedDevice, cards: Mapping[str, Card]) -> Card:
    card = cards.get(owner_uuid(device.device))
    if card and card.gpu.uuid == device.gpu and any(d.id == device.device for d in card.devices):
        return card
    raise NotYetError(f"this node has no device {device.device!r} on {device.gpu!r}")


def _answers(ask: Ask, card: Card, device: AssignedDevice, names: ResourceNames) -> bool:
    if device.template != ask.template:
        return False
    if card.replicated and ask.plain and ask.resource == counted_as(card, names):
        return True  # Any size will do, since the number of replicas may have changed.
    if card.mig:  # Its size is fixed.
        return ask.resource in (names.gpu, mig_resource(card.mig.profile))
    if card.gpu.vendor == "ascend":
        same_model = ask.resource == ASCEND_PREFIX + card.gpu.model
        return same_model and device.memory_mib == ask.memory_mib
    if ask.memory_mib:
        same_size = device.memory_mib == ask.memory_mib
    else:  # `resized` has capped it, but 0 would mean no limit at all.
        same_size = device.memory_mib > 0 or not card.memory_mib * ask.memory_percent // 100
    return ask.resource == names.gpu and same_size and device.cores == ask.cores


def _check_slices(place: str, uses: Iterable[Mapping[str, CardUse]]) -> None:
    for other in read_places(uuid for of_pod in uses for uuid in of_pod if uuid != place):
        if overlaps_any(place, [other]):
            raise WithheldError(f"{place} has no room: {other.position} has some of its slices")


def _check_room(card: Card, use: CardUse, others: list[CardUse], pod_has_run: bool) -> None:
    everyone = [use, *others]
    taken = {device for other in others for device in other.devices}
    # A pod that has run stays, though its neighbours leave no room for the driver's reserve.
    room_mib = card.shareable_mib if others and not pod_has_run else card.memory_mib
    if others and any(one.exclusive for one in everyone):
        lack = "it cannot be shared"
    elif taken.intersection(use.devices):
        lack = f"{min(taken.intersection(use.devices))} is taken"
    elif sum(one.slots for one in everyone) > len(card.devices):
        lack = f"all {len(card.devices)} of its slots are taken"
    elif card.mig or (pod_has_run and not others):  # Its slots have fixed sizes.
        return
    elif card.memory_mib and (mib := sum(one.memory_mib for one in everyone)) > room_mib:
        lack = f"{mib} of its {room_mib} MiB would be in use"
    elif (cores := sum(one.cores for one in everyone)) > card.cores:
        lack = f"{cores}% of its cores would be in use"
    else:
        return
    raise WithheldError(f"{card.uuid} has no room beside the pods that came first: {lack}")
