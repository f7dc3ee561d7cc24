"""What is inside a container that was given a card."""

import json

from tests.delivery import driver
from tests.delivery.pods import assigned, container, gpu, init, pod, simple
from tests.rig import wait_until
from tests.standins.mps import mps_daemon

HAMI_FILES = (
    "cat /etc/ld.so.preload /usr/local/vgpu/libvgpu.so;"
    " touch $CUDA_DEVICE_MEMORY_SHARED_CACHE /tmp/vgpulock/lock && echo writable;"
    " stat -c 'mode %a' /usr/local/vgpu"
)


def test_a_container_gets_its_card_the_driver_and_hami_core(site):
    site.add_cards("GPU-a", "GPU-b")
    library = site.folder / "libvgpu.so"
    site.start("--enforcement=hami-core", f"--hami-core-library={library}")
    read_driver = "cat /usr/lib/libcuda.so.* /hooked"
    own_limit = [{"name": "CUDA_DEVICE_MEMORY_LIMIT_0", "value": "0m"}]
    as_nobody = {"securityContext": {"runAsUser": 65534}, "env": own_limit}

    part = site.create(
        pod("part", container("app", gpu(1, 3000, 30), extra=HAMI_FILES, **as_nobody))
    )
    whole = site.create(pod("whole", container("app", gpu(), extra=read_driver)))
    preset = {"nodeName": site.node.name, "schedulerName": "default-scheduler"}

    seen = site.seen(whole)
    site.assert_own_devices(whole)
    assert {"driver 580.65.06", "hook ran"} <= set(seen.lines)
    assert seen.env["NVIDIA_VISIBLE_DEVICES"] == "void"
    site.await_event(part, "enforce")
    assert "nodeName" not in site.current(part)["spec"]
    assert site.inventory().delivery.enforcement is None

    library.write_text("the library\n")
    bound = site.create(
        pod("bound", container("app", gpu(1, 2000)), inits=[init("i", gpu(1, 10))], **preset)
    )
    seen = site.seen(part)
    site.assert_own_devices(part)
    site.assert_own_devices(bound)
    assert seen.env["CUDA_DEVICE_MEMORY_LIMIT_0"] == "3000m"
    assert seen.env["CUDA_DEVICE_SM_LIMIT"] == "30"
    assert {"/usr/local/vgpu/libvgpu.so", "the library", "writable"} <= set(seen.lines)
    assert "mode 777" in seen.lines  # A sticky folder would lock other users out of the usage file.
    assert site.inventory().delivery.enforcement == "hami-core"

    site.node.remove_pods()
    wait_until(lambda: not site.spec())


def test_mps_mig_and_a_renamed_resource(site):
    _, split = site.add_cards("GPU-a", "GPU-split")
    split.partition(("MIG-1", 1, 0), ("MIG-2", 2, 0))
    mig_nodes = driver.list_mig_capabilities(site.folder / "capabilities", split)
    pipes, shm = site.folder / "pipes", site.folder / "shm"
    for folder in (pipes, shm):
        folder.mkdir()
    (shm / "from-the-daemon").touch()
    mps = ["--enforcement=mps", f"--mps-pipe-dir={pipes}", f"--mps-shm-dir={shm}"]
    site.start(*mps, env={"GPUBUS_GPU_RESOURCE": "hami.com/gpu"})

    limits = {"hami.com/gpu": 1, "nvidia.com/gpumem": 20000, "nvidia.com/gpucores": 25}
    listing = "ls $CUDA_MPS_PIPE_DIRECTORY /dev/shm"
    shared = site.create(pod("shared", container("app", limits, extra=listing)))
    migs = [site.create(simple(f"mig-{n}", {"nvidia.com/mig-1g.10gb": 1})) for n in range(2)]

    def enforcement():
        return site.inventory().delivery.enforcement

    site.agent.wait_for_output("no MPS daemon listens")
    with mps_daemon(site.node.namespaces, pipes, shm):
        site.agent.wait_for_output("start it with -multiuser-server")
    with mps_daemon(site.node.namespaces, pipes, site.folder, "-M"):
        site.agent.wait_for_output(f"/dev/shm is not {shm}")
        assert enforcement() is None
    with mps_daemon(site.node.namespaces, pipes, shm, "-multiuser-server"):
        seen = site.seen(shared)
        assert enforcement() == "mps"
    assert (pipes / "control").is_socket()
    wait_until(lambda: enforcement() is None, interval_s=0.5)

    assert seen.env["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"] == "0=20000M"
    assert seen.env["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] == "25"
    assert {"control", "from-the-daemon"} <= set(seen.lines)
    assert {site.seen(one).devices[0] for one in migs} == {"MIG-1", "MIG-2"}
    for seen in map(site.seen, migs):
        assert seen.nodes == mig_nodes[seen.devices[0]] | driver.CONTROL_NODES
        assert not [name for name in seen.env if name.startswith("CUDA_")]


def test_a_simulated_node_sets_only_variables(site):
    cards = [{"model": "NVIDIA L4", "memory": 24576}, {"model": "Ascend310P", "count": 2}]
    fleet = site.folder / "fleet.json"
    fleet.write_text(json.dumps({"nodes": [{"name": site.node.name, "devices": cards}]}))
    site.start(f"--fleet={fleet}", "--enforcement=hami-core")

    npus = {"huawei.com/Ascend310P": 2}
    both = site.create(pod("both", container("card", gpu(1, 4096, 10)), container("chips", npus)))

    card, chips = site.seen(both, "card"), site.seen(both, "chips")
    assert card.devices == [assigned(site.current(both))["card"][0]["device"]]
    assert card.env["CUDA_DEVICE_MEMORY_LIMIT_0"] == "4096m"
    assert sorted(chips.env["ASCEND_VISIBLE_DEVICES"].split(",")) == ["0", "1"]
    spec = json.loads(site.spec())
    assert not spec["containerEdits"]
    assert [list(device["containerEdits"]) for device in spec["devices"]] == [["env"], ["env"]]
