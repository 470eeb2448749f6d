"""The RMSNorms across heads in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trunkline.worker.kernels.fast.runtime.launch import pdl_args, pdl_sync
from trunkline.worker.kernels.ops.cross_head_norm import CrossHeadNormOp

_BLOCK = 1024


@triton.jit
def _mean_square(start, COUNT: tl.constexpr):
    channels = tl.arange(0, triton.next_power_of_2(COUNT))
    values = tl.load(start + channels, channels < COUNT, 0.0).to(tl.float32)
    return tl.sum(values * values) / COUNT


@triton.jit
def _mean_squares(qkv, stride, out, QUERIES: tl.constexpr, KEYS: tl.constexpr, PDL: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    pdl_sync(PDL)
    of_queries, of_keys = (
        _mean_square(qkv + token * stride, QUERIES),
        _mean_square(qkv + token * stride + QUERIES, KEYS),
    )
    tl.store(out + 2 * token, of_queries)
    tl.store(out + 2 * token + 1, of_keys)


@triton.jit
def _normalize(
    qkv, stride, mean_squares, weight, eps,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token, channels = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    places, inside = qkv + token * stride + channels, channels < QUERIES + KEYS
    gains = tl.load(weight + channels, inside, 0.0).to(tl.float32)
    pdl_sync(PDL)
    squares = tl.where(channels < QUERIES, tl.load(mean_squares + 2 * token), tl.load(mean_squares + 2 * token + 1))
    tl.store(places, tl.load(places, inside, 0.0).to(tl.float32) * tl.rsqrt(squares + eps) * gains, inside)


class TritonCrossHeadNorm(CrossHeadNormOp):
    def mean_squares(self, qkv: Tensor) -> Tensor:
        out = qkv.new_empty(len(qkv), 2, dtype=torch.float32)
        _mean_squares[(len(qkv),)](
            qkv, qkv.stride(0), out, self.queries, self.keys, num_warps=8, **pdl_args(self.device)
        )
        return out

    def __call__(self, qkv: Tensor, mean_squares: Tensor, weight: Tensor) -> None:
        _normalize[(len(qkv), triton.cdiv(self.queries + self.keys, _BLOCK))](
            qkv, qkv.stride(0), mean_squares, weight, self.eps, self.queries, self.keys, _BLOCK, **pdl_args(self.device)
        )
