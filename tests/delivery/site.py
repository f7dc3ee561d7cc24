"""gpubus's three services around a real node, with stand-in cards."""

import asyncio
import contextlib
import json
import shutil
import time

from gpubus.base.settings import BusSettings
from gpubus.bus.connection import connect
from gpubus.bus.fleet_view import FleetView
from tests.delivery import driver
from tests.delivery.pods import ANNOTATION, Seen, assigned, container_names
from tests.rig import Gpubus, NatsServer, wait_until
from tests.rig.command import GPUBUS
from tests.standins.nvml import NvmlMachine

CARD_MIB = 81559
SLOW_S = 120


class Site:
    """Add cards to `machine`, then `start`. Leaving removes the node's pods."""

    def __init__(self, node, folder):
        self.node = node
        self.cluster = node.cluster
        self.folder = folder
        self.machine = NvmlMachine(folder / "machine")
        self.nats = NatsServer(folder)
        self.gpubus = Gpubus(folder, {"GPUBUS_NATS_URL": self.nats.url})
        self.agent = None

    def __enter__(self):
        self.nats.start()
        self.node.path("/run/cdi").mkdir(exist_ok=True)
        return self

    def __exit__(self, *_):
        with contextlib.ExitStack() as stack:
            stack.callback(shutil.rmtree, self.node.path("/run/cdi"), ignore_errors=True)
            stack.callback(self.cluster.delete, "Lease")  # The next allocator would wait for it.
            stack.callback(self.nats.kill)
            stack.push(self.gpubus)
            if self.agent:
                stack.callback(self.agent.kill)
            self.cluster.delete("PodTemplate")  # or its stand-ins would come back
            self.node.remove_pods()
            self.cluster.delete("Event")

    def add_cards(self, *uuids, **fields):
        cards = [self.machine.add_card(uuid, **fields) for uuid in uuids]
        self.generate_driver_spec()
        return cards

    def generate_driver_spec(self):
        self.node.path("/run/cdi/nvidia.yaml").write_text(driver.toolkit_spec(self.machine))

    def start(self, *agent_flags, allocator=True, env=None, serving=True, program=GPUBUS):
        self.gpubus.start("health", env=env)
        if allocator:
            self.start_allocator(env)
        self.start_agent(*agent_flags, env=env, serving=serving, program=program)

    def start_allocator(self, env=None):
        self.allocator = self.gpubus.start(
            "allocator", "--kubeconfig", self.cluster.kubeconfig, env=env
        )

    def start_agent(self, *flags, env=None, serving=True, program=GPUBUS):
        defaults = {
            "GPUBUS_NATS_URL": self.nats.url,
            "GPUBUS_KUBECONFIG": self.cluster.kubeconfig,
            "GPUBUS_ENFORCEMENT": "none",
            "GPUBUS_POLL_SECONDS": 0.5,
            "GPUBUS_MIG_CAPABILITIES": self.folder / "capabilities",
        }
        self.agent = self.node.namespaces.process(
            "agent",
            [program, "node-agent", "--node", self.node.name, *flags],
            network=False,
            env=self.machine.env | defaults | (env or {}),
        )
        self.agent.log_path = self.folder / "agent.log"
        self.agent.start()
        if serving:
            self.await_serving()

    def await_serving(self):
        self.agent.wait_for_output('"serving": true')

    def inventory(self):
        async def read():
            view = FleetView()
            async with connect(BusSettings(nats_url=self.nats.url), "test") as bus:
                await view.read(bus)
            return view.inventories.get(self.node.name)

        return asyncio.run(read())

    def await_state(self, gpu, state):
        def reached():
            devices = self.gpubus.json("status")["devices"]
            return {device["state"] for device in devices if device["gpu"] == gpu} == {state}

        wait_until(reached)

    def spec(self):
        """The agent's CDI spec as text; empty if there is none."""
        with contextlib.suppress(FileNotFoundError):
            return self.node.path("/run/cdi/gpubus.json").read_text()
        return ""

    def create(self, pod):
        return self.cluster.create(pod)

    def create_assigned(self, pod, **containers):
        """Create a pod on the node and annotate it by hand."""
        pod["spec"]["nodeName"] = self.node.name
        return self.annotate(self.create(pod), containers)

    def annotate(self, pod, containers, **fields):
        record = {"uid": pod["metadata"]["uid"], "node": self.node.name, "containers": containers}
        annotations = {ANNOTATION: json.dumps(record | fields)}
        return self.cluster.patch(
            "Pod", pod["metadata"]["name"], {"metadata": {"annotations": annotations}}
        )

    def current(self, pod):
        return self.cluster.get("Pod", pod["metadata"]["name"])

    def nudge(self, pod):
        """Have kubelet try the pod again now, rather than in ten seconds."""
        patch = {"metadata": {"labels": {"nudged": str(time.monotonic_ns())}}}
        self.cluster.patch("Pod", pod["metadata"]["name"], patch)

    def runs(self, pod, container="app"):
        """What each of the container's kept runs saw, by restart count."""
        logs = self.node.logs(pod, container)
        return {run: Seen.parse(lines) for run, lines in logs.items() if "end" in lines}

    def seen(self, pod, container="app", run=0):
        try:
            return wait_until(lambda: self.runs(pod, container).get(run), timeout_s=SLOW_S)
        except AssertionError:
            events = [event["message"] for event in self.cluster.events(pod["metadata"]["name"])]
            raise AssertionError(f"{container} had no run {run}: {events}") from None

    def crash(self, pod, container="app"):
        """Kill the container and return what its next run sees."""
        last = max(self.runs(pod, container))
        self.node.kill_container(pod, container)
        return self.seen(pod, container, last + 1)

    def await_event(self, pod, text):
        def found():
            messages = [event["message"] for event in self.cluster.events(pod["metadata"]["name"])]
            assert any(text in message for message in messages), (text, messages)
            return True

        wait_until(found, interval_s=0.2)

    def assert_waits(self, pod, text, container="app"):
        self.await_event(pod, text)
        assert not self.node.logs(pod, container)
        assert self.current(pod)["status"]["phase"] == "Pending"

    def assert_own_devices(self, pod):
        """Every container has run, and each run saw exactly its entry in the annotation."""
        for name in container_names(pod):
            wait_until(lambda name=name: self.runs(pod, name), timeout_s=SLOW_S, interval_s=0.2)
            devices = assigned(self.current(pod)).get(name, [])
            for seen in self.runs(pod, name).values():
                assert seen.devices == [device["device"] for device in devices]
                assert seen.nodes == self.nodes_of(*(device["gpu"] for device in devices))
                limits = [v for k, v in seen.env.items() if "_MEMORY_LIMIT_" in k]
                assert limits == [f"{device['memory_mib']}m" for device in devices]

    def nodes_of(self, *gpus):
        minors = [card.minor for card in self.machine.driver.cards if card.uuid.decode() in gpus]
        own = {f"/dev/{kind}{minor}" for minor in minors for kind in ("nvidia", "dri/card")}
        return own and own | driver.CONTROL_NODES
