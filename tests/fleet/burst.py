"""Many text requests at once, each on a connection of its own."""

import asyncio
import resource
from collections import Counter

import aiohttp


async def burst(router, requests):
    """How many replies were `ok`, and how many had each error."""

    async def send(session, index):
        body = {"text": f"Request number {index}", "sampling_params": {"max_new_tokens": 2}}
        try:
            async with session.post("/generate", json=body) as response:
                is_whole = response.ok and len((await response.json())["output_ids"]) == 2
                return "ok" if is_whole else await response.text()
        except aiohttp.ClientError as error:
            return type(error).__name__

    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=300)
    async with aiohttp.ClientSession(router.url, connector=connector, timeout=timeout) as session:
        return Counter(await asyncio.gather(*(send(session, index) for index in range(requests))))
