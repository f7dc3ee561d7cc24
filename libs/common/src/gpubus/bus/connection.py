"""The connection to NATS: publishing, requests, and following a stream."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, NoReturn
from urllib.parse import urlsplit

import nats.errors
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription
from nats.js.api import PubAck, StreamConfig
from nats.js.errors import APIError, NotFoundError

from gpubus.base.errors import UserError
from gpubus.base.logs import library_log as log
from gpubus.base.settings import BusSettings
from gpubus.bus.client import NatsClient
from gpubus.bus.counts import COUNTS
from gpubus.bus.replay import Replay
from gpubus.protocol.messages import (
    MAX_MESSAGE_BYTES,
    BadMessageError,
    M,
    Message,
    Refusal,
    decode,
    encode,
)
from gpubus.protocol.subjects import STREAMS, Stream
from gpubus.roles import may_create_streams
from gpubus.runtime.tasks import first_of

COMMAND_CONNECT_SECONDS = 2.0
RETRY_SECONDS = 0.25
MAX_SUBJECT_BYTES = 2**11
_MAX_OVERLAPPING_REQUESTS = 1000
_REFUSED = "Gpubus-Refused"
_MAX_QUEUED_BYTES = 64 * 2**20
_STREAM_DIFFERS = 10058
# Of JetStream's errors: the account's limit, the server's, and no room for a new stream.
_STORAGE_LIMITS = (10002, 10023, 10047)
_DISK_FULL_SECONDS = 5  # Writes are tried again within this time.

# What an outage raises. nats-py raises the built-in TimeoutError in places.
BUS_ERRORS = (nats.errors.Error, TimeoutError, OSError)


class NobodyAnsweredError(UserError):
    pass


class Bus:
    """One NATS connection, with the ways in which gpubus publishes, asks and follows streams."""

    def __init__(self, settings: BusSettings) -> None:
        self._settings = settings
        self.client = NatsClient(settings)
        self.jetstream = self.client.jetstream()
        self._reconnected = asyncio.Event()
        self._disk_full = "", 0.0  # NATS's words, and when

    def disk_full(self) -> str:
        """NATS's words, if it has just refused one of our writes for lack of room."""
        cause, at = self._disk_full
        return cause if time.monotonic() < at + _DISK_FULL_SECONDS else ""

    @contextmanager
    def _noting_full_disk(self) -> Iterator[None]:
        try:
            yield
        except APIError as error:
            cause = error.description or ""
            if error.err_code in _STORAGE_LIMITS or "no space left" in cause:
                self._disk_full = cause, time.monotonic()
            raise

    def next_reconnect(self) -> asyncio.Event:
        """Set once the connection is next restored, maybe to a server that has lost everything."""
        return self._reconnected

    async def _on_reconnect(self) -> None:
        log.info("bus reconnected")
        COUNTS.reconnects += 1
        self._reconnected.set()
        self._reconnected = asyncio.Event()

    async def until_reconnect(self, job: Coroutine[Any, Any, None]) -> None:
        """Runs `job`, and cancels it if the connection has been lost and restored."""
        reconnected = self.next_reconnect()

        async def interruption() -> None:
            await reconnected.wait()

        await first_of(job, interruption())

    def require_connection(self) -> None:
        """Call before what must not wait in the client's buffer and arrive stale."""
        if not self.client.is_connected:
            raise nats.errors.ConnectionReconnectingError

    async def round_trip(self) -> None:
        """Returns once the server has answered, and raises if it does not."""
        self.require_connection()
        await self.client.flush()

    def refuse(self, subject: str, error: BadMessageError) -> None:
        COUNTS.refuse(subject, error.cause, str(error))

    def fits(self, subject: str, data: bytes) -> bool:
        """Refuses what the server would answer by closing the connection."""
        if len(data) <= MAX_MESSAGE_BYTES and len(subject) <= MAX_SUBJECT_BYTES:
            return True
        detail = f"cannot send {len(data)} bytes on a subject of {len(subject)}"
        COUNTS.refuse(subject, "oversized", detail)
        return False

    @asynccontextmanager
    async def listen(
        self, subject: str, kind: type[M], handler: Callable[[M], None]
    ) -> AsyncIterator[None]:
        """Hands over live messages while the block runs."""

        async def deliver(message: Msg) -> None:
            try:
                handler(decode(message.data, kind))
            except BadMessageError as error:
                self.refuse(message.subject, error)

        subscription = await self.client.subscribe(
            subject, cb=deliver, pending_bytes_limit=_MAX_QUEUED_BYTES
        )
        try:
            yield
        finally:
            with suppress(*BUS_ERRORS):
                await subscription.unsubscribe()

    @property
    def user(self) -> str | None:
        return self._settings.nats_user

    async def create_streams(self, *, update: bool = False) -> None:
        """Creates those that are missing, unless this login must leave that to others."""
        if not may_create_streams(self.user):
            return
        for stream in STREAMS:
            config = StreamConfig(
                name=stream.name,
                subjects=[subject() for subject in stream.subjects],
                max_msgs_per_subject=stream.messages_per_subject,
                max_bytes=stream.max_bytes,
                max_age=stream.max_age_seconds,
                num_replicas=self._settings.nats_replicas,
                description=stream.description if update else None,
            )
            try:
                with self._noting_full_disk():
                    await self.jetstream.add_stream(config)
            except APIError as error:
                if error.err_code != _STREAM_DIFFERS:
                    raise
                if update:
                    await self._update_stream(config)

    async def _update_stream(self, config: StreamConfig) -> None:
        try:
            await self.jetstream.update_stream(config)
        except APIError as error:
            log.warning("stream keeps its settings", stream=config.name, cause=error.description)

    async def store(self, subject: str, message: Message) -> None:
        """Publishes, and returns once a stream has the message."""
        await self.store_bytes(subject, encode(message))

    async def store_bytes(
        self, subject: str, data: bytes, headers: dict[str, str] | None = None
    ) -> PubAck:
        with self._noting_full_disk():
            return await self.jetstream.publish(subject, data, headers=headers)

    async def replace(self, subject: str, data: bytes, last_seq: int) -> int:
        """Stores a message only if the subject's last one has this sequence number, or with 0 if
        there is none. Returns the new number."""
        headers = {"Nats-Expected-Last-Subject-Sequence": str(last_seq)}
        return (await self.store_bytes(subject, data, headers)).seq

    async def ask(self, subject: str, request: Message, kind: type[M], who: str) -> M:
        """`who` names the expected responder, for the error when there is none."""
        if len(data := encode(request)) > MAX_MESSAGE_BYTES:
            raise UserError(f"the request has {len(data)} bytes; the limit is {MAX_MESSAGE_BYTES}")
        try:
            reply = await self.client.request(subject, data, timeout=10)
        except (nats.errors.NoRespondersError, nats.errors.TimeoutError) as error:
            raise NobodyAnsweredError(f"{who} did not answer; is it running?") from error
        if reply.headers and _REFUSED in reply.headers:
            raise UserError(decode(reply.data, Refusal).error)
        return decode(reply.data, kind)

    async def answer(
        self,
        subject: str,
        kind: type[M],
        handler: Callable[[M], Awaitable[Message]],
        *,
        overlap: bool = False,
    ) -> Subscription:
        """Serves `ask`, in order and, unless they may `overlap`, one request at a time.

        A `UserError` is raised again at the asker.
        """
        running: set[asyncio.Task[None]] = set()

        async def start(request: Msg) -> None:
            if len(running) >= _MAX_OVERLAPPING_REQUESTS:
                await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
            running.add(task := asyncio.create_task(respond(request)))
            task.add_done_callback(running.discard)

        async def respond(request: Msg) -> None:
            try:
                reply, headers = encode(await handler(decode(request.data, kind))), None
                if not self.fits(request.subject, reply):
                    raise UserError("the answer is too large for one message; ask for less")
            except (UserError, BadMessageError) as error:
                if isinstance(error, BadMessageError):
                    self.refuse(request.subject, error)
                reply, headers = encode(Refusal(error=str(error)[:2000])), {_REFUSED: "1"}
            if request.reply:
                await self.client.publish(request.reply, reply, headers=headers)

        return await self.client.subscribe(
            subject, cb=start if overlap else respond, pending_bytes_limit=_MAX_QUEUED_BYTES
        )

    def _refusing(self, handler: Callable[[Msg], None]) -> Callable[[Msg], None]:
        def handle(message: Msg) -> None:
            try:
                handler(message)
            except BadMessageError as error:
                self.refuse(message.subject, error)

        return handle

    async def read(
        self,
        stream: Stream,
        subject: str,
        handler: Callable[[Msg], None],
        *,
        last_only: bool = False,
        on_replay: Callable[[Replay], None] = lambda _: None,
    ) -> None:
        """Hands over what the stream holds now, or each subject's last message. No stream is an
        empty one."""
        replay = Replay(self.client, self._refusing(handler), heartbeat_seconds=1.5)
        on_replay(replay)
        with suppress(NotFoundError):
            async with replay.started(stream, subject, last_only):
                await replay.until_drained()

    async def follow(
        self,
        stream: Stream,
        subject: str,
        handler: Callable[[Msg], None],
        caught_up: asyncio.Event,
        on_replay: Callable[[Replay], None] = lambda _: None,
    ) -> NoReturn:
        """Replays for ever, afresh after each reconnect: a consumer that resumes from its old
        position stays silent on a server that lost its storage. `on_replay` gets each new pass."""

        complaint = ""
        streams_exist = False

        async def replay_once() -> None:
            nonlocal complaint, streams_exist
            self.require_connection()
            if not streams_exist:
                await self.create_streams()
                streams_exist = True
            # Fleet-wide consumers are few and drive placement, so they are checked often.
            # Per-node consumers are many.
            heartbeat_seconds = 0.5 if "*" in subject else 2
            replay = Replay(self.client, self._refusing(handler), heartbeat_seconds)
            on_replay(replay)
            async with replay.started(stream, subject, last_only=False):
                await replay.until_drained()
                caught_up.set()
                complaint = ""
                await replay.until_broken()

        while True:
            try:
                await self.until_reconnect(replay_once())
            except BUS_ERRORS as error:
                streams_exist &= not isinstance(error, NotFoundError)
                if complaint != (complaint := repr(error)):
                    log.warning("cannot follow stream", stream=stream.name, cause=complaint)
                await asyncio.sleep(RETRY_SECONDS)


