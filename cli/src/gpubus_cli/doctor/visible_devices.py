"""Whether a pod can take every GPU by setting NVIDIA_VISIBLE_DEVICES, as CUDA's images do."""

import re
import tomllib
from collections.abc import Iterator
from pathlib import Path

from gpubus_cli.doctor.finding import Finding

_CHECK = "visible-devices"
_SWITCH = "accept-nvidia-visible-devices-envvar-when-unprivileged"  # on unless set
_RUNTIME_CONFIGS = (
    "etc/containerd/**/*.toml",
    "var/lib/rancher/*/agent/etc/containerd/**/*.toml",
    "etc/crio/crio.conf",
    "etc/crio/crio.conf.d/*",
    "etc/containers/oci/hooks.d/*.json",
    "usr/share/containers/oci/hooks.d/*.json",
    "run/containers/oci/hooks.d/*.json",
)
# The folder of the toolkit's runtime or hook, from a line that is not commented out.
_PROGRAM = re.compile(
    r"""^[^#\n]*?["']((?:/[^"'\n]*/)?)nvidia-container-(?:runtime|toolkit)[\w.-]*["']""",
    re.MULTILINE,
)


def check_visible_devices(root: Path) -> Finding:
    try:
        configs = sorted(set(_toolkit_configs(root)))
        accepting = [path for path in configs if _accepts(root / path)]
    except (OSError, ValueError) as error:
        why = f"The runtime's settings cannot be read: {error}."
        return Finding(_CHECK, "warning", why, "mend that file, or run this as root.")
    if accepting:
        return Finding(
            _CHECK,
            "warning",
            "NVIDIA's runtime obeys NVIDIA_VISIBLE_DEVICES. Admission overrides it, but a pod that "
            "is older than gpubus, or came while the allocator was down, may see every GPU.",
            f"put `{_SWITCH} = false` at the top of /{accepting[0]}. With the GPU Operator, set "
            f"{_SWITCH.upper().replace('-', '_')}=false in toolkit.env.",
        )
    if configs:
        return Finding(_CHECK, "ok", "NVIDIA's runtime ignores the variable in unprivileged pods.")
    return Finding(_CHECK, "ok", "Neither containerd nor CRI-O is set to use NVIDIA's runtime.")


def _toolkit_configs(root: Path) -> Iterator[Path]:
    for pattern in _RUNTIME_CONFIGS:
        for path in root.glob(pattern):
            for folder in _PROGRAM.findall(path.read_text()):
                # The GPU Operator keeps the settings beside the programs.
                own = Path(folder.lstrip("/"), ".config/nvidia-container-runtime/config.toml")
                usual = Path("etc/nvidia-container-runtime/config.toml")
                yield own if (root / own).exists() else usual


def _accepts(config: Path) -> bool:
    return not config.exists() or tomllib.loads(config.read_text()).get(_SWITCH) is not False
