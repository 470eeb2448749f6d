import json

import pytest

from tests.support.checkpoints import CONFIGS
from tests.support.meta_weights import meta_weights
from tests.support.spellings import SCHEMES, compressed
from trunkline.cli.bench.floors import ModelShape

EXPERTS = {"model.layers.0.mlp.experts": {"quant_algo": "NVFP4"}}


@pytest.mark.parametrize(
    "stated",
    [
        *(compressed([SCHEMES[name].group("Linear")]) for name in ("int4_zeros", "nvfp4", "mxfp4", "fp8_channel")),
        compressed([SCHEMES["int4"].group("Linear")], ignore=["re:.*self_attn.*"]),
        {"quant_method": "awq", "group_size": 64},
        {"quant_method": "gptq", "group_size": -1},
        {"quant_method": "mxfp8"},
        {"quant_method": "modelopt", "quant_algo": "FP8"},
        {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": EXPERTS},
    ],
)
def test_floors_count_the_bytes_that_the_worker_holds(tmp_path, stated):
    config = json.loads((CONFIGS / "Qwen3-30B-A3B" / "config.json").read_text())
    config |= {"num_hidden_layers": 1, "num_experts": 8, "vocab_size": 8, "quantization_config": stated}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert ModelShape.load(str(tmp_path)).step_bytes(0, 1, 0) == pytest.approx(meta_weights(tmp_path).bytes, rel=0.015)
