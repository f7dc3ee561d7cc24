"""Logging for code that may run inside somebody else's program, as `gpubus.subscribe` does."""

import logging

import structlog

NAME = "gpubus"

logging.getLogger(NAME).addHandler(logging.NullHandler())

# Goes to the standard logger `gpubus`, whatever the program has made of structlog's defaults.
library_log = structlog.wrap_logger(
    logging.getLogger(NAME),
    processors=[structlog.stdlib.render_to_log_kwargs],
    wrapper_class=structlog.stdlib.BoundLogger,
    context_class=dict,
    cache_logger_on_first_use=True,
)
