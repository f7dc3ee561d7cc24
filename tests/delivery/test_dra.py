"""DRA mode, with the real kube-scheduler."""

import json

import grpc
import pytest

from gpubus_node_agent.delivery.kubelet import kubelet_pb2 as pb
from tests.delivery import driver
from tests.delivery.pods import container, gpu, pod, share, simple
from tests.rig import wait_until

DRIVER = "gpu.gpubus.dev"
API = {"apiVersion": "resource.k8s.io/v1"}


@pytest.fixture
def dra(site):
    selector = {"cel": {"expression": f'device.driver == "{DRIVER}"'}}
    device_class = {"metadata": {"name": DRIVER}, "spec": {"selectors": [selector]}}
    site.cluster.create(API | {"kind": "DeviceClass"} | device_class)
    with site.cluster.scheduler():
        yield site
        site.node.remove_pods()
    for kind in ("ResourceClaim", "ResourceSlice", "DeviceClass"):
        site.cluster.wipe_kind(kind)


def request(name, kind="gpu", count=1):
    selector = {"cel": {"expression": f'device.attributes["{DRIVER}"].type == "{kind}"'}}
    exactly = {"deviceClassName": DRIVER, "selectors": [selector], "count": count}
    return {"name": name, "exactly": exactly}


def claim(site, name, *requests, **devices):
    spec = {"devices": {"requests": requests or [request("card")]} | devices}
    site.create(API | {"kind": "ResourceClaim", "metadata": {"name": name}, "spec": spec})


def claiming_pod(site, name, claim_name, **request_by_container):
    containers = [
        container(each, resources={"claims": [{"name": "gpus", "request": wanted}]})
        for each, wanted in (request_by_container or {"app": None}).items()
    ]
    claims = [{"name": "gpus", "resourceClaimName": claim_name}]
    return site.create(
        pod(name, *containers, resourceClaims=claims, schedulerName="default-scheduler")
    )


def call_agent(site, method, claim_name):
    """Make the call that kubelet makes."""
    uid = site.cluster.get("ResourceClaim", claim_name)["metadata"]["uid"]
    claims = pb.ClaimList(claims=[pb.Claim(namespace="default", name=claim_name, uid=uid)])
    answer = pb.PrepareResponse if method == "NodePrepareResources" else pb.UnprepareResponse
    socket = site.node.path(f"/var/lib/kubelet/plugins/{DRIVER}/dra.sock")
    with grpc.insecure_channel(f"unix:{socket}") as channel:
        call = channel.unary_unary(f"/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin/{method}")
        return answer.FromString(call(claims.SerializeToString()))


def published(cluster):
    slices = cluster.list("ResourceSlice", fieldSelector=f"spec.driver={DRIVER}")
    return {device["name"]: device for one in slices for device in one["spec"]["devices"]}


def uuids(cluster):
    return {name: one["attributes"]["uuid"]["string"] for name, one in published(cluster).items()}


def test_claims_for_cards_and_mig_instances(dra):
    cards = dra.add_cards("GPU-a", "GPU-b", "GPU-c", "GPU-d", "GPU-m", "GPU-n")
    cards[4].partition(("MIG-m1", 1, 0), ("MIG-m2", 2, 0), ("MIG-m3", 3, 0))
    cards[5].partition(("MIG-n1", 1, 0))
    driver.list_mig_capabilities(dra.folder / "capabilities", cards[5])
    mig_nodes = driver.list_mig_capabilities(dra.folder / "capabilities", cards[4])
    dra.start("--delivery=dra")
    for name in ("one", "two", "for-containers", "for-pods"):
        claim(dra, name)
    one_parent = [{"matchAttribute": f"{DRIVER}/parentUUID"}]
    claim(dra, "migs", request("x", "mig"), request("y", "mig", 2), constraints=one_parent)

    apart = [claiming_pod(dra, name, name) for name in ("one", "two")]
    pair = claiming_pod(dra, "pair", "for-containers", left=None, right=None)
    together = [claiming_pod(dra, f"sharer-{n}", "for-pods") for n in range(2)]
    migs = claiming_pod(dra, "migs", "migs", x="x", y="y", both=None)
    skipped = dra.create(simple("skipped", gpu()))

    holders = [*map(dra.seen, apart), dra.seen(pair, "left"), dra.seen(together[0])]
    assert sorted(seen.devices[0] for seen in holders) == ["GPU-a", "GPU-b", "GPU-c", "GPU-d"]
    for seen in holders:
        assert seen.nodes == dra.nodes_of(*seen.devices)
    assert dra.seen(pair, "right").nodes == dra.seen(pair, "left").nodes
    assert dra.seen(together[1]).nodes == dra.seen(together[0]).nodes
    x, y, both = (dra.seen(migs, name) for name in ("x", "y", "both"))
    assert both.devices == x.devices + y.devices
    assert sorted(both.devices) == ["MIG-m1", "MIG-m2", "MIG-m3"]
    for seen in (x, y, both):
        assert seen.nodes == driver.CONTROL_NODES.union(*(mig_nodes[one] for one in seen.devices))
    dra.await_event(skipped, "DRA")
    assert "nodeName" not in dra.current(skipped)["spec"]

    def booked_gpus():
        return {row["name"]: row["booked_gpus"] for row in dra.gpubus.json("top")["rows"]}

    wait_until(lambda: booked_gpus().items() >= {"default/one": 1, "default/sharer-0": 0.5}.items())

    before = uuids(dra.cluster), dra.spec()
    prepared = [call_agent(dra, "NodePrepareResources", "migs") for _ in range(2)]
    assert prepared[0] == prepared[1]
    assert [(len(one.devices), one.error) for one in prepared[0].claims.values()] == [(6, "")]
    claim(dra, "unused")
    [refused] = call_agent(dra, "NodePrepareResources", "unused").claims.values()
    assert "has no devices on this node" in refused.error
    [released] = call_agent(dra, "NodeUnprepareResources", "unused").claims.values()
    assert not released.error

    # A starting kubelet deletes the node's slices.
    dra.node.kubelet.restart()
    dra.cluster.delete("Pod", "sharer-0", grace_s=1)
    wait_until(lambda: not dra.current(together[0]))
    assert dra.crash(together[1]).devices == dra.seen(together[1]).devices
    wait_until(lambda: (uuids(dra.cluster), dra.spec()) == before)

    dra.node.remove_pods()
    wait_until(lambda: not dra.spec())


