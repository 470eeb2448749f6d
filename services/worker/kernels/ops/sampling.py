"""Sampling the next token.

It uses the Gumbel-max trick: the argmax of `logit / temperature + noise`, where the noise is a hash of the sequence's
key, the position and the token id. So it depends on neither the batch nor the device, and a resumed sequence repeats
it.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from trunkline.worker.kernels.ops.base import Op, RandomInputs

# The bits of `SamplingTables.flags`. The bits above them count the token's occurrences in the output.
IN_PROMPT = 1
IS_STOP = 2
COUNT_UNIT = 4

NOT_FINITE = -1  # Returned in place of a token if a logit is NaN or infinite.
LOGIT_LIMIT = 1e30  # Logits are clamped to this, so that no bias or penalty overflows. A ban goes below it.
LARGEST_UNIFORM = 1 - 2**-24
GOLDEN_RATIO = 0x9E3779B1
MIX_FIRST, MIX_SECOND = 0x7FEB352D, 0x846CA68B  # Chris Wellons's "lowbias32" integer hash.
_WORD = 0xFFFFFFFF


class FloatParams(NamedTuple):
    """A row of `SamplingTables.floats`."""

    temperature: float = 0.0
    top_p: float = 1.0
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0


class IntParams(NamedTuple):
    """A row of `SamplingTables.ints`."""

    top_k: int = 0
    key_low: int = 0
    key_high: int = 0
    first_stop_position: int = 0  # Stop tokens are banned before it.
    has_penalties: int = 0  # Only then are the slot's token flags and bias valid.
    is_constrained: int = 0  # Only then is its mask valid.


class SamplingTables(NamedTuple):
    """One row per slot."""

    floats: Tensor
    ints: Tensor
    flags: Tensor  # [slots, vocabulary] int32
    bias: Tensor  # [slots, vocabulary] float32
    masks: Tensor  # [slots, ceil(vocabulary / 32)] int32: a set bit allows a token.
    next_input: Tensor  # [slots, 2]: the token that the next decode reads, and its position.


def _mix(x: Tensor) -> Tensor:
    x = (x ^ (x >> 16)) * MIX_FIRST & _WORD
    x = (x ^ (x >> 15)) * MIX_SECOND & _WORD
    return x ^ (x >> 16)


def _gumbel(tokens: Tensor, position: int, settings: IntParams) -> Tensor:
    inner = _mix(tokens.new_tensor((settings.key_low + position * GOLDEN_RATIO) & _WORD))
    outer = _mix(inner ^ (settings.key_high & _WORD))
    bits = _mix(_mix((tokens * GOLDEN_RATIO + inner) & _WORD) ^ outer)
    # Small uniforms give the largest noise, because floats are densest there.
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp(max=LARGEST_UNIFORM)
    return -torch.log(-torch.log1p(-uniform))


def _apply_penalties(logits: Tensor, flags: Tensor, bias: Tensor, floats: FloatParams, bans_stops: bool) -> Tensor:
    counts = flags // COUNT_UNIT
    logits = logits + bias
    damped = torch.where(logits > 0, logits / floats.repetition_penalty, logits * floats.repetition_penalty)
    logits = torch.where((flags & ~IS_STOP) != 0, damped, logits)
    logits = logits - floats.frequency_penalty * counts - floats.presence_penalty * (counts > 0)
    logits = logits.clamp(-LOGIT_LIMIT, LOGIT_LIMIT)
    return logits.masked_fill((flags & IS_STOP) != 0, -2 * LOGIT_LIMIT) if bans_stops else logits


def logit_cutoff(below_max: Tensor, floats: FloatParams, top_k: int) -> float:
    """How far below the max logit a token may lie: top-k, then top-p of what is left, then min-p. Ties are kept."""
    cutoff = -math.log(floats.min_p) * floats.temperature if floats.min_p > 0 else math.inf
    if top_k:
        below_max = below_max[below_max <= below_max.kthvalue(top_k).values]
        cutoff = min(cutoff, below_max.max().item())
    if floats.top_p < 1:
        below_max = below_max.sort().values
        mass = torch.exp(-below_max.double() / floats.temperature).cumsum(0)
        cutoff = min(cutoff, below_max[torch.searchsorted(mass, floats.top_p * mass[-1])].item())
    return cutoff


@dataclass(frozen=True, kw_only=True)
class SampleOp(Op):
    name = "sample"
    graph_safe = False

    vocab_size: int

    def __call__(self, logits: Tensor, slots: Tensor, positions: Tensor, tables: SamplingTables, out: Tensor) -> None:
        """Draws the token after each position into `out`, and advances each slot's token flags and next input."""
        for row, (slot, position) in enumerate(zip(slots.tolist(), positions.tolist(), strict=True)):
            settings = IntParams(*tables.ints[slot].tolist())
            out[row] = token = self._draw(logits[row], slot, position + 1, settings, tables)
            tables.next_input[slot] = slots.new_tensor([max(token, 0), position + 1])
            if settings.has_penalties and token != NOT_FINITE:
                tables.flags[slot, token] += COUNT_UNIT

    def _draw(self, logits: Tensor, slot: int, position: int, settings: IntParams, tables: SamplingTables) -> int:
        if not all(map(math.isfinite, logits.aminmax())):
            return NOT_FINITE
        floats = FloatParams(*tables.floats[slot].tolist())
        if settings.has_penalties:
            bans_stops = position < settings.first_stop_position
            logits = _apply_penalties(logits, tables.flags[slot], tables.bias[slot], floats, bans_stops)
        if settings.is_constrained:
            bits = tables.masks[slot, :, None] >> torch.arange(32, device=self.device) & 1
            logits = logits.masked_fill(bits.flatten()[: self.vocab_size] == 0, -math.inf)
        if floats.temperature == 0:
            return int(logits.argmax())
        return self._draw_with_noise(logits, position, floats, settings)

    def _draw_with_noise(self, logits: Tensor, position: int, floats: FloatParams, settings: IntParams) -> int:
        below_max = logits.max() - logits
        allowed = (below_max <= logit_cutoff(below_max, floats, settings.top_k)).nonzero()[:, 0]
        return int(allowed[(_gumbel(allowed, position, settings) - below_max[allowed] / floats.temperature).argmax()])

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        kinds = [
            (FloatParams(1.0), IntParams()),
            (FloatParams(0.0, frequency_penalty=1.5), IntParams(has_penalties=1)),
            (FloatParams(0.7, top_p=0.6), IntParams()),
            (FloatParams(2.0, top_p=0.8), IntParams(top_k=5)),
            (FloatParams(3.0), IntParams(top_k=self.vocab_size // 20)),
            (FloatParams(1.5, min_p=0.2), IntParams()),
            (FloatParams(1.0, 1.0, 0.0, 0.3, -0.8, 1.7), IntParams(first_stop_position=50, has_penalties=1)),
            (FloatParams(0.0), IntParams()),
            (FloatParams(1.0, top_p=0.9), IntParams(top_k=20, is_constrained=1)),
            (FloatParams(0.0), IntParams(has_penalties=1, is_constrained=1)),
        ]
        floats, ints = zip(*(kinds[slot % len(kinds)] for slot in range(tokens)), strict=True)
        tables = SamplingTables(
            torch.tensor(floats, device=self.device),
            torch.tensor(ints, dtype=torch.int32, device=self.device),
            random.integers(3 * COUNT_UNIT, tokens, self.vocab_size),
            random.normal(tokens, self.vocab_size),
            random.bytes(tokens, -(-self.vocab_size // 32) * 4).view(torch.int32),
            random.integers(9, tokens, 2),
        )
        tables.masks[8::20, 1:] = 0  # Fewer allowed tokens than top-k.
        tables.ints[:, 1:3] = (random.integers(2**31 - 1, tokens, 2) - 2**30) * 2
        logits = random.normal(tokens, self.vocab_size, std=3.0)
        logits[10::50, -1] = torch.nan
        out = random.integers(9, tokens)
        self(logits, random.permutation(tokens), random.integers(100, tokens), tables, out)
        return out, tables.next_input, tables.flags
