"""Compiles the invariant kernels for an H200 at Qwen3-30B-A3B's widths, without a GPU, and prints what came out.

It is a program of its own because Triton cannot both interpret and compile in one process.
"""

import json
import re

import torch

from tests.support.hopper import SHARED_BYTES, pretend_to_have_a_gpu, unused_barriers
from trunkline.worker.kernels.check import trial_sizes
from trunkline.worker.kernels.fast.attention import invariant as invariant_attention
from trunkline.worker.kernels.fast.gemm import invariant as invariant_gemm
from trunkline.worker.kernels.ops.attention import CacheScales, Span
from trunkline.worker.quantization.base import Matrix
from trunkline.worker.quantization.fp8 import E4M3, Fp8
from trunkline.worker.quantization.unquantized import Unquantized

ON_DEVICE = {"dtype": torch.bfloat16, "device": torch.device("cpu")}


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def matrix(format, *shape):
    fields = format.fields(shape, torch.bfloat16, 1.0)
    return Matrix(**{name: empty(*field.shape, dtype=field.dtype) for name, field in fields.items()})


def size_for_each_tile(tile_of):
    return {tile_of(tokens): tokens for tokens in trial_sizes(8448)}.values()


def products(format):
    for kind in (invariant_gemm.InvariantLinear, invariant_gemm.OneTileLinear):
        op = kind(inputs=2048, outputs=5120, out_dtype=torch.bfloat16, format=format, **ON_DEVICE)
        for tokens in size_for_each_tile(op.tile):
            op(empty(tokens, 2048), matrix(format, 5120, 2048), empty(tokens, 5120))
    for kind in (invariant_gemm.InvariantExperts, invariant_gemm.OneTileExperts):
        op = kind(experts=128, local_experts=128, top_k=8, hidden=2048, intermediate=768, format=format, **ON_DEVICE)
        stacks = matrix(format, 128, 1536, 2048), matrix(format, 128, 2048, 768)
        for tokens in size_for_each_tile(op.tiles):
            ids, weights = empty(tokens, 8, dtype=torch.int16), empty(tokens, 8, dtype=torch.float32)
            op(empty(tokens, 2048), ids, weights, 0, *stacks, empty(tokens, 2048))


def attention(cache_dtype):
    shapes = {"heads": 32, "kv_heads": 4, "head_dim": 128, "page_tokens": 16, "scale": 0.09, **ON_DEVICE}
    shapes["cache_dtype"] = None if cache_dtype == torch.bfloat16 else cache_dtype
    decode = invariant_attention.InvariantDecodeAttention(**shapes)
    prefill = invariant_attention.InvariantPrefillAttention(**shapes)
    cache, table, rows = (
        empty(9, 16, 4, 2, 128, dtype=cache_dtype),
        empty(9, 99, dtype=torch.int32),
        empty(999, 32, 128),
    )
    for tokens in (1, 3, 32, 257):
        numbers = empty(tokens, dtype=torch.int32)
        plans = {decode: decode.plan(table, numbers, numbers), prefill: prefill.plan(table, [Span(1, 5, tokens)])}
        for op, plan in plans.items():
            op(rows[tokens:][:tokens], cache, CacheScales(), None, plan, rows[tokens:][:tokens])


if __name__ == "__main__":
    compiled = []
    pretend_to_have_a_gpu(compiled.append)
    for format, cache_dtype in ((Unquantized(), torch.bfloat16), (Fp8(128), E4M3)):
        products(format)
        attention(cache_dtype)
    for kernel in compiled:
        instructions = sorted(set(re.findall(r"\b(?:wgmma\.mma_async|mma)\.sync\S+", kernel.asm["ptx"])))
        fits = kernel.metadata.shared <= SHARED_BYTES[90]
        waits = {"waits": kernel.asm["ptx"].count("try_wait"), "limits": kernel.asm["ptx"].count("trap;")}
        arithmetic = sorted({*re.findall(r"\b(?:fma|mul|add|sub|div|ex2|cvt|wgmma)\.\S*f32\S*", kernel.asm["ptx"])})
        found = {"name": kernel.name, "fits": fits, "instructions": instructions, "arithmetic": arithmetic}
        print(json.dumps(found | waits | {"unused_barriers": unused_barriers(kernel)}))
