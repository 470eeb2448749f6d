"""The batch-invariant gated delta net: decodes, drafts and prompts all run the recurrence, a token at a time.

A chunked prefill would round by where its chunks end. Here the SSM state is rounded to its dtype after every token, and
the journal stays empty, so a state's bits depend only on the tokens before it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from trunkline.worker.kernels.fast.gated_delta_net.common import (
    JOURNAL,
    gated_norm,
    head_channels,
    head_states,
    journal_length,
    log_decays_at,
    mix,
    shift_conv,
    updated,
    with_strides,
)
from trunkline.worker.kernels.fast.gated_delta_net.decode import (
    _folded,
    _head_weights,
    _scales,
    _store_update,
    _token_gates,
    _total,
    _TritonDeltaNet,
)
from trunkline.worker.kernels.fast.runtime.launch import pdl_args, pdl_sync
from trunkline.worker.kernels.host_copy import upload
from trunkline.worker.kernels.ops.attention import Span
from trunkline.worker.kernels.ops.gated_delta_net import (
    DeltaDecode,
    DeltaDrafts,
    DeltaPrefill,
    DeltaStates,
    DeltaWeights,
    DraftUpdates,
)

# No FMA fusion, so that a step of the recurrence rounds the same in both kernels.
_LAUNCH = {"num_warps": 8, "enable_fp_fusion": False}


@triton.jit
def _load_state(ssm_state, journal, K: tl.constexpr, V: tl.constexpr, TAIL: tl.constexpr):
    keys = tl.arange(0, K)
    state = tl.load(ssm_state + keys[:, None] * V + tl.arange(0, V)).to(tl.float32)
    return updated(state, keys, journal, journal_length(journal, K, V, TAIL), K, V, TAIL)


@triton.jit
def _store_state(state, ssm_state, journal, K: tl.constexpr, V: tl.constexpr, TAIL: tl.constexpr):
    tl.debug_barrier()
    tl.store(ssm_state + tl.arange(0, K)[:, None] * V + tl.arange(0, V), state)
    tl.store(log_decays_at(journal, tl.arange(0, JOURNAL), K, V, TAIL), 0.0)


@triton.jit(do_not_specialize=["steps"])
def _recur(
    qkvz, ba, weights, states, strides, pages, spans, steps, out, drafts, eps,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, TAPS: tl.constexpr,
    TAIL: tl.constexpr, BOUND: tl.constexpr, SIGMOID: tl.constexpr, MAMBA: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """The rows are [steps, sequences]. If `steps` is 0, `spans` has each sequence's first row and count instead."""
    CONVOLVED: tl.constexpr = 2 * KEY_HEADS * K + HEADS * V
    CONV_DIM: tl.constexpr = 2 * K + V
    head, sequence = tl.program_id(0), tl.program_id(1)
    keys, values = tl.arange(0, K), tl.arange(0, V)
    channels, columns = head_channels(head, KEY_HEADS, HEADS, K, V)
    inside = channels < CONV_DIM
    taps, log_rate, bias, norm_weights = _head_weights(
        weights, head, columns, inside, CONVOLVED, HEADS, K, V, TAPS, BOUND, MAMBA
    )
    pdl_sync(PDL)
    first, count = (
        tl.load(spans + 2 * sequence, steps == 0, sequence),
        tl.load(spans + 2 * sequence + 1, steps == 0, steps),
    )
    conv_state, ssm_state, journal = head_states(states, strides, tl.load(pages + sequence), head, K, V, TAPS, TAIL)
    state, earlier = _load_state(ssm_state, journal, K, V, TAIL), ()  # type: tl.tensor, tuple
    for tap in tl.static_range(TAPS - 1):
        earlier += (tl.load(conv_state + tap * CONV_DIM + channels, inside, 0.0),)
    for number in range(count):
        row = (first + number * tl.where(steps == 0, 1, tl.num_programs(1))).to(tl.int64)
        own = qkvz + row * (CONVOLVED + (HEADS * V if BOUND is None else 0))
        inputs = earlier + (tl.load(own + columns, inside, 0.0),)  # noqa: RUF005
        z, beta, log_decay = _token_gates(
            own, ba, row, head, values, log_rate, bias, CONVOLVED, HEADS, K, V, BOUND, MAMBA
        )
        mixed, earlier = mix(inputs, taps), inputs[1:]
        q, k, v = tl.gather(mixed, keys, 0), tl.gather(mixed, K + keys, 0), tl.gather(mixed, 2 * K + values, 0)
        if not MAMBA:
            q_scale, k_scale, _ = _scales(q, k)
            q, k = q * q_scale, k * k_scale
        state *= tl.exp(log_decay if BOUND is None else log_decay[:, None])
        written = beta * (v if MAMBA else v - _total(_folded(state * k[:, None])))
        state = (state + k[:, None] * written).to(ssm_state.dtype.element_ty).to(tl.float32)
        read, target = _total(_folded(state * q[:, None])), out + (row * HEADS + head) * V + values
        tl.store(target, read + norm_weights * v if MAMBA else gated_norm(read, z, norm_weights, eps, SIGMOID))
        if drafts is not None:
            place = (sequence * HEADS + head) * steps + number
            tl.store(drafts[0] + place * CONV_DIM + channels, inputs[TAPS - 1], inside)
            _store_update(drafts[1] + place * (K + V + TAIL), k, written, log_decay, K, V, TAIL)
    if drafts is None:
        _store_state(state, ssm_state, journal, K, V, TAIL)
        for tap in tl.static_range(TAPS - 1):
            tl.store(conv_state + tap * CONV_DIM + channels, earlier[tap], inside)


