"""Split-KV decode attention for Hopper."""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from trunkline.worker.kernels.fast.attention.gluon_common import (
    RUNS,
    barrier,
    block_addresses,
    page_ids,
    softmax_step,
    swizzled,
    unsupported_on_hopper,
)
from trunkline.worker.kernels.fast.attention.gluon_pipeline import TILE_ROWS, block_size
from trunkline.worker.kernels.fast.attention.gluon_prefixes import attend_prefixes
from trunkline.worker.kernels.fast.attention.triton import _LOG2_E, LOG2_E, DecodePlan, TritonDecodeAttention
from trunkline.worker.kernels.fast.runtime.gluon_rings import copy
from trunkline.worker.kernels.fast.runtime.launch import pdl_args, pdl_trigger, pdl_wait
from trunkline.worker.kernels.ops.attention import CacheScales
from trunkline.worker.kernels.ops.shared_prefixes import PrefixTiling

# Triton has renamed this since 3.6.
_reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret

_FP8_PAIRS_TO_FP16 = gl.constexpr("""{
.reg .b32 sorted;
.reg .b16 even, odd;
prmt.b32 sorted, $2, 0, 0x3120;
mov.b32 {even, odd}, sorted;
cvt.rn.f16x2.e4m3x2 $0, even;
cvt.rn.f16x2.e4m3x2 $1, odd;
}""")


@gluon.jit
def _fetch_block(ring, head_cache, ids, start, oldest, end, block, ROW: gl.constexpr, PAGE: gl.constexpr):
    BLOCK: gl.constexpr = ring.shape[1]
    DIM: gl.constexpr = ring.shape[2]
    if start + block * BLOCK < end:
        keys, mask = block_addresses(head_cache, ids, start + block * BLOCK, oldest, end, ring, ROW, PAGE)
        copy(ring.index(2 * block % ring.shape[0]), keys, mask)
        copy(ring.index(2 * block % ring.shape[0] + 1), keys + DIM, mask)
    async_copy.commit_group()


