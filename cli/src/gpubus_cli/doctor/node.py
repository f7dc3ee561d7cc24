"""Checks of the machine that the command runs on: its driver, runtime and device plugins."""

import asyncio
import re
import socket
from pathlib import Path
from typing import Annotated

import msgspec

from gpubus.base.settings import AscendChips, Settings, about
from gpubus.pods.resource_names import ASCEND_PREFIX
from gpubus.protocol.inventory import Inventory
from gpubus_cli.doctor.finding import Finding
from gpubus_cli.doctor.visible_devices import check_visible_devices
from gpubus_cli.output.render import counted
from gpubus_node_agent.delivery import DeliverySettings
from gpubus_node_agent.delivery.cdi import nvidia_spec
from gpubus_node_agent.delivery.device_plugin.tokens import TOKEN_PREFIX
from gpubus_node_agent.delivery.kubelet import checkpoint
from gpubus_node_agent.delivery.kubelet.runtime import cdi_problem
from gpubus_node_agent.driver.base import DriverUnavailableError
from gpubus_node_agent.driver.worker import Options, Polled, Surveyed
from gpubus_node_agent.driver.worker_client import start_worker
from gpubus_node_agent.hardware.supervisor import find_driver_root
from gpubus_node_agent.settings import HardwareSettings

_AGENT, _HARDWARE = DeliverySettings(), HardwareSettings()
_POD_HOST_ROOT = Path("/host")
_RIVAL_SOCKET = re.compile(r"nvidia|hami|vgpu|ascend", re.IGNORECASE)
_ON_THE_NODE = "run this on a GPU node, or in its agent's pod."


class NodeCheckSettings(Settings, frozen=True, kw_only=True):
    host_root: Annotated[Path | None, about("The node's root. Default: /host, else /.")] = None
    driver_root: Annotated[Path | None, about("As for node-agent.")] = None
    kubelet_dir: Annotated[Path, about("As for node-agent.")] = _AGENT.kubelet_dir
    cdi_dir: Annotated[Path, about("As for node-agent.")] = _AGENT.cdi_dir
    runtime_socket: Annotated[Path | None, about("As for node-agent.")] = None
    nvidia_cdi_spec: Annotated[Path | None, about("As for node-agent.")] = None
    ascend_chips: AscendChips = None


class _Registered(msgspec.Struct, rename="pascal"):
    registered_devices: dict[str, list[str] | None] | None = None


class _Checkpoint(msgspec.Struct, rename="pascal"):
    data: _Registered


async def check_node(options: NodeCheckSettings, fleet: list[Inventory]) -> list[Finding]:
    plugin_dir = DeliverySettings(kubelet_dir=options.kubelet_dir).plugin_dir
    try:
        has_kubelet = plugin_dir.is_dir()
    except PermissionError:
        has_kubelet = False
    # Without a driver, this may be just the machine from which somebody looks at a fleet.
    needs_driver = not fleet or (has_kubelet and not all(one.simulated for one in fleet))
    driver, nvidia_version = await _driver(options, needs_driver)
    if not has_kubelet:
        why, names = "No kubelet is in reach here.", ("cdi", "plugins", "visible-devices")
        return [driver, *(Finding(name, "skipped", why, _ON_THE_NODE) for name in names)]
    root = options.host_root or (_POD_HOST_ROOT if _POD_HOST_ROOT.is_dir() else Path("/"))
    cdi = await _cdi(options, nvidia_version)
    return [driver, cdi, _rival_plugins(plugin_dir), check_visible_devices(root)]


