"""What NVIDIA's GPU Operator leaves on a node, made of stand-ins.

With NVIDIA_CTK set to the real program, which has nvidia-cdi-hook beside it, that writes the spec.
"""

import os
import shutil
from pathlib import Path

from tests.delivery import driver
from tests.standins import nvml
from tests.standins.builder import build

_HOME = "/var/lib/gpubus/machine"
_ROOT = "/run/nvidia/driver"
_TOOLKIT = "/run/toolkit"
# Like the real program, it prints the spec through a temporary file.
_STAND_IN = f"""#!/bin/sh -e
case "$*" in *--driver-root={_ROOT}*) ;; *) exit 1;; esac
draft=$(mktemp /tmp/spec-XXXXXX)
cp {_TOOLKIT}/spec.yaml $draft
cat $draft
rm $draft"""


def install_gpu_operator_files(node, folder):
    """Returns the chart's values that point the agent at the stand-ins."""
    # The chart has kubelet make /etc/cdi, which must not appear on this machine.
    overlay = "lowerdir=/etc,upperdir=/run/etc/upper,workdir=/run/etc/work,userxattr"
    node.namespaces.run("mkdir", "-p", "/run/etc/upper", "/run/etc/work", _TOOLKIT)
    node.namespaces.run("mount", "-t", "overlay", "overlay", "-o", overlay, "/etc")
    node.namespaces.add_devices(*driver.DEVICE_NODES)
    machine = nvml.NvmlMachine(node.path(_HOME))
    machine.add_card("GPU-real")
    shutil.copytree(machine.library_folder, node.path(f"{_ROOT}/usr/lib64"))
    files = {
        f"{_ROOT}/usr/bin/nvidia-smi": "",
        f"{_TOOLKIT}/nvidia-ctk": _STAND_IN,
        f"{_TOOLKIT}/spec.yaml": driver.toolkit_spec(machine).replace(str(machine.folder), _HOME),
        "/run/nvidia/validations/toolkit-ready": "",
        "/run/nvidia/validations/driver-ready": f"NVIDIA_DRIVER_ROOT={_ROOT}\nNVIDIA_DEV_ROOT=/",
    }
    if program := os.environ.get("NVIDIA_CTK"):
        files |= _real_toolkit(node, Path(program), folder, machine.driver.driver_version.decode())
    for name, text in files.items():
        node.path(name).parent.mkdir(parents=True, exist_ok=True)
        node.path(name).write_text(text + "\n")
        node.path(name).chmod(0o755)
    agent = {
        "gpuOperatorToolkitDir": _TOOLKIT,
        "env": [{"name": "NVML_STANDIN", "value": _HOME}],
        "settings": {"kernel-log": f"{_HOME}/kmsg", "boot-id-file": f"{_HOME}/boot_id"},
    }
    return {"agent": agent}


def _real_toolkit(node, program, folder, driver_version):
    sources = (Path(nvml.__file__).with_name(name) for name in ("nvml.c", "nvml_toolkit.c"))
    (folder / "nvml.c").write_text("".join(source.read_text() for source in sources))
    library = build(folder / "nvml.c", "libnvidia-ml.so.1") / "libnvidia-ml.so.1"
    shutil.copy(library, node.path(f"{_ROOT}/usr/lib64"))
    files = {f"{_ROOT}/usr/lib64/libcuda.so.{driver_version}": f"driver {driver_version}"}
    for name in ("nvidia-ctk", "nvidia-cdi-hook"):
        real = f"{_TOOLKIT}/{name}.real"
        shutil.copy(program.with_name(name), node.path(real))
        files[f"{_TOOLKIT}/{name}"] = f'#!/bin/sh\nNVML_STANDIN={_HOME} exec {real} "$@"'
    return files
