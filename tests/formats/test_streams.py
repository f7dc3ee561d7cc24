"""Version 1's JetStream streams, opened by today's code."""

import json

import pytest

from gpubus.base.settings import BusSettings
from gpubus.bus.connection import connect
from gpubus.bus.lock import LockMessage
from gpubus.protocol import subjects
from gpubus.protocol.agent import Event
from gpubus.protocol.allocations import Allocation
from gpubus.protocol.health import DeviceHealth, Judgement, NodeHealth
from gpubus.protocol.inventory import Inventory
from gpubus.protocol.messages import decode, encode
from gpubus_allocator.standalone.pod_store import StoredPod
from gpubus_health.gpu_state import GpuState
from gpubus_health.store import Checkpoint
from tests.formats.samples import read_stream, restore_streams, stream_names
from tests.rig import eventually

KINDS = {
    subjects.INVENTORY: Inventory,
    subjects.SUMMARY: NodeHealth,
    subjects.PODS: StoredPod,
    subjects.ALLOCATIONS: Allocation,
    subjects.EVENTS: Event,
    subjects.HEALTH: DeviceHealth,
    subjects.HISTORY: Judgement,
    subjects.RECORDS: GpuState,
    subjects.CHECKPOINT: Checkpoint,
    subjects.LOCKS: LockMessage,
}


def within(old, new):
    """`new` without the fields that `old` lacks, at every depth."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {name: within(old[name], value) for name, value in new.items() if name in old}
    if isinstance(old, list) and isinstance(new, list):
        return [within(*pair) for pair in zip(old, new, strict=True)]
    return new


@pytest.mark.parametrize("name", stream_names())
def test_every_message_is_read_without_losing_a_value(name):
    (stream,) = (stream for stream in subjects.STREAMS if stream.name == name)
    settings, messages = read_stream(name)
    assert set(settings["subjects"]) <= {subject() for subject in stream.subjects}
    assert messages
    for subject, body in messages:
        (kind,) = (KINDS[one] for one in stream.subjects if subject.startswith(one.prefix))
        stored = json.loads(body)
        assert within(stored, json.loads(encode(decode(body, kind)))) == stored


@pytest.mark.slow
async def test_the_services_go_on_from_version_1s_streams(nats, gpubus):
    async with connect(BusSettings(nats_url=nats.url), "test") as bus:
        await restore_streams(bus.jetstream)
    gpubus.start("health", "--silence-seconds", 3)
    gpubus.start("allocator")

    def shown():
        devices = gpubus.json("status")["devices"]
        assert {d["device"]: (d["state"], d["reason"], d["xid"], d["pods"]) for d in devices} == {
            "GPU-a::0": ("unhealthy", "xid", 119, []),
            "GPU-a::1": ("unhealthy", "xid", 119, []),
            "GPU-b::0": ("unhealthy", "held", None, []),
            "GPU-b::1": ("unhealthy", "held", None, []),
            "GPU-c::0": ("unknown", "agent_silent", None, ["default/placed"]),
            "GPU-c::1": ("unknown", "agent_silent", None, []),
            "MIG-1": ("unhealthy", "xid", 48, []),
            "MIG-2": ("unknown", "agent_silent", None, []),
        }
        return True

    await eventually(shown, interval_s=1)
    history = gpubus.json("history", "--node", "n.1")["events"]
    assert [(event["gpu"], event["xid"]) for event in history] == [
        ("GPU-a", 119),
        ("GPU-b", None),
        ("GPU-m", 48),
        ("GPU-c", 13),
    ]