async def _driver(options: NodeCheckSettings, needed: bool) -> tuple[Finding, str | None]:
    """Also the driver's version, if it is NVIDIA's."""
    worker_options = Options(
        driver_root=str(options.driver_root or find_driver_root()),
        capabilities=str(_HARDWARE.mig_capabilities),
        ascend_chips=str(options.ascend_chips) if options.ascend_chips else None,
        poll_seconds=_HARDWARE.poll_seconds,
        hang_seconds=_HARDWARE.hang_seconds,
    )
    polls: dict[str, Polled] = {}
    try:
        async with (
            start_worker(worker_options) as worker,
            asyncio.timeout(2 * worker_options.hang_seconds),
        ):
            survey = await worker.receive()
            assert isinstance(survey, Surveyed)
            while not polls.keys() >= set(survey.gpus):
                if isinstance(report := await worker.receive(), Polled):
                    polls[report.gpu] = report
    except TimeoutError:
        return Finding("driver", "failed", "Calls to the driver hang.", "reboot the node."), None
    except DriverUnavailableError as error:
        if not needed:
            return Finding("driver", "skipped", "This machine has no driver.", _ON_THE_NODE), None
        fix = "install the driver or name its place with --driver-root; or simulate with --fleet."
        return Finding("driver", "failed", f"No GPU driver: {error}.", fix), None
    nvidia = any(poll.card and poll.card.gpu.vendor == "nvidia" for poll in polls.values())
    version = survey.driver_version
    errors = [f"{poll.gpu}: {poll.error}" for poll in polls.values() if not poll.card]
    if errors := errors + [f"a card that it counts: {why}" for why in survey.unopened]:
        problem = f"Driver {version} cannot read {'; '.join(errors)}."
    elif not polls:
        problem = f"Driver {version} sees no card."
    else:
        found = Finding("driver", "ok", f"Driver {version} sees {counted(len(polls), 'card')}.")
        return found, version if nvidia else None
    fix = "look for the cause with `dmesg | gpubus scan -`; a container must be privileged."
    return Finding("driver", "failed", problem, fix), version if nvidia else None


async def _cdi(options: NodeCheckSettings, nvidia_version: str | None) -> Finding:
    problem = await cdi_problem(options.runtime_socket)
    if not problem and nvidia_version:
        path = options.nvidia_cdi_spec or nvidia_spec.find_spec(options.cdi_dir)
        spec = nvidia_spec.read_spec(path)
        problem = spec if isinstance(spec, str) else nvidia_spec.why_outdated(spec, nvidia_version)
    if not problem:
        return Finding("cdi", "ok", "The container runtime applies CDI.")
    cause, _, fix = problem.rpartition("; ")
    if not cause:
        cause, fix = problem, "start the runtime, or name its socket with --runtime-socket"
    return Finding("cdi", "failed", f"No container can get a card: {cause}.", f"{fix}.")


def _rival_plugins(plugin_dir: Path) -> Finding:
    """Kubelet lets the plugin that registered last have a resource, and tells neither."""
    try:
        others = [
            path.name
            for path in sorted(plugin_dir.iterdir())
            if path.name != "kubelet.sock"
            and not path.name.startswith("gpubus-")
            and _is_listening(path)
        ]
    except PermissionError:
        return Finding("plugins", "skipped", f"{plugin_dir} cannot be read.", "run this as root.")
    rivals = [name for name in others if _RIVAL_SOCKET.search(name)]
    if rivals := rivals or (others if _another_has_registered(plugin_dir) else []):
        return Finding(
            "plugins",
            "failed",
            f"Another device plugin offers this node's cards, at {', '.join(rivals)}.",
            "keep its DaemonSet off this node (for the GPU Operator, label the node "
            "nvidia.com/gpu.deploy.device-plugin=false), then restart the agent.",
        )
    return Finding("plugins", "ok", "No other device plugin offers this node's cards.")


def _is_listening(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as client:
        client.setblocking(False)
        return path.is_socket() and client.connect_ex(str(path)) == 0


def _another_has_registered(plugin_dir: Path) -> bool:
    try:
        data = (plugin_dir / checkpoint.FILE_NAME).read_bytes()
        registered = msgspec.json.decode(data, type=_Checkpoint).data.registered_devices
    except (OSError, msgspec.DecodeError):
        return False
    return any(
        resource.startswith(("nvidia.com/gpu", "nvidia.com/mig-", ASCEND_PREFIX))
        and ids
        and not any(one.startswith(TOKEN_PREFIX) for one in ids)
        for resource, ids in (registered or {}).items()
    )
