"""A control plane with a simulated fleet, and the programs that race to bind pods on it."""

import asyncio
import itertools
import sys
import tempfile
import time
from collections import Counter
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import msgspec
import trustme

from benchmarks.workload import CARD_MIB, CARDS_PER_NODE, fleet
from gpubus.base.settings import BusSettings
from gpubus.bus.connection import connect
from gpubus.bus.fleet_view import FleetView
from gpubus.kube.client import MERGE_PATCH, connect_kube
from gpubus.kube.objects import Object, Pod
from gpubus.kube.watch import Watch
from gpubus.pods.assignment import card_uses, read_assignment
from gpubus.pods.demand import pod_demand
from gpubus_allocator.admission.rules import admit
from gpubus_allocator.cluster_service import LEASE
from gpubus_allocator.ledger.ledger import Ledger
from tests.allocator import builders
from tests.allocator.builders import NAMES, inventories, typed, write_fleet
from tests.allocator.site import tokens, webhook_configuration
from tests.allocator.test_stand_ins import NAMESPACE, install_template
from tests.rig import Gpubus, NatsServer, Process, eventually, free_port, port_open
from tests.rig.cluster import Cluster
from tests.rig.nats import nats_program

PODS = "/api/v1/namespaces/default/pods"
REQUESTS_IN_FLIGHT = 32
TIMEOUT_S = 900
QUIET_SECONDS = 3
_LEASE = f"/apis/coordination.k8s.io/v1/namespaces/{NAMESPACE}/leases"
_EMPTY = Ledger(NAMES, in_cluster=True)


class Stage:
    """NATS, health and the agents run throughout, so every contender bears their load."""

    def __init__(self, folder, nats, gpubus, nodes):
        self.folder, self.nats, self.gpubus = folder, nats, gpubus
        self.fleet = fleet(nodes)
        self.inventories = inventories(*self.fleet)
        self.cluster = self.kube = None

    async def start_fleet(self):
        self.health = self.gpubus.start("health")
        self.gpubus.start(
            "node-agent", "--fleet", write_fleet(self.folder / "fleet.json", self.fleet)
        )
        view = FleetView()
        async with connect(BusSettings(nats_url=self.nats.url), "benchmark") as bus:
            following = asyncio.create_task(view.follow(bus))
            await eventually(
                lambda: all(any(view.healthy_devices(one.node)) for one in self.inventories),
                timeout_s=TIMEOUT_S,
                interval_s=0.5,
            )
            following.cancel()

    @asynccontextmanager
    async def fresh_cluster(self, **options):
        with tempfile.TemporaryDirectory() as folder, Cluster(folder, **options) as self.cluster:
            async with connect_kube(self.cluster.kubeconfig) as self.kube:
                await self.post_all(("/api/v1/nodes", _node(one)) for one in self.inventories)
                yield

    async def post_all(self, requests):
        remaining = iter(requests)

        async def work():
            for path, body in remaining:
                await self.kube.request("POST", path, body)

        await asyncio.gather(*(work() for _ in range(REQUESTS_IN_FLIGHT)))

    @contextmanager
    def allocator(self, *flags):
        process = self.gpubus.start("allocator", "--kubeconfig", self.cluster.kubeconfig, *flags)
        try:
            yield process
        finally:
            process.kill()

    @asynccontextmanager
    async def admitting_allocator(self, *flags, stand_ins=True):
        """An allocator whose webhook admits every pod. It places none until what it gives has been
        called, since we have its Lease until then."""
        ca, pem, port = trustme.CA(), self.folder / "tls.pem", free_port()
        ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
        lease = {"metadata": {"name": LEASE}, "spec": {"holderIdentity": "benchmark"}}

        async def set_lease(**spec):
            path = f"{_LEASE}/{LEASE}"
            await self.kube.request("PATCH", path, {"spec": spec}, content_type=MERGE_PATCH)

        async def renew():
            for renewals in itertools.count():
                await set_lease(leaseTransitions=renewals)
                await asyncio.sleep(1)

        async def let_it_lead():
            renewing.cancel()
            await set_lease(holderIdentity="")
            await eventually(lambda: '"deciding"' in process.output, timeout_s=TIMEOUT_S)

        self.cluster.ensure_namespace(NAMESPACE)
        if stand_ins:
            install_template(self.cluster)
        flags = (*flags, "--lease-namespace", NAMESPACE)
        await self.kube.request("POST", _LEASE, lease)
        renewing = asyncio.create_task(renew())
        with self.allocator(
            "--webhook-port", port, "--tls-cert", pem, "--tls-key", pem, *flags
        ) as process:
            await eventually(lambda: '"ready"' in process.output, timeout_s=TIMEOUT_S)
            url = f"https://127.0.0.1:{port}/mutate"
            configuration = webhook_configuration("Mutating", url, ca, "pods")
            opt_out = {"key": "hami.io/webhook", "operator": "NotIn", "values": ["ignore"]}
            configuration["webhooks"][0]["objectSelector"] = {"matchExpressions": [opt_out]}
            self.cluster.create(configuration)
            probe = builders.pod("probe", gpu=1)
            await eventually(
                lambda: (
                    self.cluster.create(probe, dryRun="All")["spec"]["schedulerName"] == "gpubus"
                )
            )
            try:
                yield let_it_lead
            finally:
                renewing.cancel()

    @contextmanager
    def idle_server(self, *flags):
        """An HTTP server that answers as an extender or a webhook, and decides nothing."""
        port = free_port()
        command = [sys.executable, "-m", "benchmarks.idle_server", port, *flags]
        with Process(command, self.folder / "idle.log", ready=lambda _: port_open(port)):
            yield port

    @asynccontextmanager
    async def watching(self, path, kind, on_update, query=None):
        watch = Watch(self.kube, path, kind, on_update, lambda _: None, query)
        task = asyncio.create_task(watch.run())
        try:
            await watch.synced.wait()
            yield
        finally:
            task.cancel()

    @asynccontextmanager
    async def bindings(self):
        """When each pod was first seen bound, by name."""
        times = {}

        def note(pod):
            times.setdefault(pod.metadata.name, time.perf_counter())

        async with self.watching(PODS, Object, note, {"fieldSelector": "spec.nodeName!="}):
            yield times

    async def count(self, path, **query):
        page = msgspec.json.decode(
            await self.kube.request("GET", path, query=query | {"limit": "1"})
        )
        return len(page["items"]) + page["metadata"].get("remainingItemCount", 0)

    async def quiet(self, write_times=(0.0,)):
        """Waits until no Event has been written, nor `write_times` has grown, for a while. Returns
        the time of the last write."""
        events, events_at, began = 0, 0.0, time.perf_counter()
        while (now := time.perf_counter()) < max(began, events_at, write_times[-1]) + QUIET_SECONDS:
            if (found := await self.count("/api/v1/events")) != events:
                events, events_at = found, now
            await asyncio.sleep(0.1)
        return max(events_at, write_times[-1])

    def verify(self, expected, *, annotated):
        """All bound, and no node or card over-committed."""
        pods = msgspec.convert(self.cluster.list("Pod", "default"), list[Pod])
        assert sum(bool(pod.spec.node_name) for pod in pods) == expected
        counts, memory_mib, cores, devices = Counter(), Counter(), Counter(), Counter()
        for pod in pods:
            counts[pod.spec.node_name] += pod_demand(pod).get("nvidia.com/gpu", 0)
            for uuid, claim in (
                card_uses(pod, read_assignment(pod).containers).items() if annotated else ()
            ):
                memory_mib[uuid] += claim.memory_mib
                cores[uuid] += claim.cores
                devices.update(claim.devices)
        assert max(counts.values()) <= CARDS_PER_NODE
        if annotated:
            assert max(memory_mib.values()) <= CARD_MIB
            assert max(cores.values()) <= 100
            assert max(devices.values()) == 1


