"""Sampling the next token.

It uses the Gumbel-max trick: the argmax of `score / temperature + noise`, where the noise is a hash of the sequence's
key, the position and the token id. So it depends on neither the batch nor the device, and a resumed sequence repeats
it.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from trunkline.worker.kernels.ops.base import Op, RandomInputs

# The bits of `SamplingTables.marks`. The bits above them count a token's uses in the output.
IN_PROMPT = 1
IS_STOP = 2
ONE_USE = 4

NOT_FINITE = -1  # Returned in place of a token if a logit is NaN or infinite.
SCORE_LIMIT = 1e30  # Scores are clamped to this, so that no bias or penalty overflows. A ban goes below it.
LARGEST_UNIFORM = 1 - 2**-24
GOLDEN_RATIO = 0x9E3779B1
MIX_FIRST, MIX_SECOND = 0x7FEB352D, 0x846CA68B  # Chris Wellons's "lowbias32" integer hash.
_WORD = 0xFFFFFFFF


class Reals(NamedTuple):
    """A row of `SamplingTables.reals`."""

    temperature: float = 0.0
    top_p: float = 1.0
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0


class Integers(NamedTuple):
    """A row of `SamplingTables.integers`."""

    top_k: int = 0
    key_low: int = 0
    key_high: int = 0
    first_stop_position: int = 0  # Stop tokens are banned before it.
    is_adjusted: int = 0  # Only then are the slot's marks and bias valid.
    is_constrained: int = 0  # Only then is its mask valid.


class SamplingTables(NamedTuple):
    """One row per slot."""

    reals: Tensor
    integers: Tensor
    marks: Tensor  # [slots, vocabulary] int32
    bias: Tensor  # [slots, vocabulary] float32
    masks: Tensor  # [slots, ceil(vocabulary / 32)] int32: a set bit allows a token.
    next_input: Tensor  # [slots, 2]: the token that the next decode reads, and its position.


def _mix(x: Tensor) -> Tensor:
    x = (x ^ (x >> 16)) * MIX_FIRST & _WORD
    x = (x ^ (x >> 15)) * MIX_SECOND & _WORD
    return x ^ (x >> 16)


def _gumbel(tokens: Tensor, position: int, settings: Integers) -> Tensor:
    inner = _mix(tokens.new_tensor((settings.key_low + position * GOLDEN_RATIO) & _WORD))
    outer = _mix(inner ^ (settings.key_high & _WORD))
    bits = _mix(_mix((tokens * GOLDEN_RATIO + inner) & _WORD) ^ outer)
    # Small uniforms give the largest noise, because floats are densest there.
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp(max=LARGEST_UNIFORM)
    return -torch.log(-torch.log1p(-uniform))


def _adjust(scores: Tensor, marks: Tensor, bias: Tensor, reals: Reals, bans_stops: bool) -> Tensor:
    uses = marks // ONE_USE
    scores = scores + bias
    damped = torch.where(scores > 0, scores / reals.repetition_penalty, scores * reals.repetition_penalty)
    scores = torch.where((marks & ~IS_STOP) != 0, damped, scores)
    scores = scores - reals.frequency_penalty * uses - reals.presence_penalty * (uses > 0)
    scores = scores.clamp(-SCORE_LIMIT, SCORE_LIMIT)
    return scores.masked_fill((marks & IS_STOP) != 0, -2 * SCORE_LIMIT) if bans_stops else scores


def widest_gap(gaps: Tensor, reals: Reals, top_k: int) -> float:
    """How far below the best score a token may lie: top-k, then top-p of what is left, then min-p. Ties are kept."""
    widest = -math.log(reals.min_p) * reals.temperature if reals.min_p > 0 else math.inf
    if top_k:
        gaps = gaps[gaps <= gaps.kthvalue(top_k).values]
        widest = min(widest, gaps.max().item())
    if reals.top_p < 1:
        gaps = gaps.sort().values
        mass = torch.exp(-gaps.double() / reals.temperature).cumsum(0)
        widest = min(widest, gaps[torch.searchsorted(mass, reals.top_p * mass[-1])].item())
    return widest


@dataclass(frozen=True, kw_only=True)
class SampleOp(Op):
    name = "sample"
    graph_safe = False

    vocabulary: int

    def __call__(self, logits: Tensor, slots: Tensor, positions: Tensor, tables: SamplingTables, out: Tensor) -> None:
        """Draws the token after each position into `out`, and advances each slot's marks and next input."""
        for row, (slot, position) in enumerate(zip(slots.tolist(), positions.tolist(), strict=True)):
            settings = Integers(*tables.integers[slot].tolist())
            out[row] = token = self._draw(logits[row], slot, position + 1, settings, tables)
            tables.next_input[slot] = slots.new_tensor([max(token, 0), position + 1])
            if settings.is_adjusted and token != NOT_FINITE:
                tables.marks[slot, token] += ONE_USE

    def _draw(self, scores: Tensor, slot: int, position: int, settings: Integers, tables: SamplingTables) -> int:
        if not all(map(math.isfinite, scores.aminmax())):
            return NOT_FINITE
        reals = Reals(*tables.reals[slot].tolist())
        if settings.is_adjusted:
            bans_stops = position < settings.first_stop_position
            scores = _adjust(scores, tables.marks[slot], tables.bias[slot], reals, bans_stops)
        if settings.is_constrained:
            bits = tables.masks[slot, :, None] >> torch.arange(32, device=self.device) & 1
            scores = scores.masked_fill(bits.flatten()[: self.vocabulary] == 0, -math.inf)
        if reals.temperature == 0:
            return int(scores.argmax())
        return self._draw_with_noise(scores, position, reals, settings)

    def _draw_with_noise(self, scores: Tensor, position: int, reals: Reals, settings: Integers) -> int:
        gaps = scores.max() - scores
        allowed = (gaps <= widest_gap(gaps, reals, settings.top_k)).nonzero()[:, 0]
        return int(allowed[(_gumbel(allowed, position, settings) - gaps[allowed] / reals.temperature).argmax()])

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        kinds = [
            (Reals(1.0), Integers()),
            (Reals(0.0, frequency_penalty=1.5), Integers(is_adjusted=1)),
            (Reals(0.7, top_p=0.6), Integers()),
            (Reals(2.0, top_p=0.8), Integers(top_k=5)),
            (Reals(3.0), Integers(top_k=self.vocabulary // 20)),
            (Reals(1.5, min_p=0.2), Integers()),
            (Reals(1.0, 1.0, 0.0, 0.3, -0.8, 1.7), Integers(first_stop_position=50, is_adjusted=1)),
            (Reals(0.0), Integers()),
            (Reals(1.0, top_p=0.9), Integers(top_k=20, is_constrained=1)),
            (Reals(0.0), Integers(is_adjusted=1, is_constrained=1)),
        ]
        reals, integers = zip(*(kinds[slot % len(kinds)] for slot in range(tokens)), strict=True)
        tables = SamplingTables(
            torch.tensor(reals, device=self.device),
            torch.tensor(integers, dtype=torch.int32, device=self.device),
            random.integers(3 * ONE_USE, tokens, self.vocabulary),
            random.normal(tokens, self.vocabulary),
            random.bytes(tokens, -(-self.vocabulary // 32) * 4).view(torch.int32),
            random.integers(9, tokens, 2),
        )
        tables.masks[8::20, 1:] = 0  # Fewer allowed tokens than top-k.
        tables.integers[:, 1:3] = (random.integers(2**31 - 1, tokens, 2) - 2**30) * 2
        logits = random.normal(tokens, self.vocabulary, std=3.0)
        logits[10::50, -1] = torch.nan
        out = random.integers(9, tokens)
        self(logits, random.permutation(tokens), random.integers(100, tokens), tables, out)
        return out, tables.next_input, tables.marks
