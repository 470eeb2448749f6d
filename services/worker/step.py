"""What the scheduler asks of the model runner, and what comes back.

A running sequence has a slot. The runner keeps each slot's page tables, sampling parameters, last token and length on
the device, so a decode can be planned before the token that it reads is known. A step's tokens are its decodes
followed by its chunks. Its samples are its decodes followed by the chunks that sample.
"""

import math
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta

STEPS_IN_FLIGHT = 2
INDEXER_VALUE_BYTES = 4
_INDEXER_STEP_BYTES = 32 << 20  # Chunks are cut to about this much, so that copying it does not delay the next step.

_MAX_FLOAT32 = float(np.finfo(np.float32).max)

Drafts = dict[int, list[int]]  # By slot.


class SamplingParams(msgspec.Struct, frozen=True, kw_only=True):
    """Copied by name from `Sampling` in worker.proto, and checked against these ranges.

    A float that the sampling op's `Reals` also has is passed on to the device.
    """

    temperature: Annotated[float, Meta(ge=0, le=_MAX_FLOAT32)] = 0.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: int = 0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    frequency_penalty: Annotated[float, Meta(ge=-2, le=2)] = 0.0
    presence_penalty: Annotated[float, Meta(ge=-2, le=2)] = 0.0
    repetition_penalty: Annotated[float, Meta(gt=0, le=2)] = 1.0
    logit_bias: dict[int, Annotated[float, Meta(ge=-_MAX_FLOAT32, le=_MAX_FLOAT32)]] = {}
    seed: int = 0
    sample_index: int = 0
    min_new_tokens: int = 0
    stop_token_ids: tuple[int, ...] = ()
    constrained: bool = False  # Each of its tokens is sampled under a row of `TokenMasks`.


class LogprobSettings(msgspec.Struct, frozen=True):
    top_count: int = 0
    probe_ids: tuple[int, ...] = ()  # Tokens whose logprobs are wanted at every position.
    as_sampled: bool = False  # Output logprobs come from the processed logits. Prompt logprobs stay raw.

    @property
    def values_per_token(self) -> int:
        return 1 + 2 * self.top_count + len(self.probe_ids)


class NewSequence(msgspec.Struct):
    """A sequence takes a slot, for the first time or after a preemption. Its first work is always a chunk."""

    slot: int
    sampling: SamplingParams
    logprobs: LogprobSettings | None  # When set, each of its new tokens gets logprobs.
    token_ids: list[int]  # Prompt and output so far, for the penalties.
    prompt_length: int


class Chunk(msgspec.Struct):
    """A prefill chunk: known tokens to run at positions start, start + 1, ..."""

    slot: int
    start: int
    token_ids: list[int]
    samples: bool  # It reaches the last known token, and samples the next.
    # Tokens whose prompt logprobs are wanted. The j-th follows token_ids[score_offset + j].
    score_offset: int = 0
    score_ids: list[int] = []
    # Routed experts to replay, as rows of the host entry, from token_ids[routes_offset] on. Rounding could
    # otherwise flip a near-tie, and the cache would no longer follow from the routes that were reported.
    routes_offset: int = 0
    routes: bytes = b""
    next_token: int = 0  # The known token after these, which a draft head reads.


class PageWrite(msgspec.Struct):
    """Sets a slot's page table in a pool, from `index` on."""

    pool: int
    slot: int
    index: int
    pages: list[int]


class PageCopy(msgspec.Struct):
    """Restores or snapshots recurrent state. A source of None writes zeros."""

    pool: int
    source: int | None
    target: int


class StepPlan(msgspec.Struct):
    """Carried out in the order of its fields."""

    admissions: list[NewSequence] = []
    page_writes: list[PageWrite] = []
    page_copies: list[PageCopy] = []
    decode_slots: list[int] = []
    # How many drafts each decode may try. Pages are ready for them. Only a step with no chunks has any.
    drafts: list[int] = []
    chunks: list[Chunk] = []
    indexer_tokens: list[int] = []  # Those of the step's tokens whose indexer choices are wanted.


def indexer_rows_per_step(row_shape: tuple[int, ...]) -> int:
    """A plan asks for at most this many, and one more for each sequence or draft."""
    return _INDEXER_STEP_BYTES // (math.prod(row_shape) * INDEXER_VALUE_BYTES)


class TokenMasks(msgspec.Struct):
    """The grammar masks of a step. A slot may sample token t, where bit t % 32 of word t // 32 is set."""

    slots: list[int]
    words: bytes  # int32 [slots, ceil(vocabulary / 32)]. No row is empty.
    # The masks after one draft, two drafts, ... A constrained slot that is left out has that draft rejected.
    after_drafts: list["TokenMasks"] = []


@dataclass
class Scores:
    """Logprobs at consecutive positions."""

    chosen: np.ndarray  # [positions]
    top_ids: np.ndarray  # [positions, top_count]
    top: np.ndarray  # [positions, top_count]
    probed: np.ndarray  # [positions, len(probe_ids)]

    def at(self, index: int) -> "Scores":
        return Scores(*(values[index : index + 1] for values in vars(self).values()))


class DraftOutcome(NamedTuple):
    proposed: int
    accepted: int


@dataclass
class StepResult:
    tokens: list[int]  # One per sample; -1 where the logits were not finite, which ends that sequence alone.
    sample_scores: dict[int, Scores] = field(default_factory=dict)  # By slot.
    chunk_scores: dict[int, Scores] = field(default_factory=dict)  # By slot, for `Chunk.score_ids`.
    captured: dict[str, np.ndarray] = field(default_factory=dict)  # By host entry: [step tokens, *shape].
    distinct_experts: float = 0.0  # In a step that only decodes: the mean over the expert layers.
    indexer_topk: np.ndarray | None = None  # int32 [indexer_tokens, layers, top_k]
    # In a speculative step: one for each decode. An accepted draft is then one more token and sample of its decode.
    drafts: list[DraftOutcome] = field(default_factory=list)


class WeightsTag(msgspec.Struct, array_like=True, frozen=True):
    id: str
    version: str


@dataclass(frozen=True)
class ModelFacts:
    model_type: str
    architectures: tuple[str, ...]
    vocab_size: int
    eos_token_ids: tuple[int, ...]
    sampling_defaults: dict[str, float]
    weight_bytes: int
    experts: int = 0  # Routed, in a layer.
    indexer_topk_shape: tuple[int, ...] = ()  # Of a token's row. Empty unless requests may ask for it.
