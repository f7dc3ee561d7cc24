"""The three services without a cluster, and a terminal to run commands in."""

import asyncio
import contextlib
import fcntl
import json
import os
import pty
import struct
import subprocess
import termios
from pathlib import Path

from msgspec.structs import replace

from gpubus.base.settings import BusSettings
from gpubus.bus.connection import connect
from gpubus.protocol import subjects
from gpubus_cli.commands.plan import all_healthy
from tests.allocator.builders import write_fleet
from tests.rig import wait_until
from tests.rig.command import GPUBUS

ROOT = Path(__file__).parents[2]
READY = '"event": "ready"'


class Services:
    """`env_of(role)` gives each service its login."""

    def __init__(self, gpubus, *nodes, env_of=lambda _: {}):
        self.gpubus = gpubus
        fleet = write_fleet(gpubus.folder / "fleet.json", nodes)
        self.health = gpubus.start("health", env=env_of("health"))
        self.allocator = gpubus.start("allocator", env=env_of("allocator"))
        self.agent = gpubus.start("node-agent", "--fleet", fleet, env=env_of("agent"))
        for service in (self.health, self.allocator, self.agent):
            service.wait_for_output(READY)

        def all_healthy():
            devices = gpubus.json("status")["devices"]
            assert len({device["node"] for device in devices}) == len(nodes)
            return {device["state"] for device in devices} == {"healthy"}

        wait_until(all_healthy)

    def submit(self, *pods):
        return self.gpubus.json("submit", "-", stdin=json.dumps(pods))["pods"]

    def holders(self):
        """By pod, its logical devices."""
        held = {}
        for device in self.gpubus.json("status")["devices"]:
            for pod in device["pods"]:
                held.setdefault(pod, []).append(device["device"])
        return held

    def inject(self, node, gpu, xid, *flags):
        self.gpubus.run("inject", "--node", node, "--gpu", gpu, "--xid", xid, *flags)


def publish_fleet(url, inventories, broken=()):
    """Stores what agents and health would, which is quicker than running them for a large fleet.

    The first card of each node named in `broken` has fallen off the bus.
    """

    async def publish():
        async with connect(BusSettings(nats_url=url), "test") as bus:
            await bus.create_streams()
            for inventory in inventories:
                health = all_healthy(inventory)
                if inventory.node in broken:
                    first, *rest = health.groups
                    fault = replace(first, state="unhealthy", xid=79, message="Xid 79: it fell.")
                    health = replace(health, groups=(fault, *rest))
                await bus.store(subjects.INVENTORY(inventory.node), inventory)
                await bus.store(subjects.SUMMARY(inventory.node), health)

    asyncio.run(publish())


def in_terminal(gpubus, *args, env=None):
    """What a command writes to a terminal of 80 columns."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    variables = {"PATH": os.environ["PATH"], "TERM": "xterm"} | gpubus.env | (env or {})
    with subprocess.Popen(
        [GPUBUS, *map(str, args)],
        stdin=subprocess.DEVNULL,
        stdout=theirs,
        stderr=theirs,
        env={name: str(value) for name, value in variables.items()},
    ):
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):  # how Linux says that the other end has closed
            while chunk := os.read(ours, 2**16):
                shown += chunk
    os.close(ours)
    return shown.decode().replace("\r\n", "\n")