@gluon.jit
def _load_fp8_values(block, layout: gl.constexpr):
    """Returns the values in float16, with the even channels before the odd ones.

    Hopper transposes only 16-bit elements as it loads from shared memory, so channels are loaded in pairs.
    """
    BLOCK: gl.constexpr = block.shape[0]
    DIM: gl.constexpr = block.shape[1]
    pairs = _reinterpret(block, gl.int16, [BLOCK, DIM // 2], swizzled(gl.int16, DIM // 2)).load(layout)
    even, odd = gl.inline_asm_elementwise(
        _FP8_PAIRS_TO_FP16, "=r,=r,r", [pairs], (gl.float16, gl.float16), is_pure=True, pack=2
    )
    return gl.convert_layout(gl.join(even, odd).permute(0, 2, 1).reshape(BLOCK, DIM), layout, assert_trivial=True)


@gluon.jit
def _merge(outputs, lses, first, count, kv_head, out, HEADS: gl.constexpr, GROUP: gl.constexpr, DIM: gl.constexpr):
    """Combines a sequence's splits into `out`, which points at its row."""
    SPLITS: gl.constexpr = 1024 // DIM
    layout: gl.constexpr = gl.BlockedLayout([1, 1, 4], [1, 2, 16], [1, 4, 1], [2, 1, 0])
    rows: gl.constexpr = gl.SliceLayout(2, layout)
    members = gl.arange(0, 8 if GROUP <= 8 else 16, gl.SliceLayout(0, rows))[None, :, None]
    heads = kv_head * GROUP + gl.minimum(members, GROUP - 1)
    channels = gl.arange(0, DIM, gl.SliceLayout(0, gl.SliceLayout(1, layout)))[None, :][:, None, :]
    row_max = gl.full(members.shape, -1e30, gl.float32, layout)
    row_sum, acc = gl.zeros_like(row_max), gl.zeros([1, members.shape[1], DIM], gl.float32, layout)
    for base in range(0, count, SPLITS):
        splits = base + gl.arange(0, SPLITS, gl.SliceLayout(1, rows))[:, None, None]
        at = (first + splits) * HEADS + heads
        lse = gl.load(lses + at, splits < count, float("-inf"), cache_modifier=".cg")
        output = gl.load(outputs + at * DIM + channels, splits < count, 0.0, cache_modifier=".cg")
        new_max = gl.maximum(row_max, gl.max(lse, 0)[None, :, :])
        rescale, weights = gl.exp2(row_max - new_max), gl.exp2(lse - new_max)
        acc = acc * rescale + gl.sum(output * weights, 0)[None, :, :]
        row_sum, row_max = row_sum * rescale + gl.sum(weights, 0)[None, :, :], new_max
    gl.store(out + heads * DIM + channels, acc * (1 / row_sum), members < GROUP)


@gluon.jit(do_not_specialize=["table_stride"])
def _decode_split(
    query, cache, page_table, table_stride, splits, ranges, outputs, lses, arrivals, sinks, out, scale, value_scale,
    WINDOW: gl.constexpr, DRAFTS: gl.constexpr, HEADS: gl.constexpr, KV_HEADS: gl.constexpr, DIM: gl.constexpr,
    PAGE: gl.constexpr, BLOCK: gl.constexpr, STAGES: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    """Attends to one split for one KV head. With `arrivals`, a sequence's last split to finish also merges them all."""
    GROUP: gl.constexpr = HEADS // KV_HEADS
    ROW: gl.constexpr = KV_HEADS * 2 * DIM
    STORED: gl.constexpr = cache.dtype.element_ty
    FP8: gl.constexpr = STORED.is_fp8e4nv()
    mma: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [1, 4], [16, 8])
    query_layout: gl.constexpr = gl.DotOperandLayout(0, mma, 4 if FP8 else 2)
    key_layout: gl.constexpr = gl.DotOperandLayout(1, mma, 4 if FP8 else 2)
    prob_layout: gl.constexpr = gl.DotOperandLayout(0, mma, 2)
    value_layout: gl.constexpr = gl.DotOperandLayout(1, mma, 2)
    kv_head, split = gl.program_id(0), gl.program_id(1)
    pdl_trigger(PDL)
    row, slot = gl.load(splits + split * 4), gl.load(splits + split * 4 + 1)
    start, end = gl.load(splits + split * 4 + 2), gl.load(splits + split * 4 + 3)
    oldest = start if WINDOW else None
    if WINDOW:
        start -= start % (BLOCK // RUNS)
    if end > 0:
        first_split, count = gl.load(ranges + row * 2), gl.load(ranges + row * 2 + 1)
        head_cache, pages = cache + kv_head * 2 * DIM, page_table + slot * table_stride
        ring = gl.allocate_shared_memory(STORED, [2 * STAGES, BLOCK, DIM], swizzled(STORED, DIM))
        # Blocks that earlier steps wrote are fetched while the kernels before this one still run.
        written = gl.load(splits + (first_split + count - 1) * 4 + 3) - 1 - DRAFTS
        early = gl.minimum(STAGES, gl.maximum(written - start, 0) // BLOCK)
        ids = page_ids(pages, start, end, PAGE, BLOCK)
        for block in range(early):
            next_ids = page_ids(pages, start + (block + 1) * BLOCK, end, PAGE, BLOCK)
            _fetch_block(ring, head_cache, ids, start, oldest, end, block, ROW, PAGE)
            ids = next_ids
        pdl_wait(PDL)
        members = gl.arange(0, 16, gl.SliceLayout(1, query_layout))[:, None]
        channels = gl.arange(0, DIM, gl.SliceLayout(0, query_layout))[None, :]
        queries = gl.load(query + (row * HEADS + kv_head * GROUP + members) * DIM + channels, members < GROUP, 0.0)
        for block in range(early, STAGES):
            next_ids = page_ids(pages, start + (block + 1) * BLOCK, end, PAGE, BLOCK)
            _fetch_block(ring, head_cache, ids, start, oldest, end, block, ROW, PAGE)
            ids = next_ids

        row_max = gl.full([16], -1e30, gl.float32, gl.SliceLayout(1, mma))
        prob_sums, acc = gl.zeros([16, BLOCK], gl.float32, mma), gl.zeros([16, DIM], gl.float32, mma)
        offsets = gl.arange(0, BLOCK, gl.SliceLayout(0, mma))[None, :]
        heads = kv_head * GROUP + gl.arange(0, 16, gl.SliceLayout(1, mma))
        present = heads < (kv_head + 1) * GROUP
        if sinks is not None:  # They join the softmax of a sequence's first split, with a weight of 1 in column 0.
            row_max = gl.where(split == first_split, gl.load(sinks + heads, present, 0.0) * _LOG2_E, row_max)
            prob_sums += (offsets + split == first_split).to(gl.float32)
        if FP8:
            queries = queries.to(gl.float16)  # FP8 converts to float16 in one instruction.
        for block in range(gl.cdiv(end - start, BLOCK)):
            next_ids = page_ids(pages, start + (block + STAGES + 1) * BLOCK, end, PAGE, BLOCK)
            async_copy.wait_group(STAGES - 1)
            barrier()
            keys = ring.index(2 * block % (2 * STAGES)).permute((1, 0)).load(key_layout)
            scores = hopper.mma_v2(queries, keys.to(queries.dtype), gl.zeros_like(prob_sums))
            stored = ring.index(2 * block % (2 * STAGES) + 1)
            values = _load_fp8_values(stored, value_layout) if FP8 else stored.load(value_layout)
            barrier()
            _fetch_block(ring, head_cache, ids, start, oldest, end, block + STAGES, ROW, PAGE)
            scores = gl.where(offsets < end - start - block * BLOCK, scores, float("-inf"))
            if WINDOW:
                scores = gl.where(offsets >= oldest - start - block * BLOCK, scores, float("-inf"))
            probs, rescale, row_max = softmax_step(scores, row_max, scale)
            prob_sums = prob_sums * rescale[:, None] + probs
            acc = hopper.mma_v2(gl.convert_layout(probs.to(values.dtype), prob_layout), values, acc * rescale[:, None])
            ids = next_ids

        row_sum = gl.sum(prob_sums, 1)
        acc *= (value_scale / row_sum)[:, None]
        columns = gl.arange(0, DIM, gl.SliceLayout(0, mma))[None, :]
        places = heads[:, None] * DIM + (columns % (DIM // 2) * 2 + columns // (DIM // 2) if FP8 else columns)
        if arrivals is not None and count == 1:
            gl.store(out + row * HEADS * DIM + places, acc, present[:, None])
        else:
            gl.store(outputs + split * HEADS * DIM + places, acc, present[:, None])
            gl.store(lses + split * HEADS + heads, row_max + gl.log2(row_sum), present)
            if arrivals is not None:
                barrier()
                if gl.atomic_add(arrivals + row * KV_HEADS + kv_head, 1) % count == count - 1:
                    _merge(outputs, lses, first_split, count, kv_head, out + row * HEADS * DIM, HEADS, GROUP, DIM)


class GluonDecodeAttention(TritonDecodeAttention):
    def unsupported_reason(self) -> str | None:
        return unsupported_on_hopper(self)

    def tile(self, sequences: int) -> tuple[int, int, int, int]:
        block = 64 if self.head_dim <= 128 else 32
        if not self.cache_dtype:
            return block, 4, 3, 2
        # FP8 blocks have half the bytes, so it takes longer blocks or more programs to keep as many in flight.
        return (2 * block, 4, 2, 2) if self.merges_itself(sequences) else (block, 4, 3, 3)

    def merges_itself(self, sequences: int) -> bool:
        """A small batch has so many splits for each sequence that a separate kernel merges them faster."""
        return sequences * self.kv_heads >= (64 if self.cache_dtype else 32)

    def prefix_tiling(self) -> PrefixTiling | None:
        return self._prefix_tiling(TILE_ROWS.value, block_size(self.head_dim), programs_per_sm=1)

    def __call__(
        self, query: Tensor, cache: Tensor, scales: CacheScales, sinks: Tensor | None, plan: DecodePlan, out: Tensor
    ) -> None:
        (block, _, stages, _), scale = self.tile(len(query)), self.scale * scales.key * LOG2_E
        if prefixes := plan.prefixes:
            attend_prefixes[(self.kv_heads, prefixes.tiling.programs)](
                *self._prefix_arguments(query, cache, plan, prefixes), scale, scales.value, self.heads, self.kv_heads,
                self.head_dim, self.page_tokens, prefixes.tiling.block, **pdl_args(self.device),
            )  # fmt: skip
        merges = not prefixes and self.merges_itself(len(query))
        _decode_split[(self.kv_heads, len(plan.splits))](
            query, cache, plan.page_table, plan.page_table.stride(0), plan.splits, plan.ranges, plan.outputs,
            plan.lses, plan.arrivals if merges else None, sinks, out, scale, scales.value, self.window, self.drafts,
            self.heads, self.kv_heads, self.head_dim, self.page_tokens, block, stages, **pdl_args(self.device),
        )  # fmt: skip
        if not merges:
            self._merge(plan, CacheScales(), None, out)  # The splits already include the scales and the sinks.
