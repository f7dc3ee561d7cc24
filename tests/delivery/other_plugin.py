"""`other_plugin.py ID...` serves nvidia.com/gpu with the answers of NVIDIA's or HAMi's plugin.

Like NVIDIA's, it answers with the cards that the ids name. Like HAMi's, it ignores them when
HAMI_ANSWER holds a JSON object of variables.
"""

import asyncio
import json
import os
import sys
from pathlib import Path

from gpubus_node_agent.delivery.kubelet import kubelet_pb2 as pb
from gpubus_node_agent.delivery.kubelet.rpc import call, connect, serve

FOLDER = Path("/var/lib/kubelet/device-plugins")


async def options(_request, _context):
    return pb.PluginOptions()


async def list_and_watch(_request, _context):
    yield pb.TokenList(tokens=[pb.Token(id=name, health="Healthy") for name in sys.argv[1:]])
    print("listed")
    await asyncio.Future()


async def allocate(request, _context):
    cards = ",".join(name.partition("::")[0] for name in request.containers[0].ids)
    env = {"NVIDIA_VISIBLE_DEVICES": cards} | json.loads(os.environ.get("HAMI_ANSWER", "{}"))
    return pb.AllocateResponse(containers=[pb.ContainerResponse(envs=env)])


async def main():
    methods = {
        "GetDevicePluginOptions": (pb.Empty, options),
        "ListAndWatch": (pb.Empty, list_and_watch),
        "Allocate": (pb.AllocateRequest, allocate),
    }
    request = pb.RegisterRequest(
        version="v1beta1", endpoint="other.sock", resource_name="nvidia.com/gpu"
    )
    async with (
        serve(FOLDER / "other.sock", {"v1beta1.DevicePlugin": methods}),
        connect(FOLDER / "kubelet.sock") as kubelet,
    ):
        await call(kubelet, "/v1beta1.Registration/Register", request, pb.Empty)
        await asyncio.Future()


if __name__ == "__main__":
    asyncio.run(main())
