"""The direct and already-bound entrances, on a real API server."""

import json
import signal

from tests.allocator.builders import card, container, node, pod, quota
from tests.allocator.site import ANNOTATION
from tests.health.harness import Listener
from tests.rig import eventually, wait_until
from tests.standins.nvml import NvmlMachine


async def test_the_main_job_through_pynvml(site, nats, tmp_path):
    machine = NvmlMachine(tmp_path / "machine")
    for uuid in ("GPU-a", "GPU-b"):
        machine.add_card(uuid, memory_mib=24576)
    site.cluster.create_node("n", allocatable={"gpubus.dev/share": 8})
    async with Listener(nats.url) as subscriber:
        allocations = await subscriber.client.subscribe("gpubus.allocations.default.first")
        site.gpubus.start("health")
        site.start_allocator()
        flags = ("--node", "n", "--replicas", 4, "--delivery", "none", "--enforcement", "none")
        site.gpubus.start("node-agent", *flags, env=machine.env)
        await subscriber.until(None, "healthy", devices=8)

        site.create(pod("first", gpu=1, mib=2000))
        used = site.card_of("first")
        bound = site.get("first")
        assert bound["spec"]["nodeName"] == "n"
        assert bound["metadata"]["annotations"]["hami.io/vgpu-devices-allocated"] == (
            f"{used},NVIDIA,2000,0:;"
        )
        while (told := json.loads((await allocations.next_msg(30)).data))["status"] != "placed":
            pass
        assert told["containers"] == site.record("first")["containers"]

        subscriber.messages.clear()
        machine.raise_xid(used, 79)
        await subscriber.until(used, "unhealthy", devices=4, xid=79)
        await subscriber.settle()
        assert sorted(one["device"] for one in subscriber.messages) == [
            f"{used}::{n}" for n in range(4)
        ]

        site.create(pod("second", gpu=1, mib=2000))
        assert {used, site.card_of("second")} == {"GPU-a", "GPU-b"}
        site.cluster.delete("Pod", "first")
        assert json.loads((await allocations.next_msg(30)).data)["status"] == "released"
        await eventually(lambda: site.events("second", "Scheduled"))


def test_a_burst_fills_the_card_exactly_and_freed_room_is_reused(site):
    site.start(node("n", card("GPU-a", 46068, replicas=30)))
    names = [f"p{n}" for n in range(24)]
    site.create(*(pod(name, gpu=1, mib=2000) for name in names))
    wait_until(lambda: site.booked_mib() == {"GPU-a": 46000})
    (last,) = [name for name in names if not site.record(name)]
    message = site.waits(last)
    assert message == "needs 2000 MiB on one card; the most free is 68 on n"
    assert site.event(last, "FailedScheduling") == message
    site.set_status(next(name for name in names if name != last), phase="Succeeded")
    assert site.card_of(last) == "GPU-a"


def test_a_restart_keeps_terminating_pods_booked_and_rewrites_no_reason(site):
    site.start(node("n", card("GPU-a"), card("GPU-b", 1000)))
    site.create(pod("old", gpu=1, mib=24000))
    site.placed("old")
    site.cluster.delete("Pod", "old", grace_s=600)
    site.create(pod("next", gpu=1, mib=2000))
    site.event("next", "FailedScheduling")
    version = site.get("next")["metadata"]["resourceVersion"]

    site.allocator.stop()
    site.start_allocator()
    site.create(pod("later", gpu=1, mib=2000))
    site.event("later", "FailedScheduling")
    assert site.get("next")["metadata"]["resourceVersion"] == version
    assert len(site.events("next", "FailedScheduling")) == 1
    site.cluster.delete("Pod", "old")
    assert site.card_of("next") == site.card_of("later") == "GPU-a"


