"""Each login may do its job and no more, on a real server with TLS."""

import asyncio
import itertools
import os
from contextlib import AsyncExitStack, aclosing

import pytest
from msgspec.structs import replace

from gpubus.base.errors import UserError
from gpubus.base.settings import BusSettings
from gpubus.bus.connection import Bus, connect
from gpubus.bus.fleet_view import FleetView
from gpubus.bus.stream_writer import StreamWriter
from gpubus.bus.usage import read_usage
from gpubus.protocol import subjects as s
from gpubus.protocol.health import NodeHealth
from gpubus.protocol.messages import decode
from gpubus.roles import ROLES
from gpubus.subscriber import subscribe
from tests.bus.site import Service, command
from tests.rig import eventually
from tests.rig.nats import SecureNats

PEOPLE = {"operator", "viewer"}
SENDERS = {
    s.INVENTORY("n"): {"agent"},
    s.EVENTS("n"): {"agent"},
    s.HELLO("n"): {"agent"},
    s.HEARTBEAT("n"): {"agent"},
    s.USAGE("n"): {"agent"},
    s.USAGE_CALL(): PEOPLE,
    s.HEALTH("n", "g", "d"): {"health"},
    s.CONFIRMATIONS(): {"health"},
    s.DISK_FULL(): {"health"},
    s.SUMMARY("n"): {"health"},
    s.HISTORY("g", "grave"): {"health"},
    s.RECORDS("g"): {"health"},
    s.RECEIPTS("n"): {"health"},
    s.LOCKS("health"): {"health"},
    s.ALLOCATIONS("ns", "p"): {"allocator"},
    s.PODS("ns", "p"): {"allocator"},
    s.COMMANDS("n"): {"operator"},
    s.FORGET(): {"operator", "allocator"},
    s.REPAIR_ORDERS("n"): {"allocator"},
    s.SUBMIT(): {"operator"},
    s.RELEASE(): {"operator"},
    s.EXPLAIN(): PEOPLE,
    "$JS.API.STREAM.CREATE.GPUBUS_FLEET": {"health", "allocator"},
    "$JS.API.STREAM.CREATE.MINE": set(),
    "$JS.API.STREAM.UPDATE.GPUBUS_HEALTH": {"health"},
    "$JS.API.STREAM.PURGE.GPUBUS_HEALTH": {"health"},
    "$JS.API.STREAM.DELETE.GPUBUS_HEALTH": set(),
    "$JS.API.STREAM.MSG.DELETE.GPUBUS_HEALTH": set(),
    "$JS.API.STREAM.MSG.GET.GPUBUS_RECORDS": set(),
    "$JS.API.CONSUMER.CREATE.GPUBUS_RECORDS": {"health"},
    "$JS.API.CONSUMER.CREATE.GPUBUS_PODS": {"allocator"},
    "$JS.API.CONSUMER.CREATE.GPUBUS_ALLOCATIONS": PEOPLE,
    "$JS.API.CONSUMER.CREATE.GPUBUS_FLEET": ROLES.keys() - {"subscriber"},
    # The second format of reply subjects, with a domain and an account hash.
    "$JS.ACK._.hash.GPUBUS_HEALTH.c.1.1.1.1.0": {"health", "subscriber"} | PEOPLE,
    "$JS.FC._.hash.GPUBUS_PODS.c.x": {"allocator"},
    "_INBOX_agent.x": set(),
}
HEARERS = {
    s.HEALTH(): {"health", "subscriber"} | PEOPLE,
    s.CONFIRMATIONS(): {"subscriber"} | PEOPLE,
    s.INVENTORY(): PEOPLE,
    s.USAGE(): PEOPLE,
    s.EVENTS(): {"health"} | PEOPLE,
    s.ALLOCATIONS(): PEOPLE,
    s.RECORDS(): {"health"},
    s.COMMANDS(): {"agent"},
    s.FORGET(): {"health"},
    s.REPAIR_ORDERS(): {"agent"},
    s.SUBMIT(): {"allocator"},
    "_INBOX.>": set(),
    **{f"_INBOX_{role}.>": {role} for role in ROLES},
}


async def allowed(bus, attempt, subject):
    await attempt
    await bus.round_trip()
    await bus.round_trip()  # nats-py may send the first ping ahead of what it has buffered.
    return f'to "{subject.lower()}"' not in str(bus.client.last_error).lower()


async def test_who_may_send_and_hear_what(secure):
    senders, hearers = {subject: set() for subject in SENDERS}, {x: set() for x in HEARERS}
    for role in ROLES:
        async with connect(secure.settings(role), "test") as bus:
            for subject, roles in senders.items():
                if await allowed(bus, bus.client.publish(subject, b"?"), subject):
                    roles.add(role)
            for subject, roles in hearers.items():
                if await allowed(bus, bus.client.subscribe(subject), subject):
                    roles.add(role)
    assert senders == SENDERS
    assert hearers == HEARERS


