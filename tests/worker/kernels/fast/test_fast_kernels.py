"""Fast kernels against their references: small shapes in Triton's interpreter, and real ones on a GPU."""

import pytest
import torch

from tests.support.kernels import exact_rounding, fast_kernel
from trunkline.common.models import specs
from trunkline.worker.kernels.check import disagreement, sizes_to_check, trial_sizes
from trunkline.worker.kernels.invariance import InvariantTable
from trunkline.worker.kernels.ops.attention import DecodeAttention, GateHeads, PrefillAttention, RopeStore, SlotMapping
from trunkline.worker.kernels.ops.cross_head_norm import CrossHeadNormOp
from trunkline.worker.kernels.ops.dense import AddNorm, GatedAdd, GemmOp, SwiGlu
from trunkline.worker.kernels.ops.entry_buffer import FetchEntries
from trunkline.worker.kernels.ops.gated_delta_net import DeltaDecode, DeltaDrafts, DeltaPrefill
from trunkline.worker.kernels.ops.gated_streams import InjectNorm, MixStreams
from trunkline.worker.kernels.ops.hyper_connection import HyperConnect
from trunkline.worker.kernels.ops.lora.experts import LoraExperts
from trunkline.worker.kernels.ops.lora.update import LoraOp
from trunkline.worker.kernels.ops.mla import IndexerTopKOp, MlaOp
from trunkline.worker.kernels.ops.mla_inputs import Compress, GroupedLinear, IndexRope, NormRope, PoolKeys
from trunkline.worker.kernels.ops.mla_prefill import LatentPrefill
from trunkline.worker.kernels.ops.moe import Activate, Activation, Experts, MapExperts, TopKOp
from trunkline.worker.kernels.ops.ngram_embedding import NgramInject, NgramLookup
from trunkline.worker.kernels.ops.norms import CapLogits, ConcatNorms, GatedGroupNorm, HeadNorm, NormedSum, SandwichNorm
from trunkline.worker.kernels.ops.packed_entries import PackedEntryFormat
from trunkline.worker.kernels.ops.sampling import SampleOp
from trunkline.worker.kernels.ops.scored_route import SIGMOID, SQRT_SOFTPLUS, GroupedTopKOp
from trunkline.worker.kernels.ops.sparse_attention import BlockTopK, SparseAttention
from trunkline.worker.kernels.registry import GPU, OPS, kernel_paths
from trunkline.worker.kernels.table import CrashGuard
from trunkline.worker.quantization.fp4 import Mxfp4, Nvfp4
from trunkline.worker.quantization.fp8 import Fp8, Mxfp8, RowFp8
from trunkline.worker.quantization.int4 import Int4
from trunkline.worker.quantization.unquantized import Unquantized

triton = pytest.importorskip("triton")


def heads(heads, kv_heads, head_dim, page_tokens=16):
    return {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "page_tokens": page_tokens}


def experts(experts, top_k, hidden, intermediate, **more):
    return {
        "experts": experts,
        "local_experts": experts,
        "top_k": top_k,
        "hidden": hidden,
        "intermediate": intermediate,
        **more,
    }


FP8, NVFP4, INT4_ZEROS = Fp8(128), Nvfp4(), Int4(has_zeros=True)
GPT_OSS = {"format": Mxfp4(), "has_bias": True, "activation": Activation(7.0, 1.702, 1.0)}


def lora(slots, rank, inputs, outputs, out_dtype=torch.float32, **more):
    return {"slots": slots, "rank": rank, "inputs": inputs, "outputs": outputs, "out_dtype": out_dtype, **more}


def delta(key_heads, heads, key_dim, value_dim, taps=4, ssm_dtype=torch.float32):
    return {**locals(), "eps": 1e-6}


def rows(dim, kind=torch.float32, **more):
    return {"dim": dim, "entry_type": kind, **more}


def hyper(dim, rounds, is_last):
    return {**locals(), "streams": 4, "eps": 1e-6, "norm_eps": 1e-6}


def scored(experts, top_k, scoring, **more):
    return {"experts": experts, "top_k": top_k, "scoring": scoring, "renormalize": True, "scale": 2.5, **more}


def grouped(groups, rows, columns, used, format=FP8, transposed=False):
    return locals()


