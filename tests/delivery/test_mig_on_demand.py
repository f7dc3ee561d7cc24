"""MIG instances made for pods on the real kubelet, judged by what the containers see."""

import json
import shutil

import pytest

from gpubus.cards import read_cards
from gpubus_node_agent.delivery.cdi import nvidia_spec
from gpubus_node_agent.delivery.cdi.spec import DeviceNode, Edits, SpecFile
from gpubus_node_agent.delivery.device_plugin import guard
from gpubus_node_agent.delivery.device_plugin.mig_demand import why_not_ours
from tests.allocator import builders
from tests.allocator.test_mig_on_demand import a100, wants
from tests.delivery.driver import CONTROL_NODES
from tests.delivery.pods import ANNOTATION, assigned, container, init, pod, share, simple
from tests.delivery.site import SLOW_S
from tests.delivery.test_bursts import rejected
from tests.rig import wait_until
from tests.standins.nvml_mig import destroy_all, device_nodes, standing, with_profiles

MANAGER = "nvidia.com/gpu.deploy.mig-manager"
MIG_MODE = {"nvidia.com/vgpu-mode": "mig"}


def mixed(n):
    name, small = f"pod-{n}", wants("1g.10gb")
    shapes = [
        simple(name, small),
        simple(name, wants("3g.40gb")),
        simple(name, {"gpubus.dev/share": 1, "nvidia.com/gpumem": 9000}, annotations=MIG_MODE),
        simple(name, {"gpubus.dev/share": 1, "nvidia.com/gpumem": 15000}, annotations=MIG_MODE),
        pod(name, container("app", wants("2g.20gb")), inits=[init("warm", wants("2g.20gb"))]),
        pod(name, container("app", small), container("two", small)),
    ]
    return shapes[n % len(shapes)]


def test_thirty_mixed_pods_get_their_own_instances_through_an_agent_restart(site):
    uuids = [f"GPU-{letter}" for letter in "abcdefghij"]
    cards = dict(zip(uuids, map(with_profiles, site.add_cards(*uuids, mig_enabled=1)), strict=True))
    site.node.namespaces.add_devices(
        *(f"/dev/nvidia{minor}" for minor in range(8, 10)),
        *(f"/dev/nvidia-caps/nvidia-cap{minor}" for minor in range(30, 170)),
    )
    site.cluster.patch("Node", site.node.name, {"metadata": {"labels": {MANAGER: "true"}}})
    env = {"GPUBUS_MIG_CAPABILITIES": site.machine.folder / "capabilities"}
    site.start("--mig", "on-demand", env=env, serving=False)
    try:
        site.agent.wait_for_output(f"kubectl label node node-1 {MANAGER}=false")
        assert not site.inventory().delivery.serving
    finally:
        site.cluster.patch("Node", site.node.name, {"metadata": {"labels": {MANAGER: None}}})
    site.await_serving()

    def all_standing():
        return {
            f"{u}::{at}": one for u, card in cards.items() for at, one in standing(card).items()
        }

    def check(pods):
        """Returns the places of the pods, each of whose containers saw just its own instance."""
        places = []
        for one in pods:
            site.seen(one)
            own = set()
            for name, (device,) in assigned(site.current(one)).items():
                seen, instance = site.seen(one, name), all_standing()[device["device"]]
                expected = device_nodes(site.machine, cards[device["gpu"]], instance)
                assert (seen.devices, seen.nodes) == ([device["device"]], expected | CONTROL_NODES)
                assert instance.present and instance.memory_mib == device["memory_mib"]
                instance.in_use = 1
                own.add(device["device"])
            places += own
        assert len(set(places)) == len(places)
        return places

    pods = [site.create(mixed(n)) for n in range(30)]
    wait_until(all_standing, timeout_s=SLOW_S, interval_s=0.01)
    site.agent.signal(15)
    assert site.agent.wait() == 0
    site.agent.restart()
    places = check(pods)
    assert sorted(places) == sorted(all_standing())  # and nothing more
    # HAMi restarted its plugin for each new layout, and kubelet rejected pods meanwhile.
    assert "kubelet hung up" not in site.agent.output
    assert not rejected(site)

    # One card's pods make way for its largest instance, whose GI id one of them had.
    site.agent.kill()
    site.agent.restart()
    site.await_serving()
    serials = {place: one.serial for place, one in all_standing().items()}
    on_a = [
        one for one in pods if '"GPU-a"' in site.current(one)["metadata"]["annotations"][ANNOTATION]
    ]
    pinned = {"nvidia.com/use-gpuuuid": "GPU-a"}
    large = site.create(simple("large", wants("7g.80gb"), annotations=pinned))
    for one in standing(cards["GPU-a"]).values():
        one.in_use = 0
    for one in on_a:
        site.cluster.delete("Pod", one["metadata"]["name"])
    assert check([large]) == ["GPU-a::7g.80gb@0-7"]
    assert {p: one.serial for p, one in all_standing().items() if not p.startswith("GPU-a")} == {
        p: serial for p, serial in serials.items() if not p.startswith("GPU-a")
    }
    site.machine.raise_xid("GPU-a", 31, standing(cards["GPU-a"])["7g.80gb@0-7"].gi, 0)
    site.await_event(large, "Xid 31")

    # Hopper comes back from a reboot with no instance, and with MIG mode off.
    # An idle one is not made again, such as that of a deleted pod's container on another card.
    staying = [assigned(site.current(one)) for one in (*pods, large) if one not in on_a]
    before = {device["device"] for one in staying for (device,) in one.values()}
    site.agent.kill()
    for card in cards.values():
        destroy_all(card)
        card.mig_enabled = 0
    site.machine.reboot()
    shutil.rmtree(site.node.path("/run/cdi/gpubus"))
    site.agent.restart()
    wait_until(lambda: {place for place, one in all_standing().items() if one.present} == before)
    # HAMi's CDI spec went on naming the old instances' device nodes.
    last = next(one for one in reversed(pods) if one not in on_a)
    (device,) = assigned(site.current(last))["app"]
    nodes = device_nodes(site.machine, cards[device["gpu"]], all_standing()[device["device"]])
    assert site.crash(last).nodes == nodes | CONTROL_NODES


