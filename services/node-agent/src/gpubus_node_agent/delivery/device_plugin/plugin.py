"""Kubelet's device plugin API, for one resource."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from pathlib import Path
from typing import NoReturn, Protocol

import grpc
import structlog

from gpubus_node_agent.delivery.cdi.edits import NO_FURTHER_CARDS, WithheldError
from gpubus_node_agent.delivery.cdi.spec import qualified
from gpubus_node_agent.delivery.kubelet import kubelet_pb2 as pb
from gpubus_node_agent.delivery.kubelet.rpc import Context, Methods, call, connect, serve

log = structlog.get_logger()

# A restarted kubelet fails some pods unless their tokens are back before it readmits them.
_KUBELET_POLL_SECONDS = 0.02
_RETRY_SECONDS = 1
_FIRST_LIST_SECONDS = 15
_OPTIONS = pb.PluginOptions(pre_start_required=True)


class Owner(Protocol):
    def wake(self) -> None: ...

    def expect(self, nonce: str) -> None: ...

    async def clear_for_start(self, resource: str, tokens: frozenset[str]) -> None: ...


class Plugin:
    """Serves one resource to kubelet, and registers again whenever kubelet restarts."""

    def __init__(self, resource: str, folder: Path, owner: Owner) -> None:
        self.connected = False
        self._resource = resource
        self._owner = owner
        self._kubelet = folder / "kubelet.sock"
        self._socket = folder / f"gpubus-{resource.replace('/', '_')}.sock"
        self._tokens: frozenset[str] = frozenset()
        self._resend = asyncio.Event()
        self._listed = asyncio.Event()
        self._hung_up = asyncio.Event()

    def advertise(self, tokens: frozenset[str]) -> None:
        if tokens != self._tokens:
            self._tokens = tokens
            self.resend()

    def resend(self) -> None:
        """Kubelet rewrites its checkpoint after every list."""
        self._resend.set()

    async def run(self) -> NoReturn:
        methods: Methods = {
            "GetDevicePluginOptions": (pb.Empty, self._options),
            "ListAndWatch": (pb.Empty, self._list_and_watch),
            "Allocate": (pb.AllocateRequest, self._allocate),
            "PreStartContainer": (pb.TokenIds, self._pre_start),
        }
        while True:
            await self._kubelet_listens()  # Until then it may still delete our socket.
            async with serve(self._socket, {"v1beta1.DevicePlugin": methods}):
                try:
                    await self._stay_registered()
                except (grpc.aio.AioRpcError, TimeoutError) as error:
                    log.warning("cannot register", resource=self._resource, cause=repr(error))
                    await asyncio.sleep(_RETRY_SECONDS)

    async def _kubelet_listens(self) -> None:
        while True:
            try:
                _, writer = await asyncio.open_unix_connection(self._kubelet)
                return writer.close()
            except OSError:
                await asyncio.sleep(_KUBELET_POLL_SECONDS)

    async def _stay_registered(self) -> None:
        self._listed, self._hung_up = asyncio.Event(), asyncio.Event()
        request = pb.RegisterRequest(
            version="v1beta1",
            endpoint=self._socket.name,
            resource_name=self._resource,
            options=_OPTIONS,
        )
        async with connect(self._kubelet) as channel:
            await call(channel, "/v1beta1.Registration/Register", request, pb.Empty)
        async with asyncio.timeout(_FIRST_LIST_SECONDS):
            await self._listed.wait()
        log.info("registered with kubelet", resource=self._resource, tokens=len(self._tokens))
        self._set_connected(True)
        await self._hung_up.wait()
        log.warning("kubelet hung up", resource=self._resource)
        self._set_connected(False)

    def _set_connected(self, connected: bool) -> None:
        self.connected = connected
        self._owner.wake()

    async def _options(self, _: pb.Empty, __: Context) -> pb.PluginOptions:
        return _OPTIONS

    async def _list_and_watch(self, _: pb.Empty, __: Context) -> AsyncIterator[pb.TokenList]:
        hung_up = self._hung_up
        try:
            while True:
                self._resend.clear()
                tokens = [pb.Token(id=token, health="Healthy") for token in sorted(self._tokens)]
                yield pb.TokenList(tokens=tokens)
                self._listed.set()
                await self._resend.wait()
        finally:
            hung_up.set()

    async def _allocate(self, request: pb.AllocateRequest, _: Context) -> pb.AllocateResponse:
        """Kubelet does not say for which pod. Its checkpoint will, next to the name returned."""
        response = pb.AllocateResponse()
        for _container in request.containers:
            nonce = secrets.token_hex(16)
            self._owner.expect(nonce)
            name = pb.CdiName(name=qualified(nonce))
            response.containers.add(envs=NO_FURTHER_CARDS, cdi_devices=[name])
        return response

    async def _pre_start(self, request: pb.TokenIds, context: Context) -> pb.Empty:
        try:
            await self._owner.clear_for_start(self._resource, frozenset(request.ids))
        except WithheldError as error:
            log.warning("devices withheld", cause=str(error))
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"gpubus: {error}")
        return pb.Empty()
