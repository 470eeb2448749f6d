import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import stepping
from tests.support.checkpoints import write_checkpoint
from tests.support.meta_weights import meta_weights
from tests.support.reference import Reference
from trunkline.common.errors import StartupError
from trunkline.worker.checkpoints.shard_loaders import ShardLoader
from trunkline.worker.step import Chunk, SamplingParams, StepPlan

CONFIGS = Path(__file__).parents[2] / "support" / "configs"
PROMPT = np.random.default_rng(0).integers(3, 259, 70).tolist()
SHORT = {"original_max_position_embeddings": 32}


def assert_matches_transformers(folder):
    reference = Reference(folder)
    has_experts = "moe" in reference.model.config.model_type
    executor = stepping.start(folder, max_running_requests=2, enable_return_routed_experts=has_experts)
    tokens, logprobs, routes = stepping.generate(executor, PROMPT, 8)
    assert tokens == reference.greedy(PROMPT, 8)
    ids = PROMPT + tokens
    expected = reference.forward(ids[:-1])
    np.testing.assert_allclose(logprobs, expected.logprobs[range(len(ids) - 1), ids[1:]], atol=1e-4)
    if has_experts:
        np.testing.assert_array_equal(routes, expected.routes)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
        (
            "llama",
            {
                "rope_scaling": {
                    "rope_type": "llama3",
                    "factor": 8.0,
                    "low_freq_factor": 1.0,
                    "high_freq_factor": 4.0,
                    **SHORT,
                }
            },
        ),
        ("qwen3", {"rope_scaling": {"rope_type": "yarn", "factor": 128.0, **SHORT}}),
        ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": []}),
        ("granitemoe", {"tie_word_embeddings": True}),
    ],
)
def test_config_variants_match_transformers(tmp_path, family, overrides):
    assert_matches_transformers(write_checkpoint(tmp_path, family, **overrides))


@pytest.mark.parametrize(
    ("model", "tensors", "parameters"),
    [("Qwen3-0.6B", 310, 596_049_920), ("Qwen3-8B", 399, 8_190_735_360), ("Qwen3-30B-A3B", 18_867, 30_532_122_624)],
)
def test_published_configs_expect_the_published_tensors(model, tensors, parameters):
    """Qwen3-0.6B also stores its tied head, as a 311th tensor that is not read."""
    weights = meta_weights(CONFIGS / model)
    assert (len(weights.expected_names), weights.bytes // 2) == (tensors, parameters)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), "lacks the tensor model.norm.weight"),
        (lambda tensors: tensors.update(extra=torch.zeros(1)), "does not use, the tensor extra"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.zeros(3)}), r"shape \(3,\)"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.zeros(64, dtype=torch.int8)}), "torch.int8"),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_tensor_name(tmp_path, change, message):
    file = write_checkpoint(tmp_path, "llama") / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    change(tensors)
    save_file(tensors, file)
    with pytest.raises(StartupError, match=message):
        stepping.start(tmp_path)


def test_a_misshapen_tensor_is_refused_before_any_is_read(tmp_path, monkeypatch):
    file = write_checkpoint(tmp_path, "llama") / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items() if name != "model.norm.weight"}
    save_file(tensors, file)
    file.rename(tmp_path / "head.safetensors")
    save_file({"model.norm.weight": torch.zeros(3)}, tmp_path / "tail.safetensors")
    monkeypatch.setattr(ShardLoader, "load_stacked", lambda read, _: pytest.fail(f"{read.name} was read"))
    with pytest.raises(StartupError, match=r"shape \(3,\)"):
        stepping.start(tmp_path)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model_type": "gpt2"}, "'gpt2' are not supported"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quantised with bitsandbytes"),
        ({"rope_scaling": {"type": "longrope"}}, "'longrope' is not supported"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"rope_theta": float("nan")}, "rope_theta .* finite"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_experts_per_tok": 99}, "picks 99 of only 16"),
    ],
)
def test_an_unsupported_config_is_refused_by_name(tmp_path, overrides, message):
    with pytest.raises(StartupError, match=message):
        stepping.start(write_checkpoint(tmp_path, "qwen3_moe"), json_model_override_args=json.dumps(overrides))


def test_dummy_weights_spread_tokens_over_the_experts():
    smaller = {"num_hidden_layers": 6, "hidden_size": 512, "moe_intermediate_size": 16, "vocab_size": 8192}
    executor = stepping.start(
        CONFIGS / "Qwen3-30B-A3B",
        load_format="dummy",
        json_model_override_args=json.dumps(smaller),
        max_running_requests=32,
    )
    for slot, prompt in enumerate(np.random.default_rng(1).integers(8192, size=(32, 8)).tolist()):
        admission = stepping.admit(slot, prompt, SamplingParams(temperature=1.0, seed=slot))
        stepping.run(executor, StepPlan(**admission, chunks=[Chunk(slot, 0, prompt, True)]))
    results = [stepping.run(executor, StepPlan(decode_slots=list(range(32)))) for _ in range(4)]
    assert all(token >= 0 for result in results for token in result.tokens)
    uniform = 128 * (1 - (1 - 8 / 128) ** 32)
    distinct = [np.count_nonzero(result.expert_tokens, axis=1) for result in results]
    assert np.mean(distinct) == pytest.approx(uniform, rel=0.05)
