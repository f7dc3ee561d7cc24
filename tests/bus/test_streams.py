"""What the services rely on in the bus."""

import asyncio
from datetime import UTC, datetime

import pytest
from nats.aio.client import Client
from nats.errors import Error as NatsError

from gpubus.base.errors import UserError
from gpubus.base.settings import BusSettings
from gpubus.bus.client import NatsClient
from gpubus.bus.connection import connect
from gpubus.bus.fleet_view import FleetView
from gpubus.bus.stream_writer import StreamWriter
from gpubus.protocol import subjects
from gpubus.protocol.health import DeviceGroup, NodeHealth, StoredConfirmation
from gpubus.protocol.inventory import Inventory
from tests.rig import eventually


async def test_a_task_that_is_cancelled_as_its_reply_arrives_still_stops(settings):
    async def write_for_ever():
        while True:
            await writer.write([(subjects.RECORDS("GPU-a"), b"{}")])

    async with connect(settings, "test") as bus:
        await bus.create_streams()
        writer = StreamWriter(bus, subjects.RECORD_STREAM)
        for turns in range(200):
            task = asyncio.create_task(write_for_ever())
            for _ in range(turns):
                await asyncio.sleep(0)
            task.cancel()
            _, still_running = await asyncio.wait([task], timeout=10)
            assert not still_running


async def test_a_message_that_its_stream_did_not_take_is_noticed(settings):
    stored, stray = (subjects.RECORDS("GPU-a"), b"{}"), ("no.stream.has.this", b"{}")
    async with connect(settings, "test") as bus:
        await bus.create_streams()
        writer = StreamWriter(bus, subjects.RECORD_STREAM)
        assert await writer.write([stored] * 2500) == 2500
        with pytest.raises(NatsError, match="dropped messages"):
            await writer.write([stray, stored])


@pytest.mark.parametrize(("node", "seen"), [("a.1", {"a.1"}), (None, {"a.1", "b"})])
async def test_a_view_of_one_node_or_all(settings, node, seen):
    async with connect(settings, "test") as bus:
        await bus.create_streams()
        for name in ("a.1", "b"):
            await bus.store(subjects.INVENTORY(name), Inventory(node=name, gpus=()))
            await bus.store(subjects.SUMMARY(name), NodeHealth(node=name, groups=()))
        read, followed = FleetView(node=node), FleetView(node=node)
        await read.read(bus)
        following = asyncio.create_task(followed.follow(bus))
        await followed.caught_up.wait()
        following.cancel()
        await asyncio.wait([following])
    for view in (read, followed):
        assert view.inventories.keys() == view.health.keys() == seen


@pytest.mark.slow
async def test_a_replay_larger_than_the_servers_window(settings):
    async with connect(settings, "test") as bus:
        await bus.create_streams()
        records = [(subjects.RECORDS(str(n)), b"%10000d" % n) for n in range(2000)]
        await StreamWriter(bus, subjects.RECORD_STREAM).write(records)
        read = []
        await bus.read(subjects.RECORD_STREAM, subjects.RECORDS(), read.append)
    assert [(message.subject, message.data) for message in read] == records


@pytest.mark.slow
async def test_a_view_outlives_its_stream_without_a_reconnect(settings):
    async with connect(settings, "test") as bus:
        view = FleetView()
        following = asyncio.create_task(view.follow(bus))
        await view.caught_up.wait()
        await bus.jetstream.delete_stream(subjects.FLEET_STREAM.name)
        await bus.create_streams()
        await bus.store(subjects.INVENTORY("a"), Inventory(node="a", gpus=()))
        await eventually(lambda: "a" in view.inventories)
        following.cancel()
        await asyncio.wait([following])


@pytest.mark.slow
async def test_a_confirmation_does_not_cover_a_summary_that_the_server_lost(nats, settings):
    group = DeviceGroup(
        gpu="g", devices=("d",), state="healthy", action="none", reason="ok", message="",
        time=datetime.now(UTC),
    )  # fmt: skip

    async def store(*nodes):
        await bus.create_streams()
        for name in nodes:
            await bus.store(subjects.SUMMARY(name), NodeHealth(node=name, groups=(group,)))
        await bus.store(subjects.STORED_CONFIRMATION, StoredConfirmation(valid_seconds=600, term=1))

    async with connect(settings, "test") as bus:
        await store("kept", "lost")
        view = FleetView()
        following = asyncio.create_task(view.follow(bus))
        await eventually(lambda: any(view.healthy_devices("lost")))
        reconnected = bus.next_reconnect()
        nats.restart(wipe=True)
        await eventually(reconnected.is_set)
        await store("kept")
        await eventually(lambda: not any(view.healthy_devices("lost")))
        assert any(view.healthy_devices("kept"))
        following.cancel()
        await asyncio.wait([following])


def test_every_stream_is_bounded():
    assert all(s.messages_per_subject > 0 or s.max_bytes > 0 for s in subjects.STREAMS)


@pytest.mark.parametrize(
    "name", [n for n in vars(NatsClient) if n.startswith("_") and n[1] != "_" and n in vars(Client)]
)
def test_a_nats_py_without_a_method_that_we_override_is_refused(name, monkeypatch):
    monkeypatch.delattr(Client, name)
    with pytest.raises(UserError, match=f"nats-py lacks {name}"):
        NatsClient(BusSettings())
