"""What the scheduler asks of the model runner, and what comes back.

A running sequence has a slot. The runner keeps each slot's page tables, sampling parameters, last token and length on
the device, so a decode can be planned before the token that it reads is known. A step's tokens are its decodes
followed by its chunks. Its samples are its decodes followed by the chunks that sample.
"""

from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta

from trunkline.common.captures import CaptureSpec

STEPS_IN_FLIGHT = 2  # On one device. A pipeline has more.
IMAGE_PAGE_TOKENS = 64  # The encoder cache is allocated in pages of this many image tokens.

_MAX_FLOAT32 = float(np.finfo(np.float32).max)

Drafts = dict[int, list[int]]  # By slot.


class SamplingParams(msgspec.Struct, frozen=True, kw_only=True):
    """Copied by name from `Sampling` in worker.proto, and checked against these ranges.

    A float that the sampling op's `FloatParams` also has is passed on to the device.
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
    with_support: bool = False  # With `as_sampled`: also report which tokens could have been sampled.

    @property
    def values_per_token(self) -> int:
        return 1 + 2 * self.top_count + len(self.probe_ids)

    def for_prompt(self) -> "LogprobSettings":
        return msgspec.structs.replace(self, with_support=False)


class NewSequence(msgspec.Struct):
    """A sequence takes a slot, for the first time or after a preemption. Its first work is always a chunk."""

    slot: int
    sampling: SamplingParams
    logprobs: LogprobSettings | None  # When set, each of its new tokens gets logprobs.
    token_ids: list[int]  # Prompt and output so far, for the penalties.
    prompt_length: int
    lora_id: str = ""
    lora_slot: int = -1  # Ranks copy the adapter into that slot of theirs, unless it is there.


class RowRange(msgspec.Struct, array_like=True):
    """A capture's rows at positions start, start + 1, ..."""

    start: int
    count: int
    values: bytes


class CachedImage(msgspec.Struct, array_like=True):
    """An image of rows x columns tokens from position `start` on, and its pages of the encoder cache."""

    start: int
    rows: int
    columns: int
    pages: list[int]


def position_change(rows: int, columns: int) -> int:
    """What an image adds to the M-RoPE positions of later tokens: it takes as many as its longer side has tokens."""
    return max(rows, columns) - rows * columns


class EncoderChunk(msgspec.Struct):
    """Part of the vision tower's work on an image. `start` and `stop` count its tokens, block after block."""

    image: CachedImage
    start: int
    stop: int
    pixels: bytes  # Only in the first chunk.


class Chunk(msgspec.Struct):
    """A prefill chunk: known tokens to run at positions start, start + 1, ..."""

    slot: int
    start: int
    token_ids: list[int]
    samples: bool  # It reaches the last known token, and samples the next.
    # Tokens whose prompt logprobs are wanted. The j-th follows token_ids[logprob_offset + j].
    logprob_offset: int = 0
    logprob_ids: list[int] = []
    # Routing replay, by capture: reported rows to force, so that recomputing cannot flip a near-tie.
    replayed: dict[str, RowRange] = {}
    next_token: int = 0  # The known token after these, which a draft head reads.
    images: list[CachedImage] = []  # Those with tokens in it.
    position_offset: int = 0  # The `position_change` of the images that end before it.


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


class DecodeInput(msgspec.Struct, array_like=True):
    """What a pipeline's stages are told of a decode, since only the last one has sampled its token."""

    token: int
    position: int
    drafts: list[int]
    pages_end: int  # The sequence has pages for the positions before this one.


class StepPlan(msgspec.Struct):
    """Carried out in the order of its fields."""

    encoder_chunks: list[EncoderChunk] = []
    admissions: list[NewSequence] = []
    page_writes: list[PageWrite] = []
    page_copies: list[PageCopy] = []
    decode_slots: list[int] = []
    decode_inputs: list[DecodeInput] = []  # Only in a pipeline.
    # How many drafts each decode may try. Pages are ready for them.
    drafts: list[int] = []
    chunks: list[Chunk] = []
    captured_tokens: dict[str, list[int]] = {}  # For captures that are not paged: the step's tokens that want a row.


