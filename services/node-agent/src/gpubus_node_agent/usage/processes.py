"""Finds the container that a process runs in."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from gpubus.kube.objects import Pod

_CONTAINER_ID = re.compile(r"[0-9a-f]{64}")
# systemd writes a UID's dashes as underscores.
_POD_UID = re.compile(r"pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12})")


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
        # The outermost pod counts: a tenant that may make cgroups can give them any name.
        for line in text.splitlines():
            for match in _POD_UID.finditer(line):
                if (uid := match[1].replace("_", "-")) in self._uids:
                    container_id = _CONTAINER_ID.search(line, match.end())
                    owner = self._by_id.get(container_id[0]) if container_id else None
                    return owner if owner and owner.pod_uid == uid else Owner(uid)
        # Without `cgroupsPerQOS`, and for a static pod, the path has no UID that the API knows.
        known = (self._by_id.get(found) for found in _CONTAINER_ID.findall(text))
        return next(filter(None, known), Owner())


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
