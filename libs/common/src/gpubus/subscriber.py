"""Device health for other programs: `async for health in gpubus.subscribe(): ...`"""

import asyncio
import os
import re
from collections.abc import AsyncGenerator
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import msgspec
import nats.errors
from nats.aio.msg import Msg
from nats.js.api import AckPolicy, ConsumerConfig, DeliverPolicy

from gpubus.base.cancellation import keeping_cancellation
from gpubus.base.errors import UserError
from gpubus.base.settings import BusSettings
from gpubus.bus.confirmations import ConfirmationWatch
from gpubus.bus.connection import BUS_ERRORS, RETRY_SECONDS, Bus, connect
from gpubus.bus.shown_states import ShownStates
from gpubus.protocol.health import DeviceHealth
from gpubus.protocol.messages import BadMessageError, decode
from gpubus.protocol.subjects import HEALTH, HEALTH_STREAM
from gpubus.runtime.tasks import together

_BATCH = 256
_REDELIVER_SECONDS = 10

_Queue = asyncio.Queue[DeviceHealth | Exception]


async def subscribe(
    bus: str | BusSettings | None = None,
    *,
    node: str | None = None,
    gpu: str | None = None,
    last_state: bool = False,
    durable: str | None = None,
) -> AsyncGenerator[DeviceHealth, None]:
    """Yields a message for each logical device that an event reaches, through any outage.

    By default only live messages come. With `last_state`, each device's last message comes first,
    and again after a reconnect. With a `durable` name, the first run starts likewise and each
    later one goes on where the last stopped; a message counts as handled once the next is asked
    for.

    When health or NATS has been away for health's silence timeout, each healthy device gets a
    message with the state `unknown` and the reason `unconfirmed`, and its true state afterwards.

    `bus` is the server's URL. It defaults to GPUBUS_NATS_URL, and then to this machine. A login
    comes from GPUBUS_NATS_USER, GPUBUS_NATS_PASSWORD_FILE and GPUBUS_NATS_CA. To ignore the
    environment, pass `BusSettings`.
    """
    if durable is not None and not re.fullmatch(r"[A-Za-z0-9_-]{1,128}", durable):
        raise UserError(f"durable name {durable!r}: use letters, digits, '-' and '_'")
    settings = bus if isinstance(bus, BusSettings) else _from_environment(bus)
    queue: _Queue = asyncio.Queue()

    async def feed() -> None:
        try:
            async with connect(settings, "gpubus-subscriber") as bus:
                live_only = not (last_state or durable)
                await _Feed(bus, HEALTH(node, gpu), queue, live_only=live_only).run(durable)
        except Exception as error:
            queue.put_nowait(error)

    feeder = asyncio.create_task(feed())
    try:
        while not isinstance(item := await queue.get(), Exception):
            yield item
            queue.task_done()
        raise item
    finally:
        feeder.cancel()
        await asyncio.wait([feeder])


def _from_environment(url: str | None) -> BusSettings:
    given = {
        name: os.environ.get(f"GPUBUS_{name.upper()}") for name in BusSettings.__struct_fields__
    }
    given["nats_url"] = url or given["nats_url"]
    try:
        return msgspec.convert(
            {name: value for name, value in given.items() if value},
            BusSettings,
            strict=False,
            dec_hook=lambda _, text: Path(text),
        )
    except msgspec.ValidationError as error:
        raise UserError(f"a GPUBUS_NATS_* variable is wrong: {error}") from error


class _Feed:
    """Fills the queue from which `subscribe` yields."""

    def __init__(self, bus: Bus, subject: str, queue: _Queue, *, live_only: bool) -> None:
        self._bus = bus
        self._subject = subject
        self._queue = queue
        self._live_only = live_only
        self._states = ShownStates(live_only=live_only)
        self._watch = ConfirmationWatch(bus, subject, self._states, self._send)

    async def run(self, durable: str | None) -> None:
        messages = self._live() if self._live_only else self._stored(durable)
        await together(messages, self._watch.run())

    def _send(self, messages: list[DeviceHealth]) -> None:
        for health in messages:
            self._queue.put_nowait(health)

    async def _hand_over(self, message: Msg) -> None:
        await self._watch.decided.wait()
        try:
            self._send(self._states.receive(decode(message.data, DeviceHealth)))
        except BadMessageError as error:
            self._bus.refuse(message.subject, error)
        if self._queue.qsize() >= _BATCH:
            await self._queue.join()

    async def _live(self) -> None:
        reconnected = self._bus.next_reconnect()
        async for message in (await self._bus.client.subscribe(self._subject)).messages:
            if reconnected.is_set():  # The server may have lost the last leader's term.
                reconnected = self._bus.next_reconnect()
                self._states.start_over()
            await self._hand_over(message)

    async def _stored(self, durable: str | None) -> NoReturn:
        while True:
            with suppress(*BUS_ERRORS):  # Health may not have made the stream yet.
                await self._bus.until_reconnect(self._pull(durable))
            self._watch.feed_works = False
            await asyncio.sleep(RETRY_SECONDS)

    async def _pull(self, durable: str | None) -> NoReturn:
        config = ConsumerConfig(deliver_policy=DeliverPolicy.LAST_PER_SUBJECT)
        if durable:
            # No max_ack_pending: whenever NATS 2.9 reaches it, it skips a subject's last message.
            config = config.evolve(ack_wait=_REDELIVER_SECONDS)
        else:
            config = config.evolve(ack_policy=AckPolicy.NONE, inactive_threshold=60)
        consumer = await self._bus.jetstream.pull_subscribe(
            self._subject, durable, HEALTH_STREAM.name, config
        )
        try:
            info = await consumer.consumer_info()
            if (followed := info.config.filter_subject) != self._subject:
                raise UserError(f"the durable {durable} follows {followed}; choose another name")
            self._watch.feed_works = True
            self._states.start_over()
            unhandled = info.num_ack_pending or 0  # by an earlier run
            while True:
                try:
                    with keeping_cancellation():
                        messages = await consumer.fetch(1 if durable else _BATCH)
                except (nats.errors.TimeoutError, TimeoutError):
                    await consumer.consumer_info()  # raises if the server has dropped it
                    continue
                if unhandled and messages[0].metadata.num_delivered == 1:
                    # A redelivered "healthy" must not follow the "unhealthy" that replaced it. Once
                    # all have timed out, they come again in order.
                    unhandled = 0
                    await asyncio.sleep(_REDELIVER_SECONDS + 1)
                    continue
                unhandled = max(0, unhandled - 1)
                for message in messages:
                    await (self._handle_once if durable else self._hand_over)(message)
        finally:
            with suppress(*BUS_ERRORS):
                await consumer.unsubscribe()

    async def _handle_once(self, message: Msg) -> None:
        try:
            await self._hand_over(message)
            await self._queue.join()
        except asyncio.CancelledError:
            with suppress(*BUS_ERRORS):
                await message.nak()  # The next run need not wait for it.
            raise
        await message.ack()
