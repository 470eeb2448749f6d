"""Recomputes the distribution that a token was sampled from, for logprobs after temperature and truncation."""

import math

import torch
from torch import Tensor

from trunkline.worker.execution.sampling.deterministic import summable
from trunkline.worker.kernels.ops import sampling
from trunkline.worker.kernels.ops.sampling import COUNT_UNIT, IS_STOP, LOGIT_LIMIT, SamplingTables


def processed_logits(
    logits: Tensor, slots: Tensor, tokens: Tensor, tables: SamplingTables, deterministic: bool
) -> Tensor:
    """Logits whose softmax gave each slot's latest token. It mirrors `SampleOp`, and never waits for the device."""
    floats = dict(zip(sampling.FloatParams._fields, tables.floats[slots].split(1, dim=1), strict=True))
    ints = dict(zip(sampling.IntParams._fields, tables.ints[slots].split(1, dim=1), strict=True))
    sampled, vocab_size = tokens.long().clamp(min=0)[:, None], logits.shape[1]
    ids = torch.arange(vocab_size, device=logits.device)
    flags = tables.flags[slots] - COUNT_UNIT * (ids == sampled)  # Sampling has already counted this token.
    bans_stops = tables.next_input[slots, 1:] < ints["first_stop_position"]
    penalised = _apply_penalties(logits + tables.bias[slots], flags, floats, bans_stops)
    processed = torch.where(ints["has_penalties"] != 0, penalised, logits)
    is_masked = (tables.masks[slots][:, ids // 32] >> ids % 32 & 1) == 0
    processed = processed.masked_fill(is_masked & (ints["is_constrained"] != 0), -math.inf)

    is_greedy = floats["temperature"] == 0
    temperature = floats["temperature"].masked_fill(is_greedy, 1)
    below_max = processed.amax(1, keepdim=True) - processed
    cutoff = _cutoffs(below_max, temperature, ints["top_k"].long(), floats["top_p"], floats["min_p"], deterministic)
    # A kernel may round the other way at the edge. The token that it sampled must be kept.
    is_kept = torch.where(is_greedy, ids == sampled, below_max <= cutoff.maximum(below_max.gather(1, sampled)))
    return torch.where(is_kept, -below_max / temperature, -math.inf)


def _apply_penalties(logits: Tensor, flags: Tensor, floats: dict[str, Tensor], bans_stops: Tensor) -> Tensor:
    counts, repetition = flags // COUNT_UNIT, floats["repetition_penalty"]
    damped = torch.where(logits > 0, logits / repetition, logits * repetition)
    logits = torch.where((flags & ~IS_STOP) != 0, damped, logits)
    logits = logits - floats["frequency_penalty"] * counts - floats["presence_penalty"] * (counts > 0)
    return logits.clamp(-LOGIT_LIMIT, LOGIT_LIMIT).masked_fill(bans_stops & ((flags & IS_STOP) != 0), -2 * LOGIT_LIMIT)


def _cutoffs(
    below_max: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor, deterministic: bool
) -> Tensor:
    ordered, vocab_size = below_max.sort(1).values, below_max.shape[1]
    by_count = ordered.gather(1, (top_k - 1) % vocab_size)  # A top-k of 0 (off) wraps to the last.
    mass = torch.exp(-ordered.double() / temperature).masked_fill(ordered > by_count, 0)
    mass = (summable(mass) if deterministic else mass).cumsum(1)
    by_mass = ordered.gather(1, (mass < top_p * mass[:, -1:]).sum(1, keepdim=True).clamp(max=vocab_size - 1))
    return by_count.minimum(by_mass.masked_fill(top_p >= 1, math.inf)).minimum(-min_p.log() * temperature)
