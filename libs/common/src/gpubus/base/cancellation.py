"""Makes sure that a cancelled task ends."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def keeping_cancellation() -> Iterator[None]:
    """Raises a cancellation that the block swallowed, as Python 3.11's `wait_for` does when the
    result arrives in the same turn of the loop."""
    task = asyncio.current_task()
    assert task is not None
    before = task.cancelling()
    try:
        yield
    finally:
        if task.cancelling() > before:
            raise asyncio.CancelledError
