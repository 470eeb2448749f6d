"""What the services need of asyncio, and it lacks."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Iterable
from typing import Any, TypeVar

_SLICE_SECONDS = 0.005

Item = TypeVar("Item")


async def gather_or_cancel(calls: Iterable[Awaitable[Item]]) -> list[Item]:
    """Like `asyncio.gather`, but the first error cancels the other calls."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def first_of(*awaitables: Awaitable[Any]) -> None:
    """Waits for one to end, cancels the others, and raises its error if it had one."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in ended:
            task.result()
    finally:
        for task in tasks:
            task.cancel()


async def time_sliced(items: Iterable[Item], seconds: float = _SLICE_SECONDS) -> AsyncIterator[Item]:
    """Lets the event loop's other tasks run during a long loop."""
    pause_at = time.monotonic() + seconds
    for item in items:
        yield item
        if time.monotonic() > pause_at:
            await asyncio.sleep(0)
            pause_at = time.monotonic() + seconds
