"""Health and the agent under a late leader, bad input and an outage, seen through their ports."""

import asyncio
import json
import signal
from datetime import UTC, datetime

import pytest
from nats.js.errors import BadRequestError

from gpubus.base.settings import BusSettings
from gpubus.bus.connection import connect
from gpubus.bus.fleet_view import FleetView
from gpubus.model.devices import Gpu, LogicalDevice
from gpubus.protocol import subjects
from gpubus.protocol.agent import Event, Hello, Reading
from gpubus.protocol.health import DeviceHealth
from gpubus.protocol.messages import encode
from gpubus_health.gpu_state import GpuState
from tests.bus.site import Service, command
from tests.rig import NatsServer, eventually

pytestmark = pytest.mark.slow


async def started(gpubus, *health_flags):
    health, agent = Service(gpubus, "health", *health_flags), Service(gpubus, "node-agent")
    await eventually(lambda: health.metric("gpubus_card_devices", state="healthy") == 4)
    await eventually(lambda: agent.metric("gpubus_agent_unjudged_events") == 0)
    return health, agent


async def test_a_standby_takes_over_and_the_old_leaders_late_writes_do_not_stand(gpubus, settings):
    old, _ = await started(gpubus)
    new = Service(gpubus, "health")
    await eventually(new.ready)
    assert [one.metric("gpubus_health_leading") for one in (old, new)] == [1, 0]
    assert new.metric("gpubus_card_devices") is None
    device, heard = subjects.HEALTH("n.1", "GPU-a", "GPU-a::0"), []
    async with connect(settings, "late") as bus, bus.listen(device, DeviceHealth, heard.append):
        last = bus.jetstream.get_last_msg
        summary = await last("GPUBUS_FLEET", subjects.SUMMARY("n.1"))
        healthy = await last("GPUBUS_HEALTH", device)
        record = await last("GPUBUS_RECORDS", subjects.RECORDS("GPU-a"))
        assert old.process.stop() == 0
        assert (await command(bus, "inject", xid=79)).judged

        # What a leader sends on waking, if it was paused between its check and its write.
        await bus.client.publish(device, healthy.data)
        await eventually(lambda: [h.state for h in heard] == ["unhealthy", "healthy", "unhealthy"])
        with pytest.raises(BadRequestError, match="wrong last sequence"):
            await bus.replace(summary.subject, summary.data, summary.seq)
        await bus.jetstream.publish(record.subject, record.data)

        async def mended():
            faults = json.loads((await last("GPUBUS_RECORDS", record.subject)).data)["faults"]
            return faults and json.loads((await last("GPUBUS_HEALTH", device)).data)["xid"] == 79

        await eventually(mended)
    assert new.metric("gpubus_health_late_writes_total") >= 2


async def test_bad_input_is_counted_logged_once_and_blocks_nothing(gpubus, tmp_path, program):
    (config := tmp_path / "roomy.conf").write_text("max_payload: 4MB")
    with NatsServer(tmp_path, "--config", config, program=program) as nats:
        gpubus.env["GPUBUS_NATS_URL"] = nats.url
        health, agent = await started(gpubus)
        allocator = Service(gpubus, "allocator")
        await eventually(allocator.ready)
        bad = {
            "malformed": [b"\xff", b"", b"[" * 100_000],
            "newer_version": [b'{"version": 2, "node": 7, "kind": 7, "gpus": 7, "pods": 7}'],
            "oversized": [b" " * 2**20 + b"{}"],
        }
        targets = {
            health: [subjects.EVENTS("n.1"), subjects.HELLO("n.1"), subjects.HEARTBEAT("n.1")],
            agent: [subjects.COMMANDS("n.1"), subjects.RECEIPTS("n.1")],
            allocator: [subjects.SUBMIT(), subjects.INVENTORY("other")],
        }
        async with connect(BusSettings(nats_url=nats.url), "test") as bus:
            for service, inputs in targets.items():
                logged = []
                for _ in range(2):
                    for cause, bodies in bad.items():
                        for subject in inputs:
                            for body in bodies:
                                await refused(bus, service, subject, body, cause)
                    logged.append(service.process.output.count("message refused"))
                assert logged[1] == logged[0] >= len(bad) * len(inputs)
            assert (await command(bus, "inject", xid=79)).judged
    assert "Traceback" not in "".join(service.process.output for service in targets)


async def refused(bus, service, subject, body, cause):
    def count():
        return service.metric("gpubus_refused_messages_total", cause=cause)

    before = count()
    await bus.client.publish(subject, body)
    await eventually(lambda: count() == before + 1, interval_s=0.002)


