"""Hopper's Gluon kernels against their references, without a GPU."""

import importlib

import pytest
import torch

from tests.worker.kernels.fast.test_fast_kernels import (  # noqa: F401
    FP8,
    FP8_CACHE,
    MLA,
    V4_ATTENTION,
    exact_fp8,
    experts,
    latents,
)
from trunkline.worker.kernels.check import disagreement
from trunkline.worker.kernels.ops.attention import DecodeAttention, PrefillAttention, Span
from trunkline.worker.kernels.ops.dense import GemmOp
from trunkline.worker.kernels.ops.mla import MlaOp
from trunkline.worker.kernels.ops.mla_prefill import LatentPrefill
from trunkline.worker.kernels.ops.moe import Experts
from trunkline.worker.kernels.ops.packed_entries import PackedEntryFormat
from trunkline.worker.quantization.fp8 import RowFp8
from trunkline.worker.quantization.unquantized import Unquantized

triton = pytest.importorskip("triton")
pytestmark = [
    pytest.mark.skipif(not triton.knobs.runtime.interpret, reason="the interpreter is for machines without a GPU"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # numpy remarks on the infinities in masked lanes.
    pytest.mark.slow,
]
SHAPES = {"dtype": torch.float16, "device": torch.device("cpu"), "head_dim": 64, "page_tokens": 16, "scale": 0.1}
VARIANTS = {"plain": {}, "fp8": FP8_CACHE, "sinks": {"has_sinks": True}, "window": {"window": 70}}
VARIANTS["all"] = FP8_CACHE | {"window": 150, "has_sinks": True}


def interpreted(name):
    return importlib.import_module("tests.support.gluon").interpreted(name)  # It needs Triton.


@pytest.mark.usefixtures("exact_fp8")
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("merges", [False, True])
def test_decode(monkeypatch, merges, variant):
    kernels = interpreted("attention.gluon_decode")
    monkeypatch.setattr(kernels.GluonDecodeAttention, "merges_itself", lambda *_: merges)
    shapes = SHAPES | VARIANTS[variant] | {"heads": 6, "kv_heads": 2}
    assert disagreement(kernels.GluonDecodeAttention(**shapes), DecodeAttention(**shapes), [1, 3]) is None


@pytest.mark.usefixtures("exact_fp8")
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(("heads", "kv_heads", "dim", "tokens"), [(6, 2, 64, 140), (1, 1, 64, 400), (6, 2, 512, 90)])
def test_prefill(heads, kv_heads, dim, tokens, variant):
    kernels = interpreted("attention.gluon_prefill")
    shapes = SHAPES | VARIANTS[variant] | {"heads": heads, "kv_heads": kv_heads, "head_dim": dim}
    sizes = [1, tokens, tokens - 41]  # Odd ones run the kernel that gathers.
    assert disagreement(kernels.GluonPrefillAttention(**shapes), PrefillAttention(**shapes), sizes) is None


@pytest.mark.usefixtures("exact_fp8")
@pytest.mark.parametrize(
    ("shapes", "tokens"),
    [
        (MLA | {"heads": 128, "is_partial": True}, 2),
        (MLA | {"top_k": 150, "entry_type": PackedEntryFormat(512, 64), "is_buffered": True}, 5),
        (V4_ATTENTION | {"compress_ratio": 4, "top_k": 70}, 5),
        (V4_ATTENTION | {"has_full_cache": False, "entry_type": PackedEntryFormat(448, 64)}, 2),
    ],
)
def test_latent_attention(monkeypatch, shapes, tokens):
    kernels = interpreted("mla.gluon_attention")
    monkeypatch.setattr(kernels.GluonMla, "tile", lambda *_: kernels._TILE)
    shapes = {"heads": 64, "dtype": torch.float32, "device": torch.device("cpu")} | shapes
    if shapes["entry_type"] == torch.bfloat16:
        shapes["entry_type"] = torch.float32
    assert disagreement(kernels.GluonMla(**shapes), MlaOp(**shapes), [tokens]) is None


def test_latent_prefill():
    kernels, shapes = interpreted("mla.gluon_prefill"), latents(2, 32, 128, 64, 128, torch.float16, Unquantized())
    shapes |= {"dtype": torch.float16, "device": torch.device("cpu")}
    assert disagreement(kernels.GluonLatentPrefill(**shapes), LatentPrefill(**shapes), [1, 300]) is None


@pytest.mark.usefixtures("exact_fp8")
@pytest.mark.parametrize(
    ("kind", "shapes", "tokens"),
    [
        (GemmOp, {"inputs": 384, "outputs": 512, "out_dtype": torch.float32}, 330),
        (GemmOp, {"inputs": 128, "outputs": 512, "out_dtype": torch.float32, "format": RowFp8()}, 20),
        (Experts, experts(2, 1, 256, 256, format=RowFp8()), 20),
        (Experts, {"experts": 4, "local_experts": 3, "top_k": 2, "hidden": 256, "intermediate": 256}, 200),
    ],
)
def test_large_fp8_tiles(monkeypatch, kind, shapes, tokens):
    from trunkline.worker.kernels.fast.gemm import hopper as hopper_gemm

    fast = hopper_gemm.HopperLinear if kind is GemmOp else hopper_gemm.HopperExperts
    monkeypatch.setattr(hopper_gemm, "gluon_fp8", interpreted("gemm.gluon_fp8"))
    monkeypatch.setattr(fast, "has_large_tiles", lambda *_: True)
    monkeypatch.setattr(fast, "config" if kind is GemmOp else "configs", lambda *_: None)
    shapes = {"dtype": torch.float32, "device": torch.device("cpu"), "format": FP8} | shapes
    assert disagreement(fast(**shapes), kind(**shapes), [tokens]) is None


@pytest.mark.parametrize(
    ("shapes", "spans", "gathers"),
    [
        ({}, [(0, 24576, 7424)], True),
        ({}, [(0, 28000, 1536), (1, 0, 20)], True),
        ({}, [(0, 28000, 1024)], False),  # Its larger tiles would leave most of the GPU idle in their second turn.
        ({}, [(slot, 0, 1024) for slot in range(8)], False),
        ({}, [(0, 200_000, 8192)], False),  # More than the workspace holds.
        ({"window": 128}, [(0, 24576, 7424)], False),
        (FP8_CACHE, [(0, 28000, 2048)], True),
    ],
)
def test_prefill_gathers_only_where_that_is_faster(monkeypatch, shapes, spans, gathers):
    kernels = interpreted("attention.gluon_prefill")
    for namespace in (vars(kernels), kernels.GatheredPrefillAttention.schedule.__globals__):
        monkeypatch.setitem(namespace, "num_sms", lambda _: 132)
    op = kernels.GluonPrefillAttention(**SHAPES | shapes | {"heads": 32, "kv_heads": 4, "head_dim": 128})
    kernel, _ = op.plan(torch.zeros(8, 1, dtype=torch.int32), [Span(*span) for span in spans])
    assert isinstance(kernel, kernels.GatheredPrefillAttention) == gathers


def test_latent_attention_refuses_entries_that_it_would_have_to_convert(monkeypatch):
    kernels = interpreted("mla.gluon_attention")
    monkeypatch.setattr(kernels, "sm_major", lambda _: 9)
    shapes = MLA | {"heads": 64, "device": torch.device("cpu")}
    assert kernels.GluonMla(dtype=torch.bfloat16, **shapes).unsupported_reason() is None
    assert "model's type" in kernels.GluonMla(dtype=torch.float16, **shapes).unsupported_reason()
