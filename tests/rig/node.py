"""A real Kubernetes node: kubelet and containerd in namespaces of their own."""

import contextlib
import json
import os
import sys
from pathlib import Path

from tests.rig.image import busybox_image
from tests.rig.namespaces import ADDRESS
from tests.rig.programs import container_tools, containerd_folder, program
from tests.rig.waiting import wait_until

IMAGE = "rig.test/busybox:1"
_CONTAINERD = """
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{image}"
enable_cdi = {cdi}
disable_cgroup = true
disable_apparmor = true
disable_hugetlb_controller = true
restrict_oom_score_adj = true
containerd.snapshotter = "native"
cni.bin_dir = "{tools}/usr/lib/cni"
cni.conf_dir = "{folder}/cni"
"""
_NETWORK = {
    "cniVersion": "1.0.0",
    "name": "pods",
    "plugins": [{"type": "bridge", "ipam": {"type": "host-local", "subnet": "10.88.0.0/16"}}],
}
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "failSwapOn": False,
    "localStorageCapacityIsolation": False,
    "evictionHard": {"memory.available": "1Mi"},
    "imageGCHighThresholdPercent": 100,
    "makeIPTablesUtilChains": False,
    "resolvConf": "/dev/null",
    "nodeStatusUpdateFrequency": "1s",
    "eventRecordQPS": 0,
    "kubeAPIQPS": 1000,
    "kubeAPIBurst": 1000,
    "enableServer": False,
    "authentication": {"webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "crashLoopBackOff": {"maxContainerRestartPeriod": "1s"},
}


class Node:
    """Joins `cluster` under the hostname of `namespaces`. Its pods can run `IMAGE`."""

    def __init__(self, namespaces, cluster, *, image_env=()):
        self.namespaces = namespaces
        self.cluster = cluster
        self.name = namespaces.hostname
        self.folder = namespaces.folder
        self.path = namespaces.path
        self._image_env = image_env
        self._tools = tools = container_tools()
        runc_folder = self._wrap_runc() if os.environ.get("CONTAINERD") else tools / "usr/sbin"
        self._env = {"PATH": f"{containerd_folder()}:{runc_folder}:{os.environ['PATH']}"}
        self.containerd = namespaces.process(
            "containerd",
            ["containerd", f"--config={self.folder}/containerd.toml", "--log-level=info"],
            env=self._env,
            ready=lambda process: "containerd successfully booted" in process.output,
        )
        self.kubelet = namespaces.process(
            "kubelet",
            [
                program("kubelet"),
                f"--config={self.folder}/kubelet.json",
                f"--kubeconfig={cluster.kubeconfig}",
                f"--node-ip={ADDRESS}",
            ],
            env=self._env,
        )

    def __enter__(self):
        self._configure()
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._way_to_api_server())
            stack.enter_context(self.containerd)
            self._import_image()
            stack.enter_context(self.kubelet)
            self.kubelet.wait_until(self._ready, timeout_s=120)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def allocatable(self, resource):
        return int(self.cluster.get("Node", self.name)["status"]["allocatable"].get(resource, 0))

    def logs(self, pod, container):
        """What each kept run of a container has printed, by restart count."""
        meta = pod["metadata"]
        folder = self.path(f"/var/log/pods/{meta['namespace']}_{meta['name']}_{meta['uid']}")
        runs = {}
        for log in (folder / container).glob("*.log"):
            with contextlib.suppress(FileNotFoundError):  # Kubelet removes old runs.
                lines = log.read_text().splitlines()
                runs[int(log.stem)] = [line.split(" ", 3)[-1] for line in lines]
        return runs

    def kill_container(self, pod, container):
        """End a running container as a crash would."""

        def running():
            meta = pod["metadata"]
            status = self.cluster.get("Pod", meta["name"], meta["namespace"])["status"]
            own = (s for s in status.get("containerStatuses", []) if s["name"] == container)
            return next((s["containerID"] for s in own if "running" in s["state"]), None)

        task = wait_until(running).removeprefix("containerd://")
        self._ctr("tasks", "kill", "--signal=SIGKILL", task)

    def has_cdi_switch(self):
        return "enable_cdi" in self.namespaces.run("containerd", "config", "default", env=self._env)

    def switch_cdi(self, on):
        """Restart containerd with CDI on or off. Running containers stay."""
        self._configure(cdi=on)
        self.containerd.restart()

    def remove_pods(self):
        """Delete every pod, and wait until kubelet has stopped them."""
        self.cluster.delete("Pod", grace_s=1)
        wait_until(lambda: not self.cluster.list("Pod", "default"), timeout_s=120, interval_s=0.2)

    def _way_to_api_server(self):
        return self.namespaces.relay(self.cluster.port)

    def _wrap_runc(self):
        script = Path(__file__).with_name("runc_without_cgroups.py")
        command = f"{sys.executable} -IS {script} {self._tools}/usr/sbin/runc"
        (folder := self.folder / "bin").mkdir(exist_ok=True)
        (folder / "runc").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (folder / "runc").chmod(0o755)
        return folder

    def _configure(self, cdi=True):
        (self.folder / "containerd.toml").write_text(
            _CONTAINERD.format(
                image=IMAGE, cdi=json.dumps(cdi), tools=self._tools, folder=self.folder
            )
        )
        (self.folder / "cni").mkdir(exist_ok=True)
        (self.folder / "cni/pods.conflist").write_text(json.dumps(_NETWORK))
        gates = {"KubeletInUserNamespace": True, "KubeletCrashLoopBackOffMax": True}
        kubelet = _KUBELET | {"featureGates": gates | self.cluster.feature_gates}
        (self.folder / "kubelet.json").write_text(json.dumps(kubelet))

    def _import_image(self):
        busybox = next(self._tools.glob("**/bin/busybox"))
        archive = busybox_image(self.folder / "image.tar", IMAGE, busybox, env=self._image_env)
        self._ctr("images", "import", "--local", "--snapshotter=native", archive)

    def _ctr(self, *args):
        self.namespaces.run("ctr", "--namespace=k8s.io", *args, env=self._env)

    def _ready(self):
        node = self.cluster.get("Node", self.name) or {"status": {}}
        conditions = node["status"].get("conditions", [])
        return any(c["type"] == "Ready" and c["status"] == "True" for c in conditions)