async def test_a_viewers_call_for_use_crosses_accounts(secure):
    async with (
        connect(secure.settings("agent"), "agent") as agent,
        connect(secure.settings("viewer"), "viewer") as viewer,
    ):

        async def answer(_):
            await agent.client.publish(s.USAGE("n"), b'{"node": "n"}')

        await agent.client.subscribe(s.USAGE_CALL(), cb=answer)
        await eventually(lambda: read_usage(viewer, ["n"]))


async def test_a_subscriber_cannot_make_jetstream_write_for_it(secure):
    summary = NodeHealth(node="n", groups=())
    async with (
        connect(secure.settings("health"), "health") as health,
        connect(secure.settings("subscriber"), "subscriber") as guest,
    ):
        await health.create_streams()
        await health.jetstream.publish(s.HEALTH("n", "g", "d"), b"{}")
        await health.store(s.SUMMARY("n"), summary)
        for target in (s.SUMMARY("n"), s.RECORDS("g"), s.CHECKPOINT("summaries")):
            await guest.client.publish("$JS.API.STREAM.INFO.GPUBUS_HEALTH", reply=target)
            await guest.jetstream.add_consumer("GPUBUS_HEALTH", deliver_subject=target)
        delivered = []  # Once a proper consumer has had its turn, the others have had theirs.
        await guest.read(s.HEALTH_STREAM, s.HEALTH(), delivered.append)
        assert len(delivered) == 1
        stored = []
        await health.read(s.FLEET_STREAM, "gpubus.*.*", stored.append)
        assert [decode(message.data, NodeHealth) for message in stored] == [summary]
        assert (await health.jetstream.stream_info("GPUBUS_RECORDS")).state.messages == 0


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        ({"nats_user": "viewer"}, "check --nats-user"),
        ({"nats_user": None, "nats_password_file": None}, "check --nats-user"),
        ({"nats_ca": None}, "check --nats-ca"),
    ],
)
@pytest.mark.slow
async def test_a_bad_login_says_what_to_check(secure, change, advice, monkeypatch):
    monkeypatch.setattr("gpubus.bus.connection.COMMAND_CONNECT_SECONDS", 1)
    with pytest.raises(UserError, match=advice):
        async with connect(replace(secure.settings("operator"), **change), "test"):
            pass


@pytest.mark.parametrize("trusted", [True, False])
@pytest.mark.parametrize("step", [1, 2, 3], ids=["socket", "greeting", "handshake"])
async def test_connecting_ends_when_cancelled_just_as_a_step_ends(
    secure, trusted, step, monkeypatch
):
    wait_for, steps = asyncio.wait_for, itertools.count(1)

    def racing(awaitable, timeout):
        future = asyncio.ensure_future(awaitable)
        if next(steps) == step:
            future.add_done_callback(lambda _: service.cancel())
        return wait_for(future, timeout)

    async def serve():
        settings = secure.settings("operator")
        async with connect(
            settings if trusted else replace(settings, nats_ca=None), "t", wait=True
        ):
            await asyncio.Event().wait()

    monkeypatch.setattr(asyncio, "wait_for", racing)
    service = asyncio.create_task(serve())
    ended, _ = await asyncio.wait([service], timeout=10)
    service.cancel()
    assert ended and service.cancelled()


async def test_with_an_authority_nothing_is_sent_in_the_clear(secure, nats, monkeypatch):
    monkeypatch.setattr("gpubus.bus.connection.COMMAND_CONNECT_SECONDS", 0.5)
    with pytest.raises(UserError, match="secure connection"):
        async with connect(replace(secure.settings("operator"), nats_url=nats.url), "test"):
            pass


