"""The CPU time of an agent that measures and steers 80 pods on eight cards.

On a real kubelet and containerd, as root, with default periods. Each pod has a process on the
stand-in NVML and a usage file. On half the cards one pod has priority, and pauses the other nine.
The figure covers the agent and its worker, but not the time that a real driver would take.
"""

import time
from pathlib import Path

from benchmarks.figures import judge, run, show
from benchmarks.pod_start import on_a_node
from tests.delivery.pods import gpu, share, simple
from tests.delivery.running import Running, scrape
from tests.rig import free_port, wait_until
from tests.standins.hami_core import create_usage_file
from tests.standins.nvml_processes import OnGpu, set_processes

CARDS, PODS_PER_CARD = 8, 10
SCRAPE_SECONDS = 30


def cpu_seconds(pid):
    """Of a process and all below it, to the nanosecond."""
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for path in lists for child in path.read_text().split()]
    process_clock = ~pid << 3 | 2  # as clock_getcpuclockid makes it
    return time.clock_gettime(process_clock) + sum(map(cpu_seconds, children))


def percent_of_a_core(site, port):
    before = cpu_seconds(site.agent.pid)
    scrape(port)
    time.sleep(SCRAPE_SECONDS)
    return 100 * (cpu_seconds(site.agent.pid) - before) / SCRAPE_SECONDS


def start_pods(site, number):
    def start(n):
        limits = gpu(1, 4000, 10) | {"nvidia.com/priority": int(n > 0 or number % 2)}
        device = share(f"GPU-{number}::{n}", 4000, 10)
        return site.create_assigned(simple(f"p{number}-{n}", limits), app=[device])

    pods = [start(n) for n in range(PODS_PER_CARD)]
    running = [Running(site, pod, "app", "v1 systemd containerd") for pod in pods]
    for one in running:
        create_usage_file(one.usage_path)
    set_processes(site.machine, f"GPU-{number}", *(OnGpu(one.pid, 3000, 8) for one in running))


def measure(site, rounds):
    site.add_cards(*(f"GPU-{n}" for n in range(CARDS)))
    (library := site.folder / "libvgpu.so").touch()
    port = free_port()
    flags = "--enforcement=hami-core", f"--hami-core-library={library}", f"--metrics-port={port}"
    site.start(*flags, allocator=False, env={"GPUBUS_POLL_SECONDS": 10})
    for number in range(CARDS):
        start_pods(site, number)

    def all_steered():
        steered = [one for one in scrape(port) if one.name == "gpubus_container_throttle"]
        return len(steered) == CARDS * PODS_PER_CARD

    wait_until(all_steered, interval_s=2)
    time.sleep(10)  # for kubelet's last reports
    return [percent_of_a_core(site, port) for _ in range(rounds)]


def main(rounds=3):
    with on_a_node() as site:
        percent = show("agent and worker, scraped every 30 s", measure(site, rounds), "%", 2)
        judge("    % of a core", percent, at_most=1)


if __name__ == "__main__":
    run(main)
