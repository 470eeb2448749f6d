"""Divides the work among the steps that are in flight in a pipeline, so that they take about equally long.

A step that is much longer than its neighbours leaves every stage but one idle.
"""

import itertools
from collections.abc import Collection, Iterable

from trunkline.common.settings import Settings
from trunkline.worker.scheduling.output_processor import Step
from trunkline.worker.scheduling.sequence import Sequence
from trunkline.worker.step import STEPS_IN_FLIGHT, DecodeInput, StepResult

_MIN_CHUNK = 256  # A smaller chunk costs nearly as much, since it reads as many weights.
_SPREAD = 2  # With decodes running, prompts are spread over this many rounds, to even out the steps.


def steps_in_flight(settings: Settings) -> int:
    """One for each stage, and one that is planned ahead."""
    return settings.pp_size + (0 if settings.disable_overlap_schedule else STEPS_IN_FLIGHT - 1)


class Microbatches:
    def __init__(self, settings: Settings, chunk_tokens: int) -> None:
        self._stages, self._max_in_flight = settings.pp_size, steps_in_flight(settings)
        self._chunk_tokens, self._drafts = chunk_tokens, settings.drafts
        self._prompt_tokens = 0  # Each step's prompt tokens, until all known prompts have been planned.

    def decodes(self, decoding: list[Sequence], running: Collection[Sequence], retired: int) -> list[Sequence]:
        """One stage's share of the sequences. The first stage needs their tokens, so their last steps have retired."""
        ready = sorted((each for each in decoding if each.last_step <= retired), key=lambda each: each.last_step)
        return ready[: -(-sum(bool(each.decode_until) for each in running) // self._stages)]

    def prompt_tokens(self, step: Step, prefilling: list[Sequence], admissible: Iterable[Sequence]) -> int:
        """The next step's prompt tokens. A prompt is split to fill the pipeline, even if it fits in one step."""
        steps = self._max_in_flight * (_SPREAD if step.decodes else 1)
        left = sum(len(each.tokens) - each.num_scheduled for each in prefilling)
        for sequence in admissible:
            if left >= steps * self._chunk_tokens:
                break
            left += len(sequence.tokens)
        wanted = max(self._prompt_tokens, -(-left // steps), _MIN_CHUNK)
        self._prompt_tokens = wanted if left > wanted else 0
        return min(wanted, self._chunk_tokens)

    def pages_end(self, sequence: Sequence, end: int) -> int:
        """A speculative step that runs up to `end` makes the next step's drafts too, which needs pages beyond it."""
        return min(end + 1 + self._drafts, sequence.max_length - 1)

    def add_inputs(self, step: Step) -> None:
        for sequence, count in itertools.zip_longest(step.decodes, step.plan.drafts):
            end = sequence.num_scheduled if count is None else self.pages_end(sequence, sequence.num_scheduled)
            given, sequence.next_drafts = sequence.next_drafts[: count or 0], []
            step.plan.decode_inputs.append(DecodeInput(sequence.tokens[-1], sequence.num_computed, given, end))

    def take_drafts(self, step: Step, result: StepResult) -> None:
        for sequence, drafts in zip(step.decodes, result.next_drafts, strict=False):
            sequence.next_drafts = drafts