def latents(heads, rank, nope_dim, rope_dim, value_dim, entry_type, format):
    return {**locals(), "scale": 0.135}


BF16, ROPE = torch.bfloat16, {"rope_dim": 64, "eps": 1e-6}
V4_EXPERTS = {"format": Mxfp4(), "activation": Activation(limit=10.0)}
MLA = rows(576, BF16, value_dim=512, scale=0.135)
V4_ATTENTION = rows(512, BF16, value_dim=512, scale=512**-0.5, window=128, has_sinks=True, **ROPE)
LATER_SHARD = {"is_partial": True, "window": None, "has_sinks": False}
SMALL_ATTENTION = rows(48, heads=3, value_dim=48, scale=0.2, window=70, has_sinks=True, rope_dim=16, eps=1e-6)
WINDOWED, FP8_CACHE = {"window": 128, "has_sinks": True}, {"cache_dtype": torch.float8_e4m3fn}
GATED = {"norm_eps": 1e-6, "norm_offset": 1.0, "gated": True}
KDA = {"decay_bound": -5.0, "sigmoid_gate": True}
GELU, RELU2 = ({"activation": Activation(function=function)} for function in (specs.GELU, specs.RELU2))
SMALL = [
    (Activate, {"dim": 40, **GELU}, [3]),
    (Activate, {"dim": 40, **RELU2}, [3]),
    (Experts, experts(4, 2, 64, 32, **GELU), [1, 5]),
    (Experts, experts(4, 2, 64, 48, **RELU2), [1, 5]),
    (Experts, experts(3, 2, 128, 128, format=Fp8(64), **RELU2), [1, 5]),
    (Experts, experts(3, 2, 64, 64, format=NVFP4, **RELU2), [1, 5]),
    (SandwichNorm, {"dim": 40, "post_eps": 0.1, "eps": 0.3}, [3]),
    (SandwichNorm, {"dim": 40, "post_eps": 0.1, "eps": 0.3, "has_branch": True}, [3]),
    (HeadNorm, {"heads": 3, "head_dim": 24, "eps": 0.1}, [3]),
    (HeadNorm, {"heads": 3, "head_dim": 400, "eps": 0.1, "gated": True}, [3]),
    (GatedGroupNorm, {"groups": 3, "dim": 24, "eps": 0.1}, [3]),
    (DeltaDecode, delta(1, 2, 32, 16) | {"mamba": True}, [3]),
    (DeltaDrafts, delta(1, 1, 16, 32) | {"mamba": True, "steps": 3}, [3]),
    (DeltaPrefill, delta(1, 2, 32, 16) | {"mamba": True}, [4, 130]),
    (NormedSum, {"dim": 40, "top_k": 3, "eps": 0.1}, [3]),
    (CapLogits, {"vocabulary": 2100, "scale": 0.2, "cap": 20.0}, [3]),
    (RopeStore, {**heads(4, 2, 32), "norm_eps": 1e-6, "unrotated": 32}, [3]),
    (GemmOp, {"inputs": 96, "outputs": 37, "has_bias": True, "out_dtype": torch.float32}, [1, 3, 20]),
    (GemmOp, {"inputs": 256, "outputs": 72, "format": Fp8(64), "out_dtype": torch.float32}, [1, 3, 260]),
    (GemmOp, {"inputs": 256, "outputs": 20, "format": NVFP4, "has_bias": True, "out_dtype": torch.float32}, [1, 3]),
    (GemmOp, {"inputs": 384, "outputs": 20, "format": INT4_ZEROS, "out_dtype": torch.float32}, [1, 3, 260]),
    (GemmOp, {"inputs": 192, "outputs": 20, "format": Mxfp8(), "out_dtype": torch.float32}, [1, 3, 260]),
    (GemmOp, {"inputs": 128, "outputs": 20, "format": RowFp8(), "out_dtype": torch.float32}, [1, 3]),
    (Experts, experts(3, 1, 192, 64, format=Int4(64)), [1, 3]),
    (GroupedLinear, grouped(2, 24, 128, range(8, 24), RowFp8(), transposed=True), [2]),
    (SwiGlu, {"dim": 1100}, [2]),
    (AddNorm, {"dim": 72, "eps": 1e-5}, [3]),
    (RopeStore, {**heads(6, 3, 48, 4), "norm_eps": 1e-6}, [5]),
    (RopeStore, {**heads(2, 2, 16), "norm_eps": None}, [2]),
    (RopeStore, {**heads(3, 1, 32), **GATED, "unrotated": 24}, [2]),
    (RopeStore, {**heads(2, 1, 32), "norm_eps": None, **FP8_CACHE}, [2]),
    (CrossHeadNormOp, {"queries": 1000, "keys": 48, "eps": 0.1}, [3]),
    (SlotMapping, {}, [1, 200]),
    (ConcatNorms, {"dim": 40, "eps": 0.1}, [3]),
    (GateHeads, {"heads": 3, "head_dim": 48}, [2]),
    (DecodeAttention, {**heads(6, 2, 48, 5), "scale": 0.1}, [1, 3]),
    (PrefillAttention, {**heads(2, 1, 32), "scale": 0.2}, [1, 200]),
    (DecodeAttention, {**heads(2, 1, 64), "scale": 0.1, **WINDOWED, **FP8_CACHE}, [2, 17]),
    (PrefillAttention, {**heads(2, 1, 16), "scale": 0.2, **WINDOWED, **FP8_CACHE}, [100]),
    (TopKOp, {"experts": 12, "top_k": 3, "renormalize": True}, [20]),
    (MapExperts, {"experts": 12, "top_k": 3, "max_copies": 4}, [1, 100]),
    (TopKOp, {"experts": 8, "top_k": 8, "renormalize": False}, [3]),
    (Experts, experts(6, 3, 32, 16), [1, 12, 40, 120]),
    (LoraOp, lora(3, 5, 300, 520), [1, 20]),
    (LoraOp, lora(14, 5, 300, 520), [70]),
    (LoraOp, lora(3, 80, 32, 24, experts=2, top_k=2, overwrites=True), [1, 20]),
    (LoraOp, lora(1, 16, 16, 32, experts=3, top_k=2, gathers=True), [1, 20]),
    (LoraExperts, experts(4, 2, 32, 32, local_experts=2, **GPT_OSS), [1, 12]),
    (LoraExperts, experts(3, 2, 64, 64, format=Fp8(32), **RELU2), [5]),
    (Experts, experts(8, 2, 64, 64, local_experts=4, format=Fp8(32)), [1, 5, 90]),
    (Experts, experts(4, 1, 64, 32, format=NVFP4), [1, 5]),
    (Experts, experts(4, 2, 32, 32, local_experts=2, **GPT_OSS), [1, 30]),
    (DeltaDecode, delta(2, 4, 16, 64), [3]),
    (DeltaDecode, delta(1, 1, 32, 16, 3, torch.float16), [1]),
    (DeltaDrafts, delta(1, 1, 16, 32) | {"steps": 3}, [3]),
    (DeltaPrefill, delta(2, 4, 32, 16), [4]),
    (DeltaPrefill, delta(1, 1, 16, 128, 3), [200]),
    (DeltaDecode, delta(2, 2, 32, 16) | KDA, [3]),
    (DeltaDrafts, delta(1, 1, 16, 32) | KDA | {"steps": 3}, [3]),
    (DeltaPrefill, delta(2, 2, 16, 16) | KDA, [4, 150]),
    (DeltaPrefill, delta(1, 1, 128, 16) | KDA, [30]),
    (DeltaPrefill, delta(1, 2, 16, 16) | {"sigmoid_gate": True}, [4]),
    (MlaOp, rows(64, heads=2, value_dim=64, scale=0.2, top_k=20, group=4), [1, 10]),
    (PoolKeys, rows(32, group=4, gated=True, eps=0.1), [19]),
    (PoolKeys, rows(32, PackedEntryFormat(32, 0), group=4, gated=False, rope_dim=12, eps=0.1), [19]),
    (NormRope, {"heads": 3, "dim": 48, "normed": 48, "eps": 0.1, "rope_dim": 12, "neox": True}, [3]),
    (SparseAttention, {**heads(6, 2, 64, 5), "scale": 0.1, "group": 4, "top_k": 140}, [1, 5]),
    (SparseAttention, {**heads(4, 2, 64), "scale": 0.1, "group": 8, "top_k": 3, "by_head": True, **FP8_CACHE}, [10]),
    (BlockTopK, rows(64, heads=4, group=64, top_k=5, local=2, max_entries=2700), [1, 18]),
    (SwiGlu, {"dim": 40, "limit": 2.0, "alpha": 1.7, "up_offset": 1.0}, [2]),
    (InjectNorm, {"dim": 72, "streams": 3, "eps": 0.1}, [2]),
    (MixStreams, {"dim": 48, "streams": 4, "rank": 48}, [3, 130]),
    (NgramLookup, {"longest": 3, "heads_per_length": 2, "dim": 12, "eos": 7, "table_dtype": torch.float8_e4m3fn}, [15]),
    (NgramInject, {"dim": 40, "streams": 2, "taps": 3, "dilation": 2, "eps": 0.1}, [15]),
    (GatedAdd, {"dim": 72}, [3]),
    (SampleOp, {"vocab_size": 5300}, [11]),
    (SwiGlu, {"dim": 40, "limit": 2.0}, [2]),
    (Experts, experts(4, 2, 32, 32, **V4_EXPERTS), [1, 3]),
    (MlaOp, rows(64, heads=2, value_dim=48, scale=0.2), [2]),
    (MlaOp, rows(64, heads=17, value_dim=48, scale=0.2, top_k=70), [2]),
    (MlaOp, SMALL_ATTENTION | {"has_full_cache": False}, [5]),
    (MlaOp, SMALL_ATTENTION | {"compress_ratio": 128}, [5]),
    (MlaOp, SMALL_ATTENTION | {"compress_ratio": 4, "top_k": 70}, [1, 5]),
    (IndexerTopKOp, rows(48, heads=3, compress_ratio=4, top_k=11, max_entries=300), [7]),
    (MlaOp, rows(64, heads=2, value_dim=48, scale=0.2, is_partial=True), [2]),
    (MlaOp, SMALL_ATTENTION | {"compress_ratio": 4, "top_k": 70, "is_partial": True}, [5]),
    (MlaOp, SMALL_ATTENTION | {"compress_ratio": 4, "top_k": 70} | LATER_SHARD, [5]),
    (MlaOp, SMALL_ATTENTION | {"compress_ratio": 4, "top_k": 70, "is_buffered": True}, [2]),
    (LatentPrefill, latents(2, 32, 48, 16, 48, torch.float32, Unquantized()), [72]),
    (LatentPrefill, latents(1, 64, 32, 16, 32, PackedEntryFormat(64, 16), Fp8(64)), [2]),
    (FetchEntries, rows(48, top_k=20), [1, 8]),
    (FetchEntries, rows(48, PackedEntryFormat(32, 16), top_k=600, row_tokens=4, drafts=3), [1]),
    (Compress, rows(48, ratio=4, overlaps=True, rope_dim=16, eps=1e-6, shard=(0, 2)), [19]),
    (Compress, rows(48, ratio=4, overlaps=True, rope_dim=16, eps=1e-6, shard=(1, 2)), [19]),
    (NormRope, rows(40, normed=24, eps=1e-6, has_weight=True, rope_dim=16, shard=(1, 4)), [11]),
    (Compress, rows(48, ratio=4, overlaps=True, rope_dim=16, eps=1e-6), [19]),
    (Compress, rows(16, ratio=128, overlaps=False, rope_dim=4, eps=1e-6), [5]),
    (NormRope, {"heads": 3, "dim": 48, "normed": 48, "eps": 1e-6, "rope_dim": 16}, [3]),
    (NormRope, {"heads": 3, "dim": 1040, "rope_dim": 16}, [2]),
    (NormRope, rows(40, normed=24, eps=1e-6, has_weight=True, rope_dim=16), [6]),
    (IndexRope, rows(48, heads=3, rope_dim=16, eps=1e-6), [6]),
    (IndexRope, rows(48, heads=3, rope_dim=16, eps=1e-6, interleaved=True), [6]),
    (MlaOp, rows(160, PackedEntryFormat(144, 16), heads=2, value_dim=144, scale=0.1, top_k=20), [2]),
    (MlaOp, SMALL_ATTENTION | {"entry_type": PackedEntryFormat(32, 16), "compress_ratio": 128}, [2]),
    (IndexerTopKOp, rows(128, PackedEntryFormat(128, 0), heads=3, top_k=11, max_entries=100), [2]),
    (Compress, rows(48, PackedEntryFormat(32, 16), ratio=4, overlaps=True, rope_dim=16, eps=1e-6), [4]),
    (NormRope, rows(160, PackedEntryFormat(144, 16), normed=144, eps=1e-6, has_weight=True, rope_dim=16), [3]),
    (IndexRope, rows(32, PackedEntryFormat(32, 0), heads=3, rope_dim=16, eps=1e-6), [2]),
    (GroupedLinear, grouped(2, 88, 144, range(40, 88), Fp8(64)), [3, 70]),
    (GroupedLinear, grouped(2, 88, 144, range(72), Fp8(64), transposed=True), [3]),
    (GroupedLinear, grouped(2, 24, 40, range(24), Unquantized()), [2]),
    (HyperConnect, hyper(136, 3, False), [3]),
    (HyperConnect, hyper(40, 3, True), [18]),
    (GroupedTopKOp, scored(18, 3, SIGMOID, groups=6, kept_groups=2), [12]),
    (GroupedTopKOp, scored(12, 3, SQRT_SOFTPLUS), [8]),
    (GroupedTopKOp, scored(12, 3, SQRT_SOFTPLUS, hashed=True, renormalize=False), [12]),
]
REAL = [
    (Activate, {"dim": 2112, **GELU}, 8448),
    (SandwichNorm, {"dim": 2816, "post_eps": 1e-6, "eps": 1e-6, "has_branch": True}, 8448),
    (HeadNorm, {"heads": 16, "head_dim": 64, "eps": 1e-5, "gated": True}, 8448),
    (GatedGroupNorm, {"groups": 8, "dim": 1024, "eps": 1e-5}, 8448),
    (NormedSum, {"dim": 4096, "top_k": 8, "eps": 1e-8}, 1024),
    (CapLogits, {"vocabulary": 202_048, "scale": 0.18, "cap": 20.0}, 64),
    (GemmOp, {"inputs": 2048, "outputs": 5120, "has_bias": False, "out_dtype": torch.bfloat16}, 8448),
    (GemmOp, {"inputs": 576, "outputs": 49155, "has_bias": True, "out_dtype": torch.float32}, 256),
    (GemmOp, {"inputs": 4096, "outputs": 2048, "format": FP8, "out_dtype": torch.bfloat16}, 8448),
    (GemmOp, {"inputs": 2048, "outputs": 5120, "format": NVFP4, "out_dtype": torch.bfloat16}, 8448),
    (SwiGlu, {"dim": 1536}, 8448),
    (AddNorm, {"dim": 2048, "eps": 1e-6}, 8448),
    (RopeStore, {**heads(32, 4, 128), "norm_eps": 1e-6}, 8448),
    (CrossHeadNormOp, {"queries": 6144, "keys": 1024, "eps": 1e-6}, 256),
    (SlotMapping, {}, 8448),
    (ConcatNorms, {"dim": 7168, "eps": 1e-6}, 8448),
    (GateHeads, {"heads": 16, "head_dim": 256}, 8448),
    (DecodeAttention, {**heads(32, 4, 128), "scale": 128**-0.5}, 256),
    (DecodeAttention, {**heads(9, 3, 64, 1), "scale": 0.125}, 600),
    (PrefillAttention, {**heads(32, 4, 128), "scale": 128**-0.5}, 8448),
    (RopeStore, {**heads(16, 2, 256), **GATED, "unrotated": 192, **FP8_CACHE}, 8448),
    (DecodeAttention, {**heads(16, 2, 256), "scale": 1 / 16}, 256),
    (DecodeAttention, {**heads(64, 8, 64), "scale": 0.125, **WINDOWED, **FP8_CACHE}, 256),
    (DecodeAttention, {**heads(16, 2, 256), "scale": 1 / 16, **FP8_CACHE}, 256),
    (PrefillAttention, {**heads(16, 2, 256), "scale": 1 / 16}, 8448),
    (PrefillAttention, {**heads(16, 2, 256), "scale": 1 / 16, **FP8_CACHE}, 8448),
    (RopeStore, {**heads(32, 4, 128), "norm_eps": 1e-6, **FP8_CACHE}, 8448),
    (DecodeAttention, {**heads(32, 4, 128), "scale": 128**-0.5, **FP8_CACHE}, 256),
    (PrefillAttention, {**heads(32, 4, 128), "scale": 128**-0.5, **FP8_CACHE}, 8448),
    (DecodeAttention, {**heads(64, 8, 64), "scale": 0.125, **WINDOWED}, 256),
    (PrefillAttention, {**heads(64, 8, 64), "scale": 0.125, **WINDOWED}, 2048),
    (PrefillAttention, {**heads(64, 8, 64, 8), "scale": 0.125, **WINDOWED, **FP8_CACHE}, 2048),
    (DecodeAttention, {**heads(10, 2, 128, 8), "scale": 0.09, "window": 701, "has_sinks": True}, 256),
    (PrefillAttention, {**heads(10, 2, 128, 8), "scale": 0.09, "window": 701, "has_sinks": True}, 2048),
    (PrefillAttention, {**heads(16, 2, 512), "scale": 512**-0.5}, 2048),
    (PrefillAttention, {**heads(10, 2, 512, 8), "scale": 0.04, **WINDOWED, **FP8_CACHE}, 2048),
    (MapExperts, {"experts": 256, "top_k": 8, "max_copies": 8}, 8448),
    (TopKOp, {"experts": 128, "top_k": 8, "renormalize": True}, 8448),
    (Experts, experts(128, 8, 2048, 768), 8448),
    (LoraOp, lora(8, 48, 2880, 5000, torch.bfloat16), 300),
    (LoraOp, lora(8, 192, 2880, 5120, torch.bfloat16), 2500),
    (LoraExperts, experts(32, 8, 2048, 768, format=FP8), 512),
    (Experts, experts(32, 8, 1024, 512, local_experts=16), 8448),
    (Experts, experts(128, 8, 2048, 768, format=FP8), 8448),
    (Experts, experts(32, 8, 2048, 192, format=Fp8(64)), 1000),
    (Experts, experts(128, 8, 2048, 768, format=NVFP4), 8448),
    (Experts, experts(32, 4, 2880, 2880, **GPT_OSS), 8448),
    *((Experts, experts(32, 8, 2048, 768, format=format), 2048) for format in (INT4_ZEROS, Mxfp8(), RowFp8())),
    (Experts, experts(128, 8, 2048, 768, format=Int4()), 2048),
    (GroupedLinear, grouped(16, 256, 512, range(128), RowFp8(), transposed=True), 300),
    (DeltaDecode, delta(16, 32, 128, 128), 64),
    (DeltaDecode, delta(4, 8, 128, 128, 4, torch.bfloat16), 64),
    (DeltaDrafts, delta(16, 32, 128, 128) | {"steps": 4}, 8),
    (DeltaPrefill, delta(16, 32, 128, 128), 2048),
    (DeltaPrefill, delta(16, 16, 128, 128) | KDA, 2048),
    (PoolKeys, rows(128, BF16, group=4, gated=True, eps=1e-6), 256),
    (SparseAttention, {**heads(24, 2, 256), "scale": 1 / 16, "group": 4, "top_k": 512, **FP8_CACHE}, 256),
    (BlockTopK, rows(128, BF16, heads=4, group=128, top_k=16, local=1, max_entries=262_144), 256),
    (InjectNorm, {"dim": 2560, "streams": 4, "eps": 1e-6}, 64),
    (MixStreams, {"dim": 2560, "streams": 4, "rank": 320}, 2048),
    (NgramLookup, {"longest": 3, "heads_per_length": 8, "dim": 160, "eos": 248_044, "table_dtype": BF16}, 64),
    (NgramInject, {"dim": 2560, "streams": 4, "taps": 4, "dilation": 3, "eps": 1e-6}, 64),
    (GatedAdd, {"dim": 2048}, 8448),
    (SampleOp, {"vocab_size": 151936}, 256),
    (SwiGlu, {"dim": 2048, "limit": 10.0}, 8448),
    (Experts, experts(32, 6, 4096, 2048, **V4_EXPERTS), 2048),
    (LatentPrefill, latents(128, 512, 128, 64, 128, BF16, FP8), 1024),
    (LatentPrefill, latents(20, 512, 192, 64, 256, PackedEntryFormat(512, 64), Unquantized()), 1024),
    (MlaOp, MLA | {"heads": 16}, 2048),
    (MlaOp, rows(512, BF16, heads=64, value_dim=512, scale=0.06, top_k=512, group=4), 256),
    (MlaOp, MLA | {"heads": 128}, 2048),
    (MlaOp, MLA | {"heads": 128, "top_k": 2048}, 2048),
    (MlaOp, V4_ATTENTION | {"heads": 64, "has_full_cache": False}, 2048),
    (MlaOp, V4_ATTENTION | {"heads": 64, "compress_ratio": 128}, 2048),
    (MlaOp, V4_ATTENTION | {"heads": 128, "compress_ratio": 4, "top_k": 1024}, 2048),
    (IndexerTopKOp, rows(128, BF16, heads=64, top_k=2048, max_entries=163_840), 2048),
    (IndexerTopKOp, rows(128, BF16, heads=64, compress_ratio=4, top_k=512, max_entries=262_144), 2048),
    (MlaOp, MLA | {"heads": 128, "top_k": 2048, "is_partial": True, "is_buffered": True}, 2048),
    (FetchEntries, rows(576, BF16, top_k=2048), 8),
    (MlaOp, V4_ATTENTION | {"heads": 64, "compress_ratio": 4, "top_k": 1024} | LATER_SHARD, 2048),
    (NormRope, rows(576, BF16, normed=512, has_weight=True, shard=(1, 2), **ROPE), 256),
    (Compress, rows(512, BF16, ratio=4, overlaps=True, **ROPE), 2048),
    (Compress, rows(512, BF16, ratio=128, overlaps=False, **ROPE), 2048),
    (NormRope, {"heads": 64, "dim": 512, "normed": 512, **ROPE}, 8448),
    (NormRope, rows(576, BF16, normed=512, has_weight=True, **ROPE), 8448),
    (IndexRope, rows(128, BF16, heads=64, **ROPE), 8448),
    (MlaOp, MLA | {"heads": 128, "top_k": 2048, "entry_type": PackedEntryFormat(512, 64)}, 2048),
    (MlaOp, V4_ATTENTION | {"heads": 64, "compress_ratio": 128, "entry_type": PackedEntryFormat(448, 64)}, 2048),
    (IndexerTopKOp, rows(128, PackedEntryFormat(128, 0), heads=64, top_k=2048, max_entries=163_840), 2048),
    (Compress, rows(512, PackedEntryFormat(448, 64), ratio=4, overlaps=True, **ROPE), 2048),
    (NormRope, rows(576, PackedEntryFormat(512, 64), normed=512, has_weight=True, **ROPE), 256),
    (IndexRope, rows(128, PackedEntryFormat(128, 0), heads=64, **ROPE), 256),
    (GroupedLinear, grouped(8, 1024, 4096, range(1024)), 2048),
    (GroupedLinear, grouped(128, 256, 512, range(128), transposed=True), 2048),
    (GroupedLinear, grouped(128, 256, 512, range(128, 256)), 2048),
    (HyperConnect, hyper(7168, 20, False), 8448),
    (HyperConnect, hyper(4096, 20, True), 2048),
    (GroupedTopKOp, scored(256, 8, SIGMOID, groups=8, kept_groups=4), 8448),
    (GroupedTopKOp, scored(384, 6, SQRT_SOFTPLUS), 8448),
    (GroupedTopKOp, scored(256, 6, SQRT_SOFTPLUS, hashed=True), 8448),
]


