"""Running coroutines side by side."""

import asyncio
from collections.abc import Coroutine
from typing import Any


async def together(*jobs: Coroutine[Any, Any, Any]) -> None:
    """Runs jobs side by side. The first failure stops the rest and is raised as itself."""
    try:
        async with asyncio.TaskGroup() as group:
            for job in jobs:
                group.create_task(job)
    except ExceptionGroup as failures:
        first = failures.exceptions[0]
    else:
        return
    raise first  # outside the handler, where it keeps its own cause and context


async def first_of(*jobs: Coroutine[Any, Any, None]) -> None:
    """Runs jobs until one ends, then stops the others one by one, in the order given."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
    for task in done:
        task.result()