class TokenMasks(msgspec.Struct):
    """The grammar masks of a step. A slot may sample token t, where bit t % 32 of word t // 32 is set."""

    slots: list[int]
    words: bytes  # int32 [slots, ceil(vocabulary / 32)]. No row is empty.
    # The masks after one draft, two drafts, ... A constrained slot that is left out has that draft rejected.
    after_drafts: list["TokenMasks"] = []


@dataclass
class LogprobArrays:
    """Logprobs at consecutive positions."""

    chosen: np.ndarray  # [positions]
    top_ids: np.ndarray  # [positions, top_count]
    top: np.ndarray  # [positions, top_count]
    probed: np.ndarray  # [positions, len(probe_ids)]
    # [positions, bytes], if wanted: a bit for each token that could have been sampled, the lowest bit first.
    support: np.ndarray = field(default_factory=lambda: np.empty((0, 0), np.uint8))

    def at(self, index: int) -> "LogprobArrays":
        return LogprobArrays(*(values[index : index + 1] for values in vars(self).values()))


class DraftOutcome(NamedTuple):
    proposed: int
    accepted: int


class Rebalanced(NamedTuple):
    """What expert rebalancing reports at the end of each period."""

    balance: dict[int, float]  # By layer: the mean load of an expert group over the busiest one's.
    moved_experts: int


@dataclass
class StepResult:
    tokens: list[int]  # One per sample; -1 where the logits were not finite, which ends that sequence alone.
    sample_logprobs: dict[int, LogprobArrays] = field(default_factory=dict)  # By slot.
    prompt_logprobs: dict[int, LogprobArrays] = field(default_factory=dict)  # By slot, for `Chunk.logprob_ids`.
    next_drafts: list[list[int]] = field(default_factory=list)  # From a pipeline's speculative step, for each decode.
    captured: dict[str, np.ndarray] = field(default_factory=dict)  # [step tokens or `captured_tokens`, *shape]
    expert_tokens: np.ndarray | None = None  # In a step that only decodes: [expert layers, experts].
    # In a speculative step: one for each decode. An accepted draft is then one more token and sample of its decode.
    drafts: list[DraftOutcome] = field(default_factory=list)
    buffer_counts: list[int] | None = None  # With HiSparse, the entries that were selected and missed, since the start.
    rebalanced: Rebalanced | None = None


class WeightsTag(msgspec.Struct, array_like=True, frozen=True):
    id: str
    version: str


class ImageLimits(msgspec.Struct, frozen=True):
    """What the scheduler and the frontend need to know of a vision tower."""

    token_id: int
    token_side: int  # In pixels.
    max_tokens: int  # Of one image.
    cache_pages: int
    blocks: int
    whole_blocks: bool  # For deterministic mode: a chunk never ends inside a block, so no shape depends on the step.
    # A block's work for one token, and for each token that it attends to.
    token_flops: int
    pair_flops: int

    def pixel_bytes(self, tokens: int) -> int:
        return 3 * tokens * self.token_side**2


@dataclass(frozen=True)
class ModelMetadata:
    model_type: str
    architectures: tuple[str, ...]
    vocab_size: int
    eos_token_ids: tuple[int, ...]
    sampling_defaults: dict[str, float]
    weight_bytes: int
    experts: int = 0  # Routed, in a layer.
    expert_layers: tuple[int, ...] = ()
    captures: dict[str, CaptureSpec] = field(default_factory=dict)  # Those that requests may ask for.
    device_name: str = "CPU"
    numerics: str = ""  # In deterministic mode: workers with the same weights and the same text give the same bits.
    images: ImageLimits | None = None  # Set if it takes images.
