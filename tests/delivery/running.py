"""What a test needs to put a container's process on a stand-in GPU, and to see it measured."""

import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from tests.rig import wait_until
from tests.usage.cgroups import LAYOUTS


class Running:
    """A container's first process.

    The rig may not make cgroups, so a file in one of the real layouts is mounted over the
    process's own /proc/PID/cgroup, in the rig's mount namespace.
    """

    def __init__(self, site, made, name, layout):
        def container_id():
            statuses = site.current(made)["status"].get("containerStatuses", [])
            own = (s for s in statuses if s["name"] == name and "running" in s["state"])
            return next((s["containerID"].removeprefix("containerd://") for s in own), None)

        found = wait_until(container_id, timeout_s=120, interval_s=0.2)
        task = site.node.path(f"/run/containerd/io.containerd.runtime.v2.task/k8s.io/{found}")
        self.pid = int((task / "init.pid").read_text())
        self.usage_path = site.node.path(f"/proc/{self.pid}/root/usr/local/vgpu/usage.cache")
        cgroups = site.folder / f"cgroup-{self.pid}"
        cgroups.write_text(LAYOUTS[layout](made["metadata"]["uid"], found))
        site.node.namespaces.run("mount", "--bind", cgroups, f"/proc/{self.pid}/cgroup")


def scrape(port):
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
        return [sample for family in families for sample in family.samples]
