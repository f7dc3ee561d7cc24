"""All of gpubus as it is deployed: two of each service, three NATS servers, an API server."""

import asyncio
import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

from tests.rig import Gpubus, eventually
from tests.rig.cluster import Cluster
from tests.rig.link import Link
from tests.rig.nats import SecureNats

MEMORY_MIB = 24000
SLOTS = 4
SHARE = "gpubus.dev/share"
URGENT = "urgent"
CANARY = "canary"  # a node that only the probes use
CARDS = {node: [f"GPU-{node}-{n}" for n in range(5)] for node in ("a", "b")}
CARDS[CANARY] = ["GPU-canary"]
NODE_OF = {gpu: node for node, gpus in CARDS.items() for gpu in gpus}


class System:
    def __init__(self, folder, nats_program=None):
        self.folder = folder
        self.nats = SecureNats(folder, count=3, program=nats_program)
        # Without a cache, pods are watched in etcd, where a compaction expires the watch.
        self.cluster = Cluster(folder / "cluster", api_flags=["--watch-cache-sizes=pods#0"])
        self.link = Link(self.cluster.port)  # the allocators' way to the API server
        self._stack = contextlib.AsyncExitStack()
        # A child dies with the thread that started it, so this one lasts the whole run.
        self._starter = ThreadPoolExecutor(1)

    async def __aenter__(self):
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(self._starter)
            stack.enter_context(self.nats)
            stack.enter_context(self.cluster)
            await stack.enter_async_context(self.link)
            self._start_services(stack.enter_context(Gpubus(self.folder)))
            await self.until_ready()
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    @property
    def services(self):
        return [*self.allocators, *self.healths, *self.agents.values()]

    async def do(self, action):
        """Runs what blocks, such as a start, while the workload goes on."""
        return await asyncio.get_running_loop().run_in_executor(self._starter, action)

    async def until_ready(self):
        for service in self.services:
            await eventually(lambda service=service: '"event": "ready"' in service.output)

    async def leader(self, replicas):
        def leads(replica):
            return replica.output.rfind('"leading"') > replica.output.rfind('"no longer leading"')

        def sole_leader():
            leaders = list(filter(leads, replicas))
            return len(leaders) == 1 and leaders[0]

        return await eventually(sole_leader)

    def _start_services(self, gpubus):
        card = {"model": "NVIDIA L4", "memory": MEMORY_MIB, "replicas": SLOTS}
        nodes = [
            {"name": node, "devices": [card | {"uuid": gpu} for gpu in gpus]}
            for node, gpus in CARDS.items()
        ]
        fleet = self.folder / "fleet.yaml"
        fleet.write_text(json.dumps({"nodes": nodes}))
        kubeconfig = self.folder / "linked.kubeconfig"
        direct = self.cluster.kubeconfig.read_text()
        kubeconfig.write_text(direct.replace(self.cluster.url, f"https://{self.link.address}"))
        urgent = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "value": 100}
        self.cluster.create(urgent | {"metadata": {"name": URGENT}})
        self.agents = {}
        for node in CARDS:
            tokens = {"nvidia.com/gpu": len(CARDS[node]), SHARE: SLOTS * len(CARDS[node])}
            labels = {"canary": str(node == CANARY).lower()}
            self.cluster.create_node(node, allocatable=tokens, labels=labels)
            flags = ("--fleet", fleet, "--node", node, "--state-dir", self.folder / "state")
            self.agents[node] = gpubus.start(
                "node-agent", *flags, "--delivery", "none", env=self.nats.env("agent")
            )
        self.healths = [gpubus.start("health", env=self.nats.env("health")) for _ in range(2)]
        # Cards that are reserved for a large pod keep small ones waiting although they fit.
        flags = ("--kubeconfig", kubeconfig, "--starvation-seconds", 86400)
        env = self.nats.env("allocator")
        self.allocators = [gpubus.start("allocator", *flags, env=env) for _ in range(2)]
