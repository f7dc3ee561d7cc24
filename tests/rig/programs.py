"""Programs fetched on first use into the user's cache folder."""

import asyncio
import fcntl
import functools
import os
import platform
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gpubus_cli.install.debian import cache_dir, unpack

KUBERNETES = "1.34.3"
_SERVER = f"kubernetes-server=={KUBERNETES}"
CONDA_PACKAGES = {
    "etcd": "etcd==3.4.16",
    "kube-apiserver": _SERVER,
    "kube-scheduler": _SERVER,
    "kube-controller-manager": _SERVER,
    "kubelet": _SERVER,
    "kube-proxy": _SERVER,
    "coredns": "coredns==1.8.4",
    "kubectl": f"kubernetes-client=={KUBERNETES}",
    "helm": "kubernetes-helm==4.2.0",
    "docker-compose": "docker-compose==5.5.1",
}


@functools.cache
def program(name):
    """The path of a program from conda-forge."""
    spec = CONDA_PACKAGES[name]
    prefix = cache_dir() / "programs" / spec.replace("==", "-")
    complete = prefix / ".complete"
    prefix.mkdir(parents=True, exist_ok=True)
    with (prefix.parent / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not complete.exists():
            with ThreadPoolExecutor(1) as thread:  # The caller may be inside an event loop.
                thread.submit(asyncio.run, _install(spec, prefix)).result()
            complete.touch()
    return prefix / "bin" / name


async def _install(spec, prefix):
    import rattler

    records = await rattler.solve(
        ["conda-forge"], [spec], virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, prefix, show_progress=False)


def container_tools():
    """A folder laid out like / with runc, the CNI plugins and a static busybox."""
    packages = ["runc", "containernetworking-plugins", "busybox-static"]
    return unpack(packages, cache_dir() / "container-tools")


def containerd_folder():
    """CONTAINERD may name another containerd, which has ctr and the runc shim beside it."""
    if chosen := os.environ.get("CONTAINERD"):
        return Path(chosen).parent
    return unpack(["containerd"], cache_dir() / "containerd", source=debian_13_source()) / "usr/bin"


def debian_13_source():
    """Debian 12's containerd has no CDI, for one. Debian 13's Go programs run on 12."""
    if platform.freedesktop_os_release().get("VERSION_CODENAME") != "bookworm":
        return None
    query = ["indextargets", "--no-release-info", "--format=$(REPO_URI)", "Release: bookworm"]
    mirror = subprocess.check_output(["apt-get", *query], text=True).split()[0]
    return f"deb {mirror} trixie main"
