"""Rotary position angles, and the ways that configs stretch them."""

import math

import torch
from torch import Tensor

from trunkline.common.errors import StartupError
from trunkline.worker.checkpoints.config import Config


def longest_context(config: Config) -> int:
    trained, rope = config.size("max_position_embeddings"), config.rope
    if rope.get(str, "rope_type", default="default") not in ("linear", "yarn"):
        return trained
    return max(trained, int(rope.size("original_max_position_embeddings", default=trained) * rope.get(float, "factor")))


def rotated_channels(config: Config, head_dim: int) -> int:
    """They are the first of a head."""
    share = config.rope.get(float, "partial_rotary_factor", default=1.0)
    channels = int(head_dim * share)
    if channels % 2 or not 0 < channels <= head_dim:
        raise StartupError(f"The model's config would rotate {channels} of a head's {head_dim} channels in pairs")
    return channels


def cos_sin_table(config: Config, channels: int, positions: int) -> Tensor:
    """[positions, channels] in float32: cosines, then sines."""
    rope = config.rope
    theta = rope.get(float, "rope_theta", default=10000.0)
    frequencies = 1 / theta ** (torch.arange(0, channels, 2, dtype=torch.float32) / channels)
    original = rope.size("original_max_position_embeddings", default=config.size("max_position_embeddings"))
    magnitude = 1.0
    match kind := rope.get(str, "rope_type", default="default"):
        case "default":
            pass
        case "linear":
            frequencies /= rope.get(float, "factor")
        case "llama3":
            low, high = rope.get(float, "low_freq_factor"), rope.get(float, "high_freq_factor")
            turns = original * frequencies / (2 * math.pi)
            frequencies = _slow_down(frequencies, rope, share=(high - turns) / (high - low))
        case "yarn":
            frequencies = _slow_down(frequencies, rope, share=_yarn_ramp(rope, theta, channels, original))
            magnitude = rope.get(float, "attention_factor", default=_yarn_magnitude(rope))
        case _:
            raise StartupError(f"RoPE scaling of type {kind!r} is not supported; linear, llama3 and yarn are")
    angles = torch.arange(positions, dtype=torch.float32)[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], dim=-1) * magnitude


def _slow_down(frequencies: Tensor, rope: Config, share: Tensor) -> Tensor:
    return torch.lerp(frequencies, frequencies / rope.get(float, "factor"), share.clamp(0, 1))


def _yarn_ramp(rope: Config, theta: float, channels: int, original: int) -> Tensor:
    """0 for channels that turn often within the original context, rising to 1 for those that barely do."""

    def channel_turning(times: float) -> float:
        return channels * math.log(original / (2 * math.pi * times)) / (2 * math.log(theta))

    first = channel_turning(rope.get(float, "beta_fast", default=32.0))
    last = channel_turning(rope.get(float, "beta_slow", default=1.0))
    if rope.get(bool, "truncate", default=True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, channels - 1)
    return (torch.arange(channels // 2) - first) / max(last - first, 1e-3)


def _yarn_magnitude(rope: Config) -> float:
    growth = 0.1 * math.log(max(rope.get(float, "factor"), 1))
    above, below = rope.get(float, "mscale", default=0.0), rope.get(float, "mscale_all_dim", default=0.0)
    return (1 + above * growth) / (1 + below * growth) if above and below else 1 + growth
