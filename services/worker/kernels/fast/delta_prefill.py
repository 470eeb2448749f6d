"""The gated delta net over runs of tokens, in chunks."""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from trunkline.worker.kernels.fast.delta_net import (
    gated_norm,
    gates,
    head_channels,
    head_columns,
    head_states,
    journal_length,
    mix,
    settle,
    shift_history,
    unit,
    with_strides,
)
from trunkline.worker.kernels.fast.launch import generation, tensor_core_refusal
from trunkline.worker.kernels.ops.attention import Span
from trunkline.worker.kernels.ops.delta_net import CHUNK, DeltaPrefill, DeltaStates, DeltaWeights
from trunkline.worker.kernels.transfer import upload

_CHUNK = tl.constexpr(CHUNK)
_DOUBLINGS = tl.constexpr(CHUNK.bit_length() - 1)
_NORM_ROWS = 16


@triton.jit
def _convolve_chunk(
    inputs, history, convolution, done, inside,
    DIM: tl.constexpr, ROW: tl.constexpr, WIDTH: tl.constexpr, CONVOLVED: tl.constexpr, TAPS: tl.constexpr,
):  # fmt: skip
    """`inputs` is at the chunk's first row, which follows `done` rows of its span. Before those comes the history."""
    channels = tl.arange(0, DIM)
    shifted, taps = (), ()  # type: tuple, tuple
    for tap in tl.static_range(TAPS):
        source = tl.arange(0, _CHUNK)[:, None] + (tap - (TAPS - 1))
        rows = tl.where(done + source < 0, history + (source + TAPS - 1) * WIDTH, inputs + source * ROW)
        shifted += (tl.load(rows + channels, inside, 0.0),)
        taps += (tl.load(convolution + tap * CONVOLVED + channels),)
    return mix(shifted, taps)


@triton.jit
def _invert(lower, dtype: tl.constexpr):
    """(I + lower)^-1, by doubling inverted blocks along the diagonal. A power series would overflow on like keys."""
    i, j = tl.arange(0, _CHUNK)[:, None], tl.arange(0, _CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where(i ^ j == 1, -lower, 0.0))
    negated = (-lower).to(dtype)
    for level in range(1, _DOUBLINGS):
        blocks, corners = inverse.to(dtype), tl.where((i ^ j) >> level == 1, negated, 0.0)
        inverse = tl.dot(tl.dot(blocks, corners).to(dtype), blocks, inverse)
    return inverse


