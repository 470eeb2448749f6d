"""Dense MLA prefill in Triton: flash attention over latents that are up-projected once for all of a span's queries.

Keys and values are far larger than their latents, so the step's contexts are taken a chunk at a time. A span that goes
on in the next chunk resumes its softmax from its output so far and its log-sum-exp.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from trunkline.worker.kernels.fast.attention.triton import LOG2_E
from trunkline.worker.kernels.fast.gemm.dequant import awaited
from trunkline.worker.kernels.fast.gemm.grouped import TritonGroupedLinear
from trunkline.worker.kernels.fast.mla.paged import (
    cache_arguments,
    entry_ptrs,
    fp8_channels,
    load_nope,
    load_pe,
    paging,
)
from trunkline.worker.kernels.fast.runtime.launch import (
    dividing_block,
    pdl_args,
    pdl_sync,
    sm_major,
    unsupported_by_tensor_cores,
)
from trunkline.worker.kernels.host_copy import upload
from trunkline.worker.kernels.ops.attention import Span
from trunkline.worker.kernels.ops.mla import PagedEntries
from trunkline.worker.kernels.ops.mla_prefill import LatentPrefill
from trunkline.worker.quantization.base import Matrix

_CHUNK_BYTES = 512 << 20  # Of keys and values: 8,192 positions for 128 heads.
_BLOCK, _GATHERED_ROWS = 128, 16  # A span's part of a chunk is padded to whole blocks.


@triton.jit(do_not_specialize=paging("kv_"))
def _gather_latents(
    kv, kv_table, kv_stride, kv_page, KV_ROW: tl.constexpr, blocks, out,
    FP8_DIM: tl.constexpr, RANK: tl.constexpr, ROPE: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Copies entries to consecutive rows, with zeros past a span's end."""
    block, offsets = blocks + tl.program_id(0) * 3, tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    pdl_sync(PDL)
    positions, end = tl.load(block + 1) + offsets, tl.load(block + 2)
    table, inside = kv_table + tl.load(block) * kv_stride, positions[:, None] < end
    starts = tl.multiple_of(entry_ptrs(kv, table, positions, positions < end, kv_page, KV_ROW), 16)
    targets = out + (tl.program_id(0) * tl.num_programs(1) * ROWS + offsets[:, None]) * (RANK + ROPE)
    channels = tl.arange(0, triton.next_power_of_2(RANK))[None, :]
    latents = load_nope(starts, RANK, channels.shape[1], RANK + ROPE, FP8_DIM)
    tl.store(targets + channels, tl.where(inside, latents, 0.0), channels < RANK)
    k_pe = load_pe(starts, ROPE, ROPE, RANK + ROPE, FP8_DIM)
    tl.store(targets + RANK + tl.arange(0, ROPE), tl.where(inside, k_pe, 0.0))


