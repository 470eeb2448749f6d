"""State that comes back from the host and the disk has the same bits, at real widths and with real streams."""

import json
import random

import pytest
import torch

from tests.support.checkpoints import CONFIGS
from tests.support.tiered import TieredEngine, from_each_tier
from trunkline.worker.execution.kv_cache import KVCache
from trunkline.worker.execution.tiers.mover import TierMover
from trunkline.worker.page_moves import HostLoad, HostStore, PageMoves, PagePairs
from trunkline.worker.state import PagedState, Pool, RecurrentState


@pytest.mark.gpu(gib=4, seconds=15)
def test_pages_survive_being_overwritten_right_after_their_store_starts():
    check_round_trip(torch.device("cuda", 0), pages=600)


def check_round_trip(device, pages):
    sizes = [(2, 4, 128)] * 48 + [(3,)] * 2
    paged = [PagedState(name=str(n), shape=shape, dtype="bfloat16", value_bytes=2) for n, shape in enumerate(sizes)]
    state = RecurrentState(name="state", shape=(1 << 20,), dtype="float32", value_bytes=4)
    pools = [Pool("full", tuple(paged), pages + 1, 16), Pool("recurrent", (state,), 9, 16)]
    stacks = KVCache(pools, 1, 16, device).stacks
    before = [[stack.random_(256).clone() for stack in own] for own in stacks]
    if device.type == "cuda":
        torch.cuda.synchronize()
    mover = TierMover(pools, stacks, [80, 3], None)
    mover.start(PageMoves(slabs=[-(-pages // 80), 3]))
    while mover.progress().is_growing:
        pass
    source, host, target = ([random.sample(range(1, p.pages), p.pages - 1) for p in pools] for _ in range(3))
    stores = [HostStore(pool + 1, PagePairs(pool, source[pool], host[pool])) for pool in range(2)]
    mover.start(PageMoves(stores=stores, after_store=2))
    for stack in stacks[0] + stacks[1]:
        stack.zero_()
    mover.start(PageMoves(loads=[HostLoad(1, 2, [PagePairs(pool, target[pool], host[pool]) for pool in range(2)])]))
    while not mover.progress().loads:
        pass
    for pool in range(2):
        for old, new in zip(before[pool], stacks[pool], strict=True):
            assert torch.equal(old[:, source[pool]], new[:, target[pool]])


@pytest.mark.gpu(gib=8, seconds=50)
@pytest.mark.parametrize(("model", "layers"), [("Qwen3-30B-A3B-FP8", 2), ("Qwen3-Next-80B-A3B-Instruct-FP8", 4)])
def test_a_hit_in_any_tier_gives_the_same_bits(tmp_path, model, layers):
    engine = TieredEngine(
        CONFIGS / model,
        device="cuda",
        dtype="auto",
        load_format="dummy",
        json_model_override_args=json.dumps({"num_hidden_layers": layers}),
        context_length=8192,
        max_total_tokens=16384,
        max_running_requests=4,
        chunked_prefill_size=2048,
        disable_prefill_cuda_graph=True,
        hicache_size=2,
        hicache_storage_backend="file",
        hicache_storage_dir=str(tmp_path),
    )
    answers = from_each_tier(engine, [random.Random(0).choices(range(100_000), k=6000)])
    assert answers["device"][0].cached_tokens == 5984 and answers["device"] == answers["host"] == answers["disk"]
