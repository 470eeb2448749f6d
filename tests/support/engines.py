"""The real scheduler on the real executor, in this process, or on every rank of `ranks.on_ranks`."""

from array import array
from dataclasses import dataclass, field

import numpy as np
import torch.distributed as dist

from trunkline.common.captures import INDEXER_TOPK, ROUTED_EXPERTS
from trunkline.common.settings import Settings
from trunkline.worker.engine.messages import FetchedPixels, FetchPixels
from trunkline.worker.execution.loader import LoadedModel
from trunkline.worker.layout import RankInfo
from trunkline.worker.scheduling.kv_cache.sizing import size_cache
from trunkline.worker.scheduling.messages import SequenceRequest
from trunkline.worker.scheduling.scheduler import Scheduler
from trunkline.worker.step import LogprobSettings, SamplingParams, StepPlan


@dataclass
class Answer:
    tokens: list  # With the prompt.
    logprobs: list = field(default_factory=list)  # Of the last tokens.
    routes: bytes = b""
    indexer_topk: bytes = b""
    cached_tokens: int = 0
    drafts: list = field(default_factory=list)  # The outcome of each step that tried some.
    preemptions: int | None = None  # Set when it has finished.


class Engine:
    def __init__(self, folder, seat=None, **flags):
        self._seat = seat = seat or RankInfo()
        fixed = {"device": "cpu", "dtype": "float32", "enable_return_routed_experts": True, "tp_size": seat.layout.tp}
        self._executor = executor = LoadedModel(Settings(model_path=str(folder), **fixed | flags), rank_info=seat)
        self.draft_counts = [executor.settings.drafts]  # Steps take them in turn.
        self.layout = layout = size_cache(executor.states, 1 << 30, executor.settings)
        executor.allocate(layout.pools)
        captures, images = executor.metadata.captures.values(), executor.metadata.images
        self.scheduler = Scheduler(layout, executor.settings, captures, images=images)

    def generate(self, prompts, count, *, score_prompts=False, preempt_every=None, indexer_starts=(), samplings=()):
        """`indexer_starts` and `samplings` give the first requests their start of `indexer_topk` and `sampling`."""
        return self._run(self._submit(prompts, count, score_prompts, indexer_starts, samplings), preempt_every)

    def _run(self, answers, preempt_every=None):
        for step in range(1, 10_000):
            if preempt_every and step % preempt_every == 0 and self.scheduler.stats().running > 1:
                self.scheduler._preempt(self.scheduler._victim())
            plan = self.scheduler.plan(self.draft_counts[step % len(self.draft_counts)])
            if self._supply_pixels() and not plan:
                plan = self.scheduler.plan()
            if not any(plans := self._of_all_groups(plan)):
                self.scheduler._cache.check_idle()
                return answers
            self._executor.forward([plan or StepPlan() for plan in plans])
            result = self._executor.sample().result()
            if plan:
                self.scheduler.retire(result)
                self._collect(answers, self.scheduler.take_output())
        raise AssertionError("the engine makes no progress")

    def _supply_pixels(self):
        requests = self.scheduler.images.take_requests() if self.scheduler.images else []
        for request in requests:
            self.scheduler.images.take_pixels(request.key, self._pixels[request.key.digest])
        return requests

    def _take_events(self, answers, events):
        """For the subclasses that have an `EngineCore`."""
        for event in events:
            if isinstance(event, FetchPixels):
                self.core.handle(FetchedPixels(event.group, event.request, self._pixels[event.request.key.digest]))
            else:
                for group in event.groups:
                    self._collect(answers, group.output)

    def _submit(self, prompts, count, score_prompts, indexer_starts, samplings):
        self._pixels = {key: each for prompt in prompts for key, each in getattr(prompt, "pixels", {}).items()}
        for number, prompt in enumerate(prompts):
            starts = {ROUTED_EXPERTS: 0 if self._executor.settings.enable_return_routed_experts else None}
            starts[INDEXER_TOPK] = indexer_starts[number] if number < len(indexer_starts) else None
            request = SequenceRequest(
                id=number,
                packed_ids=array("i", prompt).tobytes(),
                prompt_length=len(prompt),
                images=getattr(prompt, "images", ()),
                max_new_tokens=count,
                sampling=samplings[number] if number < len(samplings) else SamplingParams(temperature=1.0, seed=number),
                logprobs=LogprobSettings(),
                logprobs_start=0 if score_prompts else None,
                captures={name: start for name, start in starts.items() if start is not None},
            )
            self.scheduler.submit(request)
        return [Answer(list(prompt)) for prompt in prompts]

    def _of_all_groups(self, plan):
        plans = [plan] * self._seat.layout.tp
        if len(plans) > 1:
            dist.all_gather_object(plans, plan)
        return plans[:: self._seat.layout.group_ranks]

    def _collect(self, answers, output):
        for number, token in zip(output.ids, output.tokens, strict=True):
            answers[number].tokens.append(token)
        for number, update in output.updates.items():
            answer = answers[number]
            answer.cached_tokens += update.cached_tokens or 0
            answer.logprobs += [value for run in update.logprobs for value in np.frombuffer(run.chosen, np.float32)]
            answer.drafts += [update.drafts] if update.drafts else []
            rows = {name: run.values for name, run in update.captures.items()}
            answer.routes += rows.get(ROUTED_EXPERTS, b"")
            answer.indexer_topk += rows.get(INDEXER_TOPK, b"")
            answer.preemptions = update.finish.preemptions if update.finish else None