@triton.jit
def _attend_chunk(
    query, keys, pe_keys, values, jobs, out, lses, scale,
    HEADS: tl.constexpr, RANK: tl.constexpr, NOPE: tl.constexpr, ROPE: tl.constexpr, VALUES: tl.constexpr,
    ROWS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program takes one head of a tile of queries. Neighbouring programs read the same keys, from the L2 cache."""
    BLOCK: tl.constexpr = keys.block_shape[0]
    PART: tl.constexpr = keys.block_shape[1]  # A dot needs a power of two, so 192 channels are three parts.
    job, head, offsets = jobs + tl.program_id(0) * 6, tl.program_id(1), tl.arange(0, ROWS)
    pdl_sync(PDL)
    row, count, first_key = tl.load(job), tl.load(job + 1), tl.load(job + 2)
    own, key_count, resumes = tl.load(job + 3), tl.load(job + 4), offsets < tl.load(job + 5) * count
    places, present = (row + offsets).to(tl.int64) * HEADS + head, offsets < count
    starts, q_nope = query + places[:, None] * (NOPE + ROPE), ()
    for part in tl.static_range(NOPE // PART):
        q_nope = q_nope + (tl.load(starts + part * PART + tl.arange(0, PART), present[:, None], 0.0),)  # noqa: RUF005
    q_pe = tl.load(starts + NOPE + tl.arange(0, ROPE), present[:, None], 0.0)
    channels = tl.arange(0, values.block_shape[1])[None, :]
    targets, inside = out + places[:, None] * VALUES + channels, present[:, None] & (channels < VALUES)
    acc = tl.load(targets, inside & resumes[:, None], 0.0).to(tl.float32)
    row_max = tl.load(lses + places, resumes, -1e30)
    row_sum = tl.full([ROWS], 1.0, tl.float32)  # Without earlier scores, the first rescaling makes it 0.
    column, whole = head * (NOPE + VALUES), tl.minimum(own + 1, key_count) // BLOCK * BLOCK
    for masked in tl.static_range(2):
        for first in range(whole if masked else 0, tl.minimum(own + count, key_count) if masked else whole, BLOCK):
            scores = tl.dot(q_pe, pe_keys.load([first_key + first, RANK]).T)
            for part in tl.static_range(NOPE // PART):
                scores = tl.dot(q_nope[part], keys.load([first_key + first, column + part * PART]).T, scores)
            if masked:
                last = tl.minimum(own + offsets, key_count - 1) - first
                scores = tl.where(tl.arange(0, BLOCK)[None, :] <= last[:, None], scores, float("-inf"))
            new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
            rescale, probs = tl.exp2(row_max - new_max), tl.exp2(scores * scale - new_max[:, None])
            row_max, row_sum = new_max, row_sum * rescale + tl.sum(probs, 1)
            block = values.load([first_key + first, column + NOPE])
            acc = awaited(tl.dot(probs.to(block.dtype), block, acc * rescale[:, None]), block.dtype)
    tl.store(targets, acc * (1 / row_sum)[:, None], inside)
    tl.store(lses + places, row_max + tl.log2(row_sum), present)


class _Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


class _Job(NamedTuple):
    """A tile of queries, and its span's keys in a chunk."""

    row: int
    queries: int
    first_key: int  # A row of the chunk.
    own_key: int  # Of the first query, counted from `first_key`. It may lie in a later chunk.
    keys: int
    resumes: bool


class TritonLatentPrefill(LatentPrefill):
    def unsupported_reason(self) -> str | None:
        if self.rope_dim.bit_count() != 1 or max(self.nope_dim, self.value_dim) > 256:
            return "it needs RoPE on a power of two of channels, and heads of at most 256 more"
        dims = self.rank, self.nope_dim, self.rope_dim, self.value_dim
        return unsupported_by_tensor_cores(self, *dims) or self._up_project.unsupported_reason()

    @property
    def min_span(self) -> int:
        """From here on, the smaller heads save more FLOPs for each cached position than its up-projection takes."""
        width = self.nope_dim + self.value_dim
        return triton.cdiv(self.rank * width, max(2 * self.rank - width, 1))

    @functools.cached_property
    def _up_project(self) -> TritonGroupedLinear:
        rows = self.nope_dim + self.value_dim
        shapes: dict[str, Any] = {"groups": self.heads, "rows": rows, "columns": self.rank, "used": range(rows)}
        return TritonGroupedLinear(dtype=self.dtype, device=self.device, format=self.format, **shapes)

    def tile(self) -> _Tile:
        """With two stages, Triton would start a block's loads only just before it needs them."""
        is_wide = max(self.nope_dim, self.value_dim) > 128
        if sm_major(self.device) == 9:
            return _Tile(128, 32 if is_wide else 64, 8, 4)
        return _Tile(64, 16 if is_wide else 32, 4, 2)

    @property
    def job_queries(self) -> int:
        return self.tile().queries

    def plan(self, spans: dict[int, Span], chunk: int | None = None) -> list[tuple[Tensor, Tensor]]:
        """For each chunk: its blocks, each as a slot, a first position and an end, and its jobs, longest first."""
        position_bytes = (self.heads * (self.nope_dim + self.value_dim) + self.rank) * self.dtype.itemsize
        room, size = (chunk or _CHUNK_BYTES // position_bytes) // _BLOCK, self.job_queries
        chunks: list[tuple[list[tuple[int, int, int]], list[_Job]]] = []
        for row, (slot, start, count) in spans.items():
            first, end = 0, start + count
            while first < end:
                if not chunks or len(chunks[-1][0]) == room:
                    chunks.append(([], []))
                blocks, jobs = chunks[-1]
                stop = min(end, first + (room - len(blocks)) * _BLOCK)
                jobs += [
                    _Job(
                        row + at - start, min(size, end - at), len(blocks) * _BLOCK, at - first, stop - first, first > 0
                    )
                    for at in range(max(start, first), end, size)
                ]
                blocks += [(slot, at, stop) for at in range(first, stop, _BLOCK)]
                first = stop
        for _, jobs in chunks:
            jobs.sort(key=lambda job: -min(job.own_key + job.queries, job.keys))
        table = functools.partial(upload, dtype=torch.int32, device=self.device)
        return [(table(blocks), table(jobs)) for blocks, jobs in chunks]

    def __call__(self, query: Tensor, kv: PagedEntries, kv_up: Matrix, plan: Any, out: Tensor) -> None:
        lses = out.new_empty(out.shape[:2], dtype=torch.float32)
        for blocks, jobs in plan:
            entries = self._gather(kv, blocks)
            both = self._up_project(entries[:, None, : self.rank].expand(-1, self.heads, -1), kv_up).flatten(1)
            self.attend(query, entries, both, jobs, out, lses)

    def _gather(self, kv: PagedEntries, blocks: Tensor) -> Tensor:
        entries = blocks.new_empty(len(blocks) * _BLOCK, self.rank + self.rope_dim, dtype=self.dtype)
        _gather_latents[(len(blocks), _BLOCK // _GATHERED_ROWS)](
            *cache_arguments(kv), blocks, entries, fp8_channels(self.entry_type), self.rank, self.rope_dim,
            _GATHERED_ROWS, **pdl_args(self.device),
        )  # fmt: skip
        return entries

    def attend(self, query: Tensor, entries: Tensor, both: Tensor, jobs: Tensor, out: Tensor, lses: Tensor) -> None:
        """A row of `both` has each head's key and value. The keys' RoPE channels are in `entries`."""
        tile = self.tile()
        widths = dividing_block(self.nope_dim, 128), self.rope_dim, triton.next_power_of_2(self.value_dim)
        keys, pe_keys, values = (
            TensorDescriptor.from_tensor(source, [tile.keys, width])
            for source, width in zip((both, entries, both), widths, strict=True)
        )
        _attend_chunk[(len(jobs), self.heads)](
            query, keys, pe_keys, values, jobs, out, lses, self.scale * LOG2_E, self.heads, self.rank, self.nope_dim,
            self.rope_dim, self.value_dim, tile.queries, num_warps=tile.warps, num_stages=tile.stages,
            **pdl_args(self.device),
        )  # fmt: skip
