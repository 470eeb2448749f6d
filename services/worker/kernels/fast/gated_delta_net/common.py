"""What the gated delta net's Triton kernels share.

BOUND is the op's `decay_bound`, and TAIL its `tail`. With a decay by channel, BOUND is not None, and TAIL equals K.
MAMBA is its `mamba`.
"""

import triton
import triton.language as tl

from trunkline.worker.kernels.ops import gated_delta_net

JOURNAL = tl.constexpr(gated_delta_net.JOURNAL)
UNIT_EPS = tl.constexpr(gated_delta_net.UNIT_EPS)


@triton.jit
def head_columns(head, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr):
    """Where a head's query, key and value start in a row of `qkvz`."""
    query = head // (HEADS // KEY_HEADS) * K
    return query, KEY_HEADS * K + query, 2 * KEY_HEADS * K + head * V


@triton.jit
def mix(inputs, taps):
    """The convolution and its activation. Callers load every tap first, so that the loads overlap."""
    total = inputs[0].to(tl.float32) * taps[0].to(tl.float32)
    for tap in tl.static_range(1, len(inputs)):
        total += inputs[tap].to(tl.float32) * taps[tap].to(tl.float32)
    if len(taps) > len(inputs):  # The bias.
        total += taps[len(inputs)].to(tl.float32)
    return _silu(total)


@triton.jit
def _silu(x):
    return x * tl.sigmoid(x)


@triton.jit
def _softplus(x):
    return tl.maximum(x, 0.0) + tl.log(1 + tl.exp(-tl.abs(x)))


@triton.jit
def mamba_gates(steps, inside, log_rate, bias):
    """As `gates`. Beta is the time step."""
    step = tl.where(inside, _softplus(tl.load(steps, inside, 0.0).to(tl.float32) + bias), 0.0)
    return step, -tl.exp(log_rate) * step


@triton.jit
def gates(ba, inside, log_rate, bias, HEADS: tl.constexpr):
    """Beta and the log of the decay. Both are 0 where masked, which leaves the state as it is."""
    b, a = tl.load(ba, inside, 0.0).to(tl.float32), tl.load(ba + HEADS, inside, 0.0).to(tl.float32) + bias
    step = _softplus(a)
    return tl.where(inside, tl.sigmoid(b), 0.0), tl.where(inside, -tl.exp(log_rate) * step, 0.0)


@triton.jit
def channel_columns(ba, row, head, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr):
    """With a decay by channel: where a head's time steps, output gates and beta start in a row of `ba`."""
    ba += row.to(tl.int64) * (HEADS * (K + V + 1))
    return ba + head * K, ba + HEADS * K + head * V, ba + HEADS * (K + V) + head


@triton.jit
def channel_decays(steps, inside, log_rate, bias, BOUND: tl.constexpr):
    """The logs of the decays, which are 0 where masked."""
    a = tl.load(steps, inside, 0.0).to(tl.float32) + bias
    return tl.where(inside, BOUND * tl.sigmoid(tl.exp(log_rate) * a), 0.0)


@triton.jit
def gated_norm(read, z, norm_weight, eps, SIGMOID: tl.constexpr):
    normed = read * tl.rsqrt(tl.sum(read * read, -1, keep_dims=True) / read.shape[-1] + eps) * norm_weight
    return normed * (tl.sigmoid(z) if SIGMOID else _silu(z))


@triton.jit
def head_channels(head, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr):
    """A head's channels of the conv state, and their columns in `qkvz`."""
    q_at, k_at, v_at = head_columns(head, KEY_HEADS, HEADS, K, V)
    channels = tl.arange(0, triton.next_power_of_2(2 * K + V))
    return channels, channels + tl.where(channels < K, q_at, tl.where(channels < 2 * K, k_at - K, v_at - 2 * K))


@triton.jit
def shift_conv(conv_state, inputs, count, channels, ROW: tl.constexpr, CONV_DIM: tl.constexpr, TAPS: tl.constexpr):
    """Appends `count` rows of inputs to a head's conv state, which keeps the last TAPS - 1."""
    places = tl.arange(0, triton.next_power_of_2(TAPS))[:, None]
    source, inside = count - (TAPS - 1) + places, (places < TAPS - 1) & (channels < CONV_DIM)
    older = tl.load(conv_state + (count + places) * CONV_DIM + channels, inside & (source < 0))
    newer = tl.load(inputs + source.to(tl.int64) * ROW, inside & (source >= 0))
    tl.debug_barrier()
    tl.store(conv_state + places * CONV_DIM + channels, tl.where(source < 0, older, newer), inside)


@triton.jit
def head_states(states, strides, page, head, K: tl.constexpr, V: tl.constexpr, TAPS: tl.constexpr, TAIL: tl.constexpr):
    """Where a head's conv state, SSM state and journal start."""
    page = page.to(tl.int64)
    return (
        states[0] + page * strides[0] + head * ((TAPS - 1) * (2 * K + V)),
        states[1] + page * strides[1] + head * (K * V),
        states[2] + page * strides[2] + head * (JOURNAL * (K + V + TAIL)),
    )


def with_strides(states: gated_delta_net.DeltaStates) -> tuple[tuple, tuple[int, ...]]:
    """The first two arguments of `head_states`."""
    return tuple(states), tuple(each.stride(-4) for each in states)


@triton.jit
def log_decays_at(journal, places, K: tl.constexpr, V: tl.constexpr, TAIL: tl.constexpr):
    return journal + places * (K + V + TAIL) + K + V


@triton.jit
def journal_length(journal, K: tl.constexpr, V: tl.constexpr, TAIL: tl.constexpr):
    return tl.sum((tl.load(log_decays_at(journal, tl.arange(0, JOURNAL), K, V, TAIL)) != 0).to(tl.int32))


@triton.jit
def updated(state, keys, updates, count, K: tl.constexpr, V: tl.constexpr, TAIL: tl.constexpr):
    """The given rows of S, after the given number of journal updates."""
    for place in range(count):
        update = updates + place * (K + V + TAIL)
        k, u = tl.load(update + keys), tl.load(update + K + tl.arange(0, V))
        log_decay = tl.load(update + K + V + keys)[:, None] if TAIL == K else tl.load(update + K + V)
        state = state * tl.exp(log_decay) + k[:, None] * u
    return state


@triton.jit
def flush_journal(
    ssm_state, journal, queued, updates, count, K: tl.constexpr, V: tl.constexpr, TAIL: tl.constexpr, ROWS: tl.constexpr
):
    """Applies the journal's updates to the SSM state, then `count` more from `updates`, and empties the journal."""
    for first in range(0, K, ROWS):
        keys = first + tl.arange(0, ROWS)
        places = ssm_state + keys[:, None] * V + tl.arange(0, V)
        state = updated(tl.load(places).to(tl.float32), keys, journal, queued, K, V, TAIL)
        if updates is not None:
            state = updated(state, keys, updates, count, K, V, TAIL)
        tl.store(places, state, eviction_policy="evict_first")
    tl.debug_barrier()
    tl.store(log_decays_at(journal, tl.arange(0, JOURNAL), K, V, TAIL), 0.0)