@asynccontextmanager
async def connect(
    settings: BusSettings, name: str, *, wait: bool = False, echo: bool = True
) -> AsyncIterator[Bus]:
    """A connection that outlives any outage. Services `wait` for the first one; commands fail.

    Without `echo`, it does not hear what it publishes.
    """
    servers = [url.strip() for url in settings.nats_url.split(",")]
    shown = ", ".join(urlsplit(url).netloc.rpartition("@")[2] or url for url in servers)
    bus = Bus(settings)
    owner = asyncio.current_task()
    assert owner is not None
    last_error = "no answer"
    complaints: set[str] = set()
    in_use = closed_by_server = False

    async def on_error(error: Exception) -> None:
        nonlocal last_error
        cause = str(error) or repr(error)
        # Several servers take turns to fail, so the last cause is not enough to go by.
        if cause not in complaints and (wait or in_use):
            if len(complaints) >= 100:
                complaints.clear()
            complaints.add(cause)
            log.warning("bus error", server=shown, cause=cause)
        if not isinstance(error, ConnectionError) or "nats:" not in last_error:
            last_error = cause  # A refusal is followed by a broken pipe, which says less.

    async def on_reconnect() -> None:
        complaints.clear()
        await bus._on_reconnect()

    async def on_closed() -> None:
        nonlocal closed_by_server
        if in_use:
            closed_by_server = True
            owner.cancel()

    try:
        async with asyncio.timeout(None if wait else COMMAND_CONNECT_SECONDS):
            await bus.client.connect(
                servers,
                name=name,
                max_reconnect_attempts=-1,
                reconnect_time_wait=RETRY_SECONDS,  # type: ignore[arg-type]
                ping_interval=5,
                error_cb=on_error,
                closed_cb=on_closed,
                reconnected_cb=on_reconnect,
                no_echo=not echo,
                **bus.client.login_options(),
            )
    except (*BUS_ERRORS, ValueError) as error:
        cause = str(error) or last_error
        raise UserError(f"cannot reach NATS at {shown} ({cause}); {_advice(cause)}") from error
    in_use = True
    COUNTS.clients.add(bus.client)
    try:
        yield bus
    except asyncio.CancelledError:
        if closed_by_server:
            raise UserError(f"NATS closed the connection: {bus.client.last_error}") from None
        raise
    finally:
        in_use = False
        COUNTS.clients.discard(bus.client)
        with suppress(*BUS_ERRORS):
            await bus.client.close()


def _advice(cause: str) -> str:
    if "authorization" in cause.lower():
        return "check --nats-user and --nats-password-file"
    if "certificate" in cause.lower() or "secure connection" in cause.lower():
        return "check --nats-ca, and that the server's certificate has this name"
    return "start it with `gpubus up`, or set --nats-url"
