"""The model families, by their config's `model_type`."""

from collections.abc import Callable

from trunkline.common.errors import StartupError
from trunkline.worker.checkpoints.config import Config
from trunkline.worker.layers.builder import Builder
from trunkline.worker.models.decoder import Decoder
from trunkline.worker.models.deepseek_v3 import deepseek_v3, deepseek_v32
from trunkline.worker.models.deepseek_v4 import deepseek_v4
from trunkline.worker.models.gpt_oss import gpt_oss
from trunkline.worker.models.granite_moe import granite_moe
from trunkline.worker.models.llama import llama
from trunkline.worker.models.qwen3 import qwen3, qwen3_moe
from trunkline.worker.models.qwen3_next import qwen3_5_moe, qwen3_next

Family = Callable[[Builder, Config], Decoder]

FAMILIES: dict[str, Family] = {
    "llama": llama,
    "qwen3": qwen3,
    "qwen3_moe": qwen3_moe,
    "qwen3_next": qwen3_next,
    "qwen3_5_moe": qwen3_5_moe,
    "qwen3_5_moe_text": qwen3_5_moe,
    "granitemoe": granite_moe,
    "gpt_oss": gpt_oss,
    "deepseek_v3": deepseek_v3,
    "deepseek_v32": deepseek_v32,
    "deepseek_v4": deepseek_v4,
}


def family_of(config: Config) -> Family:
    model_type = config.get(str, "model_type")
    if model_type not in FAMILIES:
        raise StartupError(f"Models of type {model_type!r} are not supported; these are: {', '.join(FAMILIES)}")
    return FAMILIES[model_type]
