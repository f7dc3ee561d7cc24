"""The scheduling core with a clock of its own, and an API server that is only a dictionary."""

from datetime import UTC, datetime

import msgspec
from msgspec.structs import replace

from gpubus.kube.objects import Condition, PodDisruptionBudget
from gpubus_allocator.scheduling.actions import Assign, Evict, Report, Touch
from gpubus_allocator.scheduling.confirmations import Confirmations
from gpubus_allocator.scheduling.plan import admit_without_cluster
from gpubus_allocator.scheduling.scheduler import REVIEW_SECONDS, Scheduler, Step
from gpubus_allocator.scheduling.writes import Failure
from gpubus_cli.commands.plan import all_healthy
from tests.allocator.builders import DEFAULTS, card, make_ledger, pod, typed

PATIENCE_SECONDS = 30
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
EXTENDED = {"schedulerName": "gpubus-extended"}


def mig_card(uuid, *sizes_gb, **fields):
    instances = [
        {"uuid": f"MIG-{uuid}{gi}", "profile": f"{gb // 10}g.{gb}gb", "gi": gi, "memory": gb * 1000}
        for gi, gb in enumerate(sizes_gb)
    ]
    return card(uuid, 80000, "NVIDIA A100", mig=instances, **fields)


def affinity(kind, key="kubernetes.io/hostname", **labels):
    term = {"topologyKey": key, "labelSelector": {"matchLabels": labels}}
    return {"affinity": {kind: {REQUIRED: [term]}}}


def owned(manifest, kind="ReplicaSet", uid="owner"):
    owners = [{"apiVersion": "apps/v1", "kind": kind, "name": uid, "uid": uid, "controller": True}]
    return manifest | {"metadata": manifest["metadata"] | {"ownerReferences": owners}}


def ranked(name, priority, **fields):
    return pod(name, spec={"priority": priority} | fields.pop("spec", {}), **fields)


def member(name, size, gang="g", priority=0, annotations=None, **fields):
    annotations = {"gpubus.dev/gang-size": str(size)} | (annotations or {})
    return ranked(
        name, priority, labels={"gpubus.dev/gang": gang}, annotations=annotations, **fields
    )


