"""The Blackwell entries on a CPU: their weight layouts and calls, run by FlashInfer's documented contracts.

With FlashInfer installed, each call must also fit the real signature.
"""

import importlib
import importlib.util
import inspect
import re
import sys
from unittest import mock

import pytest
import torch

from tests.support import flashinfer_contracts as contracts
from tests.support.kernels import fast_kernel
from trunkline.worker.kernels.check import worst_row_error
from trunkline.worker.kernels.ops import moe
from trunkline.worker.kernels.ops.attention import DecodeAttention, PrefillAttention
from trunkline.worker.kernels.ops.base import RandomInputs
from trunkline.worker.kernels.ops.dense import GemmOp
from trunkline.worker.quantization.base import WeightFormat
from trunkline.worker.quantization.fp4 import Nvfp4
from trunkline.worker.quantization.fp8 import E4M3, Fp8

pytest.importorskip("triton")

CPU = torch.device("cpu")
random_matrix = WeightFormat.random_matrix
FP8, NVFP4 = Fp8(128), Nvfp4()
HEADS = {"heads": 4, "kv_heads": 2, "head_dim": 64, "page_tokens": 16, "scale": 0.1}
EXPERTS = {"experts": 8, "local_experts": 4, "top_k": 3, "hidden": 256, "intermediate": 256}
LINEAR = {"inputs": 256, "outputs": 384, "out_dtype": torch.bfloat16}


@pytest.fixture(scope="module")
def modules():
    with pytest.MonkeyPatch.context() as patch:
        if not (installed := importlib.util.find_spec("flashinfer")):
            for name in ("", ".decode", ".prefill", ".fused_moe", ".gemm"):
                patch.setitem(sys.modules, f"flashinfer{name}", mock.Mock())
        names = [f"trunkline.worker.kernels.fast.{name}" for name in ("attention.trtllm", "gemm.flashinfer")]
        modules = list(map(importlib.import_module, names))
        for module in modules:
            for name in vars(module).keys() & vars(contracts).keys():
                if inspect.isfunction(contract := getattr(contracts, name)):
                    patch.setattr(module, name, checked(contract, getattr(module, name)) if installed else contract)
        patch.setattr(modules[1], "gemm_inputs", rounded_in_torch)
        yield modules


def rounded_in_torch(format, x):
    groups = x.float().view(-1, format.block)
    scales = groups.abs().amax(1) / 448
    return (groups / scales[:, None]).to(E4M3).view(x.shape), scales


def checked(contract, real):
    def call(*args, **kwargs):
        inspect.signature(real).bind(*args, **kwargs)
        return contract(*args, **kwargs)

    return call


def as_published(format, random, *shape, **options):
    """One second scale for each expert's gate, and another for its up."""
    matrix = random_matrix(format, random, *shape, **options)
    if format == NVFP4:
        parts = 2 if shape[1] == 2 * EXPERTS["intermediate"] else 1
        matrix = matrix._replace(row_scales=matrix.row_scales[:, :parts].repeat(1, shape[1] // parts))
    return matrix


@pytest.mark.parametrize(
    ("name", "kind", "shapes", "allowed"),
    [
        ("flashinfer_trtllm", moe.Experts, EXPERTS | {"format": NVFP4}, 0.02),
        ("flashinfer_trtllm", moe.Experts, EXPERTS | {"format": FP8}, 0.09),
        ("flashinfer_cutlass", moe.Experts, EXPERTS | {"format": NVFP4}, 0.02),
        ("flashinfer_cutlass", moe.Experts, EXPERTS | {"format": FP8}, 0.02),
        ("flashinfer_trtllm", GemmOp, LINEAR | {"format": FP8}, 0.09),
        ("trtllm_mha", DecodeAttention, HEADS | {"window": 48, "has_sinks": True}, 0.02),
        ("trtllm_mha", DecodeAttention, HEADS | {"cache_dtype": E4M3}, 0.09),
        ("trtllm_mha", PrefillAttention, HEADS | {"window": 46, "has_sinks": True}, 0.02),
        ("trtllm_mha", PrefillAttention, HEADS | {"cache_dtype": E4M3}, 0.09),
    ],
)
def test_the_calls_compute_the_op(modules, monkeypatch, name, kind, shapes, allowed):
    """The error is bfloat16's, or FP8's where activations are rounded to it."""
    monkeypatch.setattr(WeightFormat, "random_matrix", as_published)
    reference = kind(dtype=torch.bfloat16, device=CPU, **shapes)
    got, wanted = (torch.cat(op.trial(14, RandomInputs(CPU, 0))) for op in (fast_kernel(reference, name), reference))
    assert worst_row_error(got, wanted) <= allowed


@pytest.mark.parametrize(
    ("name", "kind", "shapes", "fitting", "unfitting", "words"),
    [
        ("flashinfer_trtllm", moe.Experts, EXPERTS | {"format": NVFP4}, 10, 9, "Blackwell.*moe-runner-backend triton"),
        ("flashinfer_cutlass", moe.Experts, EXPERTS | {"format": NVFP4}, 12, 9, "Blackwell.*runner-backend triton"),
        ("flashinfer_cutlass", moe.Experts, EXPERTS | {"format": FP8}, 9, 10, "Hopper.*backend flashinfer_trtllm"),
        ("flashinfer_trtllm", GemmOp, LINEAR | {"format": FP8}, 10, 12, "Blackwell.*fp8-gemm-backend triton"),
        ("trtllm_mha", DecodeAttention, HEADS, 10, 9, "Blackwell.*attention-backend auto"),
    ],
)
def test_another_gpu_is_told_what_to_use(modules, monkeypatch, name, kind, shapes, fitting, unfitting, words):
    def unsupported_reason(sm_major):
        for module in modules:
            monkeypatch.setattr(module, "sm_major", lambda _: sm_major)
        return fast_kernel(kind(dtype=torch.bfloat16, device=CPU, **shapes), name).unsupported_reason()

    assert unsupported_reason(fitting) is None
    assert re.search(words, unsupported_reason(unfitting))


def test_the_contracts_have_flashinfers_layouts():
    if not isinstance(getattr(pytest.importorskip("flashinfer"), "__file__", None), str):
        pytest.skip("FlashInfer is not installed")
    from flashinfer.fused_moe.core import _maybe_get_cached_w3_w1_permute_indices
    from flashinfer.fused_moe.prepare import _swizzle_cutile_fp4_scales

    numbers = torch.arange(256 * 8).view(256, 8)
    sources = _maybe_get_cached_w3_w1_permute_indices({}, numbers, 128)[contracts.shuffled_place(256)]
    assert [*sources[0::2], *sources[1::2]] == list(range(256))
    swizzled = _swizzle_cutile_fp4_scales(numbers[None], scale_block_size=16)
    assert torch.equal(swizzled.flatten()[contracts.swizzled_place(256, 8)], numbers)
