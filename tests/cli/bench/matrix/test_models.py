import json

import pytest

from tests.support.checkpoints import CONFIGS
from trunkline.cli.bench.floors import ModelShape
from trunkline.cli.bench.matrix.models import CACHE_TYPES, FAMILY_WIDTHS, Variant, variants
from trunkline.common.models.report import Devices
from trunkline.common.settings import Settings
from trunkline.worker.inspection.model import inspect_model

PUBLISHED = {
    "qwen3_moe": "Qwen3-30B-A3B-FP8",
    "qwen3_next": "Qwen3-Next-80B-A3B-Instruct-FP8",
    "gpt_oss": "gpt-oss-20b",
    "deepseek_v4": "DeepSeek-V4-Flash",
    "deepseek_v3": "DeepSeek-V3",
    "deepseek_v32": "DeepSeek-V3.2",
    "kimi_k2": "Kimi-K2.5",
    "glm_moe_dsa": "GLM-5.3-FP8",
    "minimax_m2": "MiniMax-M2.7",
    "qwen3_5": "Qwen3.5-27B",
}


def written(folder, variant):
    (folder / "config.json").write_text(json.dumps(variant.config(33_024)))
    return folder


@pytest.mark.parametrize("family", PUBLISHED)
def test_a_few_layers_stand_for_the_published_model(tmp_path, family):
    widths = FAMILY_WIDTHS[family]
    few = ModelShape.load(str(written(tmp_path, Variant(family, widths.formats[0], "bf16"))))
    whole = ModelShape.load(str(CONFIGS / PUBLISHED[family]))
    assert (widths.vocab_size, few.bytes_per_weight) == (whole.vocab_size, whole.bytes_per_weight)
    scale = widths.published_layers / widths.layers
    assert scale * few.step_bytes(8, 8, 1024) == pytest.approx(whole.step_bytes(8, 8, 1024), rel=0.05)
    assert scale * few.step_flops(1, 2048, 1024) == pytest.approx(whole.step_flops(1, 2048, 1024), rel=0.05)


@pytest.mark.parametrize("variant", variants([], [], [], every=False), ids="-".join)
def test_each_model_of_the_default_matrix_can_be_built_for_a_gpu(tmp_path, variant):
    settings = Settings(model_path=str(written(tmp_path, variant)), kv_cache_dtype=CACHE_TYPES[variant.cache])
    report = inspect_model(settings, tmp_path, None, Devices("H200", 1, 140 << 30, (9, 0)), search=False)
    assert not report.problems
    assert bool(report.weight_formats) == (variant.format != "bf16")


def test_filters_narrow_the_default_matrix_or_all_combinations():
    assert variants(["gpt_oss"], [], ["fp8"], every=False) == [("gpt_oss", "mxfp4", "fp8")]
    assert not variants(["llama"], ["awq"], [], every=False)
    assert variants(["llama", "llama"], ["awq"], [], every=True) == [("llama", "awq", "bf16"), ("llama", "awq", "fp8")]