def is_for_gluon(op):
    if torch.cuda.get_device_capability()[0] != 9:
        return False
    if isinstance(op, LatentPrefill):
        return op.nope_dim == 128
    return op.heads % 64 == 0 if isinstance(op, MlaOp) else op.page_tokens % 8 == 0


def name_of(value):
    return getattr(value, "name", "")


@pytest.fixture
def exact_fp8():
    with exact_rounding():
        yield


def test_every_fast_kernel_is_tested():
    assert {kind.name for kind, *_ in SMALL} == {kind.name for kind, *_ in REAL} == set(OPS)


@pytest.mark.skipif(not triton.knobs.runtime.interpret, reason="the interpreter is for machines without a GPU")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy remarks on the infinities in masked lanes.
@pytest.mark.parametrize(("kind", "shapes", "sizes"), SMALL, ids=name_of)
def test_in_the_interpreter(kind, shapes, sizes, exact_fp8):
    reference = kind(dtype=torch.float32, device=torch.device("cpu"), **shapes)
    assert disagreement(fast_kernel(reference, "triton"), reference, sizes) is None


@pytest.mark.parametrize(("kind", "shapes", "sizes"), SMALL, ids=name_of)
def test_the_reference_runs_in_bfloat16(kind, shapes, sizes):
    """As in a GPU's start-up check, where a reference that raises has its kernel turned down."""
    shapes = {key: BF16 if key in ("entry_type", "out_dtype") else value for key, value in shapes.items()}
    reference = kind(dtype=BF16, device=torch.device("cpu"), **shapes)
    assert disagreement(reference, reference, sizes[:1]) is None


