"""The gated delta net in Triton: one launch for a decode, and three for a prefill."""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from trunkline.worker.kernels.fast.launch import await_inputs, generation, overlap, release_next, tensor_core_refusal
from trunkline.worker.kernels.ops.attention import Span
from trunkline.worker.kernels.ops.delta_net import CHUNK, UNIT_EPS, DeltaDecode, DeltaNet, DeltaPrefill, DeltaWeights
from trunkline.worker.kernels.transfer import upload

_UNIT_EPS = tl.constexpr(UNIT_EPS)
_CHUNK = tl.constexpr(CHUNK)
_DOUBLINGS = tl.constexpr(CHUNK.bit_length() - 1)
_NORM_ROWS = 16


@triton.jit
def _columns(head, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr):
    """Where a head's query, key and value start in a row of `qkvz`."""
    query = head // (HEADS // KEY_HEADS) * K
    return query, KEY_HEADS * K + query, 2 * KEY_HEADS * K + head * V


@triton.jit
def _mix(inputs, taps):
    """The convolution and its activation. Callers load every tap first, so that the loads overlap."""
    total = inputs[0].to(tl.float32) * taps[0].to(tl.float32)
    for tap in tl.static_range(1, len(taps)):
        total += inputs[tap].to(tl.float32) * taps[tap].to(tl.float32)
    return _silu(total)


@triton.jit
def _silu(x):
    return x * tl.sigmoid(x)


@triton.jit
def _unit(x):
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) + _UNIT_EPS)


@triton.jit
def _gates(ba, inside, log_rate, bias, HEADS: tl.constexpr):
    """The write strength and the log of the decay. Both are 0 outside, which leaves the state as it is."""
    b, a = tl.load(ba, inside, 0.0).to(tl.float32), tl.load(ba + HEADS, inside, 0.0).to(tl.float32) + bias
    step = tl.maximum(a, 0.0) + tl.log(1 + tl.exp(-tl.abs(a)))
    return tl.where(inside, tl.sigmoid(b), 0.0), tl.where(inside, -tl.exp(log_rate) * step, 0.0)


@triton.jit
def _gated_norm(read, z, gain, eps):
    return read * tl.rsqrt(tl.sum(read * read, -1, keep_dims=True) / read.shape[-1] + eps) * gain * _silu(z)


@triton.jit
def _head_channels(head, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr):
    """A head's channels of the history, and their columns in `qkvz`."""
    q_at, k_at, v_at = _columns(head, KEY_HEADS, HEADS, K, V)
    channels = tl.arange(0, triton.next_power_of_2(2 * K + V))
    return channels, channels + tl.where(channels < K, q_at, tl.where(channels < 2 * K, k_at - K, v_at - 2 * K))


@triton.jit
def _shift_history(history, inputs, count, channels, ROW: tl.constexpr, WIDTH: tl.constexpr, TAPS: tl.constexpr):
    """Appends `count` rows of inputs to a head's history, which keeps the last ones."""
    places = tl.arange(0, triton.next_power_of_2(TAPS))[:, None]
    source, inside = count - (TAPS - 1) + places, (places < TAPS - 1) & (channels < WIDTH)
    older = tl.load(history + (count + places) * WIDTH + channels, inside & (source < 0))
    newer = tl.load(inputs + source.to(tl.int64) * ROW, inside & (source >= 0))
    tl.debug_barrier()
    tl.store(history + places * WIDTH + channels, tl.where(source < 0, older, newer), inside)


