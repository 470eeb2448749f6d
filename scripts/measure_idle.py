"""The share of steady decoding in which a server's GPU runs nothing. The server must be alone on this machine's GPU 0.

It asks the driver (pip install nvidia-ml-py), since a profiler slows the launch of a graph, and so causes gaps.

Usage: measure_idle.py [--url URL] [--batch-size N...]
"""

import argparse
import asyncio
import random
import statistics

import aiohttp
import pynvml

INPUT_TOKENS, OUTPUT_TOKENS = 1024, 6000
SETTLING_SECONDS = 1  # The driver averages over up to that long.
READINGS, READING_SECONDS = 10, 0.2


async def generate(http, decoding):
    sampling = {"max_new_tokens": OUTPUT_TOKENS, "temperature": 1, "ignore_eos": True}
    body = {"input_ids": random.choices(range(1000), k=INPUT_TOKENS), "sampling_params": sampling, "stream": True}
    async with http.post("/generate", json=body) as response:
        async for _ in response.content.iter_any():
            decoding.set()
    raise RuntimeError("A request ended before the last reading")


async def busy_percentages(gpu):
    readings = []
    for _ in range(READINGS):
        await asyncio.sleep(READING_SECONDS)
        readings.append(pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu)
    return readings


async def while_decoding(http, batch, gpu):
    decoding = [asyncio.Event() for _ in range(batch)]
    async with asyncio.TaskGroup() as group:
        requests = [group.create_task(generate(http, each)) for each in decoding]
        for each in decoding:
            await each.wait()
        await asyncio.sleep(SETTLING_SECONDS)
        readings = await busy_percentages(gpu)
        for request in requests:
            request.cancel()
    return readings


async def report(given):
    pynvml.nvmlInit()
    gpu, connector = pynvml.nvmlDeviceGetHandleByIndex(0), aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(given.url, connector=connector, raise_for_status=True) as http:
        for batch in given.batch_size:
            busy = await while_decoding(http, batch, gpu)
            print(f"Batch {batch}: idle {100 - statistics.fmean(busy):.1f}%, from the readings {busy}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:30000")
    parser.add_argument("--batch-size", type=int, nargs="+", default=[1, 128])
    asyncio.run(report(parser.parse_args()))
