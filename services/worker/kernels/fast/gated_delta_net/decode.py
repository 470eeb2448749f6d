"""The gated delta net, token by token: a decode, and drafts with their commit."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from trunkline.worker.kernels.fast.gated_delta_net.common import (
    JOURNAL,
    UNIT_EPS,
    UPDATE_TAIL,
    gated_norm,
    gates,
    head_channels,
    head_states,
    journal_length,
    log_decays_at,
    mix,
    settle,
    shift_history,
    updated,
    with_strides,
)
from trunkline.worker.kernels.fast.runtime.launch import await_inputs, hand_over, multiprocessors, overlap, release_next
from trunkline.worker.kernels.ops.gated_delta_net import (
    DeltaDecode,
    DeltaDrafts,
    DeltaNet,
    DeltaStates,
    DeltaTrail,
    DeltaWeights,
)

_LEAST_DECAY = tl.constexpr(-1e-30)  # In the journal, 0 would mark an empty place.


@triton.jit
def _fetch(start, COUNT: tl.constexpr):
    tl.inline_asm_elementwise(
        "{ .reg .pred first; mov.u32 $0, %tid.x; setp.eq.u32 first, $0, 0; "
        "@first cp.async.bulk.prefetch.L2.global [$1], $2; }",
        "=&r,l,r",
        [start, COUNT * start.dtype.element_ty.primitive_bitwidth // 8],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def _fetch_states(
    states, strides, block, block_count, head,
    K: tl.constexpr, V: tl.constexpr, TAPS: tl.constexpr, WITH_JOURNAL: tl.constexpr,
):  # fmt: skip
    """The number at `block` may not be written yet, but then the only harm is a useless fetch into L2."""
    guess = tl.minimum(tl.maximum(tl.load(block, volatile=True), 0), block_count - 1)
    history, memory, journal = head_states(states, strides, guess, head, K, V, TAPS)
    if WITH_JOURNAL:
        _fetch(history, (TAPS - 1) * (2 * K + V))
        _fetch(journal, JOURNAL * (K + V + UPDATE_TAIL))
    _fetch(memory, K * V)


@triton.jit
def _head_weights(
    weights, head, columns, inside, CONVOLVED: tl.constexpr, HEADS: tl.constexpr, V: tl.constexpr, TAPS: tl.constexpr
):
    convolution, rates, gain = weights
    taps = ()  # type: tuple
    for tap in tl.static_range(TAPS):
        taps += (tl.load(convolution + tap * CONVOLVED + columns, inside, 0.0),)
    return taps, tl.load(rates + head), tl.load(rates + HEADS + head), tl.load(gain + tl.arange(0, V))


@triton.jit
def _add_triples(a, b, c, d, e, f):
    return a + d, b + e, c + f


@triton.jit
def _scales(q, k):
    """Those that norm a query and a key, and the product of the normed two."""
    q_squared, k_squared, product = tl.reduce((q * q, k * k, q * k), 0, _add_triples)
    q_scale, k_scale = tl.rsqrt(q_squared + UNIT_EPS) * q.shape[0] ** -0.5, tl.rsqrt(k_squared + UNIT_EPS)
    return q_scale, k_scale, product * q_scale * k_scale


@triton.jit
def _folded(tile):
    """Adds up rows until a journal's length is left. Each thread holds the rows that it adds."""
    return tl.sum(tile.reshape(tile.shape[0] // JOURNAL, JOURNAL, tile.shape[1]), 0)


@triton.jit
def _note(update, k, written, log_decay, K: tl.constexpr, V: tl.constexpr):
    tl.store(update + tl.arange(0, K), k)
    tl.store(update + K + tl.arange(0, V), written)
    tl.store(update + K + V, tl.minimum(log_decay, _LEAST_DECAY))


@triton.jit
def _total(folded):
    """The gather moves each column into one thread. Triton's own sum across warps has 32-way bank conflicts."""
    flat = folded.reshape(folded.numel)
    return tl.sum(tl.gather(flat, tl.arange(0, folded.numel), 0).reshape(folded.shape), 0)


@triton.jit(do_not_specialize=["block_count"])
def _decode(
    qkvz, ba, weights, states, strides, blocks, block_count, out, eps,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, TAPS: tl.constexpr,
    ROWS: tl.constexpr, FETCH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """S is never formed. The key and the query read the memory and the journal apart, and their reads are added."""
    CONVOLVED: tl.constexpr = 2 * KEY_HEADS * K + HEADS * V
    WIDTH: tl.constexpr = 2 * K + V
    UPDATE: tl.constexpr = K + V + UPDATE_TAIL
    head, row = tl.program_id(0), tl.program_id(1)
    keys, values, places = tl.arange(0, K), tl.arange(0, V), tl.arange(0, JOURNAL)[:, None]
    channels, columns = head_channels(head, KEY_HEADS, HEADS, K, V)
    inside = channels < WIDTH
    qkvz += row.to(tl.int64) * (CONVOLVED + HEADS * V)
    release_next(PDL)
    taps, log_rate, bias, gains = _head_weights(weights, head, columns, inside, CONVOLVED, HEADS, V, TAPS)
    if PDL and FETCH:
        _fetch_states(states, strides, blocks + row, block_count, head, K, V, TAPS, FETCH > 1)
    await_inputs(PDL)
    block = tl.load(blocks + row)
    history, memory, journal = head_states(states, strides, block, head, K, V, TAPS)
    inputs = ()  # type: tuple
    for tap in tl.static_range(TAPS):
        inputs += (tl.load(history + tap * WIDTH + channels if tap < TAPS - 1 else qkvz + columns, inside, 0.0),)
    z = tl.load(qkvz + CONVOLVED + head * V + values).to(tl.float32)
    strength, log_decay = gates(ba + row * 2 * HEADS + head, True, log_rate, bias, HEADS)
    noted, log_kept, log_later = 0, log_decay, tl.zeros([JOURNAL, 1], tl.float32) + log_decay
    for place in tl.static_range(JOURNAL - 1):
        own = tl.load(log_decays_at(journal, place, K, V))
        noted += (own != 0).to(tl.int32)
        log_kept += own
        log_later += tl.where(places < place, own, 0.0)
    noted_keys = tl.load(journal + places * UPDATE + keys, places < noted, 0.0)
    noted_values = tl.load(journal + places * UPDATE + K + values, places < noted, 0.0)
    memory_tile = memory + tl.arange(0, ROWS)[:, None] * V + values
    tile = tl.load(memory_tile, eviction_policy="evict_first")

    mixed = mix(inputs, taps)
    q, k, v = tl.gather(mixed, keys, 0), tl.gather(mixed, K + keys, 0), tl.gather(mixed, 2 * K + values, 0)
    faded, noted_values = mixed * tl.exp(log_kept), noted_values * tl.exp(log_later)
    by_query = tl.sum(noted_keys * q, 1, keep_dims=True) * noted_values
    by_key = tl.sum(noted_keys * k, 1, keep_dims=True) * noted_values
    for first in tl.static_range(0, K, ROWS):
        state, rows = tile.to(tl.float32), first + tl.arange(0, ROWS)
        if first + ROWS < K:
            tile = tl.load(memory_tile + (first + ROWS) * V, eviction_policy="evict_first")
        by_query += _folded(state * tl.gather(faded, rows, 0)[:, None])
        by_key += _folded(state * tl.gather(faded, K + rows, 0)[:, None])
    read, recalled = _total(by_query), _total(by_key)
    q_scale, k_scale, alike = _scales(q, k)
    written = strength * (v - recalled * k_scale)
    tl.store(out + (row * HEADS + head) * V + values, gated_norm(read * q_scale + alike * written, z, gains, eps))

    tl.debug_barrier()
    for tap in tl.static_range(1, TAPS):
        tl.store(history + (tap - 1) * WIDTH + channels, inputs[tap], inside)
    # Padding rows share a block. Were its journal to change, a program's threads could take different branches.
    if block != 0:
        _note(journal + noted * UPDATE, k * k_scale, written, log_decay, K, V)
    if noted == JOURNAL - 1:
        tl.debug_barrier()
        settle(memory, journal, JOURNAL, None, 0, K, V, ROWS)


@triton.jit(do_not_specialize=["block_count"])
def _try_drafts(
    qkvz, ba, weights, states, strides, blocks, block_count, out, trail, eps,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, TAPS: tl.constexpr,
    ROUNDS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program holds one head's S in registers. Each round reads it and the earlier rounds' updates apart."""
    CONVOLVED: tl.constexpr = 2 * KEY_HEADS * K + HEADS * V
    WIDTH: tl.constexpr = 2 * K + V
    head, sequence = tl.program_id(0), tl.program_id(1)
    keys, values = tl.arange(0, K), tl.arange(0, V)
    channels, columns = head_channels(head, KEY_HEADS, HEADS, K, V)
    inside = channels < WIDTH
    release_next(PDL)
    taps, log_rate, bias, gains = _head_weights(weights, head, columns, inside, CONVOLVED, HEADS, V, TAPS)
    if PDL:
        _fetch_states(states, strides, blocks + sequence, block_count, head, K, V, TAPS, True)
    await_inputs(PDL)
    history, memory, journal = head_states(states, strides, tl.load(blocks + sequence), head, K, V, TAPS)
    inputs, rounds = (), ()  # type: tuple, tuple
    for tap in tl.static_range(TAPS - 1):
        inputs += (tl.load(history + tap * WIDTH + channels, inside, 0.0),)
    for number in tl.static_range(ROUNDS):
        row = number * tl.num_programs(1) + sequence
        own = qkvz + row * (CONVOLVED + HEADS * V)
        inputs += (tl.load(own + columns, inside, 0.0),)
        z = tl.load(own + CONVOLVED + head * V + values).to(tl.float32)
        rounds += ((row, z, gates(ba + row * 2 * HEADS + head, True, log_rate, bias, HEADS)),)
    state = tl.load(memory + keys[:, None] * V + values).to(tl.float32)
    state = updated(state, keys, journal, journal_length(journal, K, V), K, V)
    places = tl.arange(0, max(JOURNAL, triton.next_power_of_2(ROUNDS)))[:, None]
    noted_keys, noted_values = tl.zeros([places.shape[0], K], tl.float32), tl.zeros([places.shape[0], V], tl.float32)
    kept = 1.0
    for number in tl.static_range(ROUNDS):
        row, z, strength_and_decay = rounds[number]
        strength, log_decay = strength_and_decay
        mixed = mix(inputs[number : number + TAPS], taps)
        q, k, v = tl.gather(mixed, keys, 0), tl.gather(mixed, K + keys, 0), tl.gather(mixed, 2 * K + values, 0)
        q_scale, k_scale, alike = _scales(q, k)
        kept, noted_values = kept * tl.exp(log_decay), noted_values * tl.exp(log_decay)
        by_query, by_key = _folded(state * q[:, None]) * kept, _folded(state * k[:, None]) * kept
        if number:
            by_query += _folded(tl.sum(noted_keys * q, 1, keep_dims=True) * noted_values)
            by_key += _folded(tl.sum(noted_keys * k, 1, keep_dims=True) * noted_values)
        written = strength * (v - _total(by_key) * k_scale)
        read = _total(by_query) * q_scale + alike * written
        noted_keys = tl.where(places == number, k * k_scale, noted_keys)
        noted_values = tl.where(places == number, written, noted_values)
        tl.store(out + (row * HEADS + head) * V + values, gated_norm(read, z, gains, eps))
        place = (sequence * HEADS + head) * ROUNDS + number
        tl.store(trail[0] + place * WIDTH + channels, inputs[TAPS - 1 + number], inside)
        _note(trail[1] + place * (K + V + UPDATE_TAIL), k * k_scale, written, log_decay, K, V)


@triton.jit(do_not_specialize=["trail_sequences"])
def _commit(
    states, strides, spacings, blocks, trails, trail_sequences, counts,
    HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, TAPS: tl.constexpr, ROUNDS: tl.constexpr,
    ROWS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    WIDTH: tl.constexpr = 2 * K + V
    head, sequence, layer = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    hand_over(PDL)
    count = tl.load(counts + sequence).to(tl.int32)
    if count:
        own = (states[0] + layer * spacings[0], states[1] + layer * spacings[1], states[2] + layer * spacings[2])
        history, memory, journal = head_states(own, strides, tl.load(blocks + sequence), head, K, V, TAPS)
        first = ((layer * trail_sequences + sequence) * HEADS + head) * ROUNDS
        channels = tl.arange(0, triton.next_power_of_2(WIDTH))
        shift_history(history, trails[0] + first * WIDTH + channels, count, channels, WIDTH, WIDTH, TAPS)
        updates = trails[1] + first * (K + V + UPDATE_TAIL)
        settle(memory, journal, journal_length(journal, K, V), updates, count, K, V, ROWS)


def _shape_refusal(op: DeltaNet) -> str | None:
    if any(dim not in (16, 32, 64, 128) for dim in (op.key_dim, op.value_dim)):
        return f"it needs heads of 16, 32, 64 or 128 channels, not {op.key_dim} and {op.value_dim}"
    return None


class DecodeTile(NamedTuple):
    rows: int  # Of S, held at once.
    warps: int
    registers: int
    fetch: int  # Into L2, ahead of the wait: 0 for nothing, 1 for the memory, and 2 for all states.


class TritonDeltaDecode(DeltaDecode):
    """The memory is read for every token, and written for one in a journal's length."""

    def refusal(self) -> str | None:
        return _shape_refusal(self)

    def tile(self, tokens: int) -> DecodeTile:
        if tokens * self.heads <= 2 * multiprocessors(self.device):
            return DecodeTile(64, 4, 255, 2)
        return DecodeTile(32, 4, 128, 0)

    def __call__(
        self, qkvz: Tensor, ba: Tensor, weights: DeltaWeights, states: DeltaStates, plan: Tensor, out: Tensor
    ) -> None:
        tile = self.tile(len(plan))
        _decode[(self.heads, len(plan))](
            qkvz, ba, tuple(weights), *with_strides(states), plan, len(states.memory), out, self.eps,
            self.key_heads, self.heads, self.key_dim, self.value_dim, self.taps, min(tile.rows, self.key_dim),
            tile.fetch, num_warps=tile.warps, maxnreg=tile.registers, **overlap(self.device),
        )  # fmt: skip


class TritonDeltaDrafts(DeltaDrafts):
    warps = 8
    commit_rows, commit_warps = 64, 4

    def refusal(self) -> str | None:
        return _shape_refusal(self)

    def __call__(
        self, qkvz: Tensor, ba: Tensor, weights: DeltaWeights, states: DeltaStates, plan: Tensor, out: Tensor,
        trail: DeltaTrail,
    ) -> None:  # fmt: skip
        _try_drafts[(self.heads, len(plan))](
            qkvz, ba, tuple(weights), *with_strides(states), plan, len(states.memory), out, tuple(trail), self.eps,
            self.key_heads, self.heads, self.key_dim, self.value_dim, self.taps, self.rounds,
            num_warps=self.warps, **overlap(self.device),
        )  # fmt: skip

    def commit(self, layers: DeltaStates, plan: Tensor, trails: DeltaTrail, counts: Tensor) -> None:
        _commit[(self.heads, len(plan), len(layers.memory))](
            *with_strides(layers), tuple(each.stride(0) for each in layers), plan, tuple(trails),
            trails.inputs.shape[1], counts, self.heads, self.key_dim, self.value_dim, self.taps, self.rounds,
            min(self.commit_rows, self.key_dim), num_warps=self.commit_warps, **overlap(self.device),
        )  # fmt: skip
