"""The chunked gated delta rule: convolve, solve all chunks in parallel, scan S through them, and norm."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from trunkline.worker.kernels.fast.gated_delta_net.common import (
    UNIT_EPS,
    channel_columns,
    channel_decays,
    flush_journal,
    gated_norm,
    gates,
    head_channels,
    head_columns,
    head_states,
    journal_length,
    mamba_gates,
    mix,
    shift_conv,
    with_strides,
)
from trunkline.worker.kernels.fast.runtime.launch import num_sms, sm_major, unsupported_by_tensor_cores
from trunkline.worker.kernels.host_copy import upload
from trunkline.worker.kernels.ops.attention import Span
from trunkline.worker.kernels.ops.gated_delta_net import CHUNK, DeltaPrefill, DeltaStates, DeltaWeights

_CHUNK = tl.constexpr(CHUNK)
_DOUBLINGS = tl.constexpr(CHUNK.bit_length() - 1)
_NORM_ROWS = 16
# With a decay by channel, a chunk's products are taken in blocks of tokens, whose decays must fit in float32.
_BLOCK, _LOWEST_BOUND = tl.constexpr(16), -10.0


@triton.jit
def _read_chunk(chunks, number):
    """A chunk's first row, its page table index, and how many of its span's tokens lie before it and from it on."""
    chunk = chunks + number * 4
    return tl.load(chunk).to(tl.int64), tl.load(chunk + 1), tl.load(chunk + 2), tl.load(chunk + 3)


@triton.jit
def _convolved(
    inputs, conv_state, convolution, done, tokens, inside,
    DIM: tl.constexpr, ROW: tl.constexpr, CONV_DIM: tl.constexpr, CONVOLVED: tl.constexpr, TAPS: tl.constexpr,
    MAMBA: tl.constexpr,
):  # fmt: skip
    """`inputs` is at the chunk's first row, after `done` rows of its span. Before those comes the conv state."""
    channels = tl.arange(0, DIM)
    shifted, taps = (), ()  # type: tuple, tuple
    for tap in tl.static_range(TAPS):
        source = tokens + (tap - (TAPS - 1))
        rows = tl.where(done + source < 0, conv_state + (source + TAPS - 1) * CONV_DIM, inputs + source * ROW)
        shifted += (tl.load(tl.multiple_of(rows, [16, 16]) + channels, inside, 0.0),)
        taps += (tl.load(convolution + tap * CONVOLVED + channels + 0 * tokens),)  # In the inputs' layout.
    if MAMBA:
        taps += (tl.load(convolution + TAPS * CONVOLVED + channels + 0 * tokens),)
    return mix(shifted, taps)


