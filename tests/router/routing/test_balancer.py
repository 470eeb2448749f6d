"""The choice of a worker, from what workers have published through a real Redis."""

import asyncio
import random
from collections import Counter

import pytest

from tests.router.routing.simulated import PAGE_SIZE, SimulatedFleet, pages_of
from trunkline.common.fleet import store
from trunkline.common.fleet.prefix_feed import DISK, HOST
from trunkline.common.images import PromptImage
from trunkline.common.rpc.member_pb2 import Lease
from trunkline.common.token_ids import pack_ids


@pytest.fixture
def run(redis_server):
    """Runs `scenario(fleet)`."""

    async def with_fleet(scenario, workers, method, pools, models):
        async with store.connect(redis_server.url) as redis:
            await scenario(SimulatedFleet(redis, workers, method, pools, models))

    return lambda scenario, workers=3, method="auto", pools=1, models=1: asyncio.run(
        with_fleet(scenario, workers, method, pools, models)
    )


def prompt(seed, pages=32):
    return random.Random(seed).choices(range(1000), k=pages * PAGE_SIZE)


def test_the_index_mirrors_the_caches_through_evictions_and_empty_restarts_of_redis(run):
    async def scenario(fleet):
        chance, held = random.Random(0), {worker: set() for worker in fleet.workers}
        for _ in range(300):
            worker, seed = chance.choice(fleet.workers), chance.randrange(6)
            pages = pages_of(prompt(seed, 100))
            fleet.feeds[worker].note(*(([], pages) if seed in held[worker] else (pages, [])))
            held[worker] ^= {seed}
            if chance.random() < 0.05:
                await fleet.redis.flushall()
                await fleet.publish()  # Finds that its stream has gone.
            if chance.random() < 0.5:
                await fleet.publish()
            if chance.random() < 0.3:
                await fleet.settle()
                for seed in range(6):
                    expected = {worker: 100 * PAGE_SIZE for worker in fleet.workers if seed in held[worker]}
                    assert fleet.hits(prompt(seed, 100)) == expected

    run(scenario)


def test_a_prompt_goes_to_the_worker_that_has_seen_its_image(run):
    async def scenario(fleet):
        images = {worker: (PromptImage(15, 20, 20, worker.id.encode()),) for worker in fleet.workers}
        for worker, seen in images.items():
            fleet.feeds[worker].note(pages_of(prompt(0), seen), [])
        await fleet.settle()
        assert fleet.hits(prompt(0)) == {}
        assert [fleet.choose(prompt(0), images[worker]) for worker in fleet.workers[::-1]] == fleet.workers[::-1]

    run(scenario)


def test_the_longest_prefix_wins_within_its_salt_until_its_worker_goes(run):
    async def scenario(fleet):
        short, long, _ = fleet.workers
        fleet.feeds[short].note(pages_of(prompt(0))[:8], [])
        fleet.feeds[long].note(pages_of(prompt(0)), [])
        await fleet.settle()
        assert fleet.hits(prompt(0), salt="another tenant") == {}
        assert fleet.choose(prompt(0) + prompt(1)) is long
        fleet.workers.remove(long)
        await fleet.settle()
        assert fleet.hits(prompt(0)) == {short: 8 * PAGE_SIZE}

    run(scenario)


@pytest.mark.parametrize("pools", [1, 2], ids=["every page", "only where a request may resume"])
def test_each_workers_hit_is_exact_to_the_page(run, pools):
    async def scenario(fleet):
        chance, ids = random.Random(0), prompt(0, 300)
        held = dict(zip(fleet.workers, [0, 1, 299, *[300] * 22, *chance.choices(range(300), k=35)], strict=True))
        for worker, count in held.items():
            pages = pages_of(ids)[:count]
            fleet.feeds[worker].note(pages if pools == 1 else pages[::-97], [])
        await fleet.settle()
        assert fleet.hits(ids) == {worker: count * PAGE_SIZE for worker, count in held.items() if count}

    run(scenario, workers=60, pools=pools)


@pytest.mark.parametrize("pools", [1, 2])
def test_a_prefix_in_host_memory_counts_for_less_than_one_on_the_device(run, pools):
    async def scenario(fleet):
        split, on_device, _ = fleet.workers
        pages = pages_of(prompt(0))
        fleet.feeds[split].note(pages[:8], [])
        fleet.feeds[split].note(pages[8:], [], HOST)
        fleet.feeds[on_device].note(pages[:30], [])
        await fleet.settle()
        assert fleet.hits(prompt(0)) == {split: 32 * PAGE_SIZE, on_device: 30 * PAGE_SIZE}
        assert fleet.choose(prompt(0)) is on_device
        fleet.feeds[split].note([], pages[20:], HOST)
        fleet.workers.remove(on_device)
        await fleet.settle()
        assert fleet.hits(prompt(0)) == {split: 20 * PAGE_SIZE}
        assert fleet.choose(prompt(0)) is split

    run(scenario, pools=pools)