def with_duration(case):
    """The attention kernels take longest to compile, so their cases must start first."""
    seconds = {"prefill_attention": 120, "decode_attention": 100}.get(case[0].name, 30)
    return pytest.param(*case, marks=pytest.mark.gpu(gib=5, seconds=seconds))


@pytest.mark.parametrize(("kind", "shapes", "max_tokens"), [*map(with_duration, REAL)], ids=name_of)
def test_on_the_gpu(kind, shapes, max_tokens):
    reference = kind(dtype=torch.bfloat16, device=torch.device("cuda", 0), **shapes)
    for name in kernel_paths(kind.name, GPU):
        kernel = fast_kernel(reference, name)
        if name == "hopper" and (shapes.get("outputs", 0) % 2 or shapes.get("format") == Fp8(64)):
            assert kernel.unsupported_reason()
            continue
        if name == "gluon" and not is_for_gluon(reference):
            assert kernel.unsupported_reason()
            continue
        if name == "flashinfer":
            is_refused = shapes.keys() & (WINDOWED | FP8_CACHE).keys() or shapes["head_dim"] > 256
            assert bool(kernel.unsupported_reason()) == bool(is_refused)
            continue
        assert kernel.unsupported_reason() is None
        assert disagreement(kernel, reference, sizes_to_check(kernel, max_tokens)) is None, name


