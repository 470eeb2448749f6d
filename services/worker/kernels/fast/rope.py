"""Per-head norm, rotation and the cache write in one Triton kernel."""

import triton
import triton.language as tl
from torch import Tensor

from trunkline.worker.kernels.fast.launch import hand_over, overlap
from trunkline.worker.kernels.ops.attention import RopeStore


@triton.jit
def _rotate(source, target, norm, angles, present, eps, HALF: tl.constexpr):
    """`source` and `target` point at the start of each head."""
    channels = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    inside = present & (channels < HALF)
    low = tl.load(source + channels, inside, 0.0).to(tl.float32)
    high = tl.load(source + HALF + channels, inside, 0.0).to(tl.float32)
    cos = tl.load(angles + channels, channels < HALF)
    sin = tl.load(angles + HALF + channels, channels < HALF)
    if norm is not None:
        low_gain = tl.load(norm + channels, channels < HALF)
        high_gain = tl.load(norm + HALF + channels, channels < HALF)
        inverse = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / (2 * HALF) + eps)
        low, high = low * inverse * low_gain, high * inverse * high_gain
    tl.store(target + channels, low * cos - high * sin, inside)
    tl.store(target + HALF + channels, high * cos + low * sin, inside)


@triton.jit
def _rope_store(
    qkv,
    query_norm,
    key_norm,
    cos_sin,
    positions,
    rows,
    cache,
    query,
    eps,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PDL: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    source = qkv + token * (HEADS + 2 * KV_HEADS) * DIM
    hand_over(PDL)
    angles = cos_sin + tl.load(positions + token) * DIM
    if tl.program_id(1) == 0:
        heads = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
        _rotate(
            source + heads * DIM,
            query + (token * HEADS + heads) * DIM,
            query_norm,
            angles,
            heads < HEADS,
            eps,
            DIM // 2,
        )
    else:
        kv_heads = tl.arange(0, triton.next_power_of_2(KV_HEADS))[:, None]
        channels = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
        inside = (kv_heads < KV_HEADS) & (channels < DIM)
        keys = cache + (tl.load(rows + token).to(tl.int64) * KV_HEADS + kv_heads) * 2 * DIM
        values = tl.load(source + (HEADS + KV_HEADS + kv_heads) * DIM + channels, inside)
        _rotate(source + (HEADS + kv_heads) * DIM, keys, key_norm, angles, kv_heads < KV_HEADS, eps, DIM // 2)
        tl.store(keys + DIM + channels, values, inside)


class TritonRopeStore(RopeStore):
    def __call__(
        self,
        qkv: Tensor,
        norms: Tensor | None,
        cos_sin: Tensor,
        positions: Tensor,
        rows: Tensor,
        cache: Tensor,
        query: Tensor,
    ) -> None:
        query_norm, key_norm = (None, None) if norms is None else norms
        _rope_store[(len(qkv), 2)](
            qkv, query_norm, key_norm, cos_sin, positions, rows, cache, query, self.norm_eps or 0.0,
            self.heads, self.kv_heads, self.head_dim, **overlap(self.device),
        )  # fmt: skip
