"""Drives a scheduler against the simulated executor, and collects what each sequence is told."""

from array import array
from collections import deque
from dataclasses import dataclass, field

import numpy as np

from tests.support.simulated_executor import MODELS, SimulatedExecutor, settings_for
from trunkline.worker.scheduling.kv_cache.sizing import size_cache
from trunkline.worker.scheduling.messages import Finish, PinnedPages, SequenceRequest
from trunkline.worker.scheduling.scheduler import Scheduler


@dataclass
class Log:
    request: SequenceRequest
    tokens: list
    cached_tokens: int | None = None
    loaded_tokens: dict | None = None
    logprobs: list = field(default_factory=list)  # (position, logprob)
    rows: bytes = b""
    accepted_drafts: int = 0
    finish: Finish | None = None
    pinned: PinnedPages | None = None


class Harness:
    def __init__(self, model="full", budget=1 << 30, connectors=(), **flags):
        self.settings = settings_for(redis_url="redis://unused", **flags)
        self.layout = size_cache(MODELS[model], budget, self.settings)
        self.executor = SimulatedExecutor(MODELS[model], self.settings)
        self.executor.allocate(self.layout.pools)
        self.scheduler = Scheduler(self.layout, self.settings, connectors=connectors)
        self.in_flight = deque()
        self.plans = []
        self.logs = []
        self.finished = []
        self.prefixes = set()

    def submit(self, prompt, max_new_tokens, output=(), **options):
        tokens = [*prompt, *output]
        request = SequenceRequest(
            id=len(self.logs),
            packed_ids=array("i", tokens).tobytes(),
            prompt_length=len(prompt),
            max_new_tokens=max_new_tokens,
            **options,
        )
        self.logs.append(Log(request, tokens))
        self.scheduler.submit(request)
        return self.logs[-1]

    def abort(self, log):
        self.scheduler.abort(log.request.id)
        self._collect()

    def advance(self, overlap=True, drafts=True):
        """Plans a step or retires one."""
        most = self.settings.pp_size + overlap
        if len(self.in_flight) < most and (plan := self.scheduler.plan(drafts * self.settings.drafts)):
            self.plans.append(plan)
            self.executor.forward([plan])
            self.in_flight.append(self.executor.sample(None))
        elif self.in_flight:
            self.retire()
        else:
            assert not self.scheduler.stats().running, "there is work, but no step"
        self._collect()

    def flush(self):
        if self.scheduler.idle:
            self.scheduler.reset_prefix_cache("")
        return self.scheduler.idle

    def retire(self):
        self.scheduler.retire(self.in_flight.popleft().result())

    def drain(self):
        for _ in range(20_000):
            if self.scheduler.idle:
                assert all(pool.in_use == 0 for pool in self.pools.values())
                self._collect()
                assert len(self.prefixes) in [pool.cached for pool in self.pools.values()]
                return
            self.advance()
        raise AssertionError("the scheduler makes no progress")

    def run(self, prompt, max_new_tokens, **options):
        log = self.submit(prompt, max_new_tokens, **options)
        self.drain()
        return log

    @property
    def pools(self):
        return {pool.name: pool for pool in self.scheduler.stats().pools}

    def _collect(self):
        for pool in self.pools.values():
            assert pool.free + pool.cached + pool.in_use == pool.total and min(pool.free, pool.cached) >= 0
        output = self.scheduler.take_output()
        if changes := output.prefixes:
            assert self.prefixes.isdisjoint(changes.added) and self.prefixes.issuperset(changes.removed)
            self.prefixes ^= {*changes.added, *changes.removed}
        for sequence_id, token in zip(output.ids, output.tokens, strict=True):
            assert self.logs[sequence_id].finish is None
            self.logs[sequence_id].tokens.append(token)
        for sequence_id, update in output.updates.items():
            log = self.logs[sequence_id]
            assert log.finish is None
            if update.cached_tokens is not None:
                assert log.cached_tokens is None
                log.cached_tokens, log.loaded_tokens = update.cached_tokens, update.loaded_tokens
            for run in update.logprobs:
                log.logprobs += enumerate(np.frombuffer(run.chosen, np.float32).tolist(), run.start)
            if rows := update.captures.get("routed_experts"):
                assert rows.start == log.request.captures["routed_experts"] + len(log.rows) // 4
                assert len(rows.values) == 4 * rows.count
                log.rows += rows.values
            log.accepted_drafts += update.drafts.accepted if update.drafts else 0
            log.pinned = update.pinned or log.pinned
            if update.finish:
                log.finish = update.finish
                self.finished.append(sequence_id)
        assert all(self.logs[sequence_id].cached_tokens is not None for sequence_id in output.ids)
