"""A real pipeline behind `EngineCore`, on the ranks of `ranks.on_ranks`. Only rank 0 returns answers."""

import contextlib
import socket
import time
import uuid
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch.distributed as dist

from tests.support import conformance, speculation
from tests.support.engines import Engine
from tests.support.speculation import FLAGS
from trunkline.common.settings import Settings
from trunkline.worker.engine.core import EngineCore
from trunkline.worker.engine.ipc import Link
from trunkline.worker.engine.pipeline import PipelineGroup, follow_in_pipeline
from trunkline.worker.engine.startup import allocate_cache
from trunkline.worker.execution.loader import LoadedModel
from trunkline.worker.layout import RankInfo
from trunkline.worker.scheduling.kv_cache.sizing import size_cache
from trunkline.worker.step import SamplingParams

WRONG = {"none": lambda _: 1, "all": lambda _: 0, "some": lambda at: at % 7 in (0, 3)}


class PipelinedEngine(Engine):
    """With several attention groups, they take the sequences in turn."""

    def __init__(self, folder, seat, **flags):
        self._seat, layout = seat, seat.layout
        fixed = {"device": "cpu", "dtype": "float32", "enable_return_routed_experts": True}
        fixed |= {"tp_size": layout.tp, "ep_size": layout.ep, "attn_dp_size": layout.attn_dp, "pp_size": layout.pp}
        self._executor = model = LoadedModel(Settings(model_path=str(folder), **fixed | flags), rank_info=seat)
        self._layout = size_cache(model.states, 1 << 30, model.settings)
        model.allocate(self._layout.pools)
        self.scheduler = SimpleNamespace(submit=self._add)

    def run(self, work):
        """Rank 0 calls `work` with a new `EngineCore`, while the others follow."""
        links = _connect(self._seat)
        try:
            if self._seat.world_rank == 0:
                self.core = EngineCore(PipelineGroup(self._executor, links), self._layout)
                return work()
            with contextlib.suppress(ConnectionError):
                follow_in_pipeline(self._executor, *links, frontend=SimpleNamespace(send=lambda event: None))
        finally:
            for link in links:
                link.socket.close()

    def generate(self, prompts, count, *, score_prompts=False, preempt_every=None, indexer_starts=(), samplings=()):
        answers, core = self._submit(prompts, count, score_prompts, indexer_starts, samplings), self.core
        for step in range(1, 10_000):
            if core.is_idle:
                return answers
            busiest = max(core.schedulers, key=lambda scheduler: scheduler.stats().running)
            if preempt_every and step % (3 * preempt_every) == 0:
                core._retire_all()
                if busiest.stats().running > 1:
                    busiest._preempt(busiest._victim())
            self._take_events(answers, core.step())
            time.sleep(min(core.wait_seconds, 0.005))
        raise AssertionError("the engine makes no progress")

    def _add(self, request):
        request.group = request.id % self._seat.layout.attn_dp
        self.core.add(request)


def _connect(seat):
    dist.broadcast_object_list(names := [f"\0trunkline-test-{uuid.uuid4()}"])
    with socket.socket(socket.AF_UNIX) as listener:
        if seat.world_rank == 0:
            listener.bind(names[0])
            listener.listen()
        links = []
        for rank in range(1, seat.layout.ranks):
            dist.barrier()
            if seat.world_rank == 0:
                links.append(Link(listener.accept()[0]))
            elif seat.world_rank == rank:
                links.append(Link(socket.socket(socket.AF_UNIX)))
                links[0].socket.connect(names[0])
        return links


def sizes(seat, settings):
    """A stage's bytes of weights and of KV cache, and its cache's tokens."""
    tokens = allocate_cache(model := LoadedModel(settings, rank_info=seat)).token_capacity
    dist.barrier()  # A stage must not exit before the next has received its warm-up steps.
    return model.metadata.weight_bytes, sum(entry.pages.nbytes for entry in model.cache.state.values()), tokens


