"""The gated delta net, from its projections to its normed output.

A row of `qkvz` holds all queries, all keys, all values and all output gates. A row of `ba` holds each head's write
strength, then each head's time step. A head here is a value head, and neighbours share a query and a key.

A sequence has one block of each state. `memory` is S: [blocks, heads, key_dim, value_dim]. `history` is the latest
inputs of the convolution: [blocks, heads, taps - 1, query + key + value]. Each head has its own copy of its query's and
key's, so that heads never write what another reads.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from trunkline.worker.kernels.ops.attention import Span
from trunkline.worker.kernels.ops.base import Op, RandomInputs
from trunkline.worker.kernels.ops.dense import rms_norm

CHUNK = 64
UNIT_EPS = 1e-6  # Of the L2 norm of queries and keys.


class DeltaWeights(NamedTuple):
    convolution: Tensor  # [taps, queries + keys + values], oldest input first.
    rates: Tensor  # [2, heads] in float32: the log of the decay rate, and the time step's bias.
    gain: Tensor  # [value_dim] in float32.


@dataclass(frozen=True, kw_only=True)
class DeltaNet(Op):
    """`plan` runs once a step, and its result serves every layer."""

    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    taps: int
    eps: float
    memory_dtype: torch.dtype

    @property
    def rounds_to(self) -> torch.dtype:
        return max(self.dtype, self.memory_dtype, key=lambda dtype: torch.finfo(dtype).eps)

    @property
    def convolved(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.heads * self.value_dim

    @property
    def history_shape(self) -> tuple[int, ...]:
        return self.heads, self.taps - 1, 2 * self.key_dim + self.value_dim

    @property
    def memory_shape(self) -> tuple[int, ...]:
        return self.heads, self.key_dim, self.value_dim

    def __call__(
        self, qkvz: Tensor, ba: Tensor, weights: DeltaWeights, history: Tensor, memory: Tensor, plan: Any, out: Tensor
    ) -> None:
        """Advances the states of the planned rows, and writes those rows of `out`."""
        raise NotImplementedError

    def _by_head(self, rows: Tensor) -> Tensor:
        """[heads, rows, query + key + value]."""
        keys = self.key_heads * self.key_dim
        shared = rows[:, : 2 * keys].unflatten(1, (2, self.key_heads, self.key_dim))
        q, k = shared.repeat_interleave(self.heads // self.key_heads, dim=2).unbind(1)
        return torch.cat([q, k, rows[:, 2 * keys : self.convolved].unflatten(1, (self.heads, -1))], -1).transpose(0, 1)

    def _convolve(self, inputs: Tensor, weights: DeltaWeights) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, from [..., heads, history + tokens, query + key + value]."""
        taps, tokens = self._by_head(weights.convolution).float(), inputs.shape[-2] - self.taps + 1
        mixed = inputs[..., :tokens, :] * taps[:, :1]
        for tap in range(1, self.taps):
            mixed.addcmul_(inputs[..., tap : tap + tokens, :], taps[:, tap, None])
        q, k, v = functional.silu(mixed, inplace=True).split([self.key_dim, self.key_dim, self.value_dim], dim=-1)
        q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + UNIT_EPS) for x in (q, k))
        return q * self.key_dim**-0.5, k, v

    def _gates(self, ba: Tensor, weights: DeltaWeights) -> tuple[Tensor, Tensor]:
        """The write strength and the log of the decay, as [tokens, heads]."""
        (b, a), (log_rate, bias) = ba.float().chunk(2, dim=-1), weights.rates
        return b.sigmoid(), -log_rate.exp() * functional.softplus(a + bias)

    def _gated_norm(self, read: Tensor, qkvz: Tensor, weights: DeltaWeights) -> Tensor:
        return rms_norm(read, weights.gain, self.eps).flatten(1) * functional.silu(qkvz[:, self.convolved :].float())

    def _run_randomly(self, random: RandomInputs, rows: int, blocks: int, plan: Any) -> tuple[Tensor, ...]:
        width = self.heads * self.value_dim
        history = random.normal(blocks, *self.history_shape, dtype=self.dtype)
        memory = random.normal(blocks, *self.memory_shape, dtype=self.memory_dtype, std=0.1)
        # Slow decays let an early chunk's mistake show in a late one, and keep reads well above their rounding.
        rates = random.normal(2, self.heads, std=0.4) - 1.5
        convolution = random.normal(self.taps, self.convolved, dtype=self.dtype, std=0.5)
        out = random.poisoned(rows, width, dtype=self.dtype)
        self(
            random.normal(rows, self.convolved + width, dtype=self.dtype),
            random.normal(rows, 2 * self.heads, dtype=self.dtype),
            DeltaWeights(convolution, rates, random.normal(self.value_dim)),
            history,
            memory,
            plan,
            out,
        )
        return out, history, memory.flatten(2)


