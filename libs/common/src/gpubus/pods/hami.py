"""HAMi's assignment annotations: written for existing tools, and read from pods that HAMi placed.

A device is `uuid,type,MiB,cores:`, and each container's list ends with `;`.
"""

import re

import msgspec

from gpubus.kube.objects import Container, Pod
from gpubus.pods.assignment import DEVICES_ANNOTATION, Assignment, ContainerDevices, UnreadableError
from gpubus.pods.resource_names import ASCEND_PREFIX, ResourceNames
from gpubus.protocol.allocations import AssignedDevice

NODE_ANNOTATION = "hami.io/vgpu-node"

_NVIDIA = "vgpu"
_ALLOCATED = re.compile(r"hami\.io/(.+)-devices-allocated")
_DEVICE = re.compile(r"([^,\[]+)(?:\[[^\]]*\])?,[^,]*,([0-9]{1,12}),([0-9]{1,12})")
_WRITTEN_BY_A_SCHEDULER = re.compile(
    r"hami\.io/(.+-devices-(allocated|to-allocate)|vgpu-(node|time|mig-allocations)|bind-(time|phase))"
    r"|huawei\.com/Ascend[^/]*"
)


def is_assignment_annotation(key: str) -> bool:
    return key == DEVICES_ANNOTATION or _WRITTEN_BY_A_SCHEDULER.fullmatch(key) is not None


def assignment_annotations(pod: Pod, record: Assignment, names: ResourceNames) -> dict[str, str]:
    """The record, and HAMi's twins of it."""
    if not record.containers:
        return {}
    annotations = {DEVICES_ANNOTATION: record.annotation(), NODE_ANNOTATION: record.node}
    words = {
        gpu: model if ASCEND_PREFIX + model in names.chips else _NVIDIA
        for gpu, model in record.models.items()
    }
    for word in dict.fromkeys(words.values()):
        positions = [
            [one for one in record.containers.get(container.name, ()) if words[one.gpu] == word]
            for container in pod.all_containers
        ]
        kind = "NVIDIA" if word == _NVIDIA else word
        annotations[f"hami.io/{word}-devices-allocated"] = "".join(
            "".join(f"{one.gpu},{kind},{one.memory_mib},{one.cores}:" for one in devices) + ";"
            for devices in positions
        )
        if word != _NVIDIA:
            chips = [_ascend_entry(one) for devices in positions for one in devices]
            annotations[ASCEND_PREFIX + word] = msgspec.json.encode(chips).decode()
    return annotations


def _ascend_entry(device: AssignedDevice) -> dict[str, str | int]:
    template = {"temp": device.template} if device.template else {}
    return {"UUID": device.gpu, **template, "memory": device.memory_mib}


def read_hami_assignment(pod: Pod, names: ResourceNames) -> ContainerDevices | None:
    """What HAMi gave the pod. It names no replica, so each `device` is the card's own UUID."""
    annotations = pod.metadata.annotations
    if DEVICES_ANNOTATION in annotations:  # then HAMi's keys are only our twins
        return None
    assignment: dict[str, tuple[AssignedDevice, ...]] = {}
    for key, text in annotations.items():
        match = _ALLOCATED.fullmatch(key)
        if match is None:
            continue
        resource = names.gpu if match[1] == _NVIDIA else ASCEND_PREFIX + match[1]
        if names.is_ours(resource):
            for container, entry in _entries(pod, resource, key, text):
                devices = tuple(_device(key, part) for part in entry.split(":") if part)
                assignment[container.name] = assignment.get(container.name, ()) + devices
    if annotations.get(NODE_ANNOTATION, pod.spec.node_name) != pod.spec.node_name:
        return None
    return assignment or None


def _entries(pod: Pod, resource: str, key: str, text: str) -> list[tuple[Container, str]]:
    """Matches entries to containers by order: some releases of HAMi leave out the empty positions,
    and older ones all init containers."""
    entries = [entry for entry in text.strip().split(";") if entry]
    for containers in (pod.all_containers, pod.spec.containers):
        asking = [
            container
            for container in containers
            if (container.resources.requests | container.resources.limits).get(resource, "0") != "0"
        ]
        if len(asking) == len(entries):
            return list(zip(asking, entries, strict=True))
    raise UnreadableError(
        f"{key} does not have one entry for each container that asks for {resource}"
    )


def _device(key: str, text: str) -> AssignedDevice:
    match = _DEVICE.fullmatch(text)
    if match is None:
        raise UnreadableError(f"{key} has {text[:80]!r} where uuid,type,MiB,cores belongs")
    return AssignedDevice(
        gpu=match[1], device=match[1], memory_mib=int(match[2]), cores=int(match[3])
    )