@triton.jit(do_not_specialize=["table_stride"])
def _solve_chunk(
    qkvz, ba, convolution, rates, states, strides, page_table, table_stride, chunks, terms, decays,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, TAPS: tl.constexpr,
):  # fmt: skip
    """All that does not depend on S. A row of `terms` is: query, key, what is erased, what is written, and scores."""
    CONVOLVED: tl.constexpr = 2 * KEY_HEADS * K + HEADS * V
    ROW: tl.constexpr = CONVOLVED + HEADS * V
    WIDTH: tl.constexpr = 2 * K + V
    TERMS: tl.constexpr = 3 * K + V + _CHUNK
    dtype: tl.constexpr = qkvz.dtype.element_ty
    head, chunk = tl.program_id(0), chunks + tl.program_id(1) * 4
    row, slot, done, left = tl.load(chunk).to(tl.int64), tl.load(chunk + 1), tl.load(chunk + 2), tl.load(chunk + 3)
    tokens, keys = tl.arange(0, _CHUNK), tl.arange(0, K)
    inside = tokens[:, None] < left
    q_at, k_at, v_at = head_columns(head, KEY_HEADS, HEADS, K, V)
    qkvz += row * ROW
    history, memory, journal = head_states(states, strides, tl.load(page_table + slot * table_stride), head, K, V, TAPS)
    terms += (row * HEADS + head) * TERMS + tokens[:, None] * (HEADS * TERMS)

    log_rate, bias = tl.load(rates + head), tl.load(rates + HEADS + head)
    strength, log_decay = gates(ba + (row + tokens) * 2 * HEADS + head, tokens < left, log_rate, bias, HEADS)
    log_kept = tl.cumsum(log_decay, 0)
    log_last = tl.min(log_kept)
    tl.store(decays + row * HEADS + head, tl.exp(log_last))

    k = unit(
        _convolve_chunk(qkvz + k_at, history + K, convolution + k_at, done, inside, K, ROW, WIDTH, CONVOLVED, TAPS)
    )
    tl.store(terms + K + keys, k * tl.exp(log_last - log_kept)[:, None], inside)
    k = k.to(dtype)
    q = unit(_convolve_chunk(qkvz + q_at, history, convolution + q_at, done, inside, K, ROW, WIDTH, CONVOLVED, TAPS))
    tl.store(terms + keys, q * (tl.exp(log_kept) * K**-0.5)[:, None], inside)
    fade = tl.exp(tl.where(tokens[:, None] >= tokens, log_kept[:, None] - log_kept, float("-inf")))
    tl.store(terms + 3 * K + V + tokens, tl.dot(q.to(dtype), k.T) * fade * K**-0.5, inside)

    lower = tl.where(tokens[:, None] > tokens, tl.dot(k, k.T) * fade * strength[:, None], 0.0)
    # No entry exceeds 1, so float16 has the range, and it has three more bits than bfloat16.
    solved = _invert(lower, tl.float16 if dtype == tl.bfloat16 else dtype) * strength
    tl.store(terms + 2 * K + keys, tl.dot((solved * -tl.exp(log_kept)).to(dtype), k), inside)
    v = _convolve_chunk(qkvz + v_at, history + 2 * K, convolution + v_at, done, inside, V, ROW, WIDTH, CONVOLVED, TAPS)
    tl.store(terms + 3 * K + tl.arange(0, V), tl.dot(solved.to(dtype), v.to(dtype)), inside)
    if done == 0:  # The scan reads only the memory.
        noted = journal_length(journal, K, V)
        if noted:
            settle(memory, journal, noted, None, 0, K, V, 16)


