"""What Kubernetes sees of a real node's cards."""

import os

from tests.delivery.pods import assigned, container, gpu, simple
from tests.delivery.site import SLOW_S
from tests.rig import wait_until

CARDS = "nvidia.com/gpu"


def await_free(site, cards):
    """Allocatable less requested, as any scheduler or autoscaler works it out."""

    def reached():
        pods = site.cluster.list("Pod", fieldSelector=f"spec.nodeName={site.node.name}")
        assert [one["status"] for one in pods if one["status"]["phase"] == "Failed"] == []
        containers = (c for one in pods for c in one["spec"]["containers"])
        requested = sum(int(c["resources"].get("requests", {}).get(CARDS, 0)) for c in containers)
        assert site.node.allocatable(CARDS) - requested == cards
        return True

    wait_until(reached, timeout_s=SLOW_S, interval_s=0.2)


def allow_stand_ins(site):
    spec = simple("", priorityClassName=priority(site, 10**9))["spec"]
    spec |= {"containers": [container("stand-in", extra="ls /usr/lib/libcuda*")]}
    metadata = {"name": "gpubus-stand-in"}
    template = {"apiVersion": "v1", "kind": "PodTemplate", "metadata": metadata}
    site.cluster.create(template | {"template": {"spec": spec}})


def priority(site, value):
    name = f"priority-{value}"
    kind = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass"}
    if not site.cluster.get("PriorityClass", name):
        site.cluster.create(kind | {"metadata": {"name": name}, "value": value})
    return name


def stand_ins(site):
    return site.cluster.list("Pod", labelSelector="gpubus.dev/stand-in=card")


def card_of(site, pod):
    site.seen(pod)
    return assigned(site.current(pod))["app"][0]["gpu"]


def on(uuid):
    return {"annotations": {"nvidia.com/use-gpuuuid": uuid}}


def test_free_tokens_are_free_cards_through_shares_faults_and_restarts(site):
    site.add_cards("GPU-a", "GPU-b", "GPU-c")
    urgent = priority(site, 100)
    allow_stand_ins(site)
    site.start()
    await_free(site, 3)

    shares = [site.create(simple(f"share-{n}", gpu(1, 1000), **on("GPU-a"))) for n in range(2)]
    whole = site.create(simple("whole", gpu(), priorityClassName=urgent, **on("GPU-b")))
    assert [card_of(site, one) for one in (*shares, whole)] == ["GPU-a", "GPU-a", "GPU-b"]
    await_free(site, 1)
    (stand_in,) = stand_ins(site)
    seen = site.seen(stand_in, "stand-in")
    assert (seen.nodes, seen.devices, seen.env["NVIDIA_VISIBLE_DEVICES"]) == (set(), [], "void")
    assert not [line for line in seen.lines if line.startswith("/usr/lib/libcuda")]

    for uuid in ("GPU-a", "GPU-b", "GPU-c"):
        site.machine.raise_xid(uuid, 48)
    await_free(site, 0)
    assert site.node.allocatable(CARDS) == 2  # The cards in use keep their tokens.
    for uuid in ("GPU-c", "GPU-a"):
        site.gpubus.run("clear", "--node", site.node.name, "--gpu", uuid)
    await_free(site, 1)

    site.agent.kill()
    site.agent.start()
    site.await_serving()
    site.node.kubelet.restart()
    assert site.crash(shares[0]).nodes == site.nodes_of("GPU-a")
    await_free(site, 1)
    assert [set(site.runs(one)) for one in (shares[1], whole)] == [{0}, {0}]

    # It needs the token of the stand-in whose card it empties.
    pair = site.create(simple("pair", gpu(2), priorityClassName=urgent))
    assert site.seen(pair).nodes == site.nodes_of("GPU-a", "GPU-c")
    assert not stand_ins(site)
    site.cluster.delete("Pod", "whole", grace_s=1)
    wait_until(lambda: site.node.allocatable(CARDS) == 2)  # Its failed card's token goes with it.
    await_free(site, 0)


