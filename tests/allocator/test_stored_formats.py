"""What version 1 stored, which every later release must read. Never edit these samples."""

import pytest

from gpubus.pods.assignment import UnreadableError, card_uses, read_assignment
from gpubus.protocol.allocations import AssignedDevice
from gpubus.protocol.messages import decode
from gpubus_allocator.ledger.bound_pods import read_bound_devices
from gpubus_allocator.standalone.pod_store import StoredPod
from tests.allocator.builders import NAMES, container, pod, typed

STORED_POD = rb"""{"version":1,"pod":{"metadata":{"name":"p","namespace":"default","uid":"u",
"resourceVersion":"2","creationTimestamp":"2027-01-02T10:00:00.000001+00:00","annotations":
{"gpubus.dev/devices":"{\"version\":1,\"uid\":\"u\",\"node\":\"n\",\"containers\":{\"app\":[{\"gpu\":\"GPU-a\",\"device\":\"GPU-a::3\",\"memory_mib\":6144,\"cores\":25,\"slot\":\"pci-0000-10-00\",\"alone\":true}]},\"models\":{\"GPU-a\":\"NVIDIA L4\"}}"}},
"spec":{"containers":[{"name":"app","resources":{"limits":{"nvidia.com/gpu":"1"}}}],
"nodeName":"n","schedulerName":"gpubus"}}}"""  # noqa: E501


def bound(annotations, *apps, **fields):
    return typed(pod("p", *apps, annotations=annotations, spec={"nodeName": "n"}, **fields))


def test_version_1_opens_whole():
    stored = decode(STORED_POD, StoredPod).pod
    record = read_assignment(stored)
    device = AssignedDevice(
        gpu="GPU-a", device="GPU-a::3", memory_mib=6144, cores=25, slot="pci-0000-10-00", alone=True
    )
    assert (record.containers, record.models) == ({"app": (device,)}, {"GPU-a": "NVIDIA L4"})
    assert card_uses(stored, record.containers)["GPU-a"].exclusive


@pytest.mark.parametrize(
    "text",
    [
        "{",
        "[" * 100_000,
        '{"version":2,"uid":"uid-p","node":"n","containers":{}}',
        '{"uid":"uid-p","node":"n","containers":{"nobody":[]}}',
        '{"uid":"uid-p","node":"n","containers":{"app":'
        '[{"gpu":"g","device":"g::0","memory_mib":-5,"cores":0}]}}',
    ],
)
def test_a_bad_or_newer_record_is_never_taken_for_none(text):
    with pytest.raises(UnreadableError):
        read_assignment(bound({"gpubus.dev/devices": text}, gpu=1))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (";a,NVIDIA,1,0:;;b,NVIDIA,2,5:c,NVIDIA,2,5:;", {"init": "a", "app": "bc"}),
        ("a,NVIDIA,1,0:;b,NVIDIA,2,5:c,NVIDIA,2,5:;;", {"init": "a", "app": "bc"}),
        (";b[1-0],NVIDIA,2,0:;", {"app": "b"}),
        (";;;;", None),
        ("a,NVIDIA,1,0:;b,NVIDIA,lots,5:;", None),
    ],
)
def test_the_forms_that_hami_leaves(text, expected):
    found = read_bound_devices(
        bound(
            {"hami.io/vgpu-devices-allocated": text},
            container("plain"),
            container("app", gpu=2),
            init=[container("first"), container("init", gpu=1)],
        ),
        None,
        NAMES,
    )
    given = {name: "".join(one.gpu for one in some) for name, some in found.devices.items()}
    assert (given, bool(found.unreadable)) == (expected or {}, expected is None)