async def test_a_node_whose_verdicts_cannot_be_sent_holds_up_no_other(gpubus, settings):
    health, _ = await started(gpubus)
    devices = (LogicalDevice("d" * 5000), LogicalDevice(""))
    card = Gpu(uuid="GPU-x", model="x", memory_mib=1, pci="0000:01:00", devices=devices)
    where = {"node": "odd", "journal": "j"}
    event = Event(
        **where, version=1, id="j-1", gpu="GPU-x", seq=1, after=0, boot="b",
        time=datetime.now(UTC), kind="check", source="driver", card=card, reading=Reading(),
    )  # fmt: skip
    async with connect(settings, "test") as bus:
        await bus.client.publish(
            subjects.HELLO("odd"), encode(Hello(**where, session="s", gpus=()))
        )

        async def refused():
            await bus.client.publish(subjects.EVENTS("odd"), encode(event))
            return health.metric("gpubus_refused_messages_total", cause="oversized")

        await eventually(refused)
        assert (await command(bus, "inject", xid=79)).judged
    assert "starting over" not in health.process.output


async def test_probes_and_metrics_through_a_fault_and_an_outage(gpubus, nats, settings):
    nats.kill()
    health, agent = Service(gpubus, "health"), Service(gpubus, "node-agent")
    await eventually(lambda: health.get("/livez").status == 200 and agent.ready())
    assert not health.ready()
    assert [one.metric("gpubus_bus_connected") for one in (health, agent)] == [0, 0]
    assert agent.metric("gpubus_agent_gpus", node="n.1") == 2
    assert agent.metric("gpubus_agent_unjudged_events") == 2
    assert agent.metric("gpubus_agent_oldest_unjudged_seconds") > 0

    nats.start()
    await eventually(lambda: health.ready() and '"ready"' in agent.process.output)
    async with connect(settings, "test") as bus:
        for xid in (13, 13, 79, 900_001, 900_002):
            await command(bus, "inject", xid=xid)
    card = {"node": "n.1", "uuid": "GPU-a"}
    await eventually(lambda: health.metric("gpubus_xids_total", **card) == 5)
    xids = {xid: health.metric("gpubus_xids_total", xid=xid) for xid in ("13", "79", "other")}
    assert xids == {"13": 2, "79": 1, "other": 2}
    assert health.metric("gpubus_card_devices", **card, state="unhealthy") == 2
    assert health.metric("gpubus_card_devices", **card, state="healthy") == 0
    assert health.metric("gpubus_card_problem", **card, reason="xid") == 1
    assert health.metric("gpubus_card_problem", uuid="GPU-b") is None
    assert health.metric("gpubus_event_lag_seconds_count") == 5
    assert health.metric("gpubus_judgement_seconds_count") >= 5
    assert agent.metric("gpubus_agent_oldest_unjudged_seconds") == 0

    nats.kill()
    await eventually(lambda: health.metric("gpubus_bus_connected") == 0)
    assert health.ready()
    assert agent.ready()


async def test_a_node_long_gone_is_forgotten_and_may_return(gpubus, settings):
    health, agent = await started(gpubus, "--silence-seconds", 0.25, "--forget-days", 1e-6)
    async with connect(settings, "test") as bus:

        async def stored():
            streams = ("GPUBUS_FLEET", "GPUBUS_HEALTH", "GPUBUS_HISTORY", "GPUBUS_RECORDS")
            infos = [await bus.jetstream.stream_info(name, "gpubus.>") for name in streams]
            return {subject for info in infos for subject in info.state.subjects or ()}

        async def forgotten():
            return await stored() == {
                subjects.CHECKPOINT("summaries"),
                subjects.STORED_CONFIRMATION,
            }

        view = FleetView()
        following = asyncio.create_task(view.follow(bus))
        await eventually(lambda: view.inventories)
        await command(bus, "inject", xid=13)
        agent.process.signal(signal.SIGSTOP)
        await eventually(lambda: health.metric("gpubus_silent_nodes") == 1)
        agent.process.kill()
        await eventually(forgotten)
        await eventually(lambda: not view.inventories and not view.health)
        agent.process.start()
        await eventually(lambda: health.metric("gpubus_card_devices") == 4)
        assert subjects.INVENTORY("n.1") in await stored()
        await eventually(lambda: view.inventories and any(view.healthy_devices("n.1")))
        following.cancel()


async def test_all_that_is_stored_of_a_card_long_replaced_is_purged(gpubus, settings):
    async with connect(settings, "test") as bus:
        await bus.create_streams()
        record = GpuState(gpu="GPU-old", last_seen=datetime(2020, 1, 1, tzinfo=UTC))
        await bus.store(subjects.RECORDS("GPU-old"), record)
        await bus.jetstream.publish(subjects.HEALTH("n.1", "GPU-old", "GPU-old::0"), b"{}")
        await bus.jetstream.publish(subjects.HISTORY("GPU-old", "grave"), b"{}")

        async def gpus_stored():
            streams = ("GPUBUS_HEALTH", "GPUBUS_HISTORY", "GPUBUS_RECORDS")
            infos = [await bus.jetstream.stream_info(name, "gpubus.>") for name in streams]
            found = (subject for info in infos for subject in info.state.subjects or ())
            return {token for subject in found for token in subject.split(".") if "GPU" in token}

        async def is_purged():
            return "GPU-old" not in await gpus_stored()

        assert not await is_purged()
        await started(gpubus)
        await eventually(is_purged)
        assert "GPU-a" in await gpus_stored()
