"""One attention group's scheduler, joined to the grammars of its sequences."""

import functools
import itertools
from array import array

from msgspec.structs import replace

from trunkline.common.grammars import GrammarError
from trunkline.worker.engine.messages import GroupReport
from trunkline.worker.engine.stats import StepStats
from trunkline.worker.grammar.manager import GrammarManager, MaskRequest
from trunkline.worker.scheduling.messages import SequenceRequest
from trunkline.worker.scheduling.scheduler import Scheduler
from trunkline.worker.scheduling.sequence import Sequence
from trunkline.worker.step import StepPlan, StepResult, TokenMasks


class DpGroup:
    def __init__(self, scheduler: Scheduler, grammars: GrammarManager, vocab_size: int) -> None:
        self.scheduler = scheduler
        self._grammars = grammars
        self._placeholder_mask = b"\x01".ljust(4 * -(-vocab_size // 32), b"\x00")  # For a token that is dropped.
        self._stats = StepStats()

    def submit(self, request: SequenceRequest) -> None:
        if self.scheduler.idle:
            self._stats.resume()
        if not request.grammar:
            self.scheduler.submit(request)
            return
        output_ids = array("i", request.packed_ids)[request.prompt_length :]
        matcher, is_pending = self._grammars.start(request.request_key, request.grammar, output_ids, request.sampling)
        # Only the matcher knows whether anything but a stop token is left to sample.
        request.sampling = replace(request.sampling, constrained=True, min_new_tokens=0)
        matcher.on_ready = functools.partial(self._resume, self.scheduler.submit(request, matcher, is_pending))

    def masks(self, sequences: list[Sequence], requests: dict[int, MaskRequest]) -> TokenMasks | None:
        """`requests` are by sequence id, and have been filled. A sequence that has finished has none."""
        if not sequences:
            return None
        by_slot = {}
        for sequence in sequences:
            request = requests.get(sequence.id)
            by_slot[sequence.slot] = request.masks if request and request.masks else [self._placeholder_mask]
            if request and request.is_pending:
                self.scheduler.wait_for_mask(sequence, drops_token=not request.masks)
            elif request and not request.masks:
                self._resume(sequence)
        first, *after_drafts = (
            TokenMasks(list(itertools.compress(by_slot, masks)), b"".join(masks))
            for masks in itertools.zip_longest(*by_slot.values(), fillvalue=b"")
        )
        first.after_drafts = after_drafts
        return first

    def _resume(self, sequence: Sequence) -> None:
        """Called when its matcher has the next mask, or has failed."""
        assert sequence.matcher
        if error := sequence.matcher.error:
            self.scheduler.abort(sequence.id, str(error), 400 if isinstance(error, GrammarError) else 500)
        else:
            self.scheduler.mask_is_ready(sequence)

    def retire(self, plan: StepPlan, result: StepResult) -> None:
        self.scheduler.retire(result)
        self._stats.count(plan, result)

    def report(self) -> GroupReport:
        expert_tokens = self._stats.take_expert_tokens(self.scheduler.idle)
        return GroupReport(self.scheduler.take_output(), self.scheduler.stats(), self._stats.totals, expert_tokens)
