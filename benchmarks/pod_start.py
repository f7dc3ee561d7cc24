"""How much longer do pods take to start when they have devices?

On a real kubelet and containerd, as root. The pods have plain and GPU init containers, sidecars
and several app containers. Those with devices go through the allocator and the agent; the same
pods without devices are created on the node directly. The order alternates.
"""

import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from benchmarks.figures import alternating, judge, run, show
from tests.delivery.driver import DEVICE_NODES
from tests.delivery.pods import container_names, mixed_pods
from tests.delivery.site import Site
from tests.rig import wait_until
from tests.rig.cluster import Cluster
from tests.rig.namespaces import Namespaces
from tests.rig.node import Node


def seconds_to_start(site, count, devices):
    """From the first creation until the last container has printed what it sees."""
    placement = {"hostNetwork": False} | ({} if devices else {"nodeName": site.node.name})
    started = time.monotonic()
    pods = [site.create(pod) for pod in mixed_pods(count, devices=devices, **placement)]
    for pod in pods:
        for name in container_names(pod):
            wait_until(lambda pod=pod, name=name: site.runs(pod, name), timeout_s=600)
    seconds = time.monotonic() - started
    for pod in pods if devices else ():
        site.assert_own_devices(pod)
    site.node.remove_pods()
    return seconds


def measure(site, count, rounds):
    site.add_cards(*(f"GPU-{n}" for n in range(8)))
    site.start(f"--replicas={max(10, count // 4)}", env={"GPUBUS_POLL_SECONDS": 10})
    seconds_to_start(site, 8, devices=True)  # warms up
    seconds = {False: [], True: []}
    for devices in alternating((True, False), rounds):
        seconds[devices].append(seconds_to_start(site, count, devices))
    return seconds


@contextmanager
def on_a_node():
    with (
        tempfile.TemporaryDirectory() as folder,
        Cluster(folder) as cluster,
        Namespaces(folder, "node-1") as namespaces,
        Node(namespaces, cluster) as node,
        Site(node, Path(folder)) as site,
    ):
        namespaces.add_devices(*DEVICE_NODES)
        yield site


def main(pods=40, rounds=5):
    with on_a_node() as site:
        seconds = measure(site, pods, rounds)
    without = show(f"{pods} pods without devices", seconds[False], "s", 1)
    judge(
        "    over those without", show("with devices", seconds[True], "s", 1) / without, at_most=1.1
    )


if __name__ == "__main__":
    run(main)
