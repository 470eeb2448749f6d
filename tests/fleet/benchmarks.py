"""The fleet's figures in docs/performance.md: `python -m tests.fleet.benchmarks NAME...`."""

import argparse
import asyncio
import contextlib
import io
import itertools
import json
import os
import random
import re
import signal
import socket
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import aiohttp
import numpy as np
import psutil
import uvloop

from tests.fleet.burst import burst
from tests.router.routing.simulated import SimulatedFleet, pages_of
from tests.support.fleets import STAND_IN_WORKER, RedisServer, running_fleet
from tests.support.servers import eventually
from trunkline.common.fleet import store
from trunkline.common.fleet.prefix_feed import HOST
from trunkline.common.grpc_support import open_channel
from trunkline.common.rpc import worker_pb2
from trunkline.common.rpc.worker_pb2_grpc import WorkerStub
from trunkline.common.token_ids import pack_ids
from trunkline.router.routing.peer_choice import choose_peer

TOKENIZER, VOCAB_SIZE = "HuggingFaceTB/SmolLM2-135M-Instruct", 49152
MEASURED = ("router", "detokenizer")


def add_stand_in(fleet, step_seconds=0):
    flags = ("--load-format", "dummy", "--vocab-size", VOCAB_SIZE, "--step-seconds", step_seconds)
    return fleet.start("worker", *flags, program=STAND_IN_WORKER)


@contextlib.contextmanager
def front(step_seconds=0, router_program=None):
    """A real router, tokenizer and detokenizer, and a stand-in worker."""
    with running_fleet(TOKENIZER) as fleet:
        services = {"router": fleet.start("router", program=router_program)}
        services |= {role: fleet.start(role) for role in ("tokenizer", "detokenizer")}
        services["worker"] = add_stand_in(fleet, step_seconds)
        services["router"].wait_for(*services.values())
        yield fleet, services


def bodies(tokens):
    messages = [{"role": "user", "content": "Tell me a story."}]
    return {
        "/v1/chat/completions": {"model": "any", "messages": messages, "max_tokens": tokens, "stream": True},
        "/generate": {"text": "Once upon a time", "sampling_params": {"max_new_tokens": tokens}, "stream": True},
    }


async def send_all(router, requests, concurrency):
    """Sends each (path, body), and counts the events that come back."""

    async def one_after_another(session):
        events = 0
        for path, body in requests:
            async with session.post(path, json=body) as response:
                response.raise_for_status()
                async for data in response.content.iter_any():
                    events += data.count(b"data: {")
        return events

    requests = iter(requests)
    async with aiohttp.ClientSession(router.url, connector=aiohttp.TCPConnector(limit=0)) as session:
        return sum(await asyncio.gather(*(one_after_another(session) for _ in range(concurrency))))


def counter(router, name):
    line = next(line for line in router.http.get("/metrics").text.splitlines() if line.startswith(name))
    return float(line.split()[-1])


def cpu_seconds(services):
    return np.array([sum(psutil.Process(services[role].process.pid).cpu_times()[:2]) for role in MEASURED])


def cpu(streams=1024):
    for step_seconds, tokens in ((0, 512), (0.2, 128)):
        with front(step_seconds) as (_, services):
            router = services["router"]
            for path, body in bodies(tokens).items():
                before, made = cpu_seconds(services), counter(router, "sglang:generation_tokens_total")
                events = uvloop.run(send_all(router, [(path, body)] * streams, streams))
                costs = (cpu_seconds(services) - before) * 1e6 / (streams * tokens)
                assert counter(router, "sglang:generation_tokens_total") - made == streams * tokens
                shown = ", ".join(f"{role} {cost:.1f} us" for role, cost in zip(MEASURED, costs, strict=True))
                print(f"{path}, steps of {step_seconds} s: {shown}; {streams * tokens / events:.1f} tokens an event")


