import random

import pytest

from tests.support.checkpoints import CONFIGS
from trunkline.cli.bench.floors import Floors, ModelShape
from trunkline.cli.bench.workloads import BatchWorkload
from trunkline.cli.errors import CommandError

QWEN3_30B_A3B = str(CONFIGS / "Qwen3-30B-A3B")
SMALL = {
    "vocab_size": 100,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "tie_word_embeddings": False,
}


@pytest.mark.parametrize(
    ("quantization", "speeds"),
    [(None, [691, 1280, 2415, 7310]), ({"quant_method": "fp8"}, [1230, 2420, 4490, 12170])],
)
def test_decode_floors_of_qwen3_30b_on_an_h200(quantization, speeds):
    floors = Floors(ModelShape.load(QWEN3_30B_A3B, {"quantization_config": quantization}), 4.28, 687)
    found = [
        BatchWorkload(size, size, 1024, 256).floors(floors)["decode_tokens_per_second"] for size in (1, 8, 32, 128)
    ]
    assert found == pytest.approx(speeds, rel=0.003)


@pytest.mark.parametrize(
    ("family", "details"),
    [
        ("llama", {}),
        ("qwen3", {"head_dim": 16}),
        ("granitemoe", {"num_local_experts": 6, "num_experts_per_tok": 2}),
        ("qwen3_moe", {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "mlp_only_layers": [0]}),
        ("qwen3_moe", {"num_experts": 6, "num_experts_per_tok": 2, "decoder_sparse_step": 2}),
    ],
)
def test_weight_counts_equal_those_of_transformers(family, details, tmp_path):
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(family, **SMALL, **details)
    config.save_pretrained(tmp_path)
    parameters = AutoModelForCausalLM.from_config(config).named_parameters()
    matrices = sum(weight.numel() for name, weight in parameters if weight.dim() > 1 and "embed_tokens" not in name)
    shape = ModelShape.load(str(tmp_path))
    counted = shape.dense_weights + shape.experts * shape.expert_weights + shape.bf16_weights + shape.head_weights
    assert counted == matrices


def test_decode_floors_of_qwen3_next_on_an_h200():
    floors = Floors(ModelShape.load(str(CONFIGS / "Qwen3-Next-80B-A3B-Instruct-FP8")), 4.28, 687)
    found = [
        BatchWorkload(size, size, 1024, 256).floors(floors)["decode_tokens_per_second"] for size in (1, 8, 32, 128)
    ]
    assert found == pytest.approx([1040, 2260, 3080, 5650], rel=0.01)


@pytest.mark.parametrize(("model", "gigabytes_on_disk"), [("gpt-oss-20b", 13.8), ("Qwen3-30B-A3B-NVFP4", 18.1)])
def test_a_step_with_every_expert_reads_all_but_the_embedding(model, gigabytes_on_disk):
    shape = ModelShape.load(str(CONFIGS / model))
    assert shape.step_bytes(0, 10**6, 0) + 2 * shape.head_weights == pytest.approx(gigabytes_on_disk * 1e9, rel=0.01)


@pytest.mark.parametrize(
    ("model", "parameters", "cached_bytes_per_token"),
    [
        ("DeepSeek-V3", 671_026_404_352, 70_272),
        ("DeepSeek-V3.2", 671_877_929_216, 85_888),
        ("DeepSeek-V4-Flash", 284_332_230_231, 6880),
        ("DeepSeek-V4-Pro", 1_572_997_179_491, 9848),
    ],
)
def test_deepseek_has_its_published_sizes(model, parameters, cached_bytes_per_token):
    """Norms and biases are not counted. At 1,000 tokens the windows are full, and the indexers discard nothing."""
    shape = ModelShape.load(str(CONFIGS / model))
    weights = shape.dense_weights + shape.experts * shape.expert_weights + shape.bf16_weights + shape.float32_weights
    assert 0 < parameters - weights - 2 * shape.head_weights < 3.5e6
    assert shape.step_bytes(1, 1, 1128) - shape.step_bytes(1, 1, 1000) == pytest.approx(128 * cached_bytes_per_token)


@pytest.mark.parametrize(
    ("model", "parameters", "bytes_for_each_far_token"),
    [
        ("GLM-5.3-Flash", 313_326_799_870, 11 * 256 / 4),
        ("Qwen3.8-Flash-Next", 176_943_899_520 - 320_001_536 * 160, 12 * 256 / 4),
        ("MiniMax-M3", 426_174_565_632, 57 * 256 + 3 * 2048),
    ],
)
def test_a_sparse_layer_reads_only_index_keys_of_a_long_history(model, parameters, bytes_for_each_far_token):
    """The parameters are those of the language model on the device. Norms and convolutions are not counted."""
    shape = ModelShape.load(str(CONFIGS / model))
    weights = shape.shared_weights + shape.experts * shape.expert_weights + 2 * shape.head_weights
    assert weights == pytest.approx(parameters, rel=3e-5)
    growth = shape.step_bytes(1, 1, 65_536) - shape.step_bytes(1, 1, 4096)
    assert growth == pytest.approx(61_440 * bytes_for_each_far_token)


def test_v4_reads_four_bit_experts_and_of_a_long_history_only_index_keys_and_heavy_rows():
    shape = ModelShape.load(str(CONFIGS / "DeepSeek-V4-Flash"), {"num_hidden_layers": 24})
    assert shape.step_bytes(0, 1, 0) - shape.step_bytes(0, 0, 0) == pytest.approx(24 * 6 * 3 * 4096 * 2048 * 17 / 32)
    growth = shape.step_bytes(1, 1, 65_536) - shape.step_bytes(1, 1, 4096)
    assert growth == pytest.approx(61_440 * 11 * (256 / 4 + 1024 / 128))


def test_prefill_is_bound_by_the_matrix_rate():
    shape = ModelShape.load(QWEN3_30B_A3B)
    per_token = 2 * 2.73e9 + 4 * 48 * 4096 * 512  # Active weights outside the embeddings, and causal attention.
    assert Floors(shape, 4.28, 687).prefill_seconds(32, 1024) == pytest.approx(32768 * per_token / 687e12, rel=0.002)
    assert Floors(shape, 4.28, None).prefill_seconds(32, 1024) is None


def test_the_uniform_figure_matches_random_routing():
    rng = random.Random(0)
    trials = [len({expert for _ in range(8) for expert in rng.sample(range(128), 8)}) for _ in range(2000)]
    uniform = ModelShape.load(QWEN3_30B_A3B).uniform_distinct_experts(8)
    assert uniform == pytest.approx(sum(trials) / len(trials), rel=0.01)


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ({"model_type": "mamba"}, "'mamba' are not supported"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "no floor is known for bitsandbytes"),
        ({"hidden_size": None}, "has no hidden_size"),
    ],
)
def test_a_model_without_known_floors_is_refused(config, complaint):
    with pytest.raises(CommandError, match=complaint):
        ModelShape.load(QWEN3_30B_A3B, config)
