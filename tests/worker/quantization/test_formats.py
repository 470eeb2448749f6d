"""Quantised checkpoints in their published forms, against transformers on the dequantised weights."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import ranks, spellings, stepping
from tests.support.checkpoints import CONFIGS, write_checkpoint
from tests.support.meta_weights import meta_weights
from tests.support.quantize import quantize_checkpoint
from tests.support.reference import Reference
from trunkline.common.errors import StartupError
from trunkline.worker.checkpoints.weights import Weights
from trunkline.worker.layout import ParallelLayout, RankInfo
from trunkline.worker.quantization.base import Matrix
from trunkline.worker.quantization.fp4 import Mxfp4
from trunkline.worker.quantization.fp8 import Mxfp8, RowFp8
from trunkline.worker.quantization.int4 import Int4

PROMPT = np.random.default_rng(0).integers(3, 259, 40).tolist()
# Partial blocks at the edges, and halves that cut blocks in two.
WIDTHS = {"hidden_size": 160, "head_dim": 96, "intermediate_size": 320, "moe_intermediate_size": 192, "num_experts": 8}


def compressed(**weights):
    return spellings.compressed([{"targets": ["Linear"], "weights": weights}])


def assert_matches(twin, results):
    reference = Reference(twin)
    ids = PROMPT + reference.greedy(PROMPT, 4)
    expected = reference.forward(ids[:-1])
    for tokens, logprobs, routes in results:
        assert PROMPT + tokens == ids
        np.testing.assert_allclose(logprobs, expected.logprobs[range(len(ids) - 1), ids[1:]], atol=1e-3)
        np.testing.assert_array_equal(routes, expected.routes)


def on_every_layout(folder, **settings):
    settings["enable_return_routed_experts"] = True
    yield stepping.generate(stepping.start(folder, max_running_requests=2, **settings), PROMPT, 4)
    for layout in (ParallelLayout(tp=2), ParallelLayout(tp=2, ep=2)):
        yield from ranks.on_ranks(layout, ranks.generate, folder, PROMPT, 4, settings)


@pytest.mark.parametrize(
    ("kind", "options"), [("fp8", {"scale_dtype": torch.bfloat16, "skip": ["2.self_attn.o_proj"]}), ("nvfp4", {})]
)
def test_a_format_matches_transformers_at_one_rank_tp2_and_ep2(tmp_path, kind, options):
    folder = write_checkpoint(tmp_path / "model", "qwen3_moe", **WIDTHS)
    twin = quantize_checkpoint(folder, kind, **options)
    assert_matches(twin, on_every_layout(folder))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["fp8", "nvfp4"])
def test_uneven_shards_match_transformers(tmp_path, kind):
    """The second rank has 128 channels, which start in the middle of a block."""
    folder = write_checkpoint(tmp_path / "model", "qwen3_moe", **WIDTHS | {"moe_intermediate_size": 288})
    twin, settings = quantize_checkpoint(folder, kind), {"enable_return_routed_experts": True}
    assert_matches(twin, ranks.on_ranks(ParallelLayout(tp=2), ranks.generate, folder, PROMPT, 4, settings))


def test_quantising_while_loading_gives_the_same_weights_on_every_layout(tmp_path):
    plain, copy = (write_checkpoint(tmp_path / name, "qwen3_moe", **WIDTHS) for name in ("plain", "copy"))
    assert_matches(quantize_checkpoint(copy, "fp8", tight=True), on_every_layout(plain, quantization="fp8"))


def test_stacked_experts_can_be_quantised_while_loading(tmp_path):
    folder = write_checkpoint(tmp_path, "granitemoe")
    plain, quantised = (stepping.start(folder, quantization=kind) for kind in (None, "fp8"))
    assert quantised.metadata.weight_bytes < 0.4 * plain.metadata.weight_bytes
    errors = np.subtract(*(stepping.generate(executor, PROMPT, 1)[1][:-1] for executor in (plain, quantised)))
    assert 0 < np.median(np.abs(errors)) < 0.1


def test_the_low_nibble_is_the_even_input():
    matrix = Matrix(torch.tensor([[0x21, 0xF7] * 8], dtype=torch.uint8), torch.tensor([[128]], dtype=torch.uint8))
    assert Mxfp4().dequantize(matrix, torch.float32)[0, :4].tolist() == [1, 2, 12, -12]


@pytest.mark.parametrize(
    ("model", "tensors", "gigabytes"), [("Qwen3-30B-A3B-FP8", 37_491, 31.2), ("Qwen3-30B-A3B-NVFP4", 74_835, 18.3)]
)
def test_published_configs_expect_the_published_tensors(model, tensors, gigabytes):
    weights = meta_weights(CONFIGS / model, RankInfo())
    assert (len(weights.expected_names), round(weights.bytes / 1e9, 1)) == (tensors, gigabytes)


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes, which is not supported"),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, r"blocks of \[64, 64\]"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt='e5m2'"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "ModelOpt W4A8_AWQ"),
        ({"quant_method": "awq", "version": "GEMV"}, "AWQ in the gemv layout"),
        ({"quant_method": "gptq", "bits": 8}, "bits=8"),
        ({"quant_method": "gptq", "dynamic": {"+:.*down_proj": {"bits": 3}}}, "bits=3"),
        ({"quant_method": "gptq", "dynamic": {"+:(": {}}}, "bad regular expression"),
        ({"quant_method": "gptq", "group_size": 32, "desc_act": True}, "desc_act"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin layout"),
        (compressed(type="int", num_bits=8, strategy="channel"), "int8 by channel"),
        (compressed(type="int", num_bits=4, strategy="group", actorder="group"), "activation order"),
        (compressed(type="int", num_bits=4, strategy="channel") | {"format": "marlin-24"}, "marlin-24 layout"),
        (compressed(type="float", num_bits=8, strategy="block", block_structure=[1, 128]), r"blocks of \[1, 128\]"),
        ({"quant_method": "compressed-tensors", "transform_config": {"config_groups": {}}}, "transform_config"),
        ({"quant_method": "compressed-tensors", "sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 32}, "group_size=32"),
    ],
)
def test_an_unknown_format_is_refused_by_name(tmp_path, stated, message):
    with pytest.raises(StartupError, match=message):
        stepping.start(write_checkpoint(tmp_path, "llama", quantization_config=stated))


def test_a_flag_that_contradicts_the_checkpoint_is_refused(tmp_path):
    with pytest.raises(StartupError, match="modelopt_fp4: the checkpoint is not quantised"):
        stepping.start(write_checkpoint(tmp_path, "llama"), quantization="modelopt_fp4")


def test_fp8_values_are_never_read_without_their_scales(tmp_path):
    folder = write_checkpoint(tmp_path / "model", "llama")
    quantize_checkpoint(folder, "fp8")
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    del tensors["model.layers.0.mlp.down_proj.weight_scale_inv"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(StartupError, match=r"down_proj\.weight is stored as torch\.float8_e4m3fn"):
        stepping.start(folder)


@pytest.mark.parametrize("format", [Int4(), Int4(has_zeros=True), Mxfp4(), Mxfp8(), RowFp8()])
def test_dummy_weights_have_no_mean_that_would_send_all_tokens_to_the_same_experts(format):
    weights = Weights(None, torch.float32, torch.device("cpu"))
    matrix = format.declare(weights, 256, 2048)
    weights.load()
    values = format.dequantize(matrix, torch.float32) * 2048**0.5
    assert 0.7 < values.std() < 1.4 and values.mean().abs() < 0.01


@pytest.mark.parametrize("model", ["Qwen3-30B-A3B-FP8", "Qwen3-30B-A3B-NVFP4"])
def test_dummy_weights_give_finite_logits(model):
    smaller = {"num_hidden_layers": 2, "hidden_size": 128, "moe_intermediate_size": 32, "vocab_size": 512}
    executor = stepping.start(CONFIGS / model, load_format="dummy", json_model_override_args=json.dumps(smaller))
    assert stepping.generate(executor, PROMPT, 2)[1].mean() == pytest.approx(-np.log(512) - 0.5, abs=0.7)