def telemetry(seconds=2):
    """The share of the router's CPU that logs and metrics take, with each case run for this many CPU seconds."""

    def take_times():
        time.sleep(0.3)  # The last batch of lines is written.
        reports = router.log.count("SECONDS")
        router.process.send_signal(signal.SIGUSR1)
        return Counter(json.loads(eventually(lambda: re.findall("SECONDS (.*)\n", router.log)[reports:])[0]))

    cases = (1, 256, True), (32, 256, True), (256, 256, True), (256, 256, False), (32, 8, True)
    with front(0.002, [sys.executable, "-P", Path(__file__).with_name("timed_router.py"), "router"]) as (_, services):
        router, path = services["router"], "/v1/chat/completions"
        for streams, tokens, is_streamed in cases:
            requests = [(path, bodies(tokens)[path] | {"stream": is_streamed})] * (streams * 256 // tokens)
            take_times()
            began, made = cpu_seconds(services)[0], 0
            while (spent := cpu_seconds(services)[0] - began) < seconds:
                uvloop.run(send_all(router, requests, streams))
                made += len(requests) * tokens
            case = f"{streams} {'streams' if is_streamed else 'whole replies'} of {tokens} tokens"
            times = take_times()
            times["Lane._record"], spent = times.pop("token") * made, spent - times.pop("timing")
            most = ", ".join(f"{name} {each / spent:.2%}" for name, each in times.most_common(4))
            print(f"{case}: {times.total() / spent:.1%} of {spent * 1e6 / made:.1f} us a token ({most})", flush=True)


def latency(rounds=300):
    async def measure(services):
        async def direct(handle):
            sequence = worker_pb2.Sequence(handle=handle, prompt_ids=pack_ids([5] * 32), sampling={"max_new_tokens": 1})
            await lane.write(worker_pb2.WorkerInput(submit=[sequence]))
            await lane.read()

        async def through(path, body):
            async with session.post(path, json=body) as response:
                assert b"data: [DONE]" in await response.read()

        ways = {
            "the worker alone": direct,
            "token ids": lambda _: through("/generate", bodies(1)["/generate"] | {"text": None, "input_ids": [5] * 32}),
            "chat": lambda _: through("/v1/chat/completions", bodies(1)["/v1/chat/completions"]),
        }
        times = {name: [] for name in ways}
        async with (
            open_channel(services["worker"].address) as channel,
            aiohttp.ClientSession(services["router"].url) as session,
        ):
            lane = WorkerStub(channel).Lane()
            for index in range(rounds):
                for name, way in ways.items():
                    await asyncio.sleep(0.01)
                    began = time.perf_counter()
                    await way(index)
                    times[name].append(time.perf_counter() - began)
        for name, seconds in times.items():
            print(f"{name}: {percentiles(seconds)}")

    with front() as (_, services):
        uvloop.run(measure(services))


def percentiles(seconds):
    return ", ".join(f"p{rank} {np.percentile(seconds, rank) * 1e3:.2f} ms" for rank in (10, 50, 99))


def memory(requests=100_000, rounds=10):
    kinds = [(path, body | {"stream": stream}) for path, body in bodies(8).items() for stream in (True, False)]
    with front() as (_, services):
        del services["worker"]
        for done in range(requests // rounds, requests + 1, requests // rounds):
            uvloop.run(send_all(services["router"], kinds * (requests // rounds // len(kinds)), 64))
            sizes = {role: psutil.Process(each.process.pid).memory_info().rss for role, each in services.items()}
            print(f"{done}:", ", ".join(f"{role} {size / 2**20:.1f} MiB" for role, size in sizes.items()), flush=True)


def bursts(requests=8000, rounds=3):
    with front(step_seconds=0.01) as (_, services):
        for _ in range(rounds):
            began, outcomes = time.monotonic(), uvloop.run(burst(services["router"], requests))
            print(f"{dict(outcomes)} in {time.monotonic() - began:.1f} s", flush=True)
            assert outcomes == {"ok": requests}


def routing(workers=500, choices=1000):
    """Every worker holds one shared prefix of 1,024 tokens, and its own up to 32,768, the last half on the host."""

    def prompt(worker, length):
        return shared + np.random.default_rng(worker).integers(VOCAB_SIZE, size=length - len(shared)).tolist()

    async def measure(url, pools, stride, models):
        async with store.connect(url) as redis:
            fleet = SimulatedFleet(redis, workers, "auto", pools, models)
            for index, feed in enumerate(fleet.feeds.values()):
                pages = pages_of(prompt(index, 32768))[stride - 1 :: stride]
                feed.note(pages[: len(pages) // 2], [])
                feed.note(pages[len(pages) // 2 :], [], HOST)
                await feed.publish(redis)
                if index % 20 == 0:  # Before the feeds expire.
                    await fleet.index.read(redis)
            await fleet.index.read(redis)
            for length, is_cached in itertools.product((2048, 32768), (True, False)):
                seconds = []
                for index in range(choices):
                    ids, candidates = pack_ids(prompt(index % workers, length)), fleet.workers[index % models :: models]
                    salt, began = "" if is_cached else str(index), time.thread_time()
                    chosen = fleet.balancer.choose(candidates, ids, salt)
                    choose_peer(chosen, fleet.index, ids, salt)
                    seconds.append(time.thread_time() - began)
                    assert chosen is fleet.workers[index % workers] or not is_cached
                case = (
                    f"{models} models, a hash each {stride} pages, {length} {'cached' if is_cached else 'new'} tokens"
                )
                print(f"{case}: {percentiles(seconds)}")

    shared, server = list(range(1024)), RedisServer()
    try:
        for models in (1, 10):
            uvloop.run(measure(server.url, pools=1, stride=1, models=models))
            uvloop.run(measure(server.url, pools=2, stride=64, models=models))  # As with recurrent state.
    finally:
        server.stop()


def prefixes(count=24, length=1024, suffix=32, requests=480):
    from tests.support.checkpoints import write_checkpoint

    chance = random.Random(0)
    shared = [chance.choices(range(3, 259), k=length) for _ in range(count)]
    prompts = [shared[index % count] + chance.choices(range(3, 259), k=suffix) for index in range(requests)]
    chance.shuffle(prompts)
    print(f"best possible: {(requests - count) * length / (requests * (length + suffix)):.3f}")
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = write_checkpoint(Path(folder), "qwen3_moe")
        with running_fleet(checkpoint, "--max-total-tokens", 12 * length, "--peer-cache", "off") as fleet:
            members = [fleet.start(role) for role in ("tokenizer", "detokenizer", "worker", "worker", "worker")]
            for method in ("cache_aware", "round_robin"):
                router = fleet.start("router", "--load-balance-method", method)
                router.wait_for(*members)

                def cached(ids, router=router):
                    reply = router.generate(input_ids=ids, sampling_params={"max_new_tokens": 8, "ignore_eos": True})
                    return reply["meta_info"]["cached_tokens"]

                for concurrency in (1, 12, 48):
                    router.flush()
                    time.sleep(4)  # The router forgets its guesses.
                    with ThreadPoolExecutor(concurrency) as pool:
                        rate = sum(pool.map(cached, prompts)) / sum(map(len, prompts))
                    print(f"{method}, {concurrency} at once: {rate:.3f}", flush=True)


def joining(rounds=10):
    """From when a new worker's port opens to its first answer."""

    def listens(service):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", service.port)) == 0

    def served_by():
        return router.generate(input_ids=[5], sampling_params={"max_new_tokens": 1})["meta_info"]["worker_id"]

    with front() as (fleet, services):
        router, seconds = services["router"], []
        first = served_by()
        for _ in range(rounds):
            worker = add_stand_in(fleet)
            eventually(lambda worker=worker: listens(worker))
            began = time.monotonic()
            eventually(lambda: served_by() != first)
            seconds.append(time.monotonic() - began)
            worker.kill()
        print(f"median {np.median(seconds):.2f} s, longest {max(seconds):.2f} s")


def main():
    benchmarks = {each.__name__: each for each in (cpu, telemetry, latency, memory, bursts, routing, prefixes, joining)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=benchmarks)
    for name in parser.parse_args().names:
        with contextlib.redirect_stderr(io.StringIO()):  # The services' logs.
            benchmarks[name]()
        print(f"({name}, at a load average of {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores)", flush=True)


if __name__ == "__main__":
    main()
