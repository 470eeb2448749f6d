"""Dummy steps, for loading every kernel before the first request and for measuring a step's memory.

No pages are mapped yet, so they read and write only the padding page.
"""

from trunkline.worker.layers.builder import Limits
from trunkline.worker.step import Chunk, LogprobSettings, NewSequence, SamplingParams, StepPlan


def warmup_step(limits: Limits, tokens: int) -> StepPlan:
    """About that many tokens over as many sequences as fit, with every kind of sampling and logprobs."""
    sequences = min(tokens, limits.sequences)
    length = min(tokens // sequences, limits.context_length - 1)
    sampling = SamplingParams(temperature=1.0, top_p=0.9, top_k=20)
    return StepPlan(
        admissions=[NewSequence(slot, sampling, LogprobSettings(5, (0,)), [0], 1) for slot in range(sequences)],
        chunks=[Chunk(slot, 0, [0] * length, True, 0, [] if slot else [0] * length) for slot in range(sequences)],
    )