@dataclass(frozen=True, kw_only=True)
class DeltaDecode(DeltaNet):
    """The first rows, each one token of its own sequence."""

    name = "delta_decode"

    def plan(self, page_table: Tensor, slots: Tensor) -> Tensor:
        return page_table[:, 0].index_select(0, slots)

    def __call__(
        self, qkvz: Tensor, ba: Tensor, weights: DeltaWeights, history: Tensor, memory: Tensor, plan: Any, out: Tensor
    ) -> None:
        rows = slice(len(plan))
        inputs = torch.cat([history[plan], self._by_head(qkvz[rows]).transpose(0, 1)[:, :, None]], dim=2)
        q, k, v = self._convolve(inputs, weights)
        strength, log_decay = (gate[..., None, None] for gate in self._gates(ba[rows], weights))
        state = memory[plan].float().mul_(log_decay.exp())
        state.addcmul_(k.mT, strength * (v - k @ state))
        history[plan], memory[plan] = inputs[:, :, 1:], state.to(memory.dtype)
        out[rows] = self._gated_norm((q @ state)[:, :, 0], qkvz[rows], weights)

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        plan = self.plan(random.permutation(tokens + 1)[:, None], random.permutation(tokens + 1)[:tokens])
        return self._run_randomly(random, tokens, tokens + 1, plan)


@dataclass(frozen=True, kw_only=True)
class DeltaPrefill(DeltaNet):
    """Runs of tokens, each going on from its sequence's state."""

    name = "delta_prefill"

    def plan(self, page_table: Tensor, spans: list[Span], first_row: int) -> Any:
        runs = []
        for span in spans:
            runs.append((slice(first_row, first_row + span.count), page_table[span.slot, :1]))
            first_row += span.count
        return runs

    def __call__(
        self, qkvz: Tensor, ba: Tensor, weights: DeltaWeights, history: Tensor, memory: Tensor, plan: Any, out: Tensor
    ) -> None:
        for rows, block in plan:
            inputs = torch.cat([history[block][0], self._by_head(qkvz[rows])], dim=1)
            strength, log_decay = (gate.T[..., None] for gate in self._gates(ba[rows], weights))
            read, state = _by_chunks(memory[block][0].float(), *self._convolve(inputs, weights), strength, log_decay)
            history[block], memory[block] = inputs[:, rows.stop - rows.start :], state.to(memory.dtype)
            out[rows] = self._gated_norm(read.transpose(0, 1), qkvz[rows], weights)

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        short, third = min(tokens // 3, 2), tokens // 3
        spans = [Span(2, 0, third), Span(0, 0, short), Span(1, 0, tokens - third - short)]
        plan = self.plan(random.permutation(4)[:, None], [span for span in spans if span.count], 1)
        out, *states = self._run_randomly(random, 1 + tokens, 4, plan)
        return out[1:], *states


def _by_chunks(state: Tensor, *per_token: Tensor) -> tuple[Tensor, Tensor]:
    """The delta rule over [heads, tokens, channels]. Returns what each query reads, and the last state.

    What a token writes depends on the writes before it in its chunk, which makes a triangular system. Its solution is
    `own - erase @ S` for the S at the chunk's start, so only S has to go from chunk to chunk.
    """
    tokens = per_token[0].shape[1]
    size = min(tokens, CHUNK)
    q, k, v, strength, log_decay = (
        functional.pad(x, (0, 0, 0, -tokens % size)).unflatten(1, (-1, size)).transpose(0, 1) for x in per_token
    )
    log_kept = log_decay.cumsum(-2)
    fade, kept = (log_kept - log_kept.mT).tril().exp().tril(), log_kept.exp()
    own, erase = torch.linalg.solve_triangular(
        strength * fade * (k @ k.mT), strength * torch.cat([v, kept * k], dim=-1), upper=False, unitriangular=True
    ).split([v.shape[-1], k.shape[-1]], dim=-1)
    scores, q, k = fade * (q @ k.mT), kept * q, fade[..., -1, :, None] * k
    read = []
    for chunk in range(len(q)):
        written = torch.baddbmm(own[chunk], erase[chunk], state, alpha=-1)
        read.append(torch.baddbmm(q[chunk] @ state, scores[chunk], written))
        state = torch.baddbmm(kept[chunk, :, -1:] * state, k[chunk].mT, written)
    return torch.cat(read, dim=1)[:, :tokens], state
