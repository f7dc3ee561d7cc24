"""A service's probes and Prometheus metrics."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from ssl import SSLContext
from typing import TYPE_CHECKING, Annotated

from gpubus.base.errors import UserError
from gpubus.base.settings import Port, Settings, about

if TYPE_CHECKING:
    from aiohttp import web


class MonitoringSettings(Settings, frozen=True, kw_only=True):
    listen_address: Annotated[str, about("The address on which ports are opened.")] = "127.0.0.1"
    metrics_port: Annotated[
        Port | None, about("Serve /metrics, /livez and /readyz on this port.")
    ] = None


@asynccontextmanager
async def monitored(
    settings: MonitoringSettings, not_ready: Callable[[], str | None]
) -> AsyncIterator[None]:
    """`not_ready` gives the reason, if any. /livez runs on the service's own event loop, and so
    fails when that is stuck."""
    if settings.metrics_port is None:
        yield
        return
    from aiohttp import web
    from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, REGISTRY, generate_latest

    from gpubus.bus.metrics import BusMetrics

    async def respond(request: web.Request) -> web.Response:
        if request.path == "/metrics":
            headers = {"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
            # In a thread, since a large fleet takes seconds. Collectors copy what they iterate.
            return web.Response(body=await asyncio.to_thread(generate_latest), headers=headers)
        reason = not_ready() if request.path == "/readyz" else None
        return web.Response(status=503 if reason else 200, text=reason or "ok")

    app = web.Application()
    app.add_routes(web.get(path, respond) for path in ("/metrics", "/livez", "/readyz"))
    REGISTRY.register(bus_metrics := BusMetrics())
    try:
        async with listening(app, settings.listen_address, settings.metrics_port):
            yield
    finally:
        REGISTRY.unregister(bus_metrics)


@asynccontextmanager
async def listening(
    app: "web.Application", address: str, port: int, tls: SSLContext | None = None
) -> AsyncIterator[None]:
    from aiohttp import web

    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, address, port, ssl_context=tls).start()
        except OSError as error:
            raise UserError(f"cannot listen on {address}:{port}: {error.strerror}") from error
        yield
    finally:
        await runner.cleanup()