@triton.jit(do_not_specialize=["table_stride"])
def _scan_span(
    qkvz, states, strides, page_table, table_stride, chunks, terms, decays, out,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, TAPS: tl.constexpr,
    BLOCK_V: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Takes some columns of S through a span. Transposed, S is each product's left side, and can stay in registers."""
    ROW: tl.constexpr = 2 * KEY_HEADS * K + 2 * HEADS * V
    WIDTH: tl.constexpr = 2 * K + V
    TERMS: tl.constexpr = 3 * K + V + _CHUNK
    dtype: tl.constexpr = qkvz.dtype.element_ty
    part, head, span = tl.program_id(0), tl.program_id(1), chunks + tl.program_id(2) * 4
    row, slot, count = tl.load(span).to(tl.int64), tl.load(span + 1), tl.load(span + 3)
    history, memory, _ = head_states(states, strides, tl.load(page_table + slot * table_stride), head, K, V, TAPS)
    if part == 0:
        channels, columns = head_channels(head, KEY_HEADS, HEADS, K, V)
        shift_history(history, qkvz + row * ROW + columns, count, channels, ROW, WIDTH, TAPS)

    tokens, keys, values = tl.arange(0, _CHUNK), tl.arange(0, K), part * BLOCK_V + tl.arange(0, BLOCK_V)
    state = tl.load(memory + keys * V + values[:, None]).to(tl.float32)
    identity = tl.where(tokens[:, None] == tokens, 1.0, 0.0).to(dtype)  # Only a product's operands are fetched ahead.
    for done in tl.range(0, count, _CHUNK, num_stages=STAGES):
        first, inside = (row + done) * HEADS + head, tokens[:, None] < count - done
        rows = terms + first * TERMS + tokens[:, None] * (HEADS * TERMS)
        q, k = tl.load(rows + keys, inside, 0.0), tl.load(rows + K + keys, inside, 0.0)
        erased, own = tl.load(rows + 2 * K + keys, inside, 0.0), tl.load(rows + 3 * K + values, inside, 0.0)
        scores, decay = tl.load(rows + 3 * K + V + tokens, inside, 0.0), tl.load(decays + first)
        rounded = state.to(dtype)
        written = tl.dot(rounded, erased.T, tl.dot(own.T, identity)).to(dtype)
        read = tl.dot(written, scores.T, tl.dot(rounded, q.T))
        state = tl.dot(written, k, state * decay)
        tl.store(out + first * V + tokens[:, None] * (HEADS * V) + values, read.to(dtype).T, inside)
    tl.store(memory + keys * V + values[:, None], state)


@triton.jit(do_not_specialize=["first_row", "end_row"])
def _norm_rows(
    qkvz, gain, out, first_row, end_row, eps,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    CONVOLVED: tl.constexpr = 2 * KEY_HEADS * K + HEADS * V
    rows = (first_row + tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    values, inside = tl.arange(0, V), rows < end_row
    columns = tl.program_id(0) * V + values
    out += rows * (HEADS * V) + columns
    z = tl.load(qkvz + rows * (CONVOLVED + HEADS * V) + CONVOLVED + columns, inside, 0.0).to(tl.float32)
    tl.store(out, gated_norm(tl.load(out, inside, 0.0).to(tl.float32), z, tl.load(gain + values), eps), inside)


class _PrefillPlan(NamedTuple):
    page_table: Tensor
    chunks: Tensor  # [chunks, 4]: row, slot, and the span's tokens before it and from it on. First chunks come first.
    spans: int
    rows: range


class TritonDeltaPrefill(DeltaPrefill):
    """Chunks are solved side by side, and then a scan carries S through them."""

    solve_warps = 4

    def refusal(self) -> str | None:
        # On Hopper, Triton 3.6 miscompiles chains of narrower products into stray reads (triton-lang/triton#11366).
        if (self.key_dim, self.value_dim) != (128, 128):
            return f"it needs heads of 128 channels, not {self.key_dim} and {self.value_dim}"
        return tensor_core_refusal(self)

    @functools.cached_property
    def scan_tile(self) -> tuple[int, int, int]:
        """Columns of S, warps and stages."""
        return min(self.value_dim, 64), 4, 3 if generation(self.device) in (9, 10) else 1

    def plan(self, page_table: Tensor, spans: list[Span], first_row: int) -> _PrefillPlan:
        chunks, row = [], first_row
        for slot, _, count in spans:
            chunks += [(row + done, slot, done, count - done) for done in range(0, count, CHUNK)]
            row += count
        chunks.sort(key=lambda chunk: (chunk[2], -chunk[3]))  # The longest scans start first.
        return _PrefillPlan(page_table, upload(chunks, torch.int32, self.device), len(spans), range(first_row, row))

    def __call__(
        self, qkvz: Tensor, ba: Tensor, weights: DeltaWeights, states: DeltaStates, plan: _PrefillPlan, out: Tensor
    ) -> None:
        page_table, chunks, spans, rows = plan
        shapes = self.key_heads, self.heads, self.key_dim, self.value_dim
        terms = qkvz.new_empty(rows.stop, self.heads, 3 * self.key_dim + self.value_dim + CHUNK)
        decays = qkvz.new_empty(rows.stop, self.heads, dtype=torch.float32)  # Of a whole chunk, at its first row.
        shared = *with_strides(states), page_table, page_table.stride(0), chunks, terms, decays
        _solve_chunk[(self.heads, len(chunks))](
            qkvz, ba, weights.convolution, weights.rates, *shared, *shapes, self.taps,
            num_warps=self.solve_warps,
        )  # fmt: skip
        columns, warps, stages = self.scan_tile
        _scan_span[(self.value_dim // columns, self.heads, spans)](
            qkvz, *shared, out, *shapes, self.taps,
            columns, stages, num_warps=warps,
        )  # fmt: skip
        _norm_rows[(self.heads, triton.cdiv(len(rows), _NORM_ROWS))](
            qkvz, weights.gain, out, rows.start, rows.stop, self.eps, *shapes, _NORM_ROWS
        )