def test_a_sample_of_the_prefixes_on_disk_counts_for_less_than_host_memory(run):
    async def scenario(fleet):
        in_memory, on_disk, other = fleet.workers
        pages = pages_of(prompt(0))
        fleet.feeds[on_disk].note(pages[3::7], [], DISK)
        fleet.feeds[other].note(pages[3:20:7], [], DISK)
        fleet.feeds[in_memory].note(pages[:24], [], HOST)
        await fleet.settle()
        match = fleet.index.of(other).match(pack_ids(prompt(0)), "")
        assert match.on_disk == {on_disk: 32 * PAGE_SIZE, other: 18 * PAGE_SIZE}
        assert fleet.choose(prompt(0)) is in_memory
        fleet.workers.remove(in_memory)
        await fleet.settle()
        assert fleet.choose(prompt(0)) is on_disk and not fleet.peer(other, prompt(0))
        fleet.feeds[on_disk].note([], pages[3::7], DISK)
        await fleet.settle()
        assert fleet.index.of(other).match(pack_ids(prompt(0)), "").on_disk == {other: 18 * PAGE_SIZE}

    run(scenario)


def test_a_peer_is_named_only_if_it_has_much_more_under_the_same_model_weights_key_and_salt(run):
    async def scenario(fleet):
        worker, other_model, holder, _, updated, _, other_type, _, lost, _ = fleet.workers
        ids, pages = prompt(0, 64), pages_of(prompt(0, 64))
        updated.lease.worker.rollout.state.weights.id = "new"
        other_type.lease.worker.peer_cache_key, lost.is_reachable = "other", False
        for each in (other_model, updated, other_type, lost):
            fleet.feeds[each].note(pages, [])
        fleet.balancer.choose([holder, lost], pack_ids(prompt(1)), "")
        await fleet.settle()
        assert not fleet.peer(worker, ids) and not fleet.peer(worker, prompt(1))
        fleet.feeds[holder].note([pages[31], pages[63]], [], HOST)
        await fleet.settle()
        assert fleet.peer(worker, [*ids, 5]) == (holder.id, 64 * PAGE_SIZE)
        assert fleet.peer(worker, ids) == (holder.id, 32 * PAGE_SIZE), "the last token must run"
        assert not fleet.peer(worker, ids, "another tenant")
        fleet.feeds[worker].note([pages[60]], [])
        await fleet.settle()
        assert not fleet.peer(worker, [*ids, 5])

    run(scenario, workers=10, pools=2, models=2)


def test_a_hot_prefix_stays_together_at_first_and_then_spills(run):
    async def scenario(fleet):
        chosen = []
        for _ in range(90):
            chosen.append(fleet.choose(prompt(0)))
            chosen[-1].add_load(1, 0)
        assert len(set(chosen[:8])) == 1
        loads = [worker.samples for worker in fleet.workers]
        assert max(loads) <= 2 * min(loads) + 9

    run(scenario)


@pytest.mark.parametrize("through", ["this router", "another router"])
def test_a_long_prefix_spills_to_a_worker_that_stays_idle_but_not_to_one_whose_batch_just_ended(run, through):
    async def scenario(fleet):
        holder, other = fleet.workers
        long, short = prompt(0, pages=64), prompt(1, pages=4)
        fleet.feeds[holder].note(pages_of(long) + pages_of(short), [])
        await fleet.settle()
        holder.add_load(14, 0)
        if through == "this router":
            other.add_load(14, 0)
            other.add_load(-14, 0)
        else:
            fleet.list_routers(Lease(router={"shares": {other.id: {"samples": 14}}}))
            fleet.list_routers()
        assert fleet.choose(long) is holder
        assert fleet.choose(short) is other
        for _ in range(4):
            fleet.list_routers()
        assert fleet.choose(long) is other

    run(scenario, workers=2)


@pytest.mark.parametrize(
    ("method", "expected"), [("round_robin", [2, 2, 2]), ("total_requests", [0, 6, 0]), ("total_tokens", [0, 0, 6])]
)
def test_the_other_methods_ignore_the_cache(run, method, expected):
    async def scenario(fleet):
        fleet.feeds[fleet.workers[0]].note(pages_of(prompt(0)), [])
        await fleet.settle()
        for worker, load in zip(fleet.workers, [(2, 200), (1, 300), (3, 100)], strict=True):
            worker.add_load(*load)
        counts = Counter(fleet.choose(prompt(0)) for _ in range(6))
        assert [counts[worker] for worker in fleet.workers] == expected

    run(scenario, method=method)