@pytest.mark.slow
async def test_everything_works_under_its_own_login_and_through_a_renewal(secure, gpubus):
    services = [
        Service(gpubus, name, env=secure.env(role))
        for name, role in (
            ("health", "health"),
            ("node-agent", "agent"),
            ("allocator", "allocator"),
        )
    ]
    await eventually(lambda: services[0].metric("gpubus_card_devices", state="healthy") == 4)
    await eventually(services[2].ready)
    pod = """{apiVersion: v1, kind: Pod, metadata: {name: p}, spec: {containers: [
        {name: c, image: i, resources: {limits: {nvidia.com/gpu: 1}}}]}}"""
    assert "placed" in gpubus.run("submit", "-", stdin=pod, env=secure.env("operator")).stdout
    devices = gpubus.json("status", env=secure.env("viewer"))["devices"]
    assert [pod for device in devices for pod in device["pods"]] == ["default/p"]
    for role in ("operator", "allocator"):
        refused = gpubus.run("forget", "--node", "n.1", env=secure.env(role), check=False)
        assert "may be running" in refused.stderr

    async with AsyncExitStack() as stack:
        operator = await stack.enter_async_context(connect(secure.settings("operator"), "test"))
        feeds = [
            await stack.enter_async_context(
                aclosing(subscribe(secure.settings("subscriber"), **how))
            )
            for how in ({"last_state": True}, {"durable": "pager"})
        ]
        for feed in feeds:
            assert {(await anext(feed)).state for _ in range(4)} == {"healthy"}
        passwords = list(secure.passwords.values())
        secure.renew_secrets()
        reconnected = operator.next_reconnect()
        secure.reload()
        await eventually(reconnected.is_set)
        await eventually(lambda: all(one.metric("gpubus_bus_reconnects_total") for one in services))
        await eventually(lambda: services[1].metric("gpubus_bus_connected"))
        await command(operator, "inject", xid=79)
        for feed in feeds:
            async with asyncio.timeout(60):
                while (await anext(feed)).xid != 79:
                    pass

    card = "--node", "n.1", "--gpu", devices[0]["gpu"]
    assert "Repaired" in gpubus.run("repair", *card, env=secure.env("operator")).stdout

    logs = secure.servers[0].output + "".join(one.process.output for one in services)
    assert "permissions violation" not in logs.lower()
    assert "publish violation" not in logs.lower()
    assert not [word for word in (*passwords, *secure.passwords.values()) if word in logs]


@pytest.mark.slow
async def test_guests_read_replicated_streams_through_any_server(tmp_path, program, gpubus):
    with SecureNats(tmp_path, count=3, program=program) as cluster:
        health = Service(gpubus, "health", env=cluster.env("health"))
        Service(gpubus, "node-agent", env=cluster.env("agent"))
        await eventually(lambda: health.metric("gpubus_card_devices", state="healthy") == 4)
        for number, server in enumerate(cluster.servers):
            through = {r: replace(cluster.settings(r), nats_url=server.url) for r in ROLES}
            async with aclosing(subscribe(through["subscriber"], durable=f"d{number}")) as feed:
                async with asyncio.timeout(60):
                    assert len({(await anext(feed)).device for _ in range(4)}) == 4
            async with connect(through["viewer"], "test") as bus:
                await (view := FleetView()).read(bus)
                assert view.health.keys() == {"n.1"}
                assert (await bus.jetstream.stream_info("GPUBUS_FLEET")).config.num_replicas == 3


@pytest.mark.slow
@pytest.mark.parametrize("role", ["operator", "subscriber"])
async def test_replies_in_the_second_format_get_through(tmp_path, role):
    if not (program := os.environ.get("NATS_SERVER")):
        pytest.skip("set NATS_SERVER to a nats-server with the feature flag js_ack_fc_v2")
    server = SecureNats(tmp_path, program=program)
    with (server.folder / "nats.conf").open("a") as config:
        config.write("feature_flags { js_ack_fc_v2: true }\n")
    large = [(s.HEALTH("n", "g", str(n)), b"%10000d" % n) for n in range(2000)]
    with server:
        async with (
            connect(server.settings("health"), "health") as health,
            connect(server.settings(role), "reader") as reader,
        ):
            await health.create_streams()
            await StreamWriter(health, s.HEALTH_STREAM).write(large)
            read = []  # more than the server sends without an answer to its flow control
            async with asyncio.timeout(60):
                await reader.read(s.HEALTH_STREAM, s.HEALTH(), read.append)
            assert [(message.subject, message.data) for message in read] == large
            consumer = await reader.jetstream.pull_subscribe(s.HEALTH(), "d", s.HEALTH_STREAM.name)
            (message,) = await consumer.fetch(1)
            assert message.reply.split(".")[4] == s.HEALTH_STREAM.name
            await message.ack_sync()


@pytest.mark.parametrize(
    ("setting", "content", "problem"),
    [
        ("nats_password_file", None, "--nats-password-file .*: No such file"),
        ("nats_password_file", b" \r\n", "--nats-password-file .* is empty"),
        ("nats_password_file", b"\xff\xfes\x00", "--nats-password-file .* is not UTF-8"),
        ("nats_ca", b"no certificate", "--nats-ca "),
    ],
)
def test_a_bad_file_is_named_with_its_setting(tmp_path, setting, content, problem):
    if content:
        (tmp_path / "file").write_bytes(content)
    user = "operator" if setting == "nats_password_file" else None
    with pytest.raises(UserError, match=problem):
        Bus(BusSettings(nats_user=user, **{setting: tmp_path / "file"}))
