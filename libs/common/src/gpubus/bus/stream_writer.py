"""Storing many messages for the price of few acknowledgements."""

from collections.abc import Callable, Iterable
from itertools import islice

import nats.errors

from gpubus.bus.connection import Bus
from gpubus.protocol.subjects import Stream

_MESSAGES_PER_ACK = 1000


class StreamWriter:
    """A stream takes one connection's messages in order, so for its only writer, the last one's
    sequence number tells whether all arrived. `guard` raises if writing must stop."""

    def __init__(self, bus: Bus, stream: Stream, guard: Callable[[], None] = lambda: None) -> None:
        self._bus = bus
        self._stream = stream
        self._guard = guard
        self._last_seq: int | None = None

    async def write(self, messages: Iterable[tuple[str, bytes]]) -> int:
        """Returns the sequence number of the last message written."""
        bus = self._bus
        remaining = (message for message in messages if bus.fits(*message))
        while chunk := list(islice(remaining, _MESSAGES_PER_ACK)):
            bus.require_connection()
            if self._last_seq is None:
                self._last_seq = (await bus.jetstream.stream_info(self._stream.name)).state.last_seq
            self._guard()
            for subject, data in chunk[:-1]:
                await bus.client.publish(subject, data)
            ack = await bus.store_bytes(*chunk[-1])
            if ack.seq - self._last_seq < len(chunk):
                raise nats.errors.Error(f"stream {self._stream.name} dropped messages")
            self._last_seq = ack.seq
        return self._last_seq or 0
