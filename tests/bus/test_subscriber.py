"""`gpubus.subscribe`, against a real NATS server."""

import asyncio
import subprocess
import sys
from contextlib import aclosing
from datetime import UTC, datetime

import pytest

from gpubus.base.errors import UserError
from gpubus.base.settings import BusSettings
from gpubus.bus.connection import connect
from gpubus.protocol import subjects
from gpubus.protocol.health import DeviceHealth
from gpubus.protocol.messages import encode
from gpubus.subscriber import subscribe
from tests.rig import eventually, free_port


async def publish(nats, *messages):
    """Each message is (device, xid), on GPU-a of a node with a dot in its name."""
    async with connect(BusSettings(nats_url=nats.url), "test") as bus:
        await bus.create_streams()
        for device, xid in messages:
            where = {"node": "n.1", "gpu": "GPU-a", "device": device}
            words = {"action": "ignore", "reason": "xid", "message": ""}
            health = DeviceHealth(
                **where, **words, state="healthy", xid=xid, time=datetime.now(UTC)
            )
            await bus.store(subjects.HEALTH(*where.values()), health)


async def take(messages, count):
    async with asyncio.timeout(30):
        return [((health := await anext(messages)).device, health.xid) for _ in range(count)]


async def test_live_messages_only_by_default(nats):
    await publish(nats, ("a", 1))
    async with aclosing(subscribe(nats.url, node="n.1")) as messages:
        first = asyncio.create_task(take(messages, 1))

        async def heard():
            await publish(nats, ("a", 2))
            return first.done()

        await eventually(heard)
        assert first.result() == [("a", 2)]


async def test_a_late_subscriber_gets_each_last_state_then_live_ones(nats):
    await publish(nats, ("a", 1), ("b", 2), ("a", 3))
    async with aclosing(subscribe(nats.url, last_state=True)) as messages:
        assert await take(messages, 2) == [("b", 2), ("a", 3)]
        await publish(nats, ("b", 4))
        assert await take(messages, 1) == [("b", 4)]
        nats.restart(wipe=True)
        await publish(nats, ("a", 5))
        assert await take(messages, 1) == [("a", 5)]


async def test_a_durable_subscriber_gets_what_it_missed_in_order(nats):
    await publish(nats, ("a", 1), ("b", 2))
    async with aclosing(subscribe(nats.url, durable="pager")) as messages:
        assert await take(messages, 2) == [("a", 1), ("b", 2)]
    await publish(nats, ("b", 3), ("b", 4))
    async with aclosing(subscribe(nats.url, durable="pager")) as messages:
        # It stopped without asking for the one after 2, so 2 was not seen through.
        assert await take(messages, 3) == [("b", 2), ("b", 3), ("b", 4)]
    with pytest.raises(UserError, match="choose another name"):
        await take(subscribe(nats.url, durable="pager", gpu="GPU-b"), 1)


@pytest.mark.slow
async def test_no_server_is_an_error_that_names_it():
    port = free_port()
    with pytest.raises(UserError, match=f"cannot reach NATS at 127.0.0.1:{port}"):
        await take(subscribe(f"nats://127.0.0.1:{port}"), 1)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"last_state": True}, {"durable": "pager"}])
async def test_no_last_state_is_skipped_however_slowly_they_are_taken(nats, options):
    await publish(nats, *((f"d{n % 20}", n) for n in range(40)))
    async with aclosing(subscribe(nats.url, gpu="GPU-a", **options)) as messages:
        for n in range(20):
            assert await take(messages, 1) == [(f"d{n}", 20 + n)]
            await publish(nats, ("other", n))


@pytest.mark.slow
async def test_a_durable_subscriber_that_crashed_resumes_in_order(nats, monkeypatch):
    monkeypatch.setattr("gpubus.subscriber._REDELIVER_SECONDS", 1)
    await publish(nats, ("a", 1))
    async with aclosing(subscribe(nats.url, durable="pager")) as messages:
        await take(messages, 1)
    await publish(nats, ("a", 2), ("a", 3))
    async with connect(BusSettings(nats_url=nats.url), "crashes") as bus:
        consumer = await bus.jetstream.pull_subscribe_bind("pager", subjects.HEALTH_STREAM.name)
        await consumer.fetch(1)
    async with aclosing(subscribe(nats.url, durable="pager")) as messages:
        assert await take(messages, 3) == [("a", 1), ("a", 2), ("a", 3)]


CALLER = """
import asyncio, logging, structlog, gpubus

async def main():
    async for health in gpubus.subscribe():
        print(health.state, logging.getLogger("asyncio").filters, logging.root.handlers)
        print(structlog.is_configured())
        return

asyncio.run(main())
"""


async def test_it_leaves_its_callers_output_and_loggers_alone(nats):
    caller = await asyncio.create_subprocess_exec(
        *(sys.executable, "-c", CALLER),
        env={"GPUBUS_NATS_URL": nats.url},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    health = DeviceHealth(
        node="n", gpu="g", device="d", state="healthy", action="none", reason="ok", message="",
        time=datetime.now(UTC),
    )  # fmt: skip
    async with connect(BusSettings(nats_url=nats.url), "test") as bus:
        while caller.returncode is None:
            for data in (b"{a message that is refused, and logged", encode(health)):
                await bus.client.publish("gpubus.health.n.g.d", data)
            await asyncio.sleep(0.05)
    assert await caller.stdout.read() == b"healthy [] []\nFalse\n"
