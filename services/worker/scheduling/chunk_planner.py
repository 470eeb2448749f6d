"""Chunked prefill: which prompts a step takes, in which order, and how much of each."""

import itertools
import math
from collections.abc import Iterator
from typing import Protocol

from trunkline.worker.scheduling.captures import Captures
from trunkline.worker.scheduling.images import ImageScheduler
from trunkline.worker.scheduling.kv_cache.manager import KVCacheManager
from trunkline.worker.scheduling.kv_cache.sizing import CacheLayout
from trunkline.worker.scheduling.output_processor import Step
from trunkline.worker.scheduling.queue import WaitingQueue
from trunkline.worker.scheduling.sequence import Sequence, SequenceStatus
from trunkline.worker.scheduling.step_budget import SHORT_FRACTION, StepBudget, StepTimer
from trunkline.worker.step import ImageLimits, StepPlan

# Admission hashes and copies a sequence's tokens, even those that hit the cache. This bounds that work in one step.
_ADMITTED_TOKENS_PER_STEP = 1 << 19
_OVERTAKING_CANDIDATES = 32  # How far into the queue to look for short prompts.


class Admission(Protocol):
    """`Scheduler` implements it, and documents the methods."""

    def first_waiting(self) -> Sequence | None: ...
    def admit(self, sequence: Sequence, plan: StepPlan) -> bool: ...
    def resume(self, sequence: Sequence) -> None: ...


class ChunkPlanner:
    def __init__(
        self,
        admission: Admission,
        waiting: WaitingQueue,
        cache: KVCacheManager,
        captures: Captures,
        timer: StepTimer,
        layout: CacheLayout,
        images: ImageLimits | None,
    ) -> None:
        self.prefilling: list[Sequence] = []  # The running sequences with known tokens still to plan.
        self.images = ImageScheduler(images, self.prefilling, admission.resume) if images else None
        self._admission, self._waiting, self._cache, self._captures = admission, waiting, cache, captures
        self._timer, self._chunk_tokens = timer, layout.chunk_tokens
        self._admitted_tokens = 0  # In the step that is being planned.

    def plan(self, step: Step, max_tokens: int | None = None) -> None:
        budget, self._admitted_tokens = StepBudget(self._timer, max_tokens or self._chunk_tokens), 0
        if self.images:
            budget.share = 0.5 if self.prefilling or self._admission.first_waiting() else 1
            self.images.plan(step.plan, budget)
            budget.share = 1
        runnable = (each for each in self.prefilling if not self.images or self.images.runnable_tokens(each))
        prefilling = sorted(runnable, key=lambda sequence: -sequence.priority)
        if prefilling and 1 < budget.tokens_for(long := prefilling[0]) < len(long.tokens) - long.num_scheduled:
            budget.share = 0.5  # The long prompt keeps the other half, so that it cannot starve.
            for sequence in self._short_prompts(long, prefilling[1:], step.plan):
                budget.limit_time()
                if not self._plan_chunk(sequence, step, budget):
                    break
            budget.share = 1
        for sequence in self._prompts_by_priority(prefilling, step.plan):
            if sequence.last_step != step.number and not self._plan_chunk(sequence, step, budget):
                break

    @property
    def has_work(self) -> bool:
        return bool(self.prefilling or (self.images and self.images.has_waiting))

    def awaits_mask_or_encoder(self, sequence: Sequence) -> bool:
        """Whether a running sequence waits for a grammar mask, or for the tower to encode the image that comes next."""
        return sequence.awaits_mask or bool(self.images and self.images.runnable_tokens(sequence) == 0)

    def _plan_chunk(self, sequence: Sequence, step: Step, budget: StepBudget) -> bool:
        """Returns whether another prompt may follow it in the step."""
        start, allowed = sequence.num_scheduled, budget.tokens_for(sequence)
        most = min(allowed, self.images.runnable_tokens(sequence)) if self.images else allowed
        end = self._cache.chunk_end(sequence, self._captures.chunk_budget(sequence, step.chunks, most))
        if not self._cache.has_room([(sequence, end)]):
            return False
        self._cache.grow(sequence, end, step.plan)
        step.plan.chunks.append(chunk := sequence.take_chunk(end))
        if self.images:
            self.images.describe(sequence, chunk)
        step.chunks.append((sequence, start, end))
        sequence.last_step = step.number
        if end == len(sequence.tokens):
            self.prefilling.remove(sequence)
        has_room = budget.take(sequence, start, end - start, len(chunk.logprob_ids))
        return has_room and not end == start + allowed < len(sequence.tokens)

    def _short_prompts(self, long: Sequence, others: list[Sequence], plan: StepPlan) -> Iterator[Sequence]:
        """The prompts that may overtake the long one. They never take pages that a blocked sequence is waiting for."""
        short = SHORT_FRACTION * (len(long.tokens) - long.num_scheduled)
        if (first := self._admission.first_waiting()) and first.priority > long.priority:
            return
        for sequence in others:
            if sequence.priority == long.priority and len(sequence.tokens) - sequence.num_scheduled <= short:
                yield sequence
        for sequence in list(itertools.islice(self._waiting, _OVERTAKING_CANDIDATES)) if first else ():
            is_new = sequence.status is SequenceStatus.WAITING and not sequence.preemptions
            if (
                is_new
                and sequence.priority == long.priority
                and len(sequence.tokens) - self._cache.longest_hit(sequence) <= short
            ):
                if not self._admit(sequence, plan):
                    return
                yield sequence

    def _prompts_by_priority(self, prefilling: list[Sequence], plan: StepPlan) -> Iterator[Sequence]:
        """Admits lazily, so a waiting sequence takes a slot only when the step has tokens left for it."""
        for sequence in prefilling:
            yield from self._admit_above(sequence.priority, plan)
            yield sequence
        yield from self._admit_above(-math.inf, plan)

    def _admit_above(self, priority: float, plan: StepPlan) -> Iterator[Sequence]:
        while (sequence := self._admission.first_waiting()) and sequence.priority > priority:
            if self._admit(sequence, plan):
                yield sequence
            elif sequence.status is not SequenceStatus.WAITING_FOR_IMAGES:
                return

    def _admit(self, sequence: Sequence, plan: StepPlan) -> bool:
        if self._admitted_tokens >= _ADMITTED_TOKENS_PER_STEP or not self._admission.admit(sequence, plan):
            return False
        self._admitted_tokens += len(sequence.tokens)
        self.prefilling.append(sequence)
        return True
