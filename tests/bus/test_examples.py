"""The examples and the AsyncAPI document, against what the services really say."""

import json
import signal
import sys
from contextlib import ExitStack
from pathlib import Path

import jsonschema
import pytest

from gpubus import asyncapi
from gpubus.bus.connection import connect
from gpubus.protocol.subjects import STREAMS
from tests.bus.site import Service, command
from tests.rig import Process, eventually

ROOT = Path(__file__).parents[2]
DOCUMENT = json.loads((ROOT / "docs/asyncapi.json").read_text())


def test_the_document_is_in_step():
    assert json.loads(json.dumps(asyncapi.document())) == DOCUMENT, asyncapi.__doc__


@pytest.mark.slow
async def test_the_examples_run_and_the_document_is_true(secure, gpubus, tmp_path):
    def example(name):
        script = ROOT / f"examples/subscribe_{name}.py"
        log = tmp_path / f"{name}.log"
        return Process([sys.executable, script], log, env=secure.env("subscriber"))

    Service(gpubus, "health", env=secure.env("health"))
    agent = Service(gpubus, "node-agent", env=secure.env("agent"))
    allocator = Service(gpubus, "allocator", env=secure.env("allocator"))
    await eventually(lambda: '"ready"' in agent.process.output)
    async with connect(secure.settings("operator"), "test") as bus:
        await command(bus, "inject", xid=79)
        with ExitStack() as stack:
            live, last, durable = (
                stack.enter_context(example(name)) for name in ("live", "last_state", "durable")
            )
            await eventually(lambda: "out of service: GPU-a::0 GPU-a::1\n" in last.output)
            await eventually(lambda: "PAGE n.1 GPU-a: Xid 79" in durable.output)
            durable.signal(signal.SIGINT)
            durable.wait()

            async def heard_live():
                await command(bus, "inject", "GPU-b", xid=13)
                return "n.1 GPU-b::1 healthy Xid 13" in live.output

            await eventually(heard_live)
            await command(bus, "inject", "GPU-b", xid=48)
            await command(bus, "clear", "GPU-b")
            durable.restart()
            await eventually(lambda: "PAGE n.1 GPU-b: Xid 48" in durable.output)

        await eventually(allocator.ready)
        gpubus.run("submit", ROOT / "examples/pods.yaml", env=secure.env("operator"))
        for channel in DOCUMENT["channels"].values():
            tokens = channel["address"].split(".")
            subject = ".".join("*" if token.startswith("{") else token for token in tokens)
            messages = []
            if name := channel["x-stream"]:
                (stream,) = (stream for stream in STREAMS if stream.name == name)
                await bus.read(stream, subject, messages.append)
            else:
                messages.append(await (await bus.client.subscribe(subject)).next_msg(timeout=60))
            assert messages
            (message,) = channel["messages"].values()
            schema = message["payload"] | {"components": DOCUMENT["components"]}
            validator = jsonschema.Draft7Validator(schema)
            for stored in messages:
                validator.validate(json.loads(stored.data))
            assert not validator.is_valid({"version": 1})