@triton.jit(do_not_specialize=["draft_sequences"])
def _commit_in_turn(
    states, strides, spacings, pages, pending, draft_sequences, counts,
    HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, TAPS: tl.constexpr, STEPS: tl.constexpr,
    TAIL: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    CONV_DIM: tl.constexpr = 2 * K + V
    head, sequence, layer = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    own = (states[0] + layer * spacings[0], states[1] + layer * spacings[1], states[2] + layer * spacings[2])
    first, channels = (
        ((layer * draft_sequences + sequence) * HEADS + head) * STEPS,
        tl.arange(0, triton.next_power_of_2(CONV_DIM)),
    )
    pdl_sync(PDL)
    count = tl.load(counts + sequence).to(tl.int32)
    if count:
        conv_state, ssm_state, journal = head_states(own, strides, tl.load(pages + sequence), head, K, V, TAPS, TAIL)
        state = _load_state(ssm_state, journal, K, V, TAIL)
        for number in range(count):
            state = updated(state, tl.arange(0, K), pending[1] + (first + number) * (K + V + TAIL), 1, K, V, TAIL)
            state = state.to(ssm_state.dtype.element_ty).to(tl.float32)
        _store_state(state, ssm_state, journal, K, V, TAIL)
        shift_conv(conv_state, pending[0] + first * CONV_DIM + channels, count, channels, CONV_DIM, CONV_DIM, TAPS)


class _Sequences(NamedTuple):
    pages: Tensor
    spans: Tensor
    steps: int


class _Recurrence(_TritonDeltaNet):
    def _run(
        self, qkvz: Tensor, ba: Tensor, weights: DeltaWeights, states: DeltaStates, sequences: _Sequences, out: Tensor,
        drafts: DraftUpdates | None = None,
    ) -> None:  # fmt: skip
        _recur[(self.heads, len(sequences.pages))](
            qkvz, ba, tuple(weights), *with_strides(states), *sequences, out, drafts and tuple(drafts), self.eps,
            self.key_heads, self.heads, self.key_dim, self.value_dim, self.taps, self.tail, self.decay_bound,
            self.sigmoid_gate, self.mamba, **_LAUNCH, **pdl_args(self.device),
        )  # fmt: skip


class InvariantDeltaDecode(_Recurrence, DeltaDecode):
    def __call__(
        self, qkvz: Tensor, ba: Tensor, weights: DeltaWeights, states: DeltaStates, plan: Tensor, out: Tensor
    ) -> None:
        self._run(qkvz, ba, weights, states, _Sequences(plan, plan, 1), out)


class InvariantDeltaPrefill(_Recurrence, DeltaPrefill):
    def plan(self, page_table: Tensor, spans: list[Span], first_row: int) -> _Sequences:
        runs = []
        for span in spans:
            runs.append((first_row, span.count))
            first_row += span.count
        pages = page_table[:, 0].index_select(0, upload([span.slot for span in spans], torch.int32, self.device))
        return _Sequences(pages, upload(runs, torch.int32, self.device), 0)

    def __call__(
        self, qkvz: Tensor, ba: Tensor, weights: DeltaWeights, states: DeltaStates, plan: _Sequences, out: Tensor
    ) -> None:
        self._run(qkvz, ba, weights, states, plan, out)


class InvariantDeltaDrafts(_Recurrence, DeltaDrafts):
    def __call__(
        self, qkvz: Tensor, ba: Tensor, weights: DeltaWeights, states: DeltaStates, plan: Tensor, out: Tensor,
        drafts: DraftUpdates,
    ) -> None:  # fmt: skip
        self._run(qkvz, ba, weights, states, _Sequences(plan, plan, self.steps), out, drafts)

    def commit(self, layers: DeltaStates, plan: Tensor, pending: DraftUpdates, counts: Tensor) -> None:
        _commit_in_turn[(self.heads, len(plan), len(layers.ssm_state))](
            *with_strides(layers), tuple(each.stride(0) for each in layers), plan, tuple(pending),
            pending.inputs.shape[1], counts, self.heads, self.key_dim, self.value_dim, self.taps, self.steps,
            self.tail, **_LAUNCH, **pdl_args(self.device),
        )  # fmt: skip
