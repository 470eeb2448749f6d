"""The table of RoPE's cosines and sines."""

import math

import torch
from torch import Tensor

from trunkline.common.models.rope import RopeSpec
from trunkline.worker.layers.builder import Builder


def rope_table(builder: Builder, rope: RopeSpec, spare_rows: int = 0) -> Tensor:
    """[positions, rope.dim] in float32: cosines, then sines. Layers with the same spec share one table."""
    builder.weights.ignore("rotary_emb.inv_freq")  # Some checkpoints store it.
    return builder.shared(rope, lambda: _cos_sin(rope, builder.limits.context_length + spare_rows))


def _cos_sin(rope: RopeSpec, positions: int) -> Tensor:
    frequencies = 1 / rope.theta ** (torch.arange(0, rope.dim, 2, dtype=torch.float32) / rope.dim)
    if rope.scaling == "linear":
        frequencies /= rope.factor
    elif rope.scaling != "default":
        few, many = rope.turns
        turns = rope.original_length * frequencies / (2 * math.pi)
        ramp = (many - turns) / (many - few) if rope.scaling == "llama3" else _yarn_ramp(rope)
        frequencies = torch.lerp(frequencies, frequencies / rope.factor, ramp.clamp(0, 1))
    frequencies[len(frequencies) - rope.still_pairs :] = 0
    angles = torch.arange(positions, dtype=torch.float32)[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], dim=-1) * rope.attention_factor


def _yarn_ramp(rope: RopeSpec) -> Tensor:
    """0 for channels that turn often within the original context, rising to 1 for those that barely do."""
    wavelengths = (rope.original_length / (2 * math.pi * turns) for turns in rope.turns)
    last, first = (rope.dim * math.log(wavelength) / (2 * math.log(rope.theta)) for wavelength in wavelengths)
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rope.dim - 1)
    return (torch.arange(rope.dim // 2) - first) / max(last - first, 1e-3)
