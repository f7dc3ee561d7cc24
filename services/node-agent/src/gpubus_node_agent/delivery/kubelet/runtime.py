"""Asks the container runtime whether it applies CDI. One that does not drops the names silently."""

from pathlib import Path

import grpc
import msgspec

from gpubus_node_agent.delivery.kubelet import kubelet_pb2 as pb
from gpubus_node_agent.delivery.kubelet.rpc import call, connect

_USUAL_SOCKETS = (
    Path("/run/k3s/containerd/containerd.sock"),
    Path("/run/crio/crio.sock"),
    Path("/run/containerd/containerd.sock"),  # last, since Docker brings one as well
)
_SERVICE = "/runtime.v1.RuntimeService"


class _ContainerdConfig(msgspec.Struct):
    # From containerd 2.2 an unset switch means on, and 2.4 has no switch.
    enable_cdi: bool | None = msgspec.field(default=None, name="enableCDI")
    # Every version that knows CDI has this key, if only as null.
    spec_dirs: object = msgspec.field(default=msgspec.UNSET, name="cdiSpecDirs")


async def cdi_problem(socket: Path | None) -> str | None:
    socket = socket or next((path for path in _USUAL_SOCKETS if path.exists()), None)
    if socket is None:
        return "no container runtime was found, so CDI cannot be checked; set --runtime-socket"
    try:
        async with connect(socket) as channel:
            version = await call(channel, f"{_SERVICE}/Version", pb.Empty(), pb.RuntimeVersion)
            if version.runtime_name == "cri-o":
                return None
            verbose = pb.RuntimeStatusRequest(verbose=True)
            status = await call(channel, f"{_SERVICE}/Status", verbose, pb.RuntimeStatus)
    except grpc.aio.AioRpcError as error:
        return f"the runtime at {socket} does not say whether CDI is on ({error.code().name})"
    return config_problem(version.runtime_name, status.info.get("config", "{}"))


def config_problem(runtime: str, config_json: str) -> str | None:
    config = msgspec.json.decode(config_json, type=_ContainerdConfig)
    if config.enable_cdi is False:
        return f"CDI is switched off in {runtime}; set enable_cdi = true"
    if config.enable_cdi is None and config.spec_dirs is msgspec.UNSET:
        return f"this {runtime} has no CDI; use containerd 1.7 or later, or CRI-O"
    return None
