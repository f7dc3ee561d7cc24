"""What every gpubus process does alike: logs, the event loop and a clean stop."""

import asyncio
import faulthandler
import logging
import os
import signal
import sys
from collections.abc import Coroutine
from typing import Any

import structlog
import uvloop
from structlog.typing import EventDict

from gpubus.base import logs

_STANDARD = frozenset(vars(logging.makeLogRecord({})))


def configure_logging(level_name: str = "info") -> None:
    """Logs go to standard error: for people on a terminal, as JSON elsewhere."""
    levels = logging.getLevelNamesMapping()
    level = levels[level_name.upper()]

    def drop_below_level(_: Any, __: str, line: EventDict) -> EventDict:
        # `gpubus up` and people's scripts wait for this line, whatever the level.
        if levels[line["level"].upper()] < level and line["event"] != "ready":
            raise structlog.DropEvent
        return line

    renderers: list[Any] = (
        [structlog.dev.ConsoleRenderer(colors=not os.environ.get("NO_COLOR"))]
        if sys.stderr.isatty()
        else [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
    )
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            drop_below_level,
            structlog.processors.TimeStamper(fmt="iso"),
            *renderers,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(min(level, logging.INFO)),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )
    logging.getLogger(logs.NAME).setLevel(level)
    # Other libraries stay at warnings: their debug lines may show tokens and whole objects.
    logging.getLogger().handlers = [_ToStructlog()]
    # asyncio says this whenever a connection ends that nats-py has upgraded to TLS.
    logging.getLogger("asyncio").addFilter(lambda record: "eof_received()" not in str(record.msg))


class _ToStructlog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        fields = {name: value for name, value in vars(record).items() if name not in _STANDARD}
        if record.exc_info:
            fields["exc_info"] = record.exc_info
        structlog.get_logger().log(record.levelno, record.getMessage(), **fields)


def run(main: Coroutine[Any, Any, None], log_level: str = "info") -> int | None:
    """Runs `main` to its end. SIGTERM and SIGINT cancel it, so its `finally` blocks clean up.

    Returns the signal's number, if one did.
    """
    received: list[int] = []

    async def until_signal() -> None:
        task = asyncio.create_task(main)

        def stop(number: int) -> None:
            received.append(number)
            task.cancel()

        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop, number)
        await asyncio.wait([task])
        if not task.cancelled():
            task.result()

    configure_logging(log_level)
    faulthandler.enable(sys.__stderr__ or 2)  # A crash in a C library leaves a traceback too.
    uvloop.run(until_signal())
    return received[0] if received else None
