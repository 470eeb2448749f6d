"""The registry of model families, by their config's `model_type`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from trunkline.common.errors import StartupError
from trunkline.common.markup import HARMONY
from trunkline.common.model_files import read_json_object
from trunkline.common.models import deepseek, glm, gqa_families, minimax_m3, nemotron, qwen4, sandwich_families, vision
from trunkline.common.models.config import Config
from trunkline.common.models.specs import ModelSpec


class Family(NamedTuple):
    read_spec: Callable[[Config], ModelSpec]
    builder: str = "decoder.Decoder"  # A class in worker/models, by name, since only the worker may import torch.
    parsers: tuple[str, str] | None = None  # For reasoning and for tool calls. By default the chat template decides.
    quantization: dict[str, Any] | None = None  # What its publisher leaves out of `quantization_config`.
    read_vision: Callable[[Config], vision.VisionSpec] | None = None  # Set if its vision tower is served.


_QWEN3_5 = Family(gqa_families.qwen3_5, "qwen3_next.Qwen35", read_vision=vision.qwen3_5)
_QWEN3_5_MOE = Family(gqa_families.qwen3_next, "qwen3_next.Qwen35", read_vision=vision.qwen3_5)
_QWEN4_EXP = Family(qwen4.qwen4_exp, "qwen4_exp.Qwen4Exp")
_MINIMAX_M3 = Family(minimax_m3.minimax_m3, "minimax_m3.MiniMaxM3")
_GEMMA4 = Family(sandwich_families.gemma4, "gemma4.Gemma4")
_GEMMA4_UNIFIED = Family(sandwich_families.gemma4_unified, "gemma4.Gemma4")
FAMILIES = {
    "llama": Family(gqa_families.llama),
    "mistral": Family(gqa_families.mistral),
    "ministral": Family(gqa_families.mistral),  # transformers' name for a Mistral config that has `layer_types`.
    "mixtral": Family(gqa_families.mixtral, "mixtral.Mixtral"),
    "qwen2": Family(gqa_families.qwen2),
    "qwen3": Family(gqa_families.qwen3),
    "qwen3_moe": Family(gqa_families.qwen3_moe),
    "qwen3_vl_moe": Family(gqa_families.qwen3_vl_moe, "qwen3_vl.Qwen3VlMoe", read_vision=vision.qwen3_vl),
    "qwen3_next": Family(gqa_families.qwen3_next, "qwen3_next.Qwen3Next"),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5_MOE,
    "qwen3_5_moe_text": _QWEN3_5_MOE,
    "qwen4_exp": _QWEN4_EXP,
    "qwen4_exp_text": _QWEN4_EXP,
    "granitemoe": Family(gqa_families.granite_moe, "granite_moe.GraniteMoe"),
    "gpt_oss": Family(gqa_families.gpt_oss, "gpt_oss.GptOss", (HARMONY, HARMONY)),
    "deepseek_v3": Family(deepseek.deepseek_v3, "deepseek_v3.DeepseekV3"),
    "deepseek_v32": Family(deepseek.deepseek_v32, "deepseek_v3.DeepseekV3", ("deepseek-v3", "deepseekv32")),
    "deepseek_v4": Family(
        deepseek.deepseek_v4,
        "deepseek_v4.DeepseekV4",
        ("deepseek-v4", "deepseekv4"),
        quantization={"scale_suffix": ".scale", "expert_dtype": "fp4"},
    ),
    "glm4_moe": Family(glm.glm4_moe, "deepseek_v3.DeepseekV3"),
    "glm4_moe_lite": Family(glm.glm4_moe_lite, "deepseek_v3.DeepseekV3"),
    "glm_moe_dsa": Family(glm.glm_moe_dsa, "deepseek_v3.DeepseekV3"),
    "glm5_next": Family(glm.glm5_next, "glm5_next.Glm5Next"),
    "kimi_k2": Family(deepseek.deepseek_v3, "deepseek_v3.DeepseekV3"),
    "kimi_k25": Family(deepseek.deepseek_v3, "kimi_k25.KimiK25"),
    "minimax_m2": Family(gqa_families.minimax_m2, "mixtral.Mixtral"),
    "minimax_m3_vl": _MINIMAX_M3,
    "minimax_m3_vl_text": _MINIMAX_M3,
    "muse_spark": Family(sandwich_families.muse_spark, "muse_spark.MuseSpark"),
    "nemotron_h": Family(nemotron.nemotron_h, "nemotron_h.NemotronH"),
    "gemma4": _GEMMA4,
    "gemma4_text": _GEMMA4,
    "gemma4_unified": _GEMMA4_UNIFIED,
    "gemma4_unified_text": _GEMMA4_UNIFIED,
}
# transformers has no reference to check these against. Each resembles a family above, whose code would be wrong for it.
_REFUSED = {"deepseek_v41": "DeepSeek-V4.1", "kimi_k3": "Kimi K3"}


def family_of(config: Config) -> Family:
    if name := _REFUSED.get((model_type := config.get(str, "model_type")).removesuffix("_text")):
        raise StartupError(
            f"{name} ({model_type}) is not supported yet: it has no independent reference to test against"
        )
    if model_type not in FAMILIES:
        raise StartupError(f"Models of type {model_type!r} are not supported; these are: {', '.join(FAMILIES)}")
    return FAMILIES[model_type]


def read_spec(config: Config) -> ModelSpec:
    return family_of(config).read_spec(config)


def read_vision(config: Config) -> vision.VisionSpec | None:
    """None for a model that is served as text only."""
    read = family_of(config).read_vision
    return read(config) if read and "vision_config" in config else None


def changed_keys(served: Config, other: Config) -> list[str]:
    """The keys through which `other` describes another model. Other spellings of the same model do not count."""
    if read_spec(other) == (spec := read_spec(served)):
        return []

    def matters(key: str) -> bool:
        try:
            return read_spec(served.replace({key: other.values.get(key)})) != spec
        except StartupError:
            return key in other

    differing = [key for key in served.values | other.values if served.values.get(key) != other.values.get(key)]
    return [*filter(matters, differing)] or differing


def read_quantization_config(folder: Path, config: Config) -> Config | None:
    """What the checkpoint says of its weight formats, wherever it says it. None if it is not quantised."""
    stated = config.get(dict, "quantization_config", default={})
    if (modelopt := folder / "hf_quant_config.json").exists():
        stated = {"quant_method": "modelopt"} | stated | Config(read_json_object(modelopt)).get(dict, "quantization")
    if not stated:
        return None
    implied = {key: config.values.get(key, value) for key, value in (family_of(config).quantization or {}).items()}
    return Config(implied | stated)
