"""Rotary position embeddings (RoPE), and the ways that configs scale them."""

import math

import msgspec

from trunkline.common.errors import StartupError
from trunkline.common.models.config import Config


class RopeSpec(msgspec.Struct, frozen=True):
    dim: int  # The rotated channels of a head.
    theta: float
    scaling: str = "default"
    factor: float = 1.0
    original_length: int = 0
    # YaRN's beta_slow and beta_fast: channels with fewer rotations are scaled fully, and those with more are not.
    turns: tuple[float, float] = (0.0, 0.0)
    truncate: bool = True
    attention_factor: float = 1.0
    still_pairs: int = 0  # Proportional RoPE: this many of the lowest-frequency pairs are not rotated.


NO_ROPE = RopeSpec(0, 1.0)


def read_rope(config: Config, dim: int, *head_dims: int, key: str = "qk_rope_head_dim") -> RopeSpec:
    """`dim`, which comes from `key`, must fit in each of the heads that are rotated."""
    if dim % 2 or not 0 < dim <= min(head_dims, default=dim):
        raise StartupError(f"{key} in the model's config gives {dim} rotated channels, which must pair up in a head")
    rope = config.rope
    theta, scaling = rope.positive("rope_theta", default=1e4, above=1), rope.get(str, "rope_type", default="default")
    if scaling == "default":
        return RopeSpec(dim, theta)
    if scaling not in ("linear", "llama3", "yarn"):
        raise StartupError(f"RoPE scaling of type {scaling!r} is not supported; linear, llama3 and yarn are")
    scaled = dim, theta, scaling, rope.positive("factor")
    if scaling == "linear":
        return RopeSpec(*scaled)
    keys = (
        {"beta_slow": 1.0, "beta_fast": 32.0}
        if scaling == "yarn"
        else {"low_freq_factor": None, "high_freq_factor": None}
    )
    few, many = (rope.positive(key, default=default) for key, default in keys.items())
    if few > many:
        raise StartupError(f"The model's config should have {' at most '.join(keys)}, but has {few} and {many}")
    if scaling == "llama3":
        return RopeSpec(*scaled, _original_length(config), (few, many))
    above, below = yarn_mscale(config, "mscale"), yarn_mscale(config, "mscale_all_dim")
    has_both = rope.values.get("mscale") and rope.values.get("mscale_all_dim")
    magnitude = rope.positive("attention_factor", default=above / below if has_both else 1 + _log_factor(config))
    return RopeSpec(*scaled, _original_length(config), (few, many), rope.get(bool, "truncate", default=True), magnitude)


def yarn_mscale(config: Config, key: str) -> float:
    """YaRN's correction of the attention's magnitude, with the coefficient that `key` gives."""
    if not config.rope.get(float, key, default=0.0):
        return 1.0
    return 1 + config.rope.positive(key) * _log_factor(config)


def max_context(config: Config) -> int:
    trained = config.size("max_position_embeddings")
    if config.rope.get(str, "rope_type", default="default") not in ("linear", "yarn"):
        return trained
    return max(trained, int(_original_length(config) * config.rope.positive("factor")))


def _log_factor(config: Config) -> float:
    return 0.1 * math.log(max(config.rope.positive("factor"), 1))


def _original_length(config: Config) -> int:
    return config.rope.size("original_max_position_embeddings", default=config.size("max_position_embeddings"))
