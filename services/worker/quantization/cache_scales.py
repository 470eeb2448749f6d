"""The scales that a checkpoint has for an FP8 KV cache."""

from trunkline.common.models.config import Config
from trunkline.worker.checkpoints.weights import Weights

_UNUSED = (".q_scale", ".prob_scale", ".q_zero_point", ".k_zero_point", ".v_zero_point")


def asks_for_fp8_cache(stated: Config) -> bool:
    """The cache has one scale for all heads, so a checkpoint with any other scheme gets the model's dtype."""
    stated.expect("kv_cache_quant_algo", "FP8")
    if isinstance(scheme := stated.values.get("kv_cache_scheme"), dict):
        usable = {"type": "float", "num_bits": 8, "strategy": "tensor", "dynamic": False}
        return all(scheme.get(key) in (value, None) for key, value in usable.items())
    return scheme is not None or "kv_cache_quant_algo" in stated


def cache_scale_name(weights: Weights, attention: str, letter: str) -> str:
    """The name of an attention module's scale for "k" or "v". ModelOpt's is the default."""
    for fragment in _UNUSED:
        weights.ignore(fragment)
    names = f"{letter}_proj.{letter}_scale", f"{letter}_scale", "kv_scale", f"{letter}_proj.output_scale"
    return weights.first_stored(*(f"{attention}.{name}" for name in names))


def ignore_cache_scales(weights: Weights) -> None:
    """For MLA, whose FP8 cache entries have scales of their own."""
    for fragment in (".k_scale", ".v_scale", ".kv_scale", *_UNUSED):
        weights.ignore(fragment)
