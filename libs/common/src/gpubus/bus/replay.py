"""One pass over a stream, which fails soon and loudly if anything is missed.

nats-py's ordered consumer mends itself instead, but takes some twenty seconds to notice that its
server has gone, and never notices that the stream has been made anew.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js.api import AckPolicy, ConsumerConfig, DeliverPolicy, Header

from gpubus.protocol.subjects import Stream

_MISSED_HEARTBEATS = 2
# For each try: a cluster may give the consumer to a server that has just died, and say nothing.
_PATIENCE_SECONDS = (0.5, 0.5, 0.5, 1, 1, 3)


class Replay:
    """Reads a stream in order through a consumer of its own, and notices any gap."""

    def __init__(
        self, client: Client, handler: Callable[[Msg], None], heartbeat_seconds: float
    ) -> None:
        self._heartbeat_seconds = heartbeat_seconds
        self._client = client
        self._handler = handler
        self._delivered = 0
        self._quiet_beats = 0
        self._drained = False
        self._broken = False
        self._created = asyncio.Event()
        self._changed = asyncio.Event()
        self._started_at = 0.0  # by the server's clock
        self._ended = False

    @property
    def is_current(self) -> bool:
        """Whether it has handed over all that was stored, and still hears from the server."""
        return self._drained and not (self._broken or self._ended) and self._client.is_connected

    def age_seconds(self, message: Msg) -> float:
        """How long the message had been stored when this replay began, by NATS's clock alone."""
        return max(0, self._started_at - int(_reply_tokens(message)[1]) / 1e9)

    @asynccontextmanager
    async def started(self, stream: Stream, subject: str, last_only: bool) -> AsyncIterator[None]:
        config = ConsumerConfig(
            filter_subject=subject,
            deliver_policy=DeliverPolicy.LAST_PER_SUBJECT if last_only else DeliverPolicy.ALL,
            ack_policy=AckPolicy.NONE,
            flow_control=True,
            idle_heartbeat=self._heartbeat_seconds,
            num_replicas=1,
            mem_storage=True,
        )
        for patience_seconds in _PATIENCE_SECONDS:
            async with AsyncExitStack() as stack:
                with suppress(TimeoutError):
                    await self._create(stack, stream, config, patience_seconds)
                if self._created.is_set():
                    try:
                        yield
                    finally:
                        self._ended = True
                    return
        raise nats.errors.TimeoutError

    async def _create(
        self, stack: AsyncExitStack, stream: Stream, config: ConsumerConfig, seconds: float
    ) -> None:
        async def receive(message: Msg) -> None:
            await self._created.wait()  # A try that is given up hands over nothing.
            await self._receive(message)

        async def unsubscribe() -> None:
            with suppress(nats.errors.Error, TimeoutError, OSError):
                await subscription.unsubscribe()

        subscription = await self._client.subscribe(self._client.new_inbox(), cb=receive)
        stack.push_async_callback(unsubscribe)
        config = config.evolve(deliver_subject=subscription.subject)
        info = await self._client.jsm().add_consumer(stream.name, config, seconds)
        self._drained = not (info.num_pending or (info.delivered and info.delivered.consumer_seq))
        self._started_at = info.created.timestamp()
        self._created.set()

    async def until_drained(self) -> None:
        while not self._drained:
            await self._watch()

    async def until_broken(self) -> None:
        while True:
            await self._watch()

    async def _watch(self) -> None:
        # Beats are counted, not timed: a stall of this process is no sign of the server's death.
        try:
            async with asyncio.timeout(self._heartbeat_seconds):
                await self._changed.wait()
        except TimeoutError:
            self._quiet_beats += 1
        self._changed.clear()
        if self._broken:
            raise nats.errors.Error("messages of the stream went missing")
        if self._quiet_beats > _MISSED_HEARTBEATS:
            raise nats.errors.Error("the stream has gone silent")

    async def _receive(self, message: Msg) -> None:
        self._quiet_beats = 0
        if self._broken:
            return
        if not message.reply.startswith("$JS.ACK."):
            await self._on_control(message)
            return
        self._delivered += 1
        sequence, _, pending = _reply_tokens(message)
        if int(sequence) != self._delivered:
            self._break()
            return
        if pending == "0":
            self._drain()
        self._handler(message)

    async def _on_control(self, message: Msg) -> None:
        headers = message.headers or {}
        if go_on := message.reply or headers.get(Header.CONSUMER_STALLED):
            await self._client.publish(go_on)
        elif (sent := headers.get(Header.LAST_CONSUMER)) is not None:
            if int(sent) == self._delivered:
                self._drain()  # The server is idle, so what was pending has been replaced.
            else:
                self._break()

    def _drain(self) -> None:
        if not self._drained:
            self._drained = True
            self._changed.set()

    def _break(self) -> None:
        self._broken = True
        self._changed.set()


def _reply_tokens(message: Msg) -> list[str]:
    """The consumer's sequence number, the time of storing in nanoseconds, and how many are pending.

    Parsing the whole reply subject would cost more than most handlers.
    """
    tokens = message.reply.split(".")
    return tokens[6:9] if len(tokens) == 9 else tokens[8:11]