@pytest.mark.slow  # nvcc takes minutes and many cores for each head size. On Hopper, a default start does not use it.
@pytest.mark.gpu(gib=5, seconds=400)
@pytest.mark.parametrize("shapes", [heads(32, 4, 128), heads(16, 2, 256)], ids=["128", "256"])
def test_flashinfers_prefill_on_the_gpu(shapes):
    reference = PrefillAttention(dtype=BF16, device=torch.device("cuda", 0), scale=shapes["head_dim"] ** -0.5, **shapes)
    assert disagreement(fast_kernel(reference, "flashinfer"), reference, trial_sizes(8448)) is None


@pytest.mark.gpu(gib=3, seconds=35)
@pytest.mark.parametrize(
    ("kind", "shapes"),
    [
        (GemmOp, {"inputs": 2048, "outputs": 5120, "out_dtype": BF16}),
        (GemmOp, {"inputs": 4096, "outputs": 2048, "format": FP8, "out_dtype": BF16}),
        (Experts, experts(16, 4, 512, 256, format=FP8)),
        (PrefillAttention, {**heads(32, 4, 128), "scale": 0.09}),
        (PrefillAttention, {**heads(16, 2, 256), "scale": 1 / 16, **FP8_CACHE}),
        (DecodeAttention, {**heads(32, 4, 128), "scale": 0.09, **FP8_CACHE}),
        (DecodeAttention, {**heads(64, 8, 64), "scale": 0.125, "window": 128, "has_sinks": True}),
        (
            DeltaPrefill,
            {"key_heads": 2, "heads": 4, "key_dim": 128, "value_dim": 128, "taps": 4, "eps": 1e-6}
            | {"ssm_dtype": torch.float32},
        ),
    ],
    ids=name_of,
)
def test_invariant_kernels_pass_the_start_up_check(monkeypatch, tmp_path, kind, shapes):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # Without earlier passes.
    table = InvariantTable(CrashGuard())
    table.choose(kind(dtype=BF16, device=torch.device("cuda", 0), **shapes), 64 if kind is DecodeAttention else 4096)
    table.select()
    has_gluon_tiles = "format" in shapes and torch.cuda.get_device_capability()[0] == 9
    assert table.choices == {kind.name: "invariant_hopper" if has_gluon_tiles else "invariant"}
