"""Reads a process's pod from its /proc/PID/cgroup."""

import re

# systemd writes a UID's dashes as underscores.
POD_UID = re.compile(r"pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12})")


def pod_uids(cgroups: str) -> list[str]:
    """The outermost first."""
    return [uid.replace("_", "-") for uid in POD_UID.findall(cgroups)]
