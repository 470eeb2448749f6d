"""The gated delta net, token by token: a decode, and drafts with their commit."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from trunkline.worker.kernels.fast.gated_delta_net.common import (
    JOURNAL,
    UNIT_EPS,
    channel_columns,
    channel_decays,
    flush_journal,
    gated_norm,
    gates,
    head_channels,
    head_states,
    journal_length,
    log_decays_at,
    mamba_gates,
    mix,
    shift_conv,
    updated,
    with_strides,
)
from trunkline.worker.kernels.fast.runtime.launch import (
    num_sms,
    pdl_args,
    pdl_sync,
    pdl_trigger,
    pdl_wait,
    prefetch_span,
)
from trunkline.worker.kernels.ops.gated_delta_net import (
    DeltaDecode,
    DeltaDrafts,
    DeltaNet,
    DeltaStates,
    DeltaWeights,
    DraftUpdates,
)

_MIN_DECAY = tl.constexpr(-1e-30)  # In the journal, 0 would mark an empty entry.


@triton.jit
def _prefetch_states(
    states, strides, page, page_count, head,
    K: tl.constexpr, V: tl.constexpr, TAPS: tl.constexpr, TAIL: tl.constexpr, WITH_JOURNAL: tl.constexpr,
):  # fmt: skip
    """The index at `page` may not be written yet, but then the only harm is a useless prefetch into L2."""
    guess = tl.minimum(tl.maximum(tl.load(page, volatile=True), 0), page_count - 1)
    conv_state, ssm_state, journal = head_states(states, strides, guess, head, K, V, TAPS, TAIL)
    if WITH_JOURNAL:
        prefetch_span(conv_state, (TAPS - 1) * (2 * K + V))
        prefetch_span(journal, JOURNAL * (K + V + TAIL))
    prefetch_span(ssm_state, K * V)


@triton.jit
def _head_weights(
    weights, head, columns, inside,
    CONVOLVED: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, TAPS: tl.constexpr,
    BOUND: tl.constexpr, MAMBA: tl.constexpr,
):  # fmt: skip
    """The last is what the output needs: the norm's weight, or Mamba's D."""
    convolution, rates, norm_weight = weights
    taps = ()  # type: tuple
    for tap in tl.static_range(TAPS + MAMBA):
        taps += (tl.load(convolution + tap * CONVOLVED + columns, inside, 0.0),)
    if BOUND is None:
        log_rate, bias = tl.load(rates + head), tl.load(rates + HEADS + head)
    else:
        rates += head * K + tl.arange(0, K)
        log_rate, bias = tl.load(rates), tl.load(rates + HEADS * K)
    return taps, log_rate, bias, tl.load(rates + 2 * HEADS + head if MAMBA else norm_weight + tl.arange(0, V))


@triton.jit
def _token_gates(
    qkvz, ba, row, head, values, log_rate, bias,
    CONVOLVED: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, BOUND: tl.constexpr,
    MAMBA: tl.constexpr,
):  # fmt: skip
    """A head's output gates, beta and log decays. `qkvz` is at the token's row."""
    if MAMBA:
        z = 0.0
        beta, log_decay = mamba_gates(ba + row * HEADS + head, True, log_rate, bias)
    elif BOUND is None:
        z = tl.load(qkvz + CONVOLVED + head * V + values).to(tl.float32)
        beta, log_decay = gates(ba + row * 2 * HEADS + head, True, log_rate, bias, HEADS)
    else:
        steps, output_gates, b = channel_columns(ba, row, head, HEADS, K, V)
        z, beta = tl.load(output_gates + values).to(tl.float32), tl.sigmoid(tl.load(b).to(tl.float32))
        log_decay = channel_decays(steps + tl.arange(0, K), True, log_rate, bias, BOUND)
    return z, beta, log_decay


@triton.jit
def _add_triples(a, b, c, d, e, f):
    return a + d, b + e, c + f


@triton.jit
def _scales(q, k):
    """The L2-norm factors of a query and a key, and the dot product of the normed two."""
    q_squared, k_squared, product = tl.reduce((q * q, k * k, q * k), 0, _add_triples)
    q_scale, k_scale = tl.rsqrt(q_squared + UNIT_EPS) * q.shape[0] ** -0.5, tl.rsqrt(k_squared + UNIT_EPS)
    return q_scale, k_scale, product * q_scale * k_scale


@triton.jit
def _folded(tile):
    """Sums rows until as many are left as the journal holds. Each thread holds the rows that it adds."""
    return tl.sum(tile.reshape(tile.shape[0] // JOURNAL, JOURNAL, tile.shape[1]), 0)


@triton.jit
def _store_update(update, k, written, log_decay, K: tl.constexpr, V: tl.constexpr, TAIL: tl.constexpr):
    tl.store(update + tl.arange(0, K), k)
    tl.store(update + K + tl.arange(0, V), written)
    tl.store(update + K + V + tl.arange(0, K) if TAIL == K else update + K + V, tl.minimum(log_decay, _MIN_DECAY))


@triton.jit
def _total(folded):
    """The gather moves each column into one thread. Triton's own sum across warps has 32-way bank conflicts."""
    flat = folded.reshape(folded.numel)
    return tl.sum(tl.gather(flat, tl.arange(0, folded.numel), 0).reshape(folded.shape), 0)


