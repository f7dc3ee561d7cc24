"""Cards that fail, are renumbered or are swapped under running pods."""

import shutil

from tests.delivery.pods import assigned, container, gpu, pod, simple
from tests.rig import wait_until


def test_after_a_gpu_fails_the_other_card_keeps_taking_pods(site):
    site.add_cards("GPU-a", "GPU-b")
    site.start()
    site.await_state("GPU-a", "healthy")

    site.machine.raise_xid("GPU-a", 79)
    site.await_state("GPU-a", "unhealthy")
    pods = [site.create(simple(f"pod-{n}", gpu(1, 1000))) for n in range(4)]

    assert [site.seen(one).nodes for one in pods] == [site.nodes_of("GPU-b")] * 4
    wait_until(lambda: site.node.allocatable("gpubus.dev/share") == 10)


def test_specs_follow_the_card_through_a_driver_reload_and_a_reboot(site):
    first, second = site.add_cards("GPU-a", "GPU-b")
    site.start()
    on_b = {"nvidia.com/use-gpuuuid": "GPU-b"}
    app = container("app", gpu(), extra="cat /usr/lib/libcuda.so.*")
    worker = site.create(pod("worker", app, annotations=on_b))
    assert "/dev/nvidia1" in site.seen(worker).nodes

    # The toolkit's spec still has the old numbers, so its graphics node must not be used either.
    first.minor, second.minor = 1, 0
    wait_until(lambda: "/dev/nvidia0" in site.spec())
    assert site.crash(worker).nodes == {"/dev/nvidia0", "/dev/nvidiactl", "/dev/nvidia-uvm"}

    site.agent.kill()
    site.machine.reboot()
    site.machine.driver.driver_version, second.minor = b"590.1.2", 5
    second.memory_mib = 81920  # A new driver may count it differently.
    old_spec = site.node.path("/run/cdi/nvidia.yaml").read_text()
    shutil.rmtree(site.node.path("/run/cdi"))
    site.agent.start()
    site.agent.wait_for_output("run `nvidia-ctk cdi generate")
    site.node.path("/run/cdi").mkdir(exist_ok=True)
    site.node.path("/run/cdi/nvidia.yaml").write_text(old_spec)
    site.node.kill_container(worker, "app")
    site.await_event(worker, "is for 580.65.06, not 590.1.2")
    site.generate_driver_spec()
    site.nudge(worker)

    seen = site.seen(worker, run=2)
    assert seen.nodes == site.nodes_of("GPU-b")
    assert "driver 590.1.2" in seen.lines
    assert seen.env["CUDA_DEVICE_MEMORY_LIMIT_0"] == "81920m"


def test_only_the_allocator_moves_a_pod_to_a_swapped_card(site):
    old, _ = site.add_cards("GPU-old", "GPU-other")
    site.start()
    other = site.create(simple("other", gpu(), annotations={"nvidia.com/use-gpuuuid": "GPU-other"}))
    site.seen(other)
    worker = site.create(simple("worker", gpu()))
    assert site.seen(worker).devices == ["GPU-old::0"]
    waiting = site.create(simple("waiting", gpu()))

    site.allocator.stop()
    site.agent.kill()
    old.present = 0
    site.add_cards("GPU-new", bus=old.bus, minor=4)
    site.machine.reboot()
    site.agent.start()
    site.await_serving()
    assert "GPU-old" not in site.spec()
    site.node.kill_container(worker, "app")
    site.await_event(worker, "GPU-old is no longer on this node")

    site.allocator.start()
    wait_until(lambda: assigned(site.current(worker))["app"][0]["gpu"] == "GPU-new")
    site.nudge(worker)
    assert site.seen(worker, run=1).nodes == site.nodes_of("GPU-new")
    assert "nodeName" not in site.current(waiting)["spec"]
