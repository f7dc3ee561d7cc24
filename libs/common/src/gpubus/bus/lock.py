"""A JetStream subject as the lock of an election."""

from typing import Annotated

import nats.errors
from msgspec import Meta, field
from msgspec.structs import replace
from nats.js.errors import NotFoundError

from gpubus.bus.connection import BUS_ERRORS, Bus
from gpubus.protocol.messages import BadMessageError, Message, decode, encode
from gpubus.protocol.subjects import LOCK_STREAM, LOCKS
from gpubus.runtime.election import LockError, LockOwner

_PRESENCE_SECONDS = 0.1


class LockMessage(Message, frozen=True, kw_only=True):
    holder: LockOwner
    # A subject to which the holder subscribes, so that NATS can tell when it has gone.
    presence: Annotated[str, Meta(pattern=r"\A[\w.-]{0,256}\Z")] = field(default="", name="door")


class BusLock:
    """An `eager` holder is replaced as soon as its connection is gone. It must then await
    `Term.confirmed` after each reconnect, before it writes anything."""

    def __init__(self, bus: Bus, name: str, *, eager: bool = False) -> None:
        self._bus = bus
        self._subject = LOCKS(name)
        self._eager = eager
        self._presence = ""

    async def read(self) -> tuple[LockOwner, str] | None:
        try:
            self._bus.require_connection()
            stored = await self._bus.jetstream.get_last_msg(LOCK_STREAM.name, self._subject)
            return await self._holder(stored.data or b""), str(stored.seq)
        except NotFoundError:
            return None
        except BUS_ERRORS as error:
            raise LockError(str(error) or repr(error)) from error

    async def write(self, holder: LockOwner, version: str | None) -> None:
        client = self._bus.client
        try:
            self._bus.require_connection()
            if version is None:
                await self._bus.create_streams()
            if self._eager and not self._presence:
                self._presence = (await client.subscribe(client.new_inbox(), cb=_ignore)).subject
            await self._bus.replace(
                self._subject,
                encode(LockMessage(holder=holder, presence=self._presence)),
                int(version or 0),
            )
        except BUS_ERRORS as error:
            raise LockError(str(error) or repr(error)) from error

    async def _holder(self, data: bytes) -> LockOwner:
        try:
            stored = decode(data, LockMessage)
        except BadMessageError as error:
            self._bus.refuse(self._subject, error)
            return LockOwner("unreadable")  # Somebody's, then, until they stop renewing it.
        if self._eager and stored.holder.identity and stored.presence not in ("", self._presence):
            try:
                await self._bus.client.request(stored.presence, timeout=_PRESENCE_SECONDS)
            except nats.errors.NoRespondersError:
                return replace(stored.holder, absent=True)
            except nats.errors.TimeoutError:
                pass  # Somebody is subscribed.
        return stored.holder


async def _ignore(_: object) -> None:
    pass
