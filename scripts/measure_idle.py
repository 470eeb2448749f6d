"""The share of steady decoding in which a server's GPU runs nothing. The server must be on this machine.

Usage, from the top of the checkout: python -m scripts.measure_idle --admin-api-key KEY [--batch-size N...]
"""

import argparse
import asyncio
import gzip
import random
import tempfile

import aiohttp

from scripts.profile_step import IDLE, gpu_events, kernel_microseconds

INPUT_TOKENS, OUTPUT_TOKENS, TRACED_STEPS = 1024, 256, 32


async def generate(http, decoding):
    sampling = {"max_new_tokens": OUTPUT_TOKENS, "temperature": 1, "ignore_eos": True}
    body = {"input_ids": random.choices(range(1000), k=INPUT_TOKENS), "sampling_params": sampling, "stream": True}
    async with http.post("/generate", json=body) as response:
        async for _ in response.content.iter_any():
            decoding.set()


async def trace_decoding(http, batch, folder):
    decoding = [asyncio.Event() for _ in range(batch)]
    async with asyncio.TaskGroup() as requests:
        for each in decoding:
            requests.create_task(generate(http, each))
        for each in decoding:
            await each.wait()
        order = {"output_dir": folder, "start_step": 8, "num_steps": TRACED_STEPS, "activities": ["GPU"]}
        async with http.post("/start_profile", json=order) as response:
            path = (await response.text()).splitlines()[1]
    with gzip.open(path) as file:
        return gpu_events(file)


async def report(given):
    headers, connector = {"authorization": f"Bearer {given.admin_api_key}"}, aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(given.url, headers=headers, connector=connector, raise_for_status=True) as http:
        for batch in given.batch_size:
            with tempfile.TemporaryDirectory() as folder:
                events = await trace_decoding(http, batch, folder)
            # Starting and stopping the profiler disturb the steps around them.
            times = kernel_microseconds(events[len(events) // 4 : -len(events) // 4])
            print(f"Batch {batch}: idle {sum(times[IDLE]) / sum(map(sum, times.values())):.1%}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:30000")
    parser.add_argument("--admin-api-key", required=True)
    parser.add_argument("--batch-size", type=int, nargs="+", default=[1, 128])
    asyncio.run(report(parser.parse_args()))
