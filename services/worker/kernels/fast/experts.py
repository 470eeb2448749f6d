"""SwiGLU experts in Triton. A pair is one token with one of its experts, numbered token * top_k + rank.

A few pairs each read their expert as a matrix-vector product. More are grouped by expert into tiles of rows.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from trunkline.worker.kernels.fast.launch import (
    await_inputs,
    dividing_block,
    hand_over,
    multiprocessors,
    overlap,
    release_next,
    tensor_core_refusal,
)
from trunkline.worker.kernels.ops.moe import Experts


@triton.jit
def _gate_up_vector(
    x,
    ids,
    gate_up,
    inner,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
):
    pair = tl.program_id(1)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    k = tl.arange(0, triton.next_power_of_2(HIDDEN))[None, :]
    # In this order, so that the next kernel may read `ids` before it waits.
    await_inputs(PDL)
    release_next(PDL)
    expert = tl.load(ids + pair).to(tl.int64)
    inputs = tl.load(x + pair // TOP_K * HIDDEN + k, k < HIDDEN, 0.0).to(tl.float32)
    if expert >= 0:
        gate_rows = gate_up + (expert * WIDTH + rows[:, None]) * 2 * HIDDEN + k
        gate_tile = tl.load(gate_rows, k < HIDDEN, 0.0, eviction_policy="evict_first")
        up_tile = tl.load(gate_rows + HIDDEN, k < HIDDEN, 0.0, eviction_policy="evict_first")
        gate, up = tl.sum(gate_tile * inputs, 1), tl.sum(up_tile * inputs, 1)
        tl.store(inner + pair * WIDTH + rows, gate * tl.sigmoid(gate) * up)
    else:
        tl.store(inner + pair * WIDTH + rows, 0.0)


@triton.jit
def _down_vector(
    inner,
    ids,
    weights,
    down,
    out,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
):
    token = tl.program_id(1)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    k = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    release_next(PDL)
    tiles = ()
    for rank in tl.static_range(TOP_K):
        expert = tl.maximum(tl.load(ids + token * TOP_K + rank).to(tl.int64), 0)
        tile = down + (expert * HIDDEN + rows[:, None]) * WIDTH + k
        tiles = tiles + (tl.load(tile, k < WIDTH, 0.0, eviction_policy="evict_first"),)  # noqa: RUF005
    await_inputs(PDL)
    total = tl.zeros([ROWS, k.shape[1]], tl.float32)
    for rank in tl.static_range(TOP_K):
        pair = token * TOP_K + rank
        total += tiles[rank] * (tl.load(inner + pair * WIDTH + k, k < WIDTH, 0.0) * tl.load(weights + pair))
    tl.store(out + token * HIDDEN + rows, tl.sum(total, 1))


@triton.jit(do_not_specialize=["pair_count"])
def _group_by_expert(
    ids,
    members,
    tiles,
    tile_count,
    pair_count,
    EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """Lists the pairs by expert in `members`, and cuts that list into tiles of (expert, start, end)."""
    expert = tl.program_id(0)
    bins = tl.arange(0, max(32, triton.next_power_of_2(EXPERTS)))
    hand_over(PDL)
    counts = tl.zeros(bins.shape, tl.int32)
    for base in range(0, pair_count, BLOCK):
        pairs = base + tl.arange(0, BLOCK)
        chosen = tl.load(ids + pairs, pairs < pair_count, -1).to(tl.int32)
        counts += tl.histogram(chosen, bins.shape[0], chosen >= 0)
    start = tl.sum(tl.where(bins < expert, counts, 0))
    first_tile = tl.sum(tl.where(bins < expert, tl.cdiv(counts, BLOCK_M), 0))
    end = start
    for base in range(0, pair_count, BLOCK):
        pairs = base + tl.arange(0, BLOCK)
        mine = (tl.load(ids + pairs, pairs < pair_count, -1) == expert).to(tl.int32)
        tl.store(members + end + tl.cumsum(mine, 0) - 1, pairs, mine != 0)
        end += tl.sum(mine)
    own_tiles = tl.cdiv(end - start, BLOCK_M)
    for index in range(own_tiles):
        tile = tiles + (first_tile + index) * 4
        tl.store(tile, expert)
        tl.store(tile + 1, start + index * BLOCK_M)
        tl.store(tile + 2, end)
    if expert == EXPERTS - 1:
        tl.store(tile_count, first_tile + own_tiles)


@triton.jit
def _grouped_product(
    x,
    matrices,
    out,
    members,
    tiles,
    tile_count,
    N: tl.constexpr,
    K: tl.constexpr,
    TOP_K: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TMA: tl.constexpr,
    SWAP: tl.constexpr,
    FLATTEN: tl.constexpr,
    PDL: tl.constexpr,
):
    """GATED: from token rows to rows in member order, through SwiGLU. Otherwise: from those to pair rows."""
    k = tl.arange(0, BLOCK_K)
    hand_over(PDL)
    for work in tl.range(tl.program_id(0), tl.load(tile_count) * (N // BLOCK_N), tl.num_programs(0), flatten=FLATTEN):
        tile, column = tiles + work // (N // BLOCK_N) * 4, work % (N // BLOCK_N) * BLOCK_N
        matrix_row, start, end = tl.load(tile) * N + column, tl.load(tile + 1), tl.load(tile + 2)
        rows = start + tl.arange(0, BLOCK_M)
        pairs = tl.load(members + rows, rows < end, 0)
        total = tl.zeros([BLOCK_N, BLOCK_M] if SWAP else [BLOCK_M, BLOCK_N], tl.float32)
        for first in range(0, K, BLOCK_K):
            if GATED:
                inputs = tl.load(x + (pairs // TOP_K * K)[:, None] + first + k, rows[:, None] < end, 0.0)
            elif TMA:
                inputs = x.load([start, first])
            else:
                inputs = tl.load(x + rows[:, None] * K + first + k, rows[:, None] < end, 0.0)
            if TMA:
                matrix = matrices.load([matrix_row, first])
            else:
                matrix = matrices + (matrix_row + tl.arange(0, BLOCK_N)[:, None]).to(tl.int64) * K + first + k
                matrix = tl.load(matrix)
            total = tl.dot(matrix, inputs.T, total) if SWAP else tl.dot(inputs, matrix.T, total)
        product = total.T if SWAP else total
        if GATED:
            gate, up = product.reshape(BLOCK_M, BLOCK_N // 2, 2).split()
            target = out + rows[:, None] * (N // 2) + column // 2 + tl.arange(0, BLOCK_N // 2)
            tl.store(target, gate * tl.sigmoid(gate) * up, rows[:, None] < end)
        else:
            tl.store(
                out + pairs[:, None].to(tl.int64) * N + column + tl.arange(0, BLOCK_N), product, rows[:, None] < end
            )


@triton.jit
def _weighted_sum(
    products, ids, weights, out, HIDDEN: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    hand_over(PDL)
    total = tl.zeros([BLOCK], tl.float32)
    for rank in tl.static_range(TOP_K):
        pair = token * TOP_K + rank
        # A pair with no expert has an unwritten row. Selecting afterwards keeps the loads independent.
        term = tl.load(products + pair * HIDDEN + columns) * tl.load(weights + pair)
        total += tl.where(tl.load(ids + pair) >= 0, term, 0.0)
    tl.store(out + token * HIDDEN + columns, total)


class Tile(NamedTuple):
    columns: int
    depth: int
    warps: int
    stages: int
    tma: bool = False
    swap: bool = False
    resident: int = 0


class TritonExperts(Experts):
    graph_safe = True

    def refusal(self) -> str | None:
        return tensor_core_refusal(self, self.hidden, self.width)

    def vector_tiles(self, tokens: int) -> tuple[int, int, int, int] | None:
        return (2, 8, 2, 4) if tokens <= 2 else None

    def tiles(self, tokens: int) -> tuple[int, Tile, Tile]:
        rows = tokens * self.top_k / self.experts
        if rows <= 10:
            return 16, Tile(64, 128, 4, 5, True, True), Tile(64, 128, 4, 3)
        if rows <= 48:
            return 64, Tile(128, 64, 4, 4), Tile(128, 64, 4, 4)
        return 128, Tile(256, 64, 8, 3, True), Tile(128, 64, 4, 3, True)

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, out: Tensor) -> None:
        tokens, pairs, launch = len(x), ids.numel(), overlap(self.device)
        inner = x.new_empty(pairs, self.width)
        if vector := self.vector_tiles(tokens):
            up_rows, up_warps, down_rows, down_warps = vector
            shape = (self.hidden, self.width, self.top_k)
            _gate_up_vector[(self.width // up_rows, pairs)](
                x, ids, gate_up, inner, *shape, up_rows, num_warps=up_warps, **launch
            )
            _down_vector[(self.hidden // down_rows, tokens)](
                inner, ids, weights, down, out, *shape, down_rows, num_warps=down_warps, **launch
            )
            return
        rows, up_tile, down_tile = self.tiles(tokens)
        most_tiles = min(pairs, self.experts + pairs // rows)
        members, tiles, tile_count = (x.new_empty(size, dtype=torch.int32) for size in (pairs, 4 * most_tiles, 1))
        _group_by_expert[(self.experts,)](
            ids, members, tiles, tile_count, pairs, self.experts, rows, 512 if rows == 16 else 4096,
            num_warps=4 if rows == 16 else 16, **launch,
        )  # fmt: skip
        products = x.new_empty(pairs, self.hidden)
        for source, matrices, target, tile in ((x, gate_up, inner, up_tile), (inner, down, products, down_tile)):
            _, outputs, inputs = matrices.shape
            gated = matrices is gate_up
            columns, depth = dividing_block(outputs, tile.columns), dividing_block(inputs, tile.depth)
            if tile.tma:
                matrices = TensorDescriptor.from_tensor(matrices.flatten(0, 1), [columns, depth])
                source = source if gated else TensorDescriptor.from_tensor(source, [rows, depth])
            programs = tile.resident * multiprocessors(self.device) or most_tiles * (outputs // columns)
            _grouped_product[(programs,)](
                source, matrices, target, members, tiles, tile_count, outputs, inputs, self.top_k, gated,
                rows, columns, depth, tile.tma, tile.swap, tile.resident > 0,
                num_warps=tile.warps, num_stages=tile.stages, **launch,
            )  # fmt: skip
        block = dividing_block(self.hidden, 1024)
        _weighted_sum[(tokens, self.hidden // block)](
            products, ids, weights, out, self.hidden, self.top_k, block, **launch
        )
