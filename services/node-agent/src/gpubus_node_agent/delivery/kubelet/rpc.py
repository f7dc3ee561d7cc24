"""gRPC over Unix sockets, by method name."""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from inspect import isasyncgenfunction
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import grpc
from google.protobuf.message import Message

from gpubus.base.errors import UserError

M = TypeVar("M", bound=Message)

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"
# By method name: the request's type and the handler. A generator answers with a stream.
Methods = Mapping[str, tuple[type[Message], Callable[[Any, Context], Any]]]

_CALL_SECONDS = 15
_FINISH_SECONDS = 0.2


@asynccontextmanager
async def serve(socket: Path, services: Mapping[str, Methods]) -> AsyncIterator[None]:
    server = grpc.aio.server()
    for service, methods in services.items():
        handlers = {name: _handler(*method) for name, method in methods.items()}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])
    try:
        socket.parent.mkdir(parents=True, exist_ok=True)
        socket.unlink(missing_ok=True)
        server.add_insecure_port(f"unix:{socket}")
    except (OSError, RuntimeError) as error:
        raise UserError(f"cannot listen on {socket}; check --kubelet-dir ({error})") from error
    await server.start()
    try:
        yield
    finally:
        await server.stop(_FINISH_SECONDS)


def connect(socket: Path) -> grpc.aio.Channel:
    # grpcio would send the socket's path as the authority, which strict servers refuse.
    options = [("grpc.default_authority", "localhost"), ("grpc.use_local_subchannel_pool", 1)]
    return grpc.aio.insecure_channel(f"unix:{socket}", options)


async def call(channel: grpc.aio.Channel, method: str, request: Message, answer: type[M]) -> M:
    stub: Any = channel.unary_unary(method)
    return answer.FromString(await stub(request.SerializeToString(), timeout=_CALL_SECONDS))


def _handler(request: type[Message], behaviour: Any) -> "grpc.RpcMethodHandler[Any, Any]":
    streams = isasyncgenfunction(behaviour)
    make = grpc.unary_stream_rpc_method_handler if streams else grpc.unary_unary_rpc_method_handler
    return make(behaviour, request.FromString, lambda answer: answer.SerializeToString())