@triton.jit
def _convolve(
    qkvz, convolution, states, strides, page_table, chunks, mixed,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, TAPS: tl.constexpr,
    TAIL: tl.constexpr, MAMBA: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """A program takes some of a chunk's rows of one query, key or value."""
    CONVOLVED: tl.constexpr = 2 * KEY_HEADS * K + HEADS * V
    ROW: tl.constexpr = CONVOLVED + (0 if TAIL == K else HEADS * V)
    CONV_DIM: tl.constexpr = 2 * K + V
    part, tokens = tl.program_id(0), tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    row, place, done, left = _read_chunk(chunks, tl.program_id(2))
    page, inside = tl.load(page_table + place, done == 0, 0), tokens < left
    qkvz, mixed = qkvz + row * ROW, mixed + (row + tokens) * CONVOLVED
    if part < 2 * KEY_HEADS:
        column, head = part * K, part % KEY_HEADS * (HEADS // KEY_HEADS)
        conv_state = head_states(states, strides, page, head, K, V, TAPS, TAIL)[0] + part // KEY_HEADS * K
        x = _convolved(
            qkvz + column, conv_state, convolution + column, done, tokens, inside, K, ROW, CONV_DIM, CONVOLVED, TAPS,
            MAMBA,
        )  # fmt: skip
        scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + UNIT_EPS) * tl.where(part < KEY_HEADS, K**-0.5, 1.0)
        tl.store(mixed + column + tl.arange(0, K), x if MAMBA else x * scale, inside)
    else:
        head = part - 2 * KEY_HEADS
        column = 2 * KEY_HEADS * K + head * V
        conv_state = head_states(states, strides, page, head, K, V, TAPS, TAIL)[0] + 2 * K
        v = _convolved(
            qkvz + column, conv_state, convolution + column, done, tokens, inside, V, ROW, CONV_DIM, CONVOLVED, TAPS,
            MAMBA,
        )  # fmt: skip
        tl.store(mixed + column + tl.arange(0, V), v, inside)


@triton.jit
def _invert(lower, dtype: tl.constexpr):
    """(I + lower)^-1, by doubling inverted blocks along the diagonal. A power series would overflow on similar keys."""
    i, j = tl.arange(0, _CHUNK)[:, None], tl.arange(0, _CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where(i ^ j == 1, -lower, 0.0))
    negated = (-lower).to(dtype)
    for level in range(1, _DOUBLINGS):
        diagonal, corners = inverse.to(dtype), tl.where((i ^ j) >> level == 1, negated, 0.0)
        inverse = tl.dot(tl.dot(diagonal, corners).to(dtype), diagonal, inverse)
    return inverse


@triton.jit
def _products_by_channel(
    queries, keys, steps, rates, late_keys, decays, inside, HEADS: tl.constexpr, K: tl.constexpr, BOUND: tl.constexpr
):
    """The decayed products of a chunk's queries, and of its keys, with its keys. Only the lower triangles are valid.

    A decay between two tokens splits into a factor for each, measured from the middle of the later one's block.

    Queries and keys are replaced by what is left of them after the decay from the chunk's start. `late_keys` gets the
    keys after the decay to its end, and `decays` the decay over all of it.
    """
    PART: tl.constexpr = min(K, 64)  # These many channels fit in the registers.
    wide: tl.constexpr = tl.float32 if keys.dtype.element_ty == tl.float32 else tl.bfloat16  # float16 lacks the range.
    tokens = tl.arange(0, _CHUNK)[:, None]
    scores, overlaps = tl.zeros([_CHUNK, _CHUNK], tl.float32), tl.zeros([_CHUNK, _CHUNK], tl.float32)
    for first in range(0, K, PART):
        channels = first + tl.arange(0, PART)
        q, k = tl.load(queries + channels, inside, 0.0), tl.load(keys + channels, inside, 0.0)
        log_rate, bias = tl.load(rates + channels), tl.load(rates + HEADS * K + channels)
        log_kept = tl.cumsum(channel_decays(steps + channels, inside, log_rate, bias, BOUND), 0)
        for start in range(0, _CHUNK, _BLOCK):
            since = log_kept - tl.sum(tl.where(tokens == start + _BLOCK // 2 - 1, log_kept, 0.0), 0)
            later = tl.exp(tl.where((tokens >= start) & (tokens < start + _BLOCK), since, float("-inf")))
            earlier = (k * tl.exp(tl.where(tokens < start + _BLOCK, -since, float("-inf")))).to(wide)
            scores = tl.dot((q * later).to(wide), earlier.T, scores)
            overlaps = tl.dot((k * later).to(wide), earlier.T, overlaps)
        whole = tl.min(log_kept, 0)
        tl.debug_barrier()
        tl.store(queries + channels, q * tl.exp(log_kept), inside)
        tl.store(keys + channels, k * tl.exp(log_kept), inside)
        tl.store(late_keys + channels, k * tl.exp(whole - log_kept), inside)
        tl.store(decays + channels, tl.exp(whole))
    return scores, overlaps


@triton.jit
def _solve_chunk(
    qkvz, ba, rates, states, strides, page_table, chunks, mixed, squares, decays, late_keys,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, TAPS: tl.constexpr,
    TAIL: tl.constexpr, BOUND: tl.constexpr, MAMBA: tl.constexpr,
):  # fmt: skip
    """A chunk's terms that need no S. A span's first chunk also advances the conv state and flushes the journal.

    A token's row of `squares` has its row of the triangular system's inverse, times beta, and then its query's scores.
    By head, its `decays` are the decay from the chunk's start to it, and that from it to the chunk's end.
    """
    CONVOLVED: tl.constexpr = 2 * KEY_HEADS * K + HEADS * V
    ROW: tl.constexpr = CONVOLVED + (0 if TAIL == K else HEADS * V)
    dtype: tl.constexpr = qkvz.dtype.element_ty
    head = tl.program_id(0)
    row, place, done, left = _read_chunk(chunks, tl.program_id(1))
    tokens = tl.arange(0, _CHUNK)
    inside = tokens[:, None] < left
    q_at, k_at, _ = head_columns(head, KEY_HEADS, HEADS, K, V)
    if BOUND is None:
        mixed += (row + tokens[:, None]) * CONVOLVED + tl.arange(0, K)
        q, k = tl.load(mixed + q_at, inside, 0.0), tl.load(mixed + k_at, inside, 0.0)
        log_rate, bias = tl.load(rates + head), tl.load(rates + HEADS + head)
        if MAMBA:
            beta, log_decay = mamba_gates(ba + (row + tokens) * HEADS + head, tokens < left, log_rate, bias)
        else:
            beta, log_decay = gates(ba + (row + tokens) * 2 * HEADS + head, tokens < left, log_rate, bias, HEADS)
        log_kept = tl.cumsum(log_decay, 0)
        decays += (row * HEADS + head * tl.minimum(left, _CHUNK)) * 2 + tokens
        tl.store(decays, tl.exp(log_kept), tokens < left)
        tl.store(decays + tl.minimum(left, _CHUNK), tl.exp(tl.min(log_kept) - log_kept), tokens < left)
        squares += ((row + tokens[:, None]) * HEADS + head) * (2 * _CHUNK) + tokens
        decay_of = tl.exp(tl.where(tokens[:, None] >= tokens, log_kept[:, None] - log_kept, float("-inf")))
        tl.store(squares + _CHUNK, tl.dot(q, k.T) * decay_of, inside)
        lower = tl.where(tokens[:, None] > tokens, tl.dot(k, k.T) * decay_of * beta[:, None], 0.0)
    else:
        rows = row + tokens[:, None]
        steps, _gates, b = channel_columns(ba, rows, head, HEADS, K, V)
        scores, overlaps = _products_by_channel(
            mixed + rows * CONVOLVED + q_at, mixed + rows * CONVOLVED + k_at, steps, rates + head * K,
            late_keys + (rows * HEADS + head) * K, decays + (row * HEADS + head) * K, inside, HEADS, K, BOUND,
        )  # fmt: skip
        beta = tl.where(inside, tl.sigmoid(tl.load(b, inside, 0.0).to(tl.float32)), 0.0).reshape(_CHUNK)
        squares += (rows * HEADS + head) * (2 * _CHUNK) + tokens
        tl.store(squares + _CHUNK, tl.where(tokens[:, None] >= tokens, scores, 0.0), inside)
        lower = tl.where(tokens[:, None] > tokens, overlaps * beta[:, None], 0.0)
    if MAMBA:  # A token's write does not depend on earlier ones.
        tl.store(squares, tl.where(tokens[:, None] == tokens, beta, 0.0), inside)
    else:  # No entry exceeds 1, so float16 has the range, and it has three more bits than bfloat16.
        tl.store(squares, _invert(lower, tl.float16 if dtype == tl.bfloat16 else dtype) * beta, inside)
    if done == 0:
        page = tl.load(page_table + place)
        conv_state, ssm_state, journal = head_states(states, strides, page, head, K, V, TAPS, TAIL)
        channels, columns = head_channels(head, KEY_HEADS, HEADS, K, V)
        shift_conv(conv_state, qkvz + row * ROW + columns, left, channels, ROW, 2 * K + V, TAPS)
        queued = journal_length(journal, K, V, TAIL)
        if queued:
            flush_journal(ssm_state, journal, queued, None, 0, K, V, TAIL, 16)


@triton.jit
def _scan_span(
    states, strides, page_table, chunks, mixed, squares, decays, late_keys, skips, out,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, TAPS: tl.constexpr,
    TAIL: tl.constexpr, BLOCK_V: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Scans some columns of S through a span. Transposed, S is each dot's left operand, and can stay in registers.

    `skips` is Mamba's D, or None.
    """
    CONVOLVED: tl.constexpr = 2 * KEY_HEADS * K + HEADS * V
    dtype: tl.constexpr = mixed.dtype.element_ty
    part, head = tl.program_id(0), tl.program_id(1)
    row, place, _, count = _read_chunk(chunks, tl.program_id(2))
    tokens, keys, values = tl.arange(0, _CHUNK), tl.arange(0, K), part * BLOCK_V + tl.arange(0, BLOCK_V)
    q_at, k_at, v_at = head_columns(head, KEY_HEADS, HEADS, K, V)
    page = tl.load(page_table + place)
    ssm_state = head_states(states, strides, page, head, K, V, TAPS, TAIL)[1] + keys * V + values[:, None]
    state = tl.load(ssm_state).to(tl.float32)
    # Both help software pipelining, which works best for a dot's operands and for one value in each thread.
    identity, lanes = tl.where(tokens[:, None] == tokens, 1.0, 0.0).to(dtype), tl.arange(0, 4 * _CHUNK)
    for done in tl.range(0, count, _CHUNK, num_stages=STAGES):
        first, size = row + done, tl.minimum(count - done, _CHUNK)
        inside, by_head = tokens[:, None] < size, tokens[:, None] * HEADS + head
        own = mixed + first * CONVOLVED + tokens[:, None] * CONVOLVED
        q, k = tl.load(own + q_at + keys, inside, 0.0), tl.load(own + k_at + keys, inside, 0.0)
        v = tl.load(own + v_at + values, inside, 0.0)
        square = squares + first * (HEADS * 2 * _CHUNK) + by_head * (2 * _CHUNK) + tokens
        shares, scores = tl.load(square, inside, 0.0), tl.load(square + _CHUNK, inside, 0.0)
        if late_keys is None:
            decay_of = decays + (first * HEADS + head * size) * 2
            both = tl.load(decay_of + lanes // _CHUNK % 2 * size + lanes % _CHUNK, lanes % _CHUNK < size, 0.0)
            kept, left = tl.gather(both, tokens, 0), tl.gather(both, _CHUNK + tokens, 0)
            decay, late = tl.load(decay_of + size - 1), k
        else:  # The queries and keys have their decays already.
            kept, left, decay = 1.0, 1.0, tl.load(decays + (first * HEADS + head) * K + keys)
            late = tl.load(late_keys + (first * HEADS + by_head) * K + keys, inside, 0.0)
        rounded = state.to(dtype)
        if skips is None:
            errors = tl.dot(v.T, identity, tl.dot(rounded, k.T) * -kept)
            read = tl.dot(rounded, q.T) * kept
        else:
            errors = tl.dot(v.T, identity)
            read = tl.dot(rounded, q.T) * kept + errors * tl.load(skips + head)
        written = tl.dot(errors.to(dtype), shares.T)
        read = tl.dot(written.to(dtype), scores.T, read)
        state = tl.dot((written * left).to(dtype), late, state * decay)
        tl.store(out + first * (HEADS * V) + by_head * V + values, read.to(dtype).T, inside)
    tl.store(ssm_state, state)


@triton.jit(do_not_specialize=["first_row", "end_row"])
def _norm_rows(
    gate_rows, norm_weight, out, first_row, end_row, eps,
    GATE_ROW: tl.constexpr, GATES_AT: tl.constexpr, HEADS: tl.constexpr, V: tl.constexpr, SIGMOID: tl.constexpr,
    ROWS: tl.constexpr,
):  # fmt: skip
    rows = (first_row + tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    values, inside = tl.arange(0, V), rows < end_row
    columns = tl.program_id(0) * V + values
    out += rows * (HEADS * V) + columns
    z = tl.load(gate_rows + rows * GATE_ROW + GATES_AT + columns, inside, 0.0).to(tl.float32)
    read = tl.load(out, inside, 0.0).to(tl.float32)
    tl.store(out, gated_norm(read, z, tl.load(norm_weight + values), eps, SIGMOID), inside)


class _PrefillPlan(NamedTuple):
    page_table: Tensor
    chunks: Tensor  # [chunks, 4], for `_read_chunk`. First chunks come first.
    spans: int
    rows: range


class TritonDeltaPrefill(DeltaPrefill):
    convolve_rows, convolve_warps = 16, 4
    solve_registers = 168

    def unsupported_reason(self) -> str | None:
        # On Hopper, Triton 3.6 miscompiles chains of narrower dots into stray reads (triton-lang/triton#11366).
        if (self.key_dim, self.value_dim) not in ((128, 128), (128, 64 if self.mamba else 128)):
            return f"it needs heads of 128 channels, not {self.key_dim} and {self.value_dim}"
        if self.decay_bound and (self.key_heads < self.heads or self.decay_bound < _LOWEST_BOUND):
            return f"a decay by channel needs a key for each head, and a bound of {_LOWEST_BOUND:g} or more"
        return unsupported_by_tensor_cores(self)

    def scan_tile(self, spans: int) -> tuple[int, int, int]:
        """Columns of S, warps and stages."""
        if sm_major(self.device) not in (9, 10):
            return min(self.value_dim, 64), 4, 1
        stages = 2 if self.decay_bound else 3  # The late keys take more shared memory.
        is_narrow = self.value_dim == 64 or 2 * spans * self.heads <= num_sms(self.device)
        return (64, 4, stages) if is_narrow else (128, 8, stages)

    def plan(self, page_table: Tensor, spans: list[Span], first_row: int) -> _PrefillPlan:
        chunks, row = [], first_row
        for slot, _, count in spans:
            chunks += [(row + done, slot * page_table.stride(0), done, count - done) for done in range(0, count, CHUNK)]
            row += count
        chunks.sort(key=lambda chunk: (chunk[2], -chunk[3]))  # The longest scans start first.
        return _PrefillPlan(page_table, upload(chunks, torch.int32, self.device), len(spans), range(first_row, row))

    def __call__(
        self, qkvz: Tensor, ba: Tensor, weights: DeltaWeights, states: DeltaStates, plan: _PrefillPlan, out: Tensor
    ) -> None:
        page_table, chunks, spans, rows = plan
        shapes = self.key_heads, self.heads, self.key_dim, self.value_dim, self.taps, self.tail
        mixed, squares = qkvz.new_empty(rows.stop, self.convolved), qkvz.new_empty(rows.stop, self.heads, 2 * CHUNK)
        if self.decay_bound:
            late_keys, registers = qkvz.new_empty(rows.stop, self.heads, self.key_dim), 255
            decays = torch.empty_like(late_keys, dtype=torch.float32)  # Only a chunk's first row is used.
            gate_rows, gates_at = ba, self.heads * self.key_dim
        else:
            late_keys, registers = None, self.solve_registers
            decays = qkvz.new_empty(rows.stop * self.heads * 2, dtype=torch.float32)  # By chunk, head, kind and token.
            gate_rows, gates_at = qkvz, self.convolved
        shared, solved = (*with_strides(states), page_table, chunks, mixed), (squares, decays, late_keys)
        _convolve[(2 * self.key_heads + self.heads, CHUNK // self.convolve_rows, len(chunks))](
            qkvz, weights.convolution, *shared, *shapes, self.mamba, self.convolve_rows, num_warps=self.convolve_warps
        )
        _solve_chunk[(self.heads, len(chunks))](
            qkvz, ba, weights.rates, *shared, *solved, *shapes, self.decay_bound, self.mamba, maxnreg=registers
        )
        columns, warps, stages = self.scan_tile(spans)
        _scan_span[(self.value_dim // columns, self.heads, spans)](
            *shared, *solved, weights.rates[2] if self.mamba else None, out, *shapes, columns, stages, num_warps=warps
        )
        if self.mamba:
            return
        _norm_rows[(self.heads, triton.cdiv(len(rows), _NORM_ROWS))](
            gate_rows, weights.norm_weight, out, rows.start, rows.stop, self.eps, gate_rows.shape[1], gates_at,
            self.heads, self.value_dim, self.sigmoid_gate, _NORM_ROWS,
        )  # fmt: skip
