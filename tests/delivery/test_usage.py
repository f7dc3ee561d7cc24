"""Measured use and HAMi's priorities, with real processes in real containers."""

import json

from tests.delivery.pods import container, gpu, pod, share, simple
from tests.delivery.running import Running, scrape
from tests.rig import free_port, wait_until
from tests.standins.hami_core import create_usage_file
from tests.standins.nvml_processes import OnGpu, set_processes


def by_label(samples, name, label):
    return {sample.labels[label]: sample.value for sample in samples if sample.name == name}


def test_use_is_attributed_and_hami_core_is_steered(site):
    site.add_cards("GPU-a", "GPU-b")
    (library := site.folder / "libvgpu.so").touch()
    port = free_port()
    flags = "--enforcement=hami-core", f"--hami-core-library={library}", "--usage-seconds=0.2"
    site.start(*flags, f"--metrics-port={port}", allocator=False)
    urgent = gpu(1, 4000, 30) | {"nvidia.com/priority": 0}
    web = site.create_assigned(simple("web", urgent), app=[share("GPU-a::0", 4000, 30)])
    batch = site.create_assigned(
        pod("batch", container("one", gpu(1, 8000, 25)), container("two", gpu(1, 2000, 10))),
        one=[share("GPU-a::1", 8000, 25)],
        two=[share("GPU-b::0", 2000, 10)],
    )
    plain = site.create(simple("plain", nodeName=site.node.name))
    high = Running(site, web, "app", "v2 systemd containerd")
    low = Running(site, batch, "one", "v1 cgroupfs containerd")
    lone = Running(site, batch, "two", "v2 systemd CRI-O")
    stray = Running(site, plain, "app", "v1 systemd CRI-O")
    high_file, low_file = (create_usage_file(one.usage_path) for one in (high, low))
    unknown_file = create_usage_file(lone.usage_path, minor=9)
    low_file.priority = 0  # a tenant's lie

    def compute(high_percent):
        on_a = OnGpu(high.pid, 3000, high_percent), OnGpu(low.pid, 7000, 60)
        set_processes(site.machine, "GPU-a", *on_a)

    compute(0)
    on_b = OnGpu(lone.pid, 500, 10), OnGpu(stray.pid, 900), OnGpu(1, 100)
    set_processes(site.machine, "GPU-b", *on_b)

    def measured():
        samples = scrape(port)
        cores = by_label(samples, "hami_container_device_utilization_ratio", "container")
        assert cores == {"app": 0, "one": 60, "two": 10}
        return samples

    samples = wait_until(measured, interval_s=0.3)
    memory = by_label(samples, "gpubus_container_used_memory_bytes", "container_name")
    assert memory == {"app": 3000 << 20, "one": 7000 << 20, "two": 500 << 20}
    assert by_label(samples, "gpubus_unassigned_processes", "uuid") == {"GPU-b": 2}
    assert by_label(samples, "gpubus_used_gpu_seconds_total", "pod_namespace")["default"] > 0
    top = site.gpubus.json("top")
    assert [(r["name"], r["booked_gpus"], r["used_gpus"], r["used_mib"]) for r in top["rows"]] == [
        ("default/web", 0.3, 0, 3000),
        ("default/batch", 0.35, 0.7, 7500),
    ]
    (report,) = top["nodes"]
    strays = [(one["pid"], one["command"], one.get("pod")) for one in report["unassigned"]]
    assert strays == [(stray.pid, "sh", "default/plain"), (1, "bash", None)]
    assert "default/batch, container two, is left alone" in json.dumps(report["problems"])
    site.agent.wait_for_output("its layout is not known (version 1.9")

    def told():
        return high_file.utilization_switch, low_file.utilization_switch, low_file.recent_kernel < 0

    wait_until(lambda: told() == (0, 0, False))
    compute(20)
    wait_until(lambda: told() == (0, 1, True))
    assert "paused for a higher priority" in site.gpubus.run("top").stdout
    compute(0)
    wait_until(lambda: told() == (0, 0, False))
    site.agent.stop()
    assert told() == (1, 1, False)

    compute(20)
    site.start_agent(*flags, serving=False)
    wait_until(lambda: told() == (0, 1, True))
    site.agent.kill()
    wait_until(lambda: low_file.recent_kernel == 0)
    assert (unknown_file.utilization_switch, unknown_file.recent_kernel) == (1, 2)
