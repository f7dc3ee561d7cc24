"""Device faults as Node conditions, pod Events and evictions."""

from tests.allocator.builders import card, node, pod
from tests.rig import wait_until

OWNER = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "r", "uid": "r", "controller": True}
STUCK = {"waiting": {"reason": "CreateContainerConfigError"}}
RUNNING = {"running": {}}
MIG = [{"uuid": f"MIG-{gi}", "profile": "3g.40gb", "gi": gi, "memory": 40000} for gi in (0, 1)]


def place_on(site, name, uuid, state=None, *, owned=False):
    manifest = pod(
        name, gpu=1, mib=1000, annotations={"nvidia.com/use-gpuuuid": uuid}, labels={"is": name}
    )
    manifest["metadata"]["ownerReferences"] = [OWNER] if owned else []
    site.create(manifest)
    site.placed(name)
    if state:
        set_state(site, name, state)


def set_state(site, name, state):
    status = {"name": "app", "state": state, "image": "i", "imageID": "", "ready": False}
    ready = [{"type": "Ready", "status": "True"}]
    site.set_status(
        name, phase="Running", conditions=ready, containerStatuses=[status | {"restartCount": 0}]
    )


def is_evicted(site, name):
    return "deletionTimestamp" in site.get(name)["metadata"]


def test_the_node_and_exactly_the_affected_pods_are_told(site):
    site.start(node("n", card("GPU-a"), card("GPU-b"), card("GPU-m", 80000, mig=MIG)))
    for name, uuid in [("a", "GPU-a"), ("b", "GPU-b"), ("m0", "MIG-0"), ("m1", "MIG-1")]:
        place_on(site, name, uuid)
    for _ in range(3):
        site.inject("n", "GPU-m", 13, "--gi", 1)
    assert "Xid 13" in site.event("m1", "GPUXid")
    assert not site.condition("n", "Node", "GPUUnhealthy")

    site.inject("n", "GPU-a", 79)
    condition = wait_until(lambda: site.condition("n", "Node", "GPUUnhealthy"))
    assert (condition["status"], condition["reason"]) == ("True", "DeviceFault")
    for words in (
        "10 of 22 devices (24000 MiB)",
        "GPU-a (NVIDIA L4 at",
        "Xid 79",
        "reboot the node",
    ):
        assert words in condition["message"]
    assert "Xid 79" in site.event("a", "GPUUnhealthy")
    warnings = site.cluster.list("Event", fieldSelector="type=Warning")
    assert {one["involvedObject"]["name"] for one in warnings} == {"a", "m1"}

    site.gpubus.run("clear", "--node", "n", "--gpu", "GPU-a")
    wait_until(lambda: site.condition("n", "Node", "GPUUnhealthy")["status"] == "False")
    assert site.condition("n", "Node", "Ready")["status"] == "True"


def test_only_pods_that_would_hang_and_have_a_controller_are_evicted(site):
    site.start(node("n", card("GPU-a"), card("GPU-b")))
    place_on(site, "running", "GPU-a", RUNNING, owned=True)
    place_on(site, "stuck-elsewhere", "GPU-b", STUCK, owned=True)
    place_on(site, "bare", "GPU-a", STUCK)
    place_on(site, "guarded", "GPU-a", STUCK, owned=True)
    place_on(site, "stuck", "GPU-a", STUCK, owned=True)
    budget = {"minAvailable": 1, "selector": {"matchLabels": {"is": "guarded"}}}
    kind = {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget"}
    site.cluster.create(kind | {"metadata": {"name": "budget"}, "spec": budget})

    site.inject("n", "GPU-a", 48)
    assert "Xid 48" in site.event("stuck", "Evicted")
    assert "delete it and create it again" in site.event("bare", "DeviceUnavailable")
    assert "disruption budget" in site.event("guarded", "EvictionBlocked")
    names = ["running", "stuck-elsewhere", "bare", "guarded", "stuck"]
    assert [name for name in names if is_evicted(site, name)] == ["stuck"]
    set_state(site, "running", {"waiting": {"reason": "CrashLoopBackOff"}})
    wait_until(lambda: is_evicted(site, "running"))


def test_running_pods_are_evicted_on_request_until_the_breaker_opens(site):
    nodes = [node(name, *(card(f"GPU-{name}{n}") for n in range(4))) for name in "ab"]
    site.start(*nodes, flags=["--evict-running"])
    for name in ("a3", "b2", "b3"):
        place_on(site, name, f"GPU-{name}", RUNNING, owned=True)
    site.gpubus.run("hold", "--node", "b", "--gpu", "GPU-b3", "--reason", "to be drained")
    for gpu in ("a0", "a1", "a2", "b0", "b1", "a3"):
        site.inject(gpu[0], f"GPU-{gpu}", 48)
    wait_until(lambda: is_evicted(site, "a3"))  # A whole node and two cards do not open it.
    site.inject("b", "GPU-b2", 79)
    assert "7 of 8 GPUs have failed" in site.event("b2", "EvictionPaused")
    assert wait_until(lambda: site.condition("b2", type_="DisruptionTarget"))["status"] == "True"
    assert not is_evicted(site, "b2")
    assert not is_evicted(site, "b3")


def test_a_lost_card_costs_a_job_none_of_its_retries_and_keeps_no_replica_ready(site):
    site.start(node("n", card("GPU-a"), card("GPU-b")))
    place_on(site, "replica", "GPU-a", RUNNING, owned=True)
    template = pod("", mib=1000, spec={"restartPolicy": "Never", "schedulerName": "gpubus"})
    ignored = {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}
    spec = {"template": template, "backoffLimit": 0, "podFailurePolicy": {"rules": [ignored]}}

    def attempts():
        pods = site.cluster.list("Pod", labelSelector="job-name=j")
        return {one["metadata"]["name"] for one in pods}

    with site.cluster.controller_manager("job"):
        site.cluster.create({"kind": "Job", "metadata": {"name": "j"}, "spec": spec})
        (first,) = wait_until(attempts)
        assert site.card_of(first) == "GPU-a"
        set_state(site, first, RUNNING)
        site.inject("n", "GPU-a", 79)
        for name in (first, "replica"):
            wait_until(lambda name=name: is_evicted(site, name))
            assert site.condition(name, type_="DisruptionTarget")["status"] == "True"
        site.set_status(first, phase="Failed")  # as kubelet does once the container has stopped
        (second,) = wait_until(lambda: attempts() - {first})
        assert site.card_of(second) == "GPU-b"
        status = site.cluster.get("Job", "j")["status"]
        assert not status.get("failed")
        assert not status.get("conditions")


def test_another_schedulers_pod_that_finds_its_card_taken_is_evicted(site):
    site.start(node("n", card("GPU-a")))
    place_on(site, "winner", "GPU-a")
    for name, owners in (("loser", [OWNER]), ("bare", [])):
        manifest = pod(name, gpu=1, spec={"nodeName": "n"})
        manifest["metadata"]["ownerReferences"] = owners
        site.create(manifest, scheduler="batch-scheduler")
    assert "It was bound to n, but needs" in site.event("loser", "Evicted")
    assert "delete it and create it again" in site.event("bare", "DeviceUnavailable")
    assert [name for name in ("winner", "loser", "bare") if is_evicted(site, name)] == ["loser"]
