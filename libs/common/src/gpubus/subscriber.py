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
from gpubus.bus.connection import BUS_ERRORS, RETRY_SECONDS, Bus, connect
from gpubus.protocol.health import DeviceHealth
from gpubus.protocol.messages import BadMessageError, decode
from gpubus.protocol.subjects import HEALTH, HEALTH_STREAM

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

    `bus` is the server's URL. It defaults to GPUBUS_NATS_URL, and then to this machine. A login
    comes from GPUBUS_NATS_USER, GPUBUS_NATS_PASSWORD_FILE and GPUBUS_NATS_CA. To ignore the
    environment, pass `BusSettings`.
    """
    if durable is not None and not re.fullmatch(r"[A-Za-z0-9_-]{1,128}", durable):
        raise UserError(f"durable name {durable!r}: use letters, digits, '-' and '_'")
    settings = bus if isinstance(bus, BusSettings) else _from_environment(bus)
    queue: _Queue = asyncio.Queue(_BATCH)

    async def feed() -> None:
        try:
            async with connect(settings, "gpubus-subscriber") as bus:
                if last_state or durable:
                    await _feed_stored(bus, HEALTH(node, gpu), durable, queue)
                live = await bus.client.subscribe(HEALTH(node, gpu))
                async for message in live.messages:
                    await _hand_over(bus, message, queue)
        except Exception as error:
            await queue.put(error)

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


async def _hand_over(bus: Bus, message: Msg, queue: _Queue) -> None:
    try:
        await queue.put(decode(message.data, DeviceHealth))
    except BadMessageError as error:
        bus.refuse(message.subject, error)


async def _feed_stored(bus: Bus, subject: str, durable: str | None, queue: _Queue) -> NoReturn:
    while True:
        with suppress(*BUS_ERRORS):  # Health may not have made the stream yet.
            await bus.until_reconnect(_pull(bus, subject, durable, queue))
        await asyncio.sleep(RETRY_SECONDS)


async def _pull(bus: Bus, subject: str, durable: str | None, queue: _Queue) -> NoReturn:
    config = ConsumerConfig(deliver_policy=DeliverPolicy.LAST_PER_SUBJECT)
    if durable:
        # No max_ack_pending: each time NATS 2.9 runs into it, it skips a subject's last message.
        config = config.evolve(ack_wait=_REDELIVER_SECONDS)
    else:
        config = config.evolve(ack_policy=AckPolicy.NONE, inactive_threshold=60)
    consumer = await bus.jetstream.pull_subscribe(subject, durable, HEALTH_STREAM.name, config)
    try:
        info = await consumer.consumer_info()
        if (followed := info.config.filter_subject) != subject:
            raise UserError(f"the durable {durable} follows {followed}; choose another name")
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
                await (_handle_once if durable else _hand_over)(bus, message, queue)
    finally:
        with suppress(*BUS_ERRORS):
            await consumer.unsubscribe()


async def _handle_once(bus: Bus, message: Msg, queue: _Queue) -> None:
    try:
        await _hand_over(bus, message, queue)
        await queue.join()
    except asyncio.CancelledError:
        with suppress(*BUS_ERRORS):
            await message.nak()  # The next run need not wait for it.
        raise
    await message.ack()
