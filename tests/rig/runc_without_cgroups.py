"""Runs runc on a container that has no cgroup: `runc_without_cgroups.py RUNC ARGUMENTS...`.

containerd 2 has lost `disable_cgroup`, and the rig may not write to the machine's cgroups.
"""

import json
import os
import sys
from pathlib import Path

if __name__ == "__main__":
    command = sys.argv[1:]
    if "--bundle" in command:
        path = Path(command[command.index("--bundle") + 1], "config.json")
        config = json.loads(path.read_text())
        for key in ("cgroupsPath", "resources"):
            config["linux"].pop(key, None)
        path.write_text(json.dumps(config))
    os.execv(command[0], command)