@triton.jit(do_not_specialize=["block_count"])
def _decode(
    qkvz, ba, convolution, rates, gain, history, history_stride, memory, memory_stride, blocks, block_count, out, eps,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, TAPS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    CONVOLVED: tl.constexpr = 2 * KEY_HEADS * K + HEADS * V
    WIDTH: tl.constexpr = 2 * K + V
    head, row = tl.program_id(0), tl.program_id(1)
    keys, values = tl.arange(0, K), tl.arange(0, V)
    channels, columns = _head_channels(head, KEY_HEADS, HEADS, K, V)
    inside = channels < WIDTH
    qkvz += row.to(tl.int64) * (CONVOLVED + HEADS * V)
    memory += head * K * V
    release_next(PDL)
    taps = ()  # type: tuple
    for tap in tl.static_range(TAPS):
        taps += (tl.load(convolution + tap * CONVOLVED + columns, inside, 0.0),)
    log_rate, bias, gains = tl.load(rates + head), tl.load(rates + HEADS + head), tl.load(gain + values)
    if PDL:
        # The block's number may not be written yet, but then the only harm is a useless fetch into L2.
        guess = tl.minimum(tl.maximum(tl.load(blocks + row, volatile=True), 0), block_count - 1).to(tl.int64)
        tl.inline_asm_elementwise(
            "{ .reg .pred first; mov.u32 $0, %tid.x; setp.eq.u32 first, $0, 0; "
            "@first cp.async.bulk.prefetch.L2.global [$1], $2; }",
            "=&r,l,r",
            [memory + guess * memory_stride, K * V * memory.dtype.element_ty.primitive_bitwidth // 8],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )
    await_inputs(PDL)
    block = tl.load(blocks + row).to(tl.int64)
    history += block * history_stride + head * (TAPS - 1) * WIDTH + channels
    memory += block * memory_stride + keys[:, None] * V + values
    inputs = ()  # type: tuple
    for tap in tl.static_range(TAPS):
        inputs += (tl.load(history + tap * WIDTH if tap < TAPS - 1 else qkvz + columns, inside, 0.0),)
    z = tl.load(qkvz + CONVOLVED + head * V + values).to(tl.float32)
    strength, log_decay = _gates(ba + row * 2 * HEADS + head, True, log_rate, bias, HEADS)
    state = tl.load(memory, eviction_policy="evict_first").to(tl.float32)

    mixed = _mix(inputs, taps)
    tl.debug_barrier()
    for tap in tl.static_range(1, TAPS):
        tl.store(history + (tap - 1) * WIDTH, inputs[tap], inside)
    q_scale = tl.rsqrt(tl.sum(tl.where(channels < K, mixed * mixed, 0.0)) + _UNIT_EPS) * K**-0.5
    k_scale = tl.rsqrt(tl.sum(tl.where(channels // K == 1, mixed * mixed, 0.0)) + _UNIT_EPS)
    k, v, decay = tl.gather(mixed, K + keys, 0)[:, None], tl.gather(mixed, 2 * K + values, 0), tl.exp(log_decay)
    written = strength * k_scale * (v - decay * k_scale * tl.sum(state * k, 0))
    state = state * decay + k * written
    tl.store(memory, state, eviction_policy="evict_first")
    read = tl.sum(state * tl.gather(mixed, keys, 0)[:, None], 0) * q_scale
    tl.store(out + (row * HEADS + head) * V + values, _gated_norm(read, z, gains, eps))


def _shape_refusal(op: DeltaNet) -> str | None:
    if any(dim not in (16, 32, 64, 128) for dim in (op.key_dim, op.value_dim)):
        return f"it needs heads of 16, 32, 64 or 128 channels, not {op.key_dim} and {op.value_dim}"
    return None


class TritonDeltaDecode(DeltaDecode):
    """A program holds one head's S in registers, so S is read once and written once."""

    warps, registers = 4, 255  # Two programs fit a multiprocessor, so one loads while the other computes.

    def refusal(self) -> str | None:
        return _shape_refusal(self)

    def __call__(
        self,
        qkvz: Tensor,
        ba: Tensor,
        weights: DeltaWeights,
        history: Tensor,
        memory: Tensor,
        plan: Tensor,
        out: Tensor,
    ) -> None:
        _decode[(self.heads, len(plan))](
            qkvz, ba, *weights, history, history.stride(0), memory, memory.stride(0), plan, len(memory), out, self.eps,
            self.key_heads, self.heads, self.key_dim, self.value_dim, self.taps,
            num_warps=self.warps, maxnreg=self.registers, **overlap(self.device),
        )  # fmt: skip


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
    return _mix(shifted, taps)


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
    qkvz, ba, convolution, rates, history, history_stride, page_table, table_stride, chunks, terms, decays,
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
    q_at, k_at, v_at = _columns(head, KEY_HEADS, HEADS, K, V)
    qkvz += row * ROW
    history += tl.load(page_table + slot * table_stride).to(tl.int64) * history_stride + head * (TAPS - 1) * WIDTH
    terms += (row * HEADS + head) * TERMS + tokens[:, None] * (HEADS * TERMS)

    log_rate, bias = tl.load(rates + head), tl.load(rates + HEADS + head)
    strength, log_decay = _gates(ba + (row + tokens) * 2 * HEADS + head, tokens < left, log_rate, bias, HEADS)
    log_kept = tl.cumsum(log_decay, 0)
    log_last = tl.min(log_kept)
    tl.store(decays + row * HEADS + head, tl.exp(log_last))

    k = _unit(
        _convolve_chunk(qkvz + k_at, history + K, convolution + k_at, done, inside, K, ROW, WIDTH, CONVOLVED, TAPS)
    )
    tl.store(terms + K + keys, k * tl.exp(log_last - log_kept)[:, None], inside)
    k = k.to(dtype)
    q = _unit(_convolve_chunk(qkvz + q_at, history, convolution + q_at, done, inside, K, ROW, WIDTH, CONVOLVED, TAPS))
    tl.store(terms + keys, q * (tl.exp(log_kept) * K**-0.5)[:, None], inside)
    fade = tl.exp(tl.where(tokens[:, None] >= tokens, log_kept[:, None] - log_kept, float("-inf")))
    tl.store(terms + 3 * K + V + tokens, tl.dot(q.to(dtype), k.T) * fade * K**-0.5, inside)

    lower = tl.where(tokens[:, None] > tokens, tl.dot(k, k.T) * fade * strength[:, None], 0.0)
    # No entry exceeds 1, so float16 has the range, and it has three more bits than bfloat16.
    solved = _invert(lower, tl.float16 if dtype == tl.bfloat16 else dtype) * strength
    tl.store(terms + 2 * K + keys, tl.dot((solved * -tl.exp(log_kept)).to(dtype), k), inside)
    v = _convolve_chunk(qkvz + v_at, history + 2 * K, convolution + v_at, done, inside, V, ROW, WIDTH, CONVOLVED, TAPS)
    tl.store(terms + 3 * K + tl.arange(0, V), tl.dot(solved.to(dtype), v.to(dtype)), inside)


@triton.jit(do_not_specialize=["table_stride"])
def _scan_span(
    qkvz, history, history_stride, memory, memory_stride, page_table, table_stride, chunks, terms, decays, out,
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
    block = tl.load(page_table + slot * table_stride).to(tl.int64)
    if part == 0:
        channels, columns = _head_channels(head, KEY_HEADS, HEADS, K, V)
        history += block * history_stride + head * (TAPS - 1) * WIDTH
        _shift_history(history, qkvz + row * ROW + columns, count, channels, ROW, WIDTH, TAPS)

    tokens, keys, values = tl.arange(0, _CHUNK), tl.arange(0, K), part * BLOCK_V + tl.arange(0, BLOCK_V)
    memory += block * memory_stride + head * K * V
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
    tl.store(out, _gated_norm(tl.load(out, inside, 0.0).to(tl.float32), z, tl.load(gain + values), eps), inside)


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
        self, qkvz: Tensor, ba: Tensor, weights: DeltaWeights, history: Tensor, memory: Tensor, plan: _PrefillPlan,
        out: Tensor,
    ) -> None:  # fmt: skip
        page_table, chunks, spans, rows = plan
        shapes = self.key_heads, self.heads, self.key_dim, self.value_dim
        terms = qkvz.new_empty(rows.stop, self.heads, 3 * self.key_dim + self.value_dim + CHUNK)
        decays = qkvz.new_empty(rows.stop, self.heads, dtype=torch.float32)  # Of a whole chunk, at its first row.
        shared = page_table, page_table.stride(0), chunks, terms, decays
        _solve_chunk[(self.heads, len(chunks))](
            qkvz, ba, weights.convolution, weights.rates, history, history.stride(0), *shared, *shapes, self.taps,
            num_warps=self.solve_warps,
        )  # fmt: skip
        columns, warps, stages = self.scan_tile
        _scan_span[(self.value_dim // columns, self.heads, spans)](
            qkvz, history, history.stride(0), memory, memory.stride(0), *shared, out, *shapes, self.taps,
            columns, stages, num_warps=warps,
        )  # fmt: skip
        _norm_rows[(self.heads, triton.cdiv(len(rows), _NORM_ROWS))](
            qkvz, weights.gain, out, rows.start, rows.stop, self.eps, *shapes, _NORM_ROWS
        )
