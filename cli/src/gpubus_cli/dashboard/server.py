"""The page and its data over HTTP. There is no login, so by default only this machine gets in."""

import ipaddress
from pathlib import Path
from typing import Annotated

import structlog
from aiohttp import web
from aiohttp.typedefs import Handler

from gpubus.base.settings import BusSettings, Port, Settings, about
from gpubus.http.probes import listening
from gpubus.protocol.messages import encode
from gpubus_cli.dashboard import details, views
from gpubus_cli.dashboard.follower import Follower

log = structlog.get_logger()

_PAGE = Path(__file__).with_name("page")
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_FILES = {f"/{file.name}": file for file in _PAGE.iterdir() if file.suffix in _TYPES}
_FILES["/"] = _FILES.pop("/index.html")
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


class DashboardSettings(Settings, frozen=True, kw_only=True):
    listen_address: Annotated[
        str, about("The address to listen on. The page has no login.", min_length=1)
    ] = "127.0.0.1"
    port: Annotated[Port, about("The port to listen on.")] = 8080
    allowed_hosts: Annotated[
        tuple[str, ...], about("Names by which browsers reach it, besides localhost and addresses.")
    ] = ()
    bus: BusSettings = BusSettings()


async def dashboard(settings: DashboardSettings) -> None:
    """Serve a read-only live page of the fleet, until Ctrl-C."""
    follower, address = Follower(), settings.listen_address
    names = {"localhost", address.lower(), *map(str.lower, settings.allowed_hosts)}
    async with listening(_application(follower, names), address, settings.port):
        log.info(
            "ready", url=f"http://{f'[{address}]' if ':' in address else address}:{settings.port}"
        )
        await follower.run(settings.bus)


def _application(follower: Follower, host_names: set[str]) -> web.Application:
    @web.middleware
    async def check_host(request: web.Request, handler: Handler) -> web.StreamResponse:
        if not _is_ours(request, host_names):
            raise web.HTTPMisdirectedRequest(text="Add this host name to --allowed-hosts.\n")
        return await handler(request)

    async def add_headers(_: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(_HEADERS)

    async def file(request: web.Request) -> web.Response:
        file = _FILES[request.path]
        return web.Response(
            body=file.read_bytes(), content_type=_TYPES[file.suffix], charset="utf-8"
        )

    async def fleet(request: web.Request) -> web.Response:
        await follower.update()
        return _json(await views.page(follower, views.read_address(request.query)))

    async def card(request: web.Request) -> web.Response:
        await follower.update()
        query = request.query
        return _json(await details.card(follower, query.get("node", ""), query.get("card", "")))

    async def pod(request: web.Request) -> web.Response:
        return _json(await details.pod(follower, request.query.get("pod", "")))

    app = web.Application(middlewares=[check_host])
    app.on_response_prepare.append(add_headers)
    app.add_routes(web.get(f"/api/{one.__name__}", one) for one in (fleet, card, pod))
    app.add_routes(web.get(path, file) for path in _FILES)
    return app


def _is_ours(request: web.Request, names: set[str]) -> bool:
    """Any site can point its own name at this machine and so read from it, but not an address."""
    try:
        host = request.url.host or ""
        return host in names or bool(ipaddress.ip_address(host))
    except ValueError:
        return False


def _json(value: object) -> web.Response:
    return web.Response(body=encode(value), content_type="application/json")
