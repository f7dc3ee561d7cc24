"""Delivery's flags."""

from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from gpubus.base.errors import UserError
from gpubus.base.settings import Settings, about
from gpubus.kube.client import has_cluster
from gpubus.pods.resource_names import ResourceSettings
from gpubus.protocol.inventory import Enforcement


class ExtraDevices(Settings, frozen=True, kw_only=True):
    """What every container with a card gets besides, under the names that NVIDIA's plugin uses."""

    imex_channel_ids: Annotated[
        tuple[Annotated[int, Meta(ge=0)], ...], about("An IMEX channel to give with every card.")
    ] = ()
    imex_required: Annotated[bool, about("Give no card while such a channel is missing.")] = False
    gds_enabled: Annotated[bool, about("Give GPUDirect Storage with every card.")] = False
    gdrcopy_enabled: Annotated[bool, about("Give GDRCopy's device with every card.")] = False
    mofed_enabled: Annotated[bool, about("Give InfiniBand's devices with every card.")] = False


class DeliverySettings(Settings, frozen=True, kw_only=True):
    """How containers get their devices, and where kubelet's and the driver's files are."""

    delivery: Annotated[
        Literal["auto", "device-plugin", "dra", "none"],
        about("How containers get devices. auto: device-plugin, given a cluster and a kubelet."),
    ] = "auto"
    kubeconfig: Annotated[Path | None, about("For use outside a pod.")] = None
    kubelet_dir: Annotated[Path, about("Kubelet's folder.")] = Path("/var/lib/kubelet")
    cdi_dir: Annotated[Path, about("Where to write CDI specs.")] = Path("/var/run/cdi")
    runtime_socket: Annotated[
        Path | None, about("The container runtime's socket, if it is not in a usual place.")
    ] = None
    nvidia_cdi_spec: Annotated[
        Path | None, about("What `nvidia-ctk cdi generate` wrote, if it is not in a usual place.")
    ] = None
    enforcement: Annotated[Enforcement, about("What keeps a pod to its part of a card.")] = (
        "hami-core"
    )
    hami_core_library: Annotated[Path, about("HAMi-core's library on the node.")] = Path(
        "/usr/local/vgpu/libvgpu.so"
    )
    mps_pipe_dir: Annotated[Path, about("The MPS daemon's pipe folder.")] = Path("/tmp/nvidia-mps")
    mps_shm_dir: Annotated[Path, about("The folder that the MPS daemon has as /dev/shm.")] = Path(
        "/run/nvidia/mps/shm"
    )
    nvidia_plugin_config: Annotated[
        Path | None,
        about("The configuration of NVIDIA's device plugin: a file, or a folder of named ones."),
    ] = None
    nvidia_plugin_default: Annotated[
        str | None, about("The file in that folder for nodes whose label names none.")
    ] = None
    extras: ExtraDevices = ExtraDevices()
    resources: ResourceSettings = ResourceSettings()

    def __post_init__(self) -> None:
        if self.delivery in ("device-plugin", "dra") and not has_cluster(self.kubeconfig):
            raise UserError(f"--delivery {self.delivery} needs a cluster: give --kubeconfig")
        if self.nvidia_plugin_config and self.mode != "device-plugin":
            raise UserError("--nvidia-plugin-config needs --delivery device-plugin")

    @property
    def plugin_dir(self) -> Path:
        return self.kubelet_dir / "device-plugins"

    @property
    def work_dir(self) -> Path:
        """For files that matter only until a reboot. Runtimes do not look into subfolders."""
        return self.cdi_dir.absolute() / "gpubus"

    @property
    def vnpu_dir(self) -> Path:
        return self.work_dir / "vnpus"

    @property
    def mode(self) -> Literal["none", "device-plugin", "dra"]:
        if self.delivery != "auto":
            return self.delivery
        has_kubelet = has_cluster(self.kubeconfig) and self.plugin_dir.is_dir()
        return "device-plugin" if has_kubelet else "none"