def test_the_guard_gives_no_slice_to_two_pods_whatever_their_annotations_say():
    (inventory,) = builders.inventories(builders.node("n", a100()))

    def annotated(name, profile, position):
        devices = [share(f"GPU-a::{profile}@{position}", 1, 100)]
        record = {"uid": name, "node": "n", "containers": {"app": devices}}
        manifest = builders.pod(
            name,
            resources=wants(profile),
            annotations={ANNOTATION: json.dumps(record)},
            spec={"nodeName": "n"},
        )
        return builders.typed(manifest, uid=name)

    pods = [
        annotated("a", "3g.20gb", "4-7"),
        annotated("b", "1g.5gb", "6-6"),
        annotated("c", "1g.5gb+me", "0-0"),
        annotated("d", "1g.5gb+me", "1-1"),
        annotated("e", "2g.10gb", "1-2"),  # not a legal position
    ]
    granted, refused = guard.review(pods, {}, [], read_cards(inventory), builders.NAMES)
    assert set(granted) == {"a", "c"}
    assert "3g.20gb@4-7 has some of its slices" in str(refused["b"])


@pytest.mark.parametrize(
    ("labels", "ours"),
    [
        ({}, True),
        ({MANAGER: "false", "nvidia.com/mig.config": "all-disabled"}, True),
        ({MANAGER: "true"}, False),
        ({MANAGER: "paused-for-driver-upgrade"}, False),
        ({"nvidia.com/mig.config": "all-1g.10gb"}, False),
        (None, False),
    ],
)
def test_a_node_is_not_shared_with_mig_manager(labels, ours):
    assert (why_not_ours("n", labels) is None) == ours


def test_a_new_instance_needs_no_device_nodes_on_the_host(tmp_path):
    (tmp_path / "devices").write_text(
        "195 nvidia\n234 nvidia-caps-imex-channels\n237 nvidia-caps\n"
    )
    major = nvidia_spec.read_capabilities_major(tmp_path / "devices")
    paths = "/dev/nvidia0", "/dev/nvidia-caps/nvidia-cap21"
    edits = Edits(device_nodes=tuple(DeviceNode(path=path) for path in paths))
    SpecFile(tmp_path).write({"c": nvidia_spec.with_numbers(edits, major)}, Edits())
    (device,) = json.loads((tmp_path / "gpubus.json").read_text())["devices"]
    assert device["containerEdits"]["deviceNodes"] == [
        {"path": paths[0]},
        {"path": paths[1], "type": "c", "major": 237, "minor": 21},
    ]