@contextmanager
def on_a_bus():
    """A folder, a NATS server of the version that the chart runs, and the command to use on it."""
    with (
        tempfile.TemporaryDirectory() as name,
        NatsServer(name, program=nats_program("2.10")) as nats,
        Gpubus(Path(name), {"GPUBUS_NATS_URL": nats.url}) as gpubus,
    ):
        yield Path(name), nats, gpubus


@asynccontextmanager
async def staged(nodes):
    with on_a_bus() as (folder, nats, gpubus):
        stage = Stage(folder, nats, gpubus, nodes)
        await stage.start_fleet()
        yield stage


def as_admitted(manifest):
    """The pod as our webhook would have stored it."""
    spec = admit(typed(manifest), _EMPTY).spec
    written = {
        field: [{"image": "busybox"} | msgspec.to_builtins(one) for one in containers]
        for field, containers in (
            ("containers", spec.containers),
            ("initContainers", spec.init_containers),
        )
    }
    return manifest | {"spec": manifest["spec"] | written | {"schedulerName": "gpubus"}}


def counting_whole_gpus(manifest):
    """The same pod for a scheduler that knows no shares."""

    def counted(container):
        limits = container["resources"]["limits"]
        kept = {name: text for name, text in limits.items() if name not in NAMES.sizes}
        return container | {"resources": {"limits": kept}}

    spec = manifest["spec"]
    lists = {field: list(map(counted, spec[field])) for field in ("containers", "initContainers")}
    return manifest | {"spec": spec | lists}


def _node(inventory):
    resources = {"cpu": "192", "memory": "2Ti", "pods": "250"}
    resources |= {name: str(count) for name, count in tokens(inventory).items()}
    labels = {"kubernetes.io/hostname": inventory.node} | inventory.machine.labels
    return {
        "metadata": {"name": inventory.node, "labels": labels},
        "status": {
            "capacity": resources,
            "allocatable": resources,
            "conditions": [{"type": "Ready", "status": "True"}],
        },
    }
