"""The HTTP servers behind the webhook and the extender."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from functools import lru_cache
from ssl import SSLContext

import msgspec
import structlog
from aiohttp import web

from gpubus.http.probes import listening
from gpubus_allocator.metrics import BAD_REQUESTS

log = structlog.get_logger()

Handler = Callable[[bytes], Awaitable[object]]

# An object may be 3 MiB, and an extender call adds a name for each node.
MAX_BODY_BYTES = 8 * 2**20


def serve(
    address: str, port: int, routes: Mapping[str, Handler], tls: SSLContext | None = None
) -> AbstractAsyncContextManager[None]:
    """Each route takes a POST's body, and its result is sent as JSON."""

    async def respond(request: web.Request) -> web.Response:
        try:
            result = await routes[request.path](await request.read())
        except web.HTTPRequestEntityTooLarge:
            _refuse(request.path, f"larger than {MAX_BODY_BYTES} bytes")
            raise
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            _refuse(request.path, str(error))
            raise web.HTTPBadRequest(text=str(error)) from error
        return web.Response(body=msgspec.json.encode(result), content_type="application/json")

    app = web.Application(client_max_size=MAX_BODY_BYTES)
    app.add_routes(web.post(path, respond) for path in routes)
    return listening(app, address, port, tls)


def _refuse(path: str, cause: str) -> None:
    BAD_REQUESTS.inc()
    _log_once(path, cause[:200])


@lru_cache(maxsize=256)
def _log_once(path: str, cause: str) -> None:
    log.warning("request refused", path=path, cause=cause)
