"""Appends a step's tokens to its sequences, checks their stop conditions, and collects the output to report."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from trunkline.worker.scheduling.captures import Captures, TokenRange
from trunkline.worker.scheduling.kv_cache.manager import KVCacheManager
from trunkline.worker.scheduling.messages import Finish, LogprobRange, StepOutput
from trunkline.worker.scheduling.sequence import Sequence, SequenceStatus
from trunkline.worker.step import DraftOutcome, LogprobArrays, StepPlan, StepResult

_RUNNING = SequenceStatus.RUNNING


@dataclass(slots=True)
class Step:
    number: int
    plan: StepPlan
    decodes: list[Sequence]
    chunks: list[TokenRange] = field(default_factory=list)


class OutputProcessor:
    def __init__(
        self,
        cache: KVCacheManager,
        captures: Captures,
        page_size: int,
        finish: Callable[[Sequence, Finish], None],
        pin: Callable[[Sequence], None],
    ) -> None:
        """A sequence that has ended goes to `finish`, or to `pin` if its pages are to be transferred."""
        self._cache, self._captures, self._page_size = cache, captures, page_size
        self._finish, self._pin = finish, pin
        self.output = StepOutput()

    def take_drafts(self, step: Step, result: StepResult) -> None:
        # A planned speculative step runs as a plain one if another attention group cannot draft in it.
        outcomes = result.drafts or [DraftOutcome(0, 0)] * len(step.decodes)
        ranges = [
            (s, s.num_computed, s.num_computed + 1 + each.accepted)
            for s, each in zip(step.decodes, outcomes, strict=True)
        ]
        asking = self._captures.take([], ranges + step.chunks, result) if self._captures.is_enabled else []
        tokens = iter(result.tokens)
        for (sequence, start, end), allowed, outcome in zip(ranges, step.plan.drafts, outcomes, strict=True):
            sequence.num_drafts_in_flight -= allowed
            sequence.num_scheduled -= allowed - outcome.accepted
            sequence.num_computed = end
            if outcome.proposed and sequence.status is _RUNNING:
                self.output.update(sequence.id).drafts = outcome
            for index, token in enumerate(itertools.islice(tokens, end - start)):
                if sequence.status is _RUNNING:
                    self._accept(sequence, token, result, index)
            self._cache.on_computed(sequence)
        self._take_chunks(step, tokens, result)
        self._captures.report(asking, self.output)

    def take_non_speculative(self, step: Step, result: StepResult) -> None:
        asking = self._captures.take(step.decodes, step.chunks, result) if self._captures.is_enabled else []
        tokens = iter(result.tokens)
        for sequence, token in zip(step.decodes, tokens, strict=False):
            sequence.num_computed += 1
            if sequence.num_computed % self._page_size == 0:
                self._cache.on_computed(sequence)
            if sequence.status is _RUNNING:
                self._accept(sequence, token, result)
        self._take_chunks(step, tokens, result)
        self._captures.report(asking, self.output)

    def _take_chunks(self, step: Step, tokens: Iterator[int], result: StepResult) -> None:
        for (sequence, start, end), chunk in zip(step.chunks, step.plan.chunks, strict=True):
            sample = next(tokens) if chunk.samples else None
            sequence.num_computed = end
            self._cache.on_computed(sequence)
            if sequence.status is _RUNNING:
                self._accept_chunk(sequence, start, sample, result)

    def _accept_chunk(self, sequence: Sequence, start: int, sample: int | None, result: StepResult) -> None:
        if not sequence.reported_cached_tokens:
            sequence.reported_cached_tokens = True
            update = self.output.update(sequence.id)
            update.cached_tokens = min(start, sequence.request.prompt_length - 1, sequence.max_cached_tokens)
            update.loaded_tokens = sequence.loaded_tokens(update.cached_tokens) if sequence.loads else {}
            update.queue_seconds = sequence.admitted_at - sequence.arrived_at
        if logprobs := result.prompt_logprobs.get(sequence.slot):
            self._report_logprobs(sequence, sequence.next_logprob, logprobs)
            sequence.next_logprob += len(logprobs.chosen)
        if sample is not None:
            self._accept(sequence, sample, result)
        elif sequence.num_computed == len(sequence.tokens) and sequence.request.pins_kv:
            self._pin(sequence)
        elif sequence.num_computed == len(sequence.tokens):
            self._finish(sequence, sequence.natural_finish())

    def _accept(self, sequence: Sequence, token: int, result: StepResult, index: int = 0) -> None:
        """`index` counts the sequence's earlier tokens in this step."""
        if token < 0:
            self._finish(sequence, Finish("abort", message="The model's logits are not finite.", status_code=500))
            return
        sequence.tokens.append(token)
        self.output.ids.append(sequence.id)
        self.output.tokens.append(token)
        if sequence.matcher:
            sequence.matcher.advance(token)
        if sequence.request.logprobs is not None:
            self._report_logprobs(sequence, len(sequence.tokens) - 1, result.sample_logprobs[sequence.slot].at(index))
        if token in sequence.stop_ids or len(sequence.tokens) == sequence.max_length:
            self._finish(sequence, sequence.natural_finish())

    def _report_logprobs(self, sequence: Sequence, start: int, logprobs: LogprobArrays) -> None:
        self.output.update(sequence.id).logprobs.append(LogprobRange.of(start, logprobs))
