"""Fused MoE in Triton: GEMVs for one token, and grouped GEMMs for more."""

import math
from typing import cast

import torch
import triton
import triton.language as tl
from torch import Tensor

from trunkline.worker.kernels.fast.gemm.dequant import ALL_KINDS, gemm_inputs, regroup_codes, unsupported_weights
from trunkline.worker.kernels.fast.gemm.gemv import epilogue, load_rows, row_terms
from trunkline.worker.kernels.fast.gemm.tiles import Tile, tile_gemm
from trunkline.worker.kernels.fast.moe.activation import GELU, RELU2, activate, gated_gelu, squared_relu
from trunkline.worker.kernels.fast.moe.sort import groups_and_inputs, local_expert
from trunkline.worker.kernels.fast.runtime.launch import (
    dividing_block,
    pdl_args,
    pdl_trigger,
    pdl_wait,
    prefetch,
)
from trunkline.worker.kernels.ops.moe import Experts, ExpertUpdates
from trunkline.worker.quantization.base import Matrix
from trunkline.worker.quantization.fp8 import FP8
from trunkline.worker.quantization.unquantized import PLAIN


@triton.jit
def _gated(gate, up, LIMIT: tl.constexpr, ALPHA: tl.constexpr, UP_OFFSET: tl.constexpr, FUNCTION: tl.constexpr):
    return gated_gelu(gate, up) if FUNCTION == GELU else activate(gate, up, LIMIT, ALPHA, UP_OFFSET)


