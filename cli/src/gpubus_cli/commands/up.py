"""`gpubus up`: NATS and the three services as separate processes on this machine."""

import asyncio
import ctypes
import os
import re
import signal
import sys
import tempfile
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

import msgspec

from gpubus.base.errors import UserError
from gpubus.base.settings import BusSettings, Settings, about
from gpubus.runtime.tasks import first_of, together
from gpubus_cli.install.nats_server import find_nats_server
from gpubus_cli.output.render import note

_STOP_SECONDS = 25
_REACH_SECONDS = 2
_LISTENING = re.compile(r"Listening for client connections on (\S+)")
_LAST_WORDS = re.compile(r"(?:^Error:|\[FTL\]|^\w*(?:Error|Exception):) (.*)")
_PR_SET_PDEATHSIG = 1
_SERVICE_READY = re.compile(r'"event": "ready"')


class UpSettings(Settings, frozen=True, kw_only=True):
    fleet: Annotated[Path | None, about("Simulate this fleet file, not this machine.")] = None
    nats_url: Annotated[str | None, about("Use this NATS server; do not start one.")] = None
    nats_port: Annotated[
        int, about("The loopback port of the NATS server; 0 for any.", ge=0, le=65535)
    ] = 4222
    state_dir: Annotated[
        Path | None,
        about("Where state is kept. By default under ~/.local/state; a simulation keeps none."),
    ] = None


class _Child:
    """A process whose log lines go to `show`."""

    def __init__(self, name: str, process: asyncio.subprocess.Process) -> None:
        self._name = name
        self._process = process
        self._cause = ""

    async def read_until(self, pattern: re.Pattern[str] | None, show: Callable[[str], None]) -> str:
        """The first match. Raises if the process ends first."""
        assert self._process.stdout is not None
        async for data in self._process.stdout:
            line = data.decode(errors="replace").rstrip()
            if last_words := _LAST_WORDS.search(line):
                self._cause = last_words[1]
                continue
            show(_readable(self._name, line))
            if pattern and (match := pattern.search(line)):
                return match[match.lastindex or 0]
        status = await self._process.wait()
        fate = f"exit status {status}" if status >= 0 else str(signal.strsignal(-status)).lower()
        raise UserError(f"{self._name} stopped: {self._cause or fate}")

    async def stop(self) -> None:
        with suppress(ProcessLookupError):
            self._process.terminate()
            try:
                async with asyncio.timeout(_STOP_SECONDS):
                    await self._process.communicate()
            except TimeoutError:
                self._process.kill()
            except asyncio.CancelledError:  # a second Ctrl-C
                self._process.kill()
                raise


async def up(options: UpSettings) -> None:
    """Run NATS and the three services on this machine, until Ctrl-C.

    GPUBUS_* variables reach the services.
    """

    async def stay(url: str) -> None:
        shown = _without_login(url)
        flag = "" if url == BusSettings().nats_url else f" --nats-url {shown}"
        note(f"gpubus is up on {shown}. Ctrl-C stops it. In another terminal:")
        note(f"  gpubus status{flag}")
        await asyncio.Future()

    await with_services(options, os.environ, note, stay)


async def with_services(
    options: UpSettings,
    environment: Mapping[str, str],
    show: Callable[[str], None],
    job: Callable[[str], Coroutine[Any, Any, None]],
) -> None:
    """Runs `job` with the NATS URL once all is ready. A process that dies ends everything."""
    async with AsyncExitStack() as stack:
        state = options.state_dir or (
            Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gpubus-")))
            if options.fleet
            else Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser() / "gpubus"
        )
        children = []

        async def start(name: str, *command: str | Path, **variables: str) -> _Child:
            child = await stack.enter_async_context(
                _spawn(name, command, {**environment, **variables})
            )
            children.append(child)
            return child

        url = options.nats_url
        if url:
            await _require_server(url)
        else:
            program = await asyncio.to_thread(find_nats_server)
            flags = (
                "-js",
                "-a",
                "127.0.0.1",
                "-p",
                str(options.nats_port or -1),
                "-sd",
                state / "nats",
            )
            server = await start("nats", program, *flags)
            try:
                url = "nats://" + await server.read_until(_LISTENING, lambda _: None)
            except UserError as error:
                if "address already in use" not in str(error):
                    raise
                raise UserError(
                    f"port {options.nats_port} is in use; is gpubus up already? "
                    "Choose another with --nats-port, or use that server with --nats-url"
                ) from None
            await server.read_until(re.compile("Server is ready"), lambda _: None)
        agent = ["--state-dir", str(state / "agent")]
        agent += ["--fleet", str(options.fleet)] if options.fleet else []
        services = [
            # The URL may hold a password, so it stays off the command line.
            await start(name, sys.executable, "-m", "gpubus_cli", name, *flags, GPUBUS_NATS_URL=url)
            for name, flags in (("health", []), ("allocator", []), ("node-agent", agent))
        ]
        await together(*(service.read_until(_SERVICE_READY, show) for service in services))
        await first_of(job(url), together(*(child.read_until(None, show) for child in children)))


async def _require_server(urls: str) -> None:
    """The services would wait for it for ever."""
    servers = urls.split(",")
    for url in map(str.strip, servers):
        with suppress(OSError, ValueError):
            address = urlsplit(url if "://" in url else f"//{url}")
            async with asyncio.timeout(_REACH_SECONDS / len(servers)):
                _, writer = await asyncio.open_connection(address.hostname, address.port or 4222)
            writer.close()
            return
    raise UserError(
        f"cannot reach NATS at {_without_login(urls)}; to have one started, "
        "leave out --nats-url and unset GPUBUS_NATS_URL"
    )


def _without_login(urls: str) -> str:
    return re.sub(r"[^/,]*@", "", urls)


@asynccontextmanager
async def _spawn(
    name: str, command: tuple[str | Path, ...], environment: Mapping[str, str]
) -> AsyncIterator[_Child]:
    process = await asyncio.create_subprocess_exec(
        *command,
        env=environment,
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        limit=2**24,
        # Ctrl-C reaches only us, and we stop the services before their NATS.
        start_new_session=sys.platform == "linux",
        preexec_fn=_end_with_parent if sys.platform == "linux" else None,
    )
    child = _Child(name, process)
    try:
        yield child
    finally:
        await child.stop()


def _end_with_parent() -> None:
    """Has the kernel stop this process even if `up` is killed."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def _readable(name: str, line: str) -> str:
    """A service's JSON log line with the service's name: on a terminal, as words."""
    try:
        fields = {"service": name} | msgspec.json.decode(line, type=dict[str, Any])
    except msgspec.DecodeError:
        return f"{name:<10}  {line}"
    if not sys.stderr.isatty():
        return msgspec.json.encode(fields).decode()
    head = f"{fields.pop('service'):<10}  {fields.pop('level', ''):<7}  {fields.pop('event', '')}"
    return "  ".join([head, *(f"{k}={v}" for k, v in fields.items() if k != "timestamp")])
