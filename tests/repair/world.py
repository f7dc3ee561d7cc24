"""Simulated agents, health and the allocator in one process, with no bus between them."""

import asyncio
import time

from msgspec.structs import replace

from gpubus.cards import read_cards
from gpubus.protocol.agent import Command
from gpubus.protocol.inventory import Delivery
from gpubus.protocol.messages import decode, encode
from gpubus.protocol.repair import RepairOrders
from gpubus_allocator.faults.breaker import Breaker
from gpubus_allocator.faults.repair_settings import RepairSettings
from gpubus_allocator.faults.repairs import Repairs
from gpubus_allocator.ledger.ledger import Ledger
from gpubus_allocator.scheduling.loop import SchedulerLoop, WriteError
from gpubus_allocator.scheduling.plan import admit_without_cluster
from gpubus_allocator.scheduling.scheduler import Scheduler
from gpubus_allocator.scheduling.writes import Failure
from gpubus_node_agent.delivery import DeliverySettings
from gpubus_node_agent.hardware.simulation import Simulation
from gpubus_node_agent.node import Node
from gpubus_node_agent.repair import settings as agent_settings
from gpubus_node_agent.settings import AgentSettings
from gpubus_node_agent.store.journal import Journal
from tests.allocator.builders import DEFAULTS, NAMES, inventories, pod, typed
from tests.health import stepped_fleet
from tests.rig import eventually


class Agent(stepped_fleet.Agent):
    def __init__(self, inventory, settings):
        self.inventory, self.settings, self.node = inventory, settings, inventory.node
        self.journal, self.boot, self.starts = Journal(None), "boot", 0
        self.recorded = []  # each step, as it was written down
        self.dies_at = None
        self.start()

    def start(self):
        self.starts += 1
        self.session, self.greet = str(self.starts), True
        self.own = Node(
            self.inventory, self.journal, self.boot, {}, lambda n: Simulation(n, self.settings)
        )
        self.events, record = self.own.events, self.own.record

        def watched(gpu, kind, *source, **fields):
            if repair := fields.get("repair"):
                self.recorded.append(repair.step)
                if repair.step == self.dies_at:
                    self.dies_at = None
                    self.task.cancel()
            return record(gpu, kind, *source, **fields)

        self.own.record = watched
        self.task = asyncio.create_task(self.own.hardware.run())

    def restart(self):
        self.task.cancel()
        self.start()

    def receive(self, receipt):
        self.own.receive(receipt)
        super().receive(receipt)

    def offers(self, gpu):
        return self.own.why_withheld(read_cards(self.inventory)[gpu]) is None


class World(stepped_fleet.Fleet):
    """It is also the allocator's store of pods."""

    def __init__(
        self, *nodes, drain_seconds=3600, release_seconds=300, delivering=None, **allocator
    ):
        super().__init__()
        settings = agent_settings.RepairSettings(
            repair_drain_seconds=drain_seconds, repair_release_seconds=release_seconds
        )
        settings = AgentSettings(repair=settings, delivering=delivering or DeliverySettings())
        delivery = Delivery(mode="dra" if delivering else "none")
        self.agents = [
            Agent(replace(one, delivery=delivery), settings) for one in inventories(*nodes)
        ]
        self.agent = self.agents[0]
        self.history, self.pods, self.evicted, self.guarded = [], {}, [], set()
        self.reboots, self.checks = set(), []
        self._settings, self._deciding = RepairSettings(**allocator), None
        self.start_allocator()

    def close(self):
        for task in (self._deciding, *(agent.task for agent in self.agents)):
            task.cancel()

    def start_health(self):
        super().start_health()
        take = self.health.take

        def taking():
            batch = take()
            self.history += batch.history
            return batch

        self.health.take = taking

    def start_allocator(self):
        if self._deciding:
            self._deciding.cancel()
        ledger = Ledger(NAMES, in_cluster=False)
        self._loop = SchedulerLoop(Scheduler(ledger, DEFAULTS.policies, 30), self)
        self._breaker = Breaker(ledger, 25)
        self._repairs = Repairs(self._loop, self._breaker, self._settings)
        for agent in self.agents:
            self._loop.scheduler.set_inventory(agent.inventory, time.monotonic())
        self._tell_allocator()
        for one in self.pods.values():
            self._loop.observe(one)
        self._deciding = asyncio.create_task(self._loop.run())

    def _tell_allocator(self):
        for name, summary in self.summaries.items():
            self._loop.scheduler.ledger.set_health(summary)
            self._breaker.update(name)
            self._repairs.update(name)
        self._loop.wake()

    async def tick(self, times=1):
        for _ in range(times):
            self.wait(1)
            self._tell_allocator()
            for check in self.checks:
                check()
            orders = await self._repairs.decide()
            self.reboots = {name for name, one in orders.items() if one.reboot_needed}
            for agent in self.agents:
                if agent.node in orders and not agent.task.cancelling():
                    sent = decode(encode(orders[agent.node]), RepairOrders)
                    agent.own.hardware.repairs.on_orders(sent)
            await asyncio.sleep(0.001)

    async def until(self, condition):
        async def ticking():
            await self.tick()
            return condition()

        return await eventually(ticking, interval_s=0, timeout_s=20)

    async def command(self, kind, gpu="", **fields):
        await self.until(lambda: self.summaries)
        agent = next((one for one in self.agents if gpu in one.events.gpus), self.agent)
        obeying = asyncio.create_task(agent.own.obey(Command(kind=kind, gpu=gpu, **fields)))
        await self.until(obeying.done)
        return obeying.result()

    def group(self, gpu):
        return next(g for one in self.summaries.values() for g in one.groups if g.gpu == gpu)

    async def shows(self, gpu, reason, words=""):
        def shown():
            assert (self.group(gpu).reason, words in self.group(gpu).message) == (reason, True)
            return self.group(gpu)

        return await self.until(shown)

    async def ended(self, gpu):
        """The last entry of the GPU's latest repair."""

        def last():
            steps = [entry for entry in self.history if entry.gpu == gpu and entry.repair]
            return steps and not steps[-1].repair.active and steps[-1]

        return await self.until(last)

    def submit(self, name, gpu):
        manifest = pod(name, gpu=1, mib=1000, annotations={"nvidia.com/use-gpuuuid": gpu})
        self.pods[name] = admit_without_cluster(
            typed(manifest, resourceVersion="1"), self._loop.scheduler.ledger
        )
        self._loop.observe(self.pods[name])

    def add_bound(self, name, **spec):
        self.pods[name] = typed(pod(name, spec={"nodeName": self.agent.node} | spec))
        self._loop.observe(self.pods[name])

    async def place(self, name, gpu):
        self.submit(name, gpu)
        await self.until(lambda: self.is_placed(name))

    def is_placed(self, name):
        return name in self.pods and bool(self.pods[name].spec.node_name)

    async def assign(self, write):
        own = write.pod.metadata
        own = replace(own, annotations=own.annotations | write.annotations, resource_version="2")
        bound = replace(write.pod, metadata=own, spec=replace(write.pod.spec, node_name=write.node))
        self.pods[own.name] = bound
        self._loop.observe(bound)

    async def evict(self, one, *, dry_run=False):
        if one.metadata.name in self.guarded:
            raise WriteError("it would violate the pod's disruption budget", Failure.REFUSED)
        self.evicted.append(one.metadata.name)
        self._loop.forget(self.pods.pop(one.metadata.name).metadata.uid)

    def report(self, report):
        pass

    def warn(self, one, reason, message):
        pass