def test_a_bound_pod_gets_devices_on_its_node_and_a_copy_gets_its_own(site):
    site.start(node("a", card("GPU-a")), node("b", card("GPU-b")))
    site.cluster.create_node("not-ours", allocatable={"nvidia.com/gpu": 4})
    site.create(pod("theirs", gpu=1, spec={"nodeName": "not-ours"}))
    site.create(pod("preset", gpu=1, spec={"nodeName": "b"}), scheduler="default-scheduler")
    assert site.card_of("preset") == "GPU-b"
    copied = site.get("preset")["metadata"]["annotations"]
    site.create(pod("copy", gpu=1, spec={"nodeName": "b"}, annotations=copied))
    assert "1 card is in use" in site.event("copy", "FailedDeviceAssignment")
    site.cluster.delete("Pod", "preset")
    wait_until(lambda: site.record("copy")["uid"] == site.get("copy")["metadata"]["uid"])
    assert not site.record("theirs")
    assert not site.cluster.events("theirs")


def test_gates_cordons_tokens_and_quotas_hold_pods_until_they_lift(site):
    site.start(node("n", card("GPU-a"), card("GPU-b")))
    cluster = site.cluster
    cluster.patch("Node", "n", {"spec": {"unschedulable": True}})
    cluster.patch(
        "Node", "n", {"status": {"allocatable": {"gpubus.dev/share": "0"}}}, subresource="status"
    )
    cluster.patch("Node", "n", {"metadata": {"annotations": {"hami.io/device-cordon": "GPU-a"}}})
    cluster.create(quota(mib=1000))
    site.create(pod("gated", gpu=1, mib=10, spec={"schedulingGates": [{"name": "a.b/c"}]}))
    site.create(pod("p", gpu=1, percent=50))
    site.waits("p", "1 node is cordoned")
    cluster.patch("Node", "n", {"spec": {"unschedulable": False}})
    site.waits("p", "too little gpubus.dev/share")
    cluster.patch(
        "Node", "n", {"status": {"allocatable": {"gpubus.dev/share": "20"}}}, subresource="status"
    )
    site.waits("p", "gpus allows 1000 limits.nvidia.com/gpumem")
    cluster.delete("ResourceQuota", "gpus")
    assert site.card_of("p") == "GPU-b"
    assert not site.record("gated")
    cluster.patch("Pod", "gated", {"spec": {"schedulingGates": None}})
    site.placed("gated")


def test_pods_that_bypassed_admission_wait_with_its_reason(site):
    site.start(node("n", {"model": "Ascend310P"}, card()))
    too_large = {"huawei.com/Ascend310P": 1, "huawei.com/Ascend310P-memory": 24577}
    disk = {"volumes": [{"name": "v", "gcePersistentDisk": {"pdName": "d"}}]}
    site.create(pod("large", container("app", too_large)), pod("disk", gpu=1, spec=disk))
    site.create(pod("absurd", gpu=1, cpu="1e1000"), pod("urgent", gpu=1, spec=site.priority()))
    site.waits("absurd", "too little cpu")
    site.placed("urgent")
    site.waits("large", "use at most 24576 MiB")
    site.waits("disk", "attached for it, so it needs schedulerName: gpubus-extended")


def test_room_made_for_a_nominated_pod_is_left_to_it(site):
    site.start(node("n", card(), cpu=4))
    site.create(pod("nominee", cpu=3), scheduler="another")
    site.set_status("nominee", nominatedNodeName="n")
    site.create(pod("p", gpu=1, cpu=2))
    site.waits("p", "promised to a nominated pod")
    site.cluster.delete("Pod", "nominee")
    site.placed("p")


def test_small_pods_make_way_for_a_starving_one(site):
    site.start(node("n", card(count=2)), flags=("--starvation-seconds", 0))
    site.create(pod("a", gpu=1), pod("b", gpu=1))
    site.placed("a"), site.placed("b")
    site.create(pod("large", gpu=2))
    site.waits("large")
    site.create(pod("small", gpu=1))
    site.waits("small")
    site.cluster.delete("Pod", "a")
    site.waits("small", "kept for a pod that has waited longer")
    site.cluster.delete("Pod", "b")
    site.placed("large")


