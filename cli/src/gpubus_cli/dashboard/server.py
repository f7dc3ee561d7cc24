"""The page and its data over HTTP. There is no login, so by default only this machine gets in."""

import ipaddress
from pathlib import Path
from typing import Annotated

import structlog
from aiohttp import web
from aiohttp.typedefs import Handler

from gpubus.base.errors import UserError
from gpubus.base.settings import BusSettings, Port, Settings, about
from gpubus.http.probes import listening
from gpubus.protocol.messages import encode
from gpubus_cli.dashboard.follower import Follower

log = structlog.get_logger()

NODES_PER_PAGE = 30

_PAGE = Path(__file__).with_name("page")
_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
    "/views.js": ("views.js", "text/javascript"),
    "/icon.svg": ("icon.svg", "image/svg+xml"),
}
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
        name, kind = _FILES[request.path]
        return web.Response(body=(_PAGE / name).read_bytes(), content_type=kind, charset="utf-8")

    async def fleet(request: web.Request) -> web.Response:
        board, query, waiting = follower.board(), request.query, follower.waiting
        nodes = board.matching(query.get("search", ""), "problems" in query)
        pages = max(1, -(-len(nodes) // NODES_PER_PAGE))
        asked = query.get("page", "")[:9]
        page = min(int(asked), pages - 1) if asked.isdecimal() else 0
        overview = [
            (one.name, one.state, 100 * one.totals["booked_mib"] // (one.totals["memory_mib"] or 1))
            for one in (nodes if pages > 1 else ())
        ]
        return _json(
            {
                "problem": follower.problem(),
                "totals": {**board.totals, "nodes": len(board.nodes), "waiting": waiting.total},
                "paging": {"page": page, "pages": pages, "size": NODES_PER_PAGE, "of": len(nodes)},
                "nodes": nodes[page * NODES_PER_PAGE :][:NODES_PER_PAGE],
                "overview": overview,
                "waiting": [(f"{one.namespace}/{one.name}", one.message) for one in waiting.pods],
                "feed": board.feed(),
            }
        )

    async def card(request: web.Request) -> web.Response:
        node = follower.board().nodes.get(request.query.get("node", ""))
        uuid = request.query.get("uuid")
        parts = [one for one in (node.cards if node else ()) if uuid in (one.uuid, one.gpu)]
        if not parts:
            raise web.HTTPNotFound(text="The node no longer lists this card.")
        found = next((one for one in parts if one.label != "healthy"), parts[0])
        try:
            return _json({"card": found, "history": (await follower.history(found.gpu))[::-1]})
        except UserError as error:
            return _json({"card": found, "history": [], "problem": str(error)})

    app = web.Application(middlewares=[check_host])
    app.on_response_prepare.append(add_headers)
    app.add_routes([web.get("/api/fleet", fleet), web.get("/api/card", card)])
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