def test_shares_that_hold_a_cards_token_each_outlive_an_upgrade(site):
    """Such shares come from release 0.1.0, or past the webhook. With GPUBUS_RELEASED_PROGRAM, that
    release's own `gpubus` starts them."""

    def old_share(name, mib):
        return site.create(simple(name, {CARDS: 1, "nvidia.com/gpumem": mib}, **on("GPU-a")))

    site.add_cards("GPU-a", "GPU-b", "GPU-c")
    allow_stand_ins(site)
    released = os.environ.get("GPUBUS_RELEASED_PROGRAM")
    site.start(**{"program": released} if released else {})
    whole = site.create(simple("whole", gpu(cores=100), **on("GPU-b")))
    shares = [old_share(f"share-{n}", 20000) for n in range(4)]
    waiting = old_share("waiting", 20000)
    wait_until(lambda: sum(bool(site.runs(one)) for one in (*shares, waiting)) == 4, timeout_s=90)
    site.seen(whole)
    assert site.node.allocatable(CARDS) == 30 or not released

    site.agent.stop()
    site.start_agent()
    await_free(site, 1)
    site.node.kubelet.restart()
    assert site.crash(shares[3]).nodes == site.nodes_of("GPU-a")
    assert site.crash(whole).nodes == site.nodes_of("GPU-b")
    assert card_of(site, site.create(simple("new", gpu()))) == "GPU-c"
    await_free(site, 0)
    small = old_share("small", 1000)  # Only the stand-in's token is left for it.
    assert card_of(site, small) == "GPU-a"

    site.cluster.delete("Pod", "share-0", grace_s=1)
    assert card_of(site, waiting) == "GPU-a"
    await_free(site, 0)
    assert [set(site.runs(one)) for one in shares[1:3]] == [{0}, {0}]


def test_a_stock_scheduler_places_and_preempts_and_its_loser_is_evicted(site):
    def theirs(name, **spec):
        return simple(name, gpu(), schedulerName="stock", **spec)

    site.add_cards("GPU-a", "GPU-b")
    urgent = priority(site, 100)
    site.start()
    with site.cluster.scheduler({"profiles": [{"schedulerName": "stock"}]}):
        first, second = site.create(theirs("first")), site.create(theirs("second"))
        assert {card_of(site, first), card_of(site, second)} == {"GPU-a", "GPU-b"}
        site.await_event(site.create(theirs("third")), f"Insufficient {CARDS}")
        site.cluster.delete("Pod", "third")

        taken = card_of(site, site.create(theirs("urgent", priorityClassName=urgent)))
        wait_until(lambda: not all(map(site.current, (first, second))))
        (survivor,) = filter(site.current, (first, second))
        assert card_of(site, survivor) != taken

        # Without stand-ins the share's card looks free, as it does until its stand-in is made.
        site.cluster.delete("Pod", "urgent", grace_s=1)
        assert card_of(site, site.create(simple("share", gpu(1, 1000)))) == taken
        loser = theirs("loser")
        owner = {"apiVersion": "batch/v1", "kind": "Job", "name": "job", "uid": "u"}
        loser["metadata"]["ownerReferences"] = [owner | {"controller": True}]
        site.create(loser)
        site.await_event(loser, "Successfully assigned")
        wait_until(lambda: not site.current(loser), timeout_s=SLOW_S)
        site.await_event(loser, "Evicted")


def test_a_nodes_label_chooses_nvidias_sharing_configuration(site):
    def label(name):
        labels = {"nvidia.com/device-plugin.config": name}
        site.cluster.patch("Node", site.node.name, {"metadata": {"labels": labels}})

    site.add_cards("GPU-a")
    (configs := site.folder / "configs").mkdir()
    (configs / "sliced").write_text(
        "sharing: {timeSlicing: {resources: [{name: gpu, replicas: 3}]}}"
    )
    (configs / "renamed").write_text(
        "sharing: {timeSlicing: {renameByDefault: true, resources: [{name: gpu, replicas: 12}]}}"
    )
    # Nothing here could enforce a size, and a time slice has none.
    flags = f"--nvidia-plugin-config={configs}", "--nvidia-plugin-default=sliced"
    site.start(*flags, "--enforcement=hami-core")
    replicas = [site.create(simple(f"replica-{n}", gpu())) for n in range(2)]
    for seen in map(site.seen, replicas):
        assert seen.nodes == site.nodes_of("GPU-a")
        assert seen.env["CUDA_DEVICE_MEMORY_LIMIT_0"] == "81559m"
    await_free(site, 1)

    try:
        label("renamd")
        site.agent.wait_for_output("no configuration named renamd; did you mean renamed?")
        assert site.crash(replicas[0]).nodes == site.nodes_of("GPU-a")
        label("renamed")
        wait_until(lambda: site.node.allocatable(f"{CARDS}.shared") >= 10)
        renamed = site.create(simple("renamed", {f"{CARDS}.shared": 1}))
        assert site.seen(renamed).nodes == site.nodes_of("GPU-a")
        await_free(site, 0)
    finally:
        label(None)