class Story:
    """Pods go by name, which is also their UID. Writes land at once, unless `failures` says how
    they fail. Evicted pods terminate, and stay until `end`."""

    def __init__(self, *nodes, policies=DEFAULTS.policies):
        self._nodes, self._policies = nodes, policies
        self.now = 1000.0
        self.pods = {}
        self.failures = {}
        self.protected = set()  # whose eviction is refused
        self.evicted = []
        self.attempts = 0
        self._created = 0
        self._budget = 0, {}
        self.new_leader()

    def new_leader(self):
        self.ledger = make_ledger(*self._nodes)
        self.scheduler = Scheduler(self.ledger, self._policies, PATIENCE_SECONDS)
        self.calls = Confirmations(self.scheduler)
        for one in self.pods.values():
            self.scheduler.observe(one, self.now)
        self.scheduler.lead()

    def create(self, *manifests):
        """Returns the pods that were bound as a result, as `run` does."""
        for manifest in manifests:
            self._created += 1
            created = datetime.fromtimestamp(self._created, UTC).isoformat()
            name = manifest["metadata"]["name"]
            made = typed(manifest, uid=name, resourceVersion="0", creationTimestamp=created)
            admitted = admit_without_cluster(made, self.ledger)
            if scheduler := manifest["spec"].get("schedulerName"):
                admitted = replace(admitted, spec=replace(admitted.spec, scheduler_name=scheduler))
            self._store(admitted)
        return self.run()

    def end(self, *names):
        for name in names:
            del self.pods[name]
            self.scheduler.forget(name, self.now)
        return self.run()

    def change(self, name, **parts):
        """Such as `status={"phase": "Failed"}`."""
        one = self.pods[name]
        self._store(replace(one, **{k: replace(getattr(one, k), **v) for k, v in parts.items()}))

    def wait(self, seconds):
        bound, until = [], self.now + seconds
        while self.now < until:
            self.now = min(until, self.now + max(REVIEW_SECONDS, seconds / 100))
            bound += self.run()
        return bound

    def run(self):
        bound = []
        for _ in range(20_000):
            step = self.scheduler.step(self.now)
            self.attempts += step is Step.DECIDED
            if step is Step.IDLE and not self.scheduler.states.actions:
                return bound
            bound += self._act()
        raise AssertionError("the scheduler never comes to rest")

    def fail(self, node, *gpus):
        health = all_healthy(self.ledger.nodes[node].inventory)
        groups = [replace(g, state="unhealthy") if g.gpu in gpus else g for g in health.groups]
        self.ledger.set_health(replace(health, groups=tuple(groups)))
        return self.run()

    def budget(self, allowed, **labels):
        self._set_budget(allowed, labels)
        return self.run()

    def _spend_budget(self, victim):
        allowed, labels = self._budget
        if labels and labels.items() <= victim.metadata.labels.items():
            assert allowed > 0
            self._set_budget(allowed - 1, labels)

    def _set_budget(self, allowed, labels):
        self._budget = allowed, labels
        made = {"spec": {"selector": {"matchLabels": labels}}}
        made["status"] = {"disruptionsAllowed": allowed}
        self.ledger.set_budget("default/pdb", msgspec.convert(made, PodDisruptionBudget))

    def filter(self, name, *nodes):
        """kube-scheduler's call: the node that it is given, or why none."""
        entry = self.scheduler.states.entries[name]
        self.calls.offer(entry, self.ledger.node_index.all_named(nodes), self.now)
        self.run()
        answer = self.calls.answer(entry, self.now)
        self.calls.end(entry)
        return answer

    def bind(self, name):
        return self.calls.bind(self.scheduler.states.entries[name]) and self.run()

    def state(self, name):
        return self.scheduler.states.state(name).name

    def why(self, name):
        return self.scheduler.states.entries[name].waiting

    def node_of(self, name):
        return self.pods[name].spec.node_name

    def gpus_of(self, name):
        return {use.gpu for use in self.ledger.bookings[name].uses.values()}

    def _act(self):
        states, bound = self.scheduler.states, []
        actions, states.actions = states.actions, []
        for action in actions:
            if isinstance(action, Evict):
                self._evict(action)
                continue
            name = action.pod.metadata.uid
            if isinstance(action, Assign):
                self.scheduler.writes.done()
                sound = self.scheduler.writes.is_sound(action)
                if failure := self.failures.get(name) if sound else Failure.WITHDRAWN:
                    self.scheduler.writes.failed(action, failure, "no", self.now)
                    continue
                annotations = action.pod.metadata.annotations | action.annotations
                self.change(
                    name, metadata={"annotations": annotations}, spec={"node_name": action.node}
                )
                bound.append(name)
            elif name not in self.pods:
                continue
            elif isinstance(action, Touch):
                self.change(name, status={"nominated_node_name": action.nominated_node})
            elif isinstance(action, Report) and action.allocation.status == "pending":
                conditions = (Condition("PodScheduled", "False"),)
                status = {"nominated_node_name": action.nominated_node, "conditions": conditions}
                self.change(name, status=status)
        return bound

    def _evict(self, action):
        names = [one.metadata.uid for one in action.pods]
        if refused := self.protected.intersection(names):
            self.scheduler.reservations.eviction_refused(action, refused.pop(), names, self.now)
            return
        for name in filter(self.pods.__contains__, names):
            self.evicted.append(name)
            self._spend_budget(self.pods[name])
            self.change(name, metadata={"deletion_timestamp": "soon"})

    def _store(self, one):
        version = str(int(one.metadata.resource_version) + 1)
        one = replace(one, metadata=replace(one.metadata, resource_version=version))
        self.pods[one.metadata.uid] = one
        self.scheduler.observe(one, self.now)
