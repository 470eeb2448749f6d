"""Appends a step's tokens to its sequences, checks their stop conditions, and collects the output to report."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

from trunkline.worker.scheduling.host_rows import HostRows
from trunkline.worker.scheduling.kv_cache.manager import KVCacheManager
from trunkline.worker.scheduling.messages import Finish, LogprobRun, RowRun, StepOutput
from trunkline.worker.scheduling.sequence import Sequence, SequenceStatus
from trunkline.worker.state import ROUTED_EXPERTS
from trunkline.worker.step import DraftOutcome, Scores, StepPlan, StepResult

_RUNNING = SequenceStatus.RUNNING


@dataclass(slots=True)
class Step:
    number: int
    plan: StepPlan
    decodes: list[Sequence]
    chunks: list[tuple[Sequence, int, int]] = field(default_factory=list)  # With their start and end.


class OutputProcessor:
    def __init__(
        self,
        cache: KVCacheManager,
        host_rows: dict[str, HostRows],
        page_size: int,
        finish: Callable[[Sequence, Finish], None],
        pin: Callable[[Sequence], None],
    ) -> None:
        """A sequence that has ended goes to `finish`, or to `pin` if its pages are to be transferred."""
        self._cache, self._host_rows, self._page_size = cache, host_rows, page_size
        self._finish, self._pin = finish, pin
        self.output = StepOutput()

    def take_drafts(self, step: Step, result: StepResult) -> None:
        # A planned speculative step runs as a plain one if another attention group prefills in it.
        outcomes = result.drafts or [DraftOutcome(0, 0)] * len(step.decodes)
        runs = [
            (s, s.num_computed, s.num_computed + 1 + each.accepted)
            for s, each in zip(step.decodes, outcomes, strict=True)
        ]
        for name, rows in self._host_rows.items():
            rows.write([], runs, result.captured[name])
        tokens = iter(result.tokens)
        for (sequence, start, end), allowed, outcome in zip(runs, step.plan.drafts, outcomes, strict=True):
            sequence.num_drafts_in_flight -= allowed
            sequence.num_scheduled -= allowed - outcome.accepted
            sequence.num_computed = end
            if outcome.proposed and sequence.status is _RUNNING:
                self.output.update(sequence.id).drafts = outcome
            for index, token in enumerate(itertools.islice(tokens, end - start)):
                if sequence.status is _RUNNING:
                    self._accept(sequence, token, result, index)
            self._cache.on_computed(sequence)

    def take_plain(self, step: Step, result: StepResult) -> None:
        for name, rows in self._host_rows.items():
            rows.write(step.decodes, step.chunks, result.captured[name])
        tokens = iter(result.tokens)
        for sequence, token in zip(step.decodes, tokens, strict=False):
            sequence.num_computed += 1
            if sequence.num_computed % self._page_size == 0:
                self._cache.on_computed(sequence)
            if sequence.status is _RUNNING:
                self._accept(sequence, token, result)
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
            update.queue_seconds = sequence.admitted_at - sequence.arrived_at
        if scores := result.chunk_scores.get(sequence.slot):
            self._report_scores(sequence, sequence.next_scored, scores)
            sequence.next_scored += len(scores.chosen)
        if sample is not None:
            self._accept(sequence, sample, result)
            return
        self._report_rows(sequence)
        if sequence.num_computed == len(sequence.tokens) and sequence.request.pins_kv:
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
        if sequence.wants_details:
            self._report_rows(sequence)
            if sequence.request.logprobs is not None:
                self._report_scores(sequence, len(sequence.tokens) - 1, result.sample_scores[sequence.slot].at(index))
        if token in sequence.stop_ids or len(sequence.tokens) == sequence.max_length:
            self._finish(sequence, sequence.natural_finish())

    def _report_scores(self, sequence: Sequence, start: int, scores: Scores) -> None:
        self.output.update(sequence.id).logprobs.append(LogprobRun.of(start, scores))

    def _report_rows(self, sequence: Sequence) -> None:
        if sequence.next_row is not None and (rows := self._host_rows[ROUTED_EXPERTS].take_unreported(sequence)):
            update = self.output.update(sequence.id)
            if earlier := update.routed_experts:
                rows = RowRun(earlier.start, earlier.count + rows.count, earlier.values + rows.values)
            update.routed_experts = rows