def test_names_outlive_the_first_card_and_a_failed_card_is_tainted(dra):
    first, second, third = dra.add_cards("GPU-a", "GPU-b", "GPU-c")
    dra.start("--delivery=dra", allocator=False)
    names = wait_until(lambda: uuids(dra.cluster))
    assert published(dra.cluster)["pci-0000-2a-00"] == {
        "name": "pci-0000-2a-00",
        "attributes": {
            "type": {"string": "gpu"},
            "vendor": {"string": "nvidia"},
            "uuid": {"string": "GPU-b"},
            "model": {"string": "NVIDIA H100 80GB HBM3"},
            "architecture": {"string": "Hopper"},
            "driverVersion": {"string": "580.65.06"},
            "pciAddress": {"string": "0000:2a:00"},
        },
        "capacity": {"memory": {"value": "81559Mi"}},
    }
    dra.await_state("GPU-a", "healthy")
    dra.machine.raise_xid("GPU-a", 79)
    wait_until(lambda: "taints" in published(dra.cluster)["pci-0000-1a-00"])
    claim(dra, "held")
    holder = claiming_pod(dra, "holder", "held")
    held = dra.seen(holder).devices
    assert held != ["GPU-a"]

    assert dra.agent.stop() == 0
    first.present, second.minor, third.minor = 0, 0, 1
    dra.generate_driver_spec()
    dra.agent.start()
    dra.await_serving()

    del names["pci-0000-1a-00"]
    wait_until(lambda: uuids(dra.cluster) == names)
    again = dra.crash(holder)
    assert (again.devices, again.nodes) == (held, dra.nodes_of(*held))


def test_a_switch_of_mode_gives_no_card_two_bookkeepers(dra):
    dra.add_cards("GPU-a", "GPU-b")
    dra.start(allocator=False)
    dra.seen(dra.create_assigned(simple("old", gpu(1, 100)), app=[share("GPU-a::0", 100)]))

    dra.agent.kill()
    dra.start_agent("--delivery=dra")
    in_dra_mode = dra.agent
    assert list(wait_until(lambda: uuids(dra.cluster)).values()) == ["GPU-b"]
    claim(dra, "card")
    assert dra.seen(claiming_pod(dra, "new", "card")).devices == ["GPU-b"]

    dra.agent.kill()
    dra.start_agent(serving=False)
    dra.agent.wait_for_output("pods that were served in DRA mode still use cards")
    dra.agent.kill()
    dra.agent = in_dra_mode.start()  # Kubelet needs it to end the pod.


def test_without_device_taints_a_failed_card_is_withdrawn(cluster, nats, gpubus, tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("dra")  # A socket's path may have only 107 characters.
    split = [{"profile": "1g.10gb+me", "gi": gi, "memory": "10Gi"} for gi in range(7)]
    devices = [
        {"model": "NVIDIA L4", "memory": 24576, "uuid": "GPU-a"},
        {"model": "NVIDIA A100", "memory": 81920, "count": 10, "mig": split},
    ]
    (tmp_path / "fleet.json").write_text(json.dumps({"nodes": [{"name": "n", "devices": devices}]}))
    cluster.create_node("n")
    gpubus.start("health")
    agent = gpubus.start(
        *("node-agent", "--fleet", tmp_path / "fleet.json", "--delivery=dra"),
        *("--kubeconfig", cluster.kubeconfig, "--kubelet-dir", tmp_path),
        *("--cdi-dir", tmp_path, "--runtime-socket", tmp_path / "none"),
    )
    wait_until(lambda: len(published(cluster)) == 71)
    agent.wait_for_output('"ready"')

    gpubus.run("inject", "--node=n", "--gpu=GPU-a", "--xid=79")
    wait_until(lambda: len(uuids(cluster)) == 70 and "GPU-a" not in uuids(cluster).values())
    gpubus.run("clear", "--node=n", "--gpu=GPU-a")
    wait_until(lambda: len(published(cluster)) == 71)

    pools = [one["spec"]["pool"] for one in cluster.list("ResourceSlice")]
    assert pools == [{"name": "n", "generation": 3, "resourceSliceCount": 2}] * 2


def test_without_the_bus_a_card_with_a_grave_xid_is_tainted_and_withheld(dra):
    dra.add_cards("GPU-a")
    dra.start("--delivery=dra", allocator=False)
    claim(dra, "one")
    running = claiming_pod(dra, "running", "one")
    dra.seen(running)
    dra.await_state("GPU-a", "healthy")
    dra.nats.kill()
    assert dra.crash(running).devices == ["GPU-a"]

    dra.machine.raise_xid("GPU-a", 79)
    wait_until(lambda: any("taints" in one for one in published(dra.cluster).values()))
    dra.node.kill_container(running, "app")

    dra.await_event(running, "unresolvable CDI devices")
    assert max(dra.runs(running)) == 1
    [refused] = call_agent(dra, "NodePrepareResources", "one").claims.values()
    assert "waiting for health to judge Xid 79" in refused.error