@triton.jit(do_not_specialize=["first"])
def _gate_up_gemv(
    x, ids, first, values, scales, row_scales, bias, inner,
    LOCAL: tl.constexpr, HIDDEN: tl.constexpr, INTERMEDIATE: tl.constexpr, TOP_K: tl.constexpr, KIND: tl.constexpr,
    BLOCK: tl.constexpr, LIMIT: tl.constexpr, ALPHA: tl.constexpr, UP_OFFSET: tl.constexpr, FUNCTION: tl.constexpr,
    ROWS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pair = tl.program_id(1)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    x += pair // TOP_K * HIDDEN
    # In this order, so that the next kernel may read `ids` before it waits.
    pdl_wait(PDL)
    pdl_trigger(PDL)
    expert = local_expert(tl.load(ids + pair), first, LOCAL)
    if expert >= 0:
        if FUNCTION == RELU2:
            up_rows = load_rows(values, scales, expert, rows, INTERMEDIATE, HIDDEN, KIND, BLOCK, False)
            up = epilogue(
                tl.sum(row_terms(up_rows, x, HIDDEN, KIND), 1), row_scales, bias, expert * INTERMEDIATE + rows
            )
            tl.store(inner + pair * INTERMEDIATE + rows, squared_relu(up))
        else:
            gate_rows = load_rows(values, scales, expert, 2 * rows, 2 * INTERMEDIATE, HIDDEN, KIND, BLOCK, True)
            up_rows = load_rows(values, scales, expert, 2 * rows + 1, 2 * INTERMEDIATE, HIDDEN, KIND, BLOCK, True)
            places = (expert * INTERMEDIATE + rows) * 2
            gate = epilogue(tl.sum(row_terms(gate_rows, x, HIDDEN, KIND), 1), row_scales, bias, places)
            up = epilogue(tl.sum(row_terms(up_rows, x, HIDDEN, KIND), 1), row_scales, bias, places + 1)
            tl.store(inner + pair * INTERMEDIATE + rows, _gated(gate, up, LIMIT, ALPHA, UP_OFFSET, FUNCTION))
    else:
        tl.store(inner + pair * INTERMEDIATE + rows, 0.0)


@triton.jit(do_not_specialize=["first"])
def _down_gemv(
    inner, ids, first, weights, values, scales, row_scales, bias, out,
    LOCAL: tl.constexpr, HIDDEN: tl.constexpr, INTERMEDIATE: tl.constexpr, TOP_K: tl.constexpr, KIND: tl.constexpr,
    BLOCK: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(1)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    pdl_trigger(PDL)
    experts, loaded = (), ()
    for rank in tl.static_range(TOP_K):
        experts = experts + (local_expert(tl.load(ids + token * TOP_K + rank), first, LOCAL),)  # noqa: RUF005
    for rank in tl.static_range(TOP_K):
        tile = load_rows(values, scales, tl.maximum(experts[rank], 0), rows, HIDDEN, INTERMEDIATE, KIND, BLOCK, False)
        loaded = loaded + (tile,)  # noqa: RUF005
    pdl_wait(PDL)
    acc, biases = 0.0, 0.0
    for rank in tl.static_range(TOP_K):
        pair, places = token * TOP_K + rank, tl.maximum(experts[rank], 0) * HIDDEN + rows
        weight = tl.where(experts[rank] >= 0, tl.load(weights + pair), 0.0)
        terms = row_terms(loaded[rank], inner + pair * INTERMEDIATE, INTERMEDIATE, KIND)
        acc += epilogue(terms, row_scales, None, places[:, None]) * weight
        if bias is not None:
            biases += tl.load(bias + places) * weight
    tl.store(out + token * HIDDEN + rows, tl.sum(acc, 1) + biases)


@triton.jit(do_not_specialize=["early"])
def _grouped_gemm(
    x, x_scales, values, scales, row_scales, bias, out, members, tiles, tile_count, fetched, early,
    update_keys, updates, pair_rows,
    N: tl.constexpr, K: tl.constexpr, TOP_K: tl.constexpr, KIND: tl.constexpr, BLOCK: tl.constexpr, GATED: tl.constexpr,
    LIMIT: tl.constexpr, ALPHA: tl.constexpr, UP_OFFSET: tl.constexpr, FUNCTION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, TMA: tl.constexpr, SWAP: tl.constexpr,
    ROW_BYTES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """GATED runs gate, up and the activation, to rows sorted by expert. Otherwise it runs down, to rows in pair order.

    The first `early` programs prefetch weights while the previous kernels finish. With LoRA, GATED adds `updates`,
    and writes each pair's row to `pair_rows`.
    """
    ACROSS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    PAIRED: tl.constexpr = GATED and FUNCTION != RELU2  # The rows of gate and up alternate.
    tile, column = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS * BLOCK_N
    if not GATED:
        pdl_trigger(PDL)
    if fetched is not None:  # noqa: SIM102  (the outer test is decided at compile time)
        if tl.program_id(0) < early and (GATED or tile < tl.load(tile_count)):
            likely = tile if GATED else tl.load(tiles + tile * 4)  # Prefetch as if tile i were expert i's.
            weight_rows = likely * N + tl.minimum(column + tl.arange(0, BLOCK_N), N - 1)
            prefetch(fetched + weight_rows.to(tl.int64) * ROW_BYTES, ROW_BYTES)
    pdl_wait(PDL)
    if GATED:
        pdl_trigger(PDL)  # Only now, so that later kernels may read the routes before they wait.
    expert, start, end = tl.load(tiles + tile * 4), tl.load(tiles + tile * 4 + 1), tl.load(tiles + tile * 4 + 2)
    if tile < tl.load(tile_count):
        rows = start + tl.arange(0, BLOCK_M)
        pairs = tl.load(members + rows, rows < end, 0)
        acc = tile_gemm(
            x, x_scales, None if GATED else start, pairs // TOP_K if GATED else rows, rows < end,
            values, scales, expert, column, 0, N, K, K, KIND, BLOCK, PAIRED, BLOCK_N, BLOCK_K, TMA, SWAP,
        )  # fmt: skip
        columns = column + tl.arange(0, BLOCK_N)[None, :]
        acc = epilogue(acc, row_scales, bias, expert * N + tl.minimum(columns, N - 1))
        if updates is not None:
            is_updated = (tl.load(update_keys + pairs, rows < end, -1) >= 0)[:, None] & (columns < N)
            acc += tl.load(updates + pairs[:, None].to(tl.int64) * N + columns, is_updated, 0.0)
            tl.store(pair_rows + pairs, rows, rows < tl.where(column == 0, end, 0))
        if PAIRED:
            gate, up = acc.reshape(BLOCK_M, BLOCK_N // 2, 2).split()
            channels = column // 2 + tl.arange(0, BLOCK_N // 2)
            inside = (rows[:, None] < end) & ((channels < N // 2) | (N % BLOCK_N == 0))
            targets = out + rows[:, None] * (N // 2) + channels
            tl.store(targets, _gated(gate, up, LIMIT, ALPHA, UP_OFFSET, FUNCTION), inside)
        elif GATED:
            inside = (rows[:, None] < end) & ((columns < N) | (N % BLOCK_N == 0))
            tl.store(out + rows[:, None].to(tl.int64) * N + columns, squared_relu(acc), inside)
        else:
            inside = (rows[:, None] < end) & ((columns < N) | (N % BLOCK_N == 0))
            tl.store(out + pairs[:, None].to(tl.int64) * N + columns, acc, inside)


@triton.jit(do_not_specialize=["first"])
def _weighted_sum(
    partials, ids, first, weights, out,
    LOCAL: tl.constexpr, HIDDEN: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pdl_trigger(PDL)
    factors = ()
    for rank in tl.static_range(TOP_K):
        is_held = local_expert(tl.load(ids + token * TOP_K + rank), first, LOCAL) >= 0
        factors = factors + (tl.where(is_held, tl.load(weights + token * TOP_K + rank), 0.0),)  # noqa: RUF005
    pdl_wait(PDL)
    acc = tl.zeros([BLOCK], tl.float32)
    for rank in tl.static_range(TOP_K):
        written = columns < tl.where(factors[rank] != 0, HIDDEN, 0)  # A pair with no expert has an unwritten row.
        acc += tl.load(partials + (token * TOP_K + rank) * HIDDEN + columns, written, 0.0) * factors[rank]
    tl.store(out + token * HIDDEN + columns, acc, columns < HIDDEN)


# By format: the most rows that an expert gets on average, then the tiles for gate-up and for down.
_TILES = {
    PLAIN: [
        (1.0, Tile(16, 64, 128, 4, 5, True, True), Tile(16, 64, 128, 4, 3)),
        (10.0, Tile(16, 64, 128, 4, 5, True, True), Tile(16, 128, 128, 4, 3, True, True)),
        (20.0, Tile(32, 128, 128, 4, 3, True), Tile(32, 128, 128, 4, 3, True)),
        (56.0, Tile(64, 128, 64, 4, 4, True), Tile(64, 128, 64, 4, 4, True)),
        (math.inf, Tile(128, 256, 64, 8, 3, True), Tile(128, 128, 64, 4, 3, True)),
    ],
    FP8: [
        (10.0, Tile(16, 64, 128, 4, 5, True, True), Tile(16, 64, 128, 4, 3, True, True)),
        (20.0, Tile(32, 128, 128, 4, 3, True, True), Tile(32, 128, 128, 4, 3, True, True)),
        (math.inf, Tile(64, 128, 128, 4, 3, True), Tile(64, 128, 128, 4, 3, True)),
    ],
}
_WEIGHT_ONLY_TILES = [
    (10.0, Tile(16, 64, 256, 4, 3, swap=True), Tile(16, 64, 128, 4, 3, swap=True)),
    (56.0, Tile(64, 128, 128, 4, 3, swap=True), Tile(64, 128, 128, 4, 3, swap=True)),
    (math.inf, Tile(128, 256, 64, 8, 3, swap=True), Tile(128, 256, 64, 8, 3, swap=True)),
]


class TritonExperts(Experts):
    formats = ALL_KINDS
    graph_safe = True

    def unsupported_reason(self) -> str | None:
        return unsupported_weights(self, self.hidden, self.intermediate)

    def repack(self, gate_up: Matrix, down: Matrix) -> tuple[Matrix, Matrix]:
        return regroup_codes(self.format, gate_up), regroup_codes(self.format, down)

    def gemv_tiles(self, tokens: int) -> tuple[int, int, int, int] | None:
        """Rows and warps for gate-up, then for down."""
        if tokens > 1 or self.top_k > 16:  # Down's GEMV holds rows of all of a token's experts in registers.
            return None
        return (2, 8, 2, 4) if self.format.kind == PLAIN else (1 if self.format.kind == FP8 else 2, 4, 2, 4)

    def tiles(self, tokens: int) -> tuple[Tile, Tile]:
        table, rows = _TILES.get(self.format.kind, _WEIGHT_ONLY_TILES), tokens * self.top_k / self.experts
        return next((up, down) for limit, up, down in table if rows <= limit)

    def tile_columns(self, tile: Tile, outputs: int) -> int:
        """In four bits, narrow tiles cost more than a last one that is partly empty."""
        return tile.columns if self.format.is_four_bit else dividing_block(outputs, tile.columns)

    @property
    def activation_constants(self) -> tuple[float | None, float, float]:
        limit, alpha, up_offset, _ = self.activation
        return None if limit == math.inf else limit, alpha, up_offset

    def __call__(
        self, x: Tensor, ids: Tensor, weights: Tensor, first: int, gate_up: Matrix, down: Matrix, out: Tensor
    ) -> None:
        if not (gemv := self.gemv_tiles(len(x))):
            self.grouped_gemms(x, ids, weights, first, gate_up, down, out)
            return
        up_rows, up_warps, down_rows, down_warps = gemv
        inner, launch = x.new_empty(ids.numel(), self.intermediate), pdl_args(self.device)
        shape = (self.local_experts, self.hidden, self.intermediate, self.top_k, *self.format.layout)
        _gate_up_gemv[(self.intermediate // up_rows, len(inner))](
            x, ids, first, *gate_up[:3], gate_up.bias, inner, *shape, *self.activation_constants,
            self.activation.function, up_rows, num_warps=up_warps, **launch,
        )  # fmt: skip
        _down_gemv[(self.hidden // down_rows, len(x))](
            inner, ids, first, weights, *down[:3], down.bias, out, *shape, down_rows, num_warps=down_warps, **launch
        )

    def grouped_gemms(
        self, x: Tensor, ids: Tensor, weights: Tensor, first: int, gate_up: Matrix, down: Matrix, out: Tensor,
        updates: ExpertUpdates | None = None,
    ) -> None:  # fmt: skip
        pairs, launch, format = ids.numel(), pdl_args(self.device), self.format
        inner, activation = (
            x.new_empty(pairs, self.intermediate),
            (*self.activation_constants, self.activation.function),
        )
        pair_rows = torch.empty_like(updates.keys) if updates else None
        up_tile, down_tile = self.tiles(len(x))
        groups, token_rows = groups_and_inputs(ids, first, self.local_experts, up_tile.rows, format, x)
        partials = x.new_empty(pairs, self.hidden)
        early_bytes = 8 << 20 if format.kind == FP8 else 16 << 20
        for source, matrix, target, tile in ((x, gate_up, inner, up_tile), (inner, down, partials, down_tile)):
            outputs, inputs, gated = matrix.values.shape[1], source.shape[1], target is inner
            tile = tile._replace(columns=self.tile_columns(tile, outputs))
            tile = tile.fitted(format, inputs, self.device, alternating=gated and self.activation.parts == 2)
            source, source_scales = token_rows if gated else gemm_inputs(format, source)
            fetches = launch["PDL"] and tile.rows <= 32 and (format.kind == FP8 or not gated)
            fetched = matrix.values.view(torch.uint8) if fetches else None
            across, row_bytes = triton.cdiv(outputs, tile.columns), matrix.values.stride(1) * matrix.values.itemsize
            is_sparse = gated and pairs < 2 * self.experts  # Many experts get no token.
            early = 0 if is_sparse else min(early_bytes // (tile.columns * row_bytes), self.local_experts * across)
            lora = (updates.keys, updates.gate_up, pair_rows) if updates and gated else (None, None, None)
            _grouped_gemm[(len(groups.tiles) * across,)](
                source if gated else tile.operand(source, tile.rows), source_scales,
                tile.operand(matrix.values, tile.columns), matrix.scales, matrix.row_scales, matrix.bias, target,
                *groups, fetched, early, *lora, outputs, inputs, self.top_k, *format.layout, gated, *activation,
                *tile[:3], tile.tma, tile.swap, row_bytes, num_warps=tile.warps, num_stages=tile.stages, **launch,
            )  # fmt: skip
        if updates:
            updates.add_down(inner, cast(Tensor, pair_rows), partials)
        self.combine(partials, ids, first, weights, out)

    def combine(self, partials: Tensor, ids: Tensor, first: int, weights: Tensor, out: Tensor) -> None:
        block = 512  # With more values for each thread, its loads would run one after another.
        _weighted_sum[(len(out), triton.cdiv(self.hidden, block))](
            partials, ids, first, weights, out, self.local_experts, self.hidden, self.top_k, block,
            **pdl_args(self.device),
        )  # fmt: skip
