"""Finds the container that a process runs in."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from gpubus.kube.objects import Pod
from gpubus_node_agent.driver.cgroups import pod_uids

_CONTAINER_ID = re.compile(r"[0-9a-f]{64}")


class Owner(Struct, frozen=True, gc=False):
    """All empty for a process that is in no pod."""

    pod_uid: str = ""
    container: str = ""  # empty until kubelet has reported the container's id
    container_id: str = ""


class Owners:
    """Reads /proc/PID/cgroup against the ids of the node's pods and containers.

    Runtimes, cgroup drivers and cgroup versions differ only in what surrounds those ids.
    """

    def __init__(self, pods: Iterable[Pod]) -> None:
        self._uids = set()
        self._by_id = {}
        for pod in pods:
            self._uids.add(uid := pod.metadata.uid)
            for status in pod.all_statuses:
                container_id = status.container_id.rpartition("/")[2]
                self._by_id[container_id] = Owner(uid, status.name, container_id)

    def of_process(self, pid: int) -> Owner | None:
        """None if it has ended, or is hidden from the agent."""
        cgroups = _read(pid, "cgroup")
        return None if cgroups is None else self.of_cgroups(cgroups)

    def of_cgroups(self, text: str) -> Owner:
        # The outermost names count: a tenant that may make cgroups can give them any name.
        known = (self._by_id.get(found) for found in _CONTAINER_ID.findall(text))
        container = next(filter(None, known), Owner())
        outside = text.partition(container.container_id)[0] if container.container_id else text
        # Without `cgroupsPerQOS`, and for a static pod, the path has no UID that the API knows.
        uid = next((uid for uid in pod_uids(outside) if uid in self._uids), container.pod_uid)
        return container if uid == container.pod_uid else Owner(uid)


def command_of(pid: int) -> str:
    return (_read(pid, "comm") or "").rstrip("\n")


def sees_only_own_pod() -> bool:
    """Without hostPID the driver leaves other pods' processes out, and says nothing of it."""
    with suppress(OSError):
        in_pod = "KUBERNETES_SERVICE_HOST" in os.environ
        return in_pod and Path("/proc/1/ns/mnt").samefile("/proc/self/ns/mnt")
    return False


def _read(pid: int, name: str) -> str | None:
    try:
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    except OSError:
        return None
