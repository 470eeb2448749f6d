"""Publishes the disk tier's prefixes. It lists the folder, since other workers and earlier runs write there too."""

import asyncio
import time
from typing import NoReturn

from trunkline.common.fleet.prefix_feed import DISK, PrefixFeed
from trunkline.worker.execution.tiers.files import PageFiles
from trunkline.worker.page_moves import DiskEntries
from trunkline.worker.serving.engine_client import EngineClient

# Of a larger tier, a random sample is published. A prompt then matches up to the last of its pages in the sample.
_MAX_KEYS = 1 << 15
_MIN_INTERVAL_SECONDS = 2
_BUSY_FRACTION = 0.02  # Listing takes at most this much of the time.


async def publish_disk_prefixes(client: EngineClient, entries: DiskEntries, feed: PrefixFeed) -> NoReturn:
    files, published = PageFiles(client.settings, entries.identity), set[bytes]()
    while True:
        began = time.monotonic()
        found = await asyncio.to_thread(files.sample_keys, client.weights[0].id, entries.pool, _MAX_KEYS)
        feed.note(list(found - published), list(published - found), DISK)
        published = found
        await asyncio.sleep(max(_MIN_INTERVAL_SECONDS, (time.monotonic() - began) / _BUSY_FRACTION))
