"""One attention group's sequences: their scheduler, and the grammars that hold some of them back."""

import itertools
from array import array
from collections.abc import Iterator
from concurrent.futures import Future

import numpy as np
from msgspec.structs import replace

from trunkline.common.grammars import GrammarError
from trunkline.worker.engine.messages import GroupReport
from trunkline.worker.engine.stats import StepStats
from trunkline.worker.grammar.grammars import Grammars
from trunkline.worker.grammar.matcher import Matcher
from trunkline.worker.scheduling.messages import SequenceRequest
from trunkline.worker.scheduling.scheduler import Scheduler
from trunkline.worker.scheduling.sequence import Sequence
from trunkline.worker.step import Drafts, StepPlan, StepResult, TokenMasks


class DpGroup:
    def __init__(self, scheduler: Scheduler, grammars: Grammars, vocab_size: int) -> None:
        self.scheduler = scheduler
        self.compiling: dict[int, tuple[SequenceRequest, Future[Matcher]]] = {}
        self._grammars = grammars
        self._mask_words = -(-vocab_size // 32)
        self._meter = StepStats()

    def submit(self, request: SequenceRequest) -> None:
        if not request.grammar:
            self._enqueue(request)
            return
        sampling, output_ids = request.sampling, array("i", request.packed_ids)[request.prompt_length :]
        matcher = self._grammars.start(request.grammar, output_ids, sampling.min_new_tokens, sampling.stop_token_ids)
        # Only the matcher knows whether anything but a stop token is left to draw.
        request.sampling = replace(sampling, constrained=True, min_new_tokens=0)
        self.compiling[request.id] = request, matcher

    def abort(self, sequence_id: int) -> None:
        if sequence_id in self.compiling:
            request, matcher = self.compiling.pop(sequence_id)
            matcher.cancel()
            self._enqueue(request)
        self.scheduler.abort(sequence_id)

    def enqueue_compiled(self) -> bool:
        """Whether a sequence has ended for its grammar's fault."""
        has_refused = False
        for request, matcher in [entry for entry in self.compiling.values() if entry[1].done()]:
            del self.compiling[request.id]
            if error := matcher.exception():
                self._enqueue(request)
                self.scheduler.abort(request.id, str(error), 400 if isinstance(error, GrammarError) else 500)
                has_refused = True
            else:
                self._enqueue(request, matcher.result())
        return has_refused

    def masks(self, draws: list[Sequence], drafts: Drafts) -> TokenMasks | None:
        """Every earlier step must have retired."""
        if not draws:
            return None
        matchers = [sequence.matcher for sequence in draws if sequence.matcher]
        words = np.empty((len(draws), self._mask_words), np.int32)
        for row in self._grammars.fill(words, [(matcher, row) for row, matcher in enumerate(matchers)]):
            self.scheduler.abort(draws[row].id, str(matchers[row].error), 400)
        slots = [sequence.slot for sequence in draws]
        forks = {slot: matcher.fork() for slot, matcher in zip(slots, matchers, strict=True) if drafts.get(slot)}
        return TokenMasks(slots, words.tobytes(), [*self._masks_after(drafts, forks)])

    def _masks_after(self, drafts: Drafts, forks: dict[int, Matcher]) -> Iterator[TokenMasks]:
        """Follows the drafts on copies of the matchers, each until its grammar refuses one."""
        for number in itertools.count():
            forks = {slot: fork for slot, fork in forks.items() if number < len(drafts[slot])}
            for slot, fork in forks.items():
                fork.advance(drafts[slot][number])
            words = np.empty((len(forks), self._mask_words), np.int32)
            failed = self._grammars.fill(words, [(fork, row) for row, fork in enumerate(forks.values())])
            forks = {slot: fork for row, (slot, fork) in enumerate(forks.items()) if row not in failed}
            if not forks:
                return
            yield TokenMasks([*forks], np.delete(words, failed, axis=0).tobytes())

    def retire(self, plan: StepPlan, result: StepResult) -> None:
        self.scheduler.retire(result)
        self._meter.count(plan, result)

    def report(self) -> GroupReport:
        load = self.scheduler.load()
        load.waiting += len(self.compiling)
        return GroupReport(self.scheduler.take_output(), load, self._meter.totals)

    def _enqueue(self, request: SequenceRequest, matcher: Matcher | None = None) -> None:
        if self.scheduler.idle:
            self._meter.resume()
        self.scheduler.submit(request, matcher)
