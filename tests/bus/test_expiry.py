"""No reader says healthy for longer than the path from the agent is known to work."""

import asyncio
import json
import signal
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import pytest

from gpubus.base.settings import BusSettings
from gpubus.bus.connection import connect
from gpubus.bus.fleet_view import FleetView
from gpubus.protocol.health import BUS_AWAY, HEALTH_AWAY
from gpubus.subscriber import subscribe
from tests.bus.site import Service, command
from tests.bus.test_subscriber import publish
from tests.rig import NatsServer, eventually
from tests.rig.nats import nats_program

pytestmark = pytest.mark.slow

SILENCE = "--silence-seconds", 3
MODES = {"live": {}, "last_state": {"last_state": True}, "durable": {"durable": "pager"}}


class Readers:
    """A followed `FleetView`, and a subscriber of each kind."""

    def __init__(self):
        self.told = {mode: [] for mode in MODES}
        self.trust = []
        self.view = FleetView(on_trust_change=lambda: self.trust.append(self.view.problem))

    async def subscribe(self, url, mode):
        async for health in subscribe(url, **MODES[mode]):
            self.told[mode].append(health)

    async def until(self, a, b):
        """Waits until all say so of GPU-a and GPU-b."""
        wanted = {f"GPU-{x}::{n}": state for x, state in (("a", a), ("b", b)) for n in (0, 1)}

        def met():
            groups = health.groups if (health := self.view.current_health("n.1")) else ()
            assert {device: g.state for g in groups for device in g.devices} == wanted
            for mode, messages in self.told.items():
                assert {health.device: health.state for health in messages} == wanted, mode
            return True

        await eventually(met)


@asynccontextmanager
async def reading(url):
    readers = Readers()
    async with connect(BusSettings(nats_url=url), "test") as readers.bus:
        jobs = [readers.view.follow(readers.bus), *(readers.subscribe(url, m) for m in MODES)]
        tasks = [asyncio.create_task(job) for job in jobs]
        try:
            await eventually(readers.view.caught_up.is_set)
            yield readers
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)


def status(gpubus, *flags):
    devices = gpubus.json("status", *flags)["devices"]
    return {(device["gpu"], device["state"], device["reason"]) for device in devices}


@pytest.fixture
def nats(tmp_path):
    """One version of the server is enough for these."""
    with NatsServer(tmp_path) as server:
        yield server


async def test_without_health_or_nats_all_is_unknown_until_they_return(gpubus, nats):
    async with reading(nats.url) as readers:
        health, agent = Service(gpubus, "health", *SILENCE), Service(gpubus, "node-agent")
        await readers.until("healthy", "healthy")
        health.process.kill()
        injecting = asyncio.create_task(command(readers.bus, "inject", xid=79))
        await readers.until("unknown", "unknown")
        assert (readers.trust[-1], readers.view.following) == (HEALTH_AWAY, True)
        unconfirmed = {(gpu, "unknown", "unconfirmed") for gpu in ("GPU-a", "GPU-b")}
        for flags in ((), ("--node", "n.1")):
            assert await asyncio.to_thread(status, gpubus, *flags) == unconfirmed
        newcomer = subscribe(nats.url, last_state=True)
        assert (await anext(newcomer)).state == "unknown"
        await newcomer.aclose()
        await injecting

        before = {mode: len(told) for mode, told in readers.told.items()}
        health.process.start()
        await readers.until("unhealthy", "healthy")
        for mode, told in readers.told.items():
            assert "healthy" not in {h.state for h in told[before[mode] :] if h.gpu == "GPU-a"}

        nats.kill()
        await readers.until("unhealthy", "unknown")
        assert (readers.view.problem, readers.view.following) == (BUS_AWAY, False)
        nats.start()
        await readers.until("unhealthy", "healthy")

        # An agent that died while health was away is not healthy again when health returns.
        health.process.kill()
        agent.process.kill()
        await readers.until("unhealthy", "unknown")
        before = {mode: len(told) for mode, told in readers.told.items()}
        health.process.start()
        await eventually(lambda: not readers.view.problem, interval_s=0.01)
        assert not any(readers.view.healthy_devices("n.1"))
        await eventually(lambda: all(t[-1].reason == "agent_silent" for t in readers.told.values()))
        for mode, told in readers.told.items():
            assert "healthy" not in {health.state for health in told[before[mode] :]}


async def test_a_failover_turns_nothing_unknown(gpubus, nats):
    async with reading(nats.url) as readers:
        leader, _ = Service(gpubus, "health"), Service(gpubus, "node-agent")
        await readers.until("healthy", "healthy")
        await eventually(Service(gpubus, "health").ready)
        leader.process.signal(signal.SIGKILL)
        await eventually(lambda: command_is_judged(readers.bus))
        await readers.until("unhealthy", "healthy")
        assert not any(readers.trust)
        for told in readers.told.values():
            assert "unconfirmed" not in {health.reason for health in told}
            assert told[0].term < told[-1].term


async def command_is_judged(bus):
    return (await command(bus, "inject", xid=79)).judged


async def test_a_full_disk_turns_all_unknown_and_the_doctor_names_it(
    gpubus, tmp_path, make_namespaces
):
    if not (program := nats_program("2.10")):  # 2.9 hangs on a full disk until it is restarted.
        pytest.skip("nats-server 2.10 comes from Debian")
    (config := tmp_path / "small.conf").write_text("jetstream { max_file_store: 1GB }")
    server = NatsServer(tmp_path, "--config", config, program=program, name="small", disk_mib=4)
    gpubus.env["GPUBUS_NATS_URL"] = server.url
    with server:
        async with reading(server.url) as readers:
            health, _ = Service(gpubus, "health", *SILENCE), Service(gpubus, "node-agent")
            await readers.until("healthy", "healthy")
            filler = Path(f"/proc/{server.pid}/root{server.storage}/filler")
            with suppress(OSError):
                filler.write_bytes(bytes(4 * 2**20))
            # Each stream's last page may have room for a few more messages.
            await eventually(lambda: health.metric("gpubus_jetstream_disk_full"))
            await command(readers.bus, "inject", xid=79)
            await eventually(lambda: readers.view.problem)
            assert "healthy" not in {s for _, s, _ in await asyncio.to_thread(status, gpubus)}
            await eventually(
                lambda: all(
                    [h.state for h in told if h.gpu == "GPU-b"][-1] == "unknown"
                    for told in readers.told.values()
                )
            )
            doctor = await asyncio.to_thread(gpubus.run, "doctor", "-o", "json", check=False)
            found = {one["check"]: one for one in json.loads(doctor.stdout)["findings"]}
            assert "disk is full" in found["bus"]["message"]
            assert found["health"]["status"] == "skipped"

            filler.unlink()
            await readers.until("unhealthy", "healthy")


async def test_a_health_service_that_never_confirms_is_believed_while_nats_answers(
    nats, monkeypatch
):
    monkeypatch.setattr("gpubus.bus.confirmations.DEFAULT_SILENCE_SECONDS", 3)
    await publish(nats, ("a", None))
    messages = subscribe(nats.url, last_state=True)
    assert (await anext(messages)).state == "healthy"
    nats.kill()
    assert (await anext(messages)).reason == "unconfirmed"
    nats.start()
    async with asyncio.timeout(30):
        while (await anext(messages)).state != "healthy":
            pass
    await messages.aclose()