def cold_then_cached(seat, models):
    """As `conformance.cold_then_cached`."""
    random, results = np.random.default_rng(0), []
    prompts = [random.integers(3, 259, length).tolist() for length in conformance.LENGTHS]
    for folder, flags in models:
        engine, indexed = PipelinedEngine(folder, seat, **FLAGS | flags), [0] * 3 * flags["enable_return_indexer_topk"]

        def work(engine=engine, indexed=indexed):
            cold = engine.generate(prompts, 5, score_prompts=True, indexer_starts=indexed)
            return cold, engine.generate(prompts, 9, preempt_every=4)

        results.append(engine.run(work))
    return results


def from_lower_tiers(seat, folder, disk):
    """The answers to prompts that were evicted to host memory, and then to those that only the disk has."""
    flags = {
        "max_total_tokens": 768,
        "hicache_ratio": 8,
        "hicache_storage_backend": "file",
        "hicache_storage_dir": disk,
    }
    engine, random = PipelinedEngine(folder, seat, **FLAGS | flags), np.random.default_rng(0)
    wanted = [random.integers(3, 259, length).tolist() for length in (253, 139)]

    def after_others():
        engine.generate(random.integers(3, 259, (4, 250)).tolist(), 2)
        answers = engine.generate(wanted, 4)
        assert not engine.core.schedulers[0].stats().pools[0].in_use
        return answers

    return engine.run(lambda: engine.generate(wanted, 4) and after_others()), engine.run(after_others)


def _answers(engine, flags, **options):
    indexed, prompts = [0, 0] * flags["enable_return_indexer_topk"], speculation.prompts_of(RankInfo())
    return engine.generate(
        prompts, speculation.COUNT, samplings=speculation.SAMPLINGS, indexer_starts=indexed, **options
    )


def undrafted(folder, flags):
    return _answers(Engine(folder, **FLAGS | flags), flags)


def with_own_drafts(seat, algorithm, folder):
    """Two tokens are far likelier than the others, so n-gram drafts are often right without help."""
    sampling = SamplingParams(temperature=1.0, seed=1, logit_bias={7: 30, 8: 30})
    drafting = {"speculative_algorithm": algorithm, "speculative_disable_backoff": True}
    engine, prompts = PipelinedEngine(folder, seat, **FLAGS | drafting), speculation.prompts_of(RankInfo())
    return engine.run(partial(engine.generate, prompts, speculation.COUNT, samplings=[sampling] * len(prompts)))


class Watcher(speculation.Cheat):
    """It also notes what the last stage's own drafter has proposed."""

    def __init__(self, drafter, truths):
        super().__init__(SimpleNamespace(_executor=SimpleNamespace(_runner=SimpleNamespace(_drafter=drafter))), truths)
        self.proposed, propose = {}, self._propose

        def noting(inputs):
            drafts = propose(inputs)
            for slot, first, last, own in zip(inputs.slots[0], *inputs.positions[[0, -1]], drafts.T, strict=True):
                if last:
                    self.proposed[tuple(self._by_slot[int(slot)][: first + 1])] = own.tolist()
            return drafts

        self._propose = noting


def drafted(seat, algorithm, runs):
    """For each folder, its flags and its `undrafted` answers: the answers by how many drafts were right.

    The last stage returns its own drafts instead, by the tokens before them.
    """
    results = []
    for folder, flags, plain in runs:
        drafting = {"speculative_algorithm": algorithm, "speculative_disable_backoff": True}
        engine, answers = PipelinedEngine(folder, seat, **FLAGS | flags | drafting), {}
        source = engine._executor._runner._drafter.source
        cheat = Watcher(source, [answer.tokens for answer in plain]) if source else SimpleNamespace()
        for name, cheat.is_wrong in WRONG.items():
            answers[name] = engine.run(partial(_answers, engine, flags, preempt_every=4 if name == "some" else None))
        results.append(cheat.proposed if source else answers)
    return results
