"""Real services on a real bus, and a subscriber that records what they say."""

import json

import nats

from gpubus.base.settings import BusSettings
from gpubus.bus.connection import connect
from gpubus.protocol import subjects
from gpubus.protocol.agent import Command, Outcome
from tests.rig import eventually

QUICK_AGENT = {"GPUBUS_HEARTBEAT_SECONDS": 0.2, "GPUBUS_POLL_SECONDS": 0.2}


class Listener:
    """A plain NATS client, as any subscriber might write it."""

    def __init__(self, url):
        self.url = url
        self.messages = []
        self.inventories = {}
        self.events = []

    async def __aenter__(self):
        async def quiet(_):
            pass

        self.client = await nats.connect(
            self.url, max_reconnect_attempts=-1, reconnect_time_wait=0.01, error_cb=quiet
        )
        await self.client.subscribe("gpubus.>", cb=self._receive)
        await self.client.flush()
        return self

    async def __aexit__(self, *_):
        await self.client.close()

    async def _receive(self, message):
        kind = message.subject.split(".")[1]
        if kind == "health":
            self.messages.append(json.loads(message.data) | {"subject": message.subject})
        elif kind == "inventory":
            inventory = json.loads(message.data)
            self.inventories[inventory["node"]] = inventory
        elif kind == "events":
            self.events.append(json.loads(message.data))

    def last(self, gpu=None):
        """Each existing device's last message."""
        last = {m["device"]: m for m in self.messages if gpu in (None, m["gpu"])}
        return {device: m for device, m in last.items() if m["reason"] != "removed"}

    def states(self, gpu=None):
        return {device: message["state"] for device, message in self.last(gpu).items()}

    async def until(self, gpu, state, devices=None, **fields):
        """Waits until all of the GPU's devices are in `state`, and returns one's message."""

        def met():
            last = list(self.last(gpu).values())
            assert devices in (None, len(last))
            wanted = fields | {"state": state}
            assert [{k: m[k] for k in wanted} for m in last] == [wanted] * len(last)
            return last and last[0]

        return await eventually(met, interval_s=0.01)

    async def command(self, node, kind, gpu="", **fields):
        """Returns the health messages that the command caused."""
        async with connect(BusSettings(nats_url=self.url), "test") as bus:
            command = Command(kind=kind, gpu=gpu, **fields)
            outcome = await bus.ask(subjects.COMMANDS(node), command, Outcome, "the agent")
        await self.settle()
        return [m for m in self.messages if outcome.event_id and m["event_id"] == outcome.event_id]

    async def settle(self):
        """Returns once everything that the server has sent so far has been received."""
        marker = {"node": "marker", "n": len(self.messages), "id": self.client.new_inbox()}
        await self.client.publish("gpubus.inventory.marker.only", json.dumps(marker).encode())
        await eventually(lambda: self.inventories.get("marker") == marker, interval_s=0.002)
        del self.inventories["marker"]
