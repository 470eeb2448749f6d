"""Recomputes the distribution that a token was sampled from, for logprobs after temperature and truncation."""

import math

import torch
from torch import Tensor

from trunkline.worker.execution.sampling.deterministic import summable
from trunkline.worker.kernels.ops.sampling import IS_STOP, ONE_USE, SCORE_LIMIT, Integers, Reals, SamplingTables


def processed_logits(
    logits: Tensor, slots: Tensor, tokens: Tensor, tables: SamplingTables, deterministic: bool
) -> Tensor:
    """Logits whose softmax gave each slot's latest token. It mirrors `SampleOp`, and never waits for the device."""
    reals = dict(zip(Reals._fields, tables.reals[slots].split(1, dim=1), strict=True))
    integers = dict(zip(Integers._fields, tables.integers[slots].split(1, dim=1), strict=True))
    sampled, vocabulary = tokens.long().clamp(min=0)[:, None], logits.shape[1]
    ids = torch.arange(vocabulary, device=logits.device)
    marks = tables.marks[slots] - ONE_USE * (ids == sampled)  # Sampling has already counted this token.
    bans_stops = tables.next_input[slots, 1:] < integers["first_stop_position"]
    adjusted = _adjusted(logits + tables.bias[slots], marks, reals, bans_stops)
    scores = torch.where(integers["is_adjusted"] != 0, adjusted, logits)
    is_masked = (tables.masks[slots][:, ids // 32] >> ids % 32 & 1) == 0
    scores = scores.masked_fill(is_masked & (integers["is_constrained"] != 0), -math.inf)

    is_greedy = reals["temperature"] == 0
    temperature = reals["temperature"].masked_fill(is_greedy, 1)
    gaps = scores.amax(1, keepdim=True) - scores
    widest = _widest_gaps(gaps, temperature, integers["top_k"].long(), reals["top_p"], reals["min_p"], deterministic)
    # A kernel may round the other way at the edge. The token that it sampled must be kept.
    is_kept = torch.where(is_greedy, ids == sampled, gaps <= widest.maximum(gaps.gather(1, sampled)))
    return torch.where(is_kept, -gaps / temperature, -math.inf)


def _adjusted(scores: Tensor, marks: Tensor, reals: dict[str, Tensor], bans_stops: Tensor) -> Tensor:
    uses, repetition = marks // ONE_USE, reals["repetition_penalty"]
    damped = torch.where(scores > 0, scores / repetition, scores * repetition)
    scores = torch.where((marks & ~IS_STOP) != 0, damped, scores)
    scores = scores - reals["frequency_penalty"] * uses - reals["presence_penalty"] * (uses > 0)
    return scores.clamp(-SCORE_LIMIT, SCORE_LIMIT).masked_fill(bans_stops & ((marks & IS_STOP) != 0), -2 * SCORE_LIMIT)


def _widest_gaps(
    gaps: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor, deterministic: bool
) -> Tensor:
    ordered, vocabulary = gaps.sort(1).values, gaps.shape[1]
    by_count = ordered.gather(1, (top_k - 1) % vocabulary)  # 0 is off, and so takes the last.
    mass = torch.exp(-ordered.double() / temperature).masked_fill(ordered > by_count, 0)
    mass = (summable(mass) if deterministic else mass).cumsum(1)
    by_mass = ordered.gather(1, (mass < top_p * mass[:, -1:]).sum(1, keepdim=True).clamp(max=vocabulary - 1))
    return by_count.minimum(by_mass.masked_fill(top_p >= 1, math.inf)).minimum(-min_p.log() * temperature)