@triton.jit(do_not_specialize=["page_count"])
def _decode(
    qkvz, ba, weights, states, strides, pages, page_count, out, eps,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, TAPS: tl.constexpr,
    TAIL: tl.constexpr, BOUND: tl.constexpr, SIGMOID: tl.constexpr, MAMBA: tl.constexpr,
    ROWS: tl.constexpr, FETCH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """The current S is never formed. The key and the query read the stored state and the journal separately."""
    CONVOLVED: tl.constexpr = 2 * KEY_HEADS * K + HEADS * V
    CONV_DIM: tl.constexpr = 2 * K + V
    UPDATE: tl.constexpr = K + V + TAIL
    head, row = tl.program_id(0), tl.program_id(1)
    keys, values, places = tl.arange(0, K), tl.arange(0, V), tl.arange(0, JOURNAL)[:, None]
    channels, columns = head_channels(head, KEY_HEADS, HEADS, K, V)
    inside = channels < CONV_DIM
    qkvz += row.to(tl.int64) * (CONVOLVED + (HEADS * V if BOUND is None else 0))
    pdl_trigger(PDL)
    taps, log_rate, bias, norm_weights = _head_weights(
        weights, head, columns, inside, CONVOLVED, HEADS, K, V, TAPS, BOUND, MAMBA
    )
    if PDL and FETCH:
        _prefetch_states(states, strides, pages + row, page_count, head, K, V, TAPS, TAIL, FETCH > 1)
    pdl_wait(PDL)
    page = tl.load(pages + row)
    conv_state, ssm_state, journal = head_states(states, strides, page, head, K, V, TAPS, TAIL)
    inputs = ()  # type: tuple
    for tap in tl.static_range(TAPS):
        inputs += (tl.load(conv_state + tap * CONV_DIM + channels if tap < TAPS - 1 else qkvz + columns, inside, 0.0),)
    z, beta, log_decay = _token_gates(qkvz, ba, row, head, values, log_rate, bias, CONVOLVED, HEADS, K, V, BOUND, MAMBA)
    queued, log_kept, log_later = 0, log_decay, tl.zeros([JOURNAL, 1], tl.float32) + log_decay
    for place in tl.static_range(JOURNAL - 1):
        own = tl.load(log_decays_at(journal, place, K, V, TAIL))
        queued += (own != 0).to(tl.int32)
        if BOUND is None:
            log_kept += own
            log_later += tl.where(places < place, own, 0.0)
        else:
            by_channel = tl.load(log_decays_at(journal, place, K, V, TAIL) + keys) * (own != 0).to(tl.float32)
            log_kept += by_channel
            log_later += tl.where(places < place, by_channel, 0.0)
    queued_k = tl.load(journal + places * UPDATE + keys, places < queued, 0.0)
    queued_v = tl.load(journal + places * UPDATE + K + values, places < queued, 0.0)
    ssm_tile = ssm_state + tl.arange(0, ROWS)[:, None] * V + values
    tile = tl.load(ssm_tile, eviction_policy="evict_first")

    mixed = mix(inputs, taps)
    q, k, v = tl.gather(mixed, keys, 0), tl.gather(mixed, K + keys, 0), tl.gather(mixed, 2 * K + values, 0)
    if BOUND is None:
        decayed, queued_v = mixed * tl.exp(log_kept), queued_v * tl.exp(log_later)
    else:
        decayed, queued_k = mixed * tl.gather(tl.exp(log_kept), channels % K, 0), queued_k * tl.exp(log_later)
    by_query = tl.sum(queued_k * q, 1, keep_dims=True) * queued_v
    by_key = tl.sum(queued_k * k, 1, keep_dims=True) * queued_v
    for first in tl.static_range(0, K, ROWS):
        state, rows = tile.to(tl.float32), first + tl.arange(0, ROWS)
        if first + ROWS < K:
            tile = tl.load(ssm_tile + (first + ROWS) * V, eviction_policy="evict_first")
        by_query += _folded(state * tl.gather(decayed, rows, 0)[:, None])
        by_key += _folded(state * tl.gather(decayed, K + rows, 0)[:, None])
    if MAMBA:
        k_scale, written = 1.0, beta * v
        tl.store(out + (row * HEADS + head) * V + values, _total(by_query) + tl.sum(q * k) * written + norm_weights * v)
    else:
        read, recalled = _total(by_query), _total(by_key)
        q_scale, k_scale, qk = _scales(q, k)
        written = beta * (v - recalled * k_scale)
        out += (row * HEADS + head) * V
        tl.store(out + values, gated_norm(read * q_scale + qk * written, z, norm_weights, eps, SIGMOID))

    tl.debug_barrier()
    for tap in tl.static_range(1, TAPS):
        tl.store(conv_state + (tap - 1) * CONV_DIM + channels, inputs[tap], inside)
    # Padding rows share a page. If its journal changed, a program's threads could take different branches.
    if page != 0:
        _store_update(journal + queued * UPDATE, k * k_scale, written, log_decay, K, V, TAIL)
    if queued == JOURNAL - 1:
        tl.debug_barrier()
        flush_journal(ssm_state, journal, JOURNAL, None, 0, K, V, TAIL, ROWS)


@triton.jit(do_not_specialize=["page_count"])
def _try_drafts(
    qkvz, ba, weights, states, strides, pages, page_count, out, drafts, eps,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, TAPS: tl.constexpr,
    TAIL: tl.constexpr, BOUND: tl.constexpr, SIGMOID: tl.constexpr, MAMBA: tl.constexpr, STEPS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """A program keeps one head's S in registers. Each token reads it and the earlier tokens' updates separately."""
    CONVOLVED: tl.constexpr = 2 * KEY_HEADS * K + HEADS * V
    CONV_DIM: tl.constexpr = 2 * K + V
    head, sequence = tl.program_id(0), tl.program_id(1)
    keys, values = tl.arange(0, K), tl.arange(0, V)
    channels, columns = head_channels(head, KEY_HEADS, HEADS, K, V)
    inside = channels < CONV_DIM
    pdl_trigger(PDL)
    taps, log_rate, bias, norm_weights = _head_weights(
        weights, head, columns, inside, CONVOLVED, HEADS, K, V, TAPS, BOUND, MAMBA
    )
    if PDL:
        _prefetch_states(states, strides, pages + sequence, page_count, head, K, V, TAPS, TAIL, True)
    pdl_wait(PDL)
    conv_state, ssm_state, journal = head_states(states, strides, tl.load(pages + sequence), head, K, V, TAPS, TAIL)
    inputs, steps = (), ()  # type: tuple, tuple
    for tap in tl.static_range(TAPS - 1):
        inputs += (tl.load(conv_state + tap * CONV_DIM + channels, inside, 0.0),)
    for number in tl.static_range(STEPS):
        row = number * tl.num_programs(1) + sequence
        own = qkvz + row * (CONVOLVED + (HEADS * V if BOUND is None else 0))
        inputs += (tl.load(own + columns, inside, 0.0),)
        steps += (
            (row, _token_gates(own, ba, row, head, values, log_rate, bias, CONVOLVED, HEADS, K, V, BOUND, MAMBA)),
        )
    state = tl.load(ssm_state + keys[:, None] * V + values).to(tl.float32)
    state = updated(state, keys, journal, journal_length(journal, K, V, TAIL), K, V, TAIL)
    places = tl.arange(0, max(JOURNAL, triton.next_power_of_2(STEPS)))[:, None]
    queued_k, queued_v = tl.zeros([places.shape[0], K], tl.float32), tl.zeros([places.shape[0], V], tl.float32)
    kept = 1.0
    for number in tl.static_range(STEPS):
        row, own_gates = steps[number]
        z, beta, log_decay = own_gates
        mixed = mix(inputs[number : number + TAPS], taps)
        q, k, v = tl.gather(mixed, keys, 0), tl.gather(mixed, K + keys, 0), tl.gather(mixed, 2 * K + values, 0)
        q_scale, k_scale, qk = (1.0, 1.0, tl.sum(q * k)) if MAMBA else _scales(q, k)
        if BOUND is None:
            kept, queued_v = kept * tl.exp(log_decay), queued_v * tl.exp(log_decay)
            by_query, by_key = _folded(state * q[:, None]) * kept, _folded(state * k[:, None]) * kept
        else:
            kept, queued_k = kept * tl.exp(log_decay), queued_k * tl.exp(log_decay)
            by_query, by_key = _folded(state * (q * kept)[:, None]), _folded(state * (k * kept)[:, None])
        if number:
            by_query += _folded(tl.sum(queued_k * q, 1, keep_dims=True) * queued_v)
            by_key += _folded(tl.sum(queued_k * k, 1, keep_dims=True) * queued_v)
        written = beta * (v if MAMBA else v - _total(by_key) * k_scale)
        read = _total(by_query) * q_scale + qk * written
        queued_k = tl.where(places == number, k * k_scale, queued_k)
        queued_v = tl.where(places == number, written, queued_v)
        target = out + (row * HEADS + head) * V + values
        tl.store(target, read + norm_weights * v if MAMBA else gated_norm(read, z, norm_weights, eps, SIGMOID))
        place = (sequence * HEADS + head) * STEPS + number
        tl.store(drafts[0] + place * CONV_DIM + channels, inputs[TAPS - 1 + number], inside)
        _store_update(drafts[1] + place * (K + V + TAIL), k * k_scale, written, log_decay, K, V, TAIL)


@triton.jit(do_not_specialize=["draft_sequences"])
def _commit(
    states, strides, spacings, pages, pending, draft_sequences, counts,
    HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, TAPS: tl.constexpr, STEPS: tl.constexpr,
    TAIL: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    CONV_DIM: tl.constexpr = 2 * K + V
    head, sequence, layer = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    pdl_sync(PDL)
    count = tl.load(counts + sequence).to(tl.int32)
    if count:
        own = (states[0] + layer * spacings[0], states[1] + layer * spacings[1], states[2] + layer * spacings[2])
        page = tl.load(pages + sequence)
        conv_state, ssm_state, journal = head_states(own, strides, page, head, K, V, TAPS, TAIL)
        first = ((layer * draft_sequences + sequence) * HEADS + head) * STEPS
        channels = tl.arange(0, triton.next_power_of_2(CONV_DIM))
        shift_conv(conv_state, pending[0] + first * CONV_DIM + channels, count, channels, CONV_DIM, CONV_DIM, TAPS)
        updates = pending[1] + first * (K + V + TAIL)
        flush_journal(ssm_state, journal, journal_length(journal, K, V, TAIL), updates, count, K, V, TAIL, ROWS)


class _TritonDeltaNet(DeltaNet):
    def unsupported_reason(self) -> str | None:
        if any(dim not in (16, 32, 64, 128) for dim in (self.key_dim, self.value_dim)):
            return f"it needs heads of 16, 32, 64 or 128 channels, not {self.key_dim} and {self.value_dim}"
        return None


class DecodeTile(NamedTuple):
    rows: int  # Of S, held at once.
    warps: int
    registers: int
    fetch: int  # What to prefetch into L2 before `pdl_wait`: 0 for nothing, 1 for the SSM state, 2 for all states.


class TritonDeltaDecode(_TritonDeltaNet, DeltaDecode):
    """The SSM state is read for every token, but written only when the journal is full."""

    def tile(self, tokens: int) -> DecodeTile:
        if tokens * self.heads <= 2 * num_sms(self.device):
            return DecodeTile(64, 4, 255, 2)
        return DecodeTile(32, 4, 128, 0)

    def __call__(
        self, qkvz: Tensor, ba: Tensor, weights: DeltaWeights, states: DeltaStates, plan: Tensor, out: Tensor
    ) -> None:
        tile = self.tile(len(plan))
        _decode[(self.heads, len(plan))](
            qkvz, ba, tuple(weights), *with_strides(states), plan, len(states.ssm_state), out, self.eps,
            self.key_heads, self.heads, self.key_dim, self.value_dim, self.taps, self.tail, self.decay_bound,
            self.sigmoid_gate, self.mamba, min(tile.rows, self.key_dim), tile.fetch,
            num_warps=tile.warps, maxnreg=tile.registers, **pdl_args(self.device),
        )  # fmt: skip


class TritonDeltaDrafts(_TritonDeltaNet, DeltaDrafts):
    warps = 8
    commit_rows, commit_warps = 64, 4

    def __call__(
        self, qkvz: Tensor, ba: Tensor, weights: DeltaWeights, states: DeltaStates, plan: Tensor, out: Tensor,
        drafts: DraftUpdates,
    ) -> None:  # fmt: skip
        _try_drafts[(self.heads, len(plan))](
            qkvz, ba, tuple(weights), *with_strides(states), plan, len(states.ssm_state), out, tuple(drafts), self.eps,
            self.key_heads, self.heads, self.key_dim, self.value_dim, self.taps, self.tail, self.decay_bound,
            self.sigmoid_gate, self.mamba, self.steps, num_warps=self.warps, **pdl_args(self.device),
        )  # fmt: skip

    def commit(self, layers: DeltaStates, plan: Tensor, pending: DraftUpdates, counts: Tensor) -> None:
        _commit[(self.heads, len(plan), len(layers.ssm_state))](
            *with_strides(layers), tuple(each.stride(0) for each in layers), plan, tuple(pending),
            pending.inputs.shape[1], counts, self.heads, self.key_dim, self.value_dim, self.taps, self.steps,
            self.tail, min(self.commit_rows, self.key_dim), num_warps=self.commit_warps, **pdl_args(self.device),
        )  # fmt: skip
