"""Lets an event loop's other tasks run during a long loop."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

_SLICE_SECONDS = 0.005

Item = TypeVar("Item")


async def time_sliced(items: Iterable[Item], seconds: float = _SLICE_SECONDS) -> AsyncIterator[Item]:
    pause_at = time.monotonic() + seconds
    for item in items:
        yield item
        if time.monotonic() > pause_at:
            await asyncio.sleep(0)
            pause_at = time.monotonic() + seconds
