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
    # From containerd 2.2, leaving the switch unset means on.
    enable_cdi: bool | None = msgspec.field(default=False, name="enableCDI")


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
    config = msgspec.json.decode(status.info.get("config", "{}"), type=_ContainerdConfig)
    if config.enable_cdi is False:
        return f"CDI is switched off in {version.runtime_name}; set enable_cdi = true"
    return None
