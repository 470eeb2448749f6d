"""The newest families at their published widths: a GPU has a kernel for each of their ops, in each usual layout."""

import dataclasses
import json

import pytest

from tests.support.checkpoints import CONFIGS
from tests.support.meta_weights import meta_weights
from trunkline.cli.bench.matrix.models import FORMATS
from trunkline.worker.layers.moe.weights import SeparateExperts, StackedExperts
from trunkline.worker.layout import ParallelLayout, RankInfo

pytest.importorskip("triton")

from tests.support.hopper import META, NotedOps
from tests.support.kernels import fast_kernel
from trunkline.worker.kernels.fast import hyper_connection

TENSOR_FP8 = {"quant_method": "modelopt", "quant_algo": "FP8"}
PUBLISHED = {
    "GLM-5.3-Flash": ["bf16", "fp8", "nvfp4"],
    "Qwen3.8-Flash-Next": ["bf16", "fp8", "nvfp4"],
    "MiniMax-M3": ["bf16", "mxfp8", "nvfp4"],
    "Muse-Spark-Open": ["bf16", "nvfp4", "int4_experts"],
    "gemma-4-26B-A4B": ["bf16", "tensor_fp8", "nvfp4"],
    "Nemotron-3-Super-120B-A12B-FP8": ["bf16", "tensor_fp8", "nvfp4"],
}
# The first and the last rank's shards may differ.
SEATS = [RankInfo(ParallelLayout(tp=tp), rank=rank) for tp, rank in ((1, 0), (2, 1), (4, 0), (4, 3), (8, 0), (8, 7))]
SEATS.append(RankInfo(ParallelLayout(tp=8, ep=8, attn_dp=2)))
DRAFTS = {"drafts": 3, "drafting_sequences": 1, "needs_draft_head": True}


def first_layers(folder, model, **replaced):
    """They have each kind of layer."""
    config = json.loads((CONFIGS / model / "config.json").read_text()) | replaced
    text = config.get("text_config", config)
    text |= {"hybrid_override_pattern": "M*E"} if "hybrid_override_pattern" in text else {"num_hidden_layers": 4}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(("model", "format"), [(model, each) for model, own in PUBLISHED.items() for each in own])
def test_no_op_is_left_on_its_reference(tmp_path, monkeypatch, model, format):
    monkeypatch.setattr(hyper_connection, "sm_major", lambda device: 9)
    for storage in (SeparateExperts, StackedExperts):  # Their shard loaders take most of a build's time.
        monkeypatch.setattr(storage, "read", lambda *_: None)
    first_layers(tmp_path, model, quantization_config=(FORMATS | {"tensor_fp8": TENSOR_FP8})[format])
    ops = NotedOps()
    for seat, cache in zip(SEATS, ["auto", "fp8_e4m3"] * 4, strict=False):
        if model.startswith("Muse"):  # A rank must hold whole experts.
            seat = dataclasses.replace(seat, layout=dataclasses.replace(seat.layout, ep=seat.layout.tp))
        if (model, format, seat.layout.attn_tp) != ("gemma-4-26B-A4B", "nvfp4", 8):  # That is refused.
            meta_weights(tmp_path, seat, kernels=ops, kv_cache_dtype=cache, converts_fp8=True, **DRAFTS)
    reasons = {op: fast_kernel(dataclasses.replace(op, device=META), "triton").unsupported_reason() for op in ops}
    assert reasons and {op: reason for op, reason in reasons.items() if reason} == {}


def test_dummy_weights_of_glm5_flash_have_the_published_formats(tmp_path):
    names = meta_weights(first_layers(tmp_path, "GLM-5.3-Flash")).expected_names
    layers = "model.language_model.layers"
    quantized = {name.removesuffix(".weight_scale_inv") for name in names if name.endswith("_scale_inv")}
    assert {f"{layers}.0.mlp.up_proj", f"{layers}.3.self_attn.q_b_proj", f"{layers}.3.self_attn.o_proj"} <= quantized
    assert not [name for name in quantized if f"{layers}.0.self_attn" in name or "indexer" in name or "kv_b" in name]
