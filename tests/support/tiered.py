"""A real model behind `EngineCore` with its tiers, in this process or on every rank of `ranks.on_ranks`."""

import time

import numpy as np
import torch
import torch.distributed as dist

from tests.support.engines import Engine
from trunkline.common.page_hashes import page_hashes, root_hash
from trunkline.common.settings import Settings
from trunkline.common.token_ids import pack_ids
from trunkline.worker.engine.core import EngineCore
from trunkline.worker.engine.executor import Rank, Responders
from trunkline.worker.execution.loader import LoadedModel
from trunkline.worker.layout import RankInfo
from trunkline.worker.scheduling.kv_cache.sizing import size_cache

# V4's prefix hits end at multiples of 128.
LENGTHS = (253, 139)


class Ranks:
    """An `Executor` over torch.distributed, for one attention group."""

    def __init__(self, model):
        self.rank = Rank(model)

    def call(self, call=None):
        """A follower passes no call, and runs the next that rank 0 does."""
        if not dist.is_initialized():
            return [call.run(self.rank)]
        dist.broadcast_object_list(calls := [call])
        results = [calls[0].run(self.rank)] * dist.get_world_size()
        if calls[0].responders is not Responders.ALL:
            return results[:1]
        dist.all_gather_object(results, results[0])
        return results


class Erase:
    responders = Responders.NONE

    def run(self, rank):
        rank.model.cache.clear()
        for stacks in rank.model.cache.stacks:
            for stack in stacks:
                stack.zero_()


class Stop:
    responders = Responders.NONE

    def run(self, rank):
        return Stop


class TieredEngine(Engine):
    def __init__(self, folder, seat=None, **flags):
        seat = seat or RankInfo()
        fixed = {"device": "cpu", "dtype": "float32", "enable_return_routed_experts": True, "tp_size": seat.layout.tp}
        self._executor = model = LoadedModel(Settings(model_path=str(folder), **fixed | flags), rank_info=seat)
        self._layout, self.ranks = size_cache(model.states, 1 << 30, model.settings), Ranks(model)
        model.allocate(self._layout.pools)
        if seat.rank == 0:
            self.restart()

    def restart(self):
        """A new scheduler and host tier over erased memory. Only the disk remains."""
        self.ranks.call(Erase())
        self.core = EngineCore(self.ranks, self._layout)
        [self.scheduler] = self.core.schedulers

    def generate(self, prompts, count, indexer_starts=()):
        answers, deadline = self._submit(prompts, count, False, indexer_starts, ()), time.monotonic() + 200
        while not self.core.is_idle:
            assert time.monotonic() < deadline, "the engine makes no progress"
            self._take_events(answers, self.core.step())
            time.sleep(min(self.core.wait_seconds, 0.001))
        stats = self.scheduler.stats()
        assert not any(pool.in_use for pool in stats.pools + stats.host_pools)
        return answers

    def evict_all(self):
        """Then it overwrites the pages at once, as the next step might."""
        for pool in self.scheduler.cache.pools:
            pool.release(pool.allocate(pool.available))
        self.core._tiers.store_evicted()
        self.ranks.call(Erase())
        for pages in self.scheduler.host_pages.values():
            pages[:] = 0

    def cached_bytes(self):
        """Rank 0's pages, by pool and key."""
        pools = zip(self.scheduler.cache.pools, self._executor.cache.stacks, strict=True)
        return {
            (index, key): torch.cat([stack[:, page].flatten() for stack in stacks]).cpu()
            for index, (pool, stacks) in enumerate(pools)
            for key, page in pool.by_key.items()
        }


def from_each_tier(engine, prompts, **options):
    """The answers to prompts that are fresh, on the device, in the host tier, and on disk."""
    answers = {tier: engine.generate(prompts, 4, **options) for tier in ("nowhere", "device")}
    before = engine.cached_bytes()
    for tier, lose in (("host", engine.evict_all), ("disk", engine.restart)):
        lose()
        assert not engine.cached_bytes()
        if tier == "host":
            engine.core._tiers._disks[0].match = lambda sequence, cache: 0
        answers[tier] = [engine.generate([prompt], 4, **options)[0] for prompt in prompts]
        after, cache = engine.cached_bytes(), engine.scheduler.cache
        for prompt, answer in zip(prompts, answers[tier], strict=True):
            images = getattr(prompt, "images", ())
            hashes = page_hashes(root_hash(""), pack_ids(answer.tokens), cache.page_sizes.tokens_per_hash, images)
            for index, keys in enumerate(cache.keys_at(hashes, answer.cached_tokens)):
                assert all(torch.equal(after[index, key], before[index, key]) for key in keys), (tier, index)
    return answers


def on_rank(seat, models, disk):
    """For each folder and its flags, `from_each_tier`. Only rank 0 returns them."""
    prompts, results = [np.random.default_rng(length).integers(3, 259, length).tolist() for length in LENGTHS], []
    for folder, flags in models:
        sizes = {"max_total_tokens": 1024, "max_running_requests": 2, "chunked_prefill_size": 100}
        engine = TieredEngine(folder, seat, hicache_storage_backend="file", hicache_storage_dir=disk, **sizes | flags)
        if seat.rank == 0:
            results.append(from_each_tier(engine, prompts))
            if flags.get("enable_return_indexer_topk"):
                results[-1]["no rows"] = engine.generate(prompts, 4, indexer_starts=[0, 0])
                engine.evict_all()
                results[-1]["rows"] = engine.generate(prompts, 4, indexer_starts=[0, 5])
                engine.restart()
                results[-1]["rows after a disk hit"] = engine.generate(prompts, 4, indexer_starts=[130, 5])
            engine.ranks.call(Stop())
        while seat.rank and engine.ranks.call() != [Stop]:
            pass
    return results