def test_a_refused_binding_leaks_nothing_and_an_unknown_one_frees_nothing_early(site):
    site.start(node("n", card("GPU-a")))
    verdicts, asked = {"denied": False, "unsure": None}, []
    with site.binding_gate(lambda name: asked.append(name) or verdicts.get(name, True)):
        site.create(pod("denied", gpu=1))
        site.waits("denied", "its assignment was refused")
        site.create(pod("unsure", gpu=1))
        wait_until(lambda: "unsure" in asked)
        site.cluster.delete("Pod", "denied")
        site.create(pod("behind", gpu=1))
        site.waits("behind", "1 card is in use")
        tries = asked.count("unsure")
        wait_until(lambda: asked.count("unsure") > tries)
        assert "gpubus.dev/touched" in site.get("unsure")["metadata"]["annotations"]
        assert "behind" not in asked
        verdicts.clear()
        site.placed("unsure")
    assert site.booked_mib() == {"GPU-a": 24000}


def test_a_deletion_missed_during_an_outage_is_found(site):
    site.start(node("n", card("GPU-a")))
    site.create(pod("a", gpu=1))
    site.placed("a")
    site.create(pod("b", gpu=1))
    site.waits("b")
    site.allocator.signal(signal.SIGSTOP)
    site.cluster.api_server.kill()
    site.cluster.api_server.start()
    site.cluster.delete("Pod", "a")
    site.allocator.signal(signal.SIGCONT)
    site.placed("b")


def test_hami_pods_are_booked_as_found_and_unreadable_ones_block_their_node(site):
    site.start(node("n", card("GPU-a"), card("GPU-b")), allocator=False)

    def by_hami(name, text, *apps, **fields):
        annotations = {"hami.io/vgpu-devices-allocated": text, "hami.io/vgpu-node": "n"}
        return pod(name, *apps, annotations=annotations, spec={"nodeName": "n"}, **fields)

    site.create(
        by_hami(
            "padded", ";GPU-a,NVIDIA,20000,0:;", container("plain"), container(gpu=1, mib=20000)
        ),
        by_hami(
            "unpadded", "GPU-b,NVIDIA,24000,100:;", container(gpu=1), init=[container("plain")]
        ),
        by_hami("garbled", "GPU-a;NVIDIA", gpu=1),
        scheduler="hami-scheduler",
    )
    site.start_allocator()
    site.create(pod("fits", gpu=1, mib=4000), pod("too-large", gpu=1, mib=4001))
    site.waits("fits", "runs a pod whose devices cannot be read (default/garbled)")
    assert "blocks the cards of n" in site.event("garbled", "UnreadableAssignment")
    site.cluster.delete("Pod", "garbled")
    assert site.card_of("fits") == "GPU-a"
    site.waits("too-large", "the most free is")
    assert ANNOTATION not in site.get("unpadded")["metadata"]["annotations"]


def test_pods_outlive_a_vanished_card_and_follow_a_swapped_one(site):
    def slots(*uuids, model="NVIDIA L4"):
        return node(
            "n", *(card(u, model=model, pci=f"0000:1{n}:00") for n, u in enumerate(uuids) if u)
        )

    site.start(slots("GPU-a", "GPU-b", "GPU-c", "GPU-d"))
    site.create(*(pod(u, gpu=1, annotations={"nvidia.com/use-gpuuuid": f"GPU-{u}"}) for u in "abc"))
    before = {name: site.placed(name) for name in "abc"}
    site.inject("n", "GPU-d", 79)

    site.agent.stop()
    site.start_agent(slots(None, "GPU-b", "GPU-c", "GPU-d"))
    site.await_states(lambda states: states.get("GPU-a::0") != "healthy")
    site.create(pod("waiting", gpu=1))
    site.waits("waiting", "2 cards are in use; 1 card is unhealthy (Xid 79)")
    assert {name: site.record(name) for name in "abc"} == before

    site.agent.stop()
    site.start_agent(slots("GPU-new", "GPU-b", "GPU-c", "GPU-d"))
    wait_until(lambda: site.card_of("a") == "GPU-new")
    site.await_states(lambda states: states.get("GPU-new::0") == "healthy")
    assert not site.record("waiting")
    assert site.get("a")["metadata"]["annotations"]["hami.io/vgpu-devices-allocated"].startswith(
        "GPU-new,"
    )
