"""The gated delta net (linear attention), from its projections to its normed output.

A row of `qkvz` holds all queries, all keys, all values and all output gates. A row of `ba` holds each head's beta, then
each head's time step. A head here is a value head, and neighbouring heads share a query and a key.

The decay may be by key channel, as in Kimi Delta Attention (KDA). Its output gates are low-rank, like its time steps,
so they are not in `qkvz`: a row of `ba` then holds each key channel's time step, the output gates, and the betas.

Mamba-2 is the rule without its delta: a token writes its value times its time step, whatever S recalls for its key.
Queries and keys are not normed, `ba` has only the time steps, and the output is what the query reads plus a share of
the value. The layer gates and norms that.

A sequence has one page of each state. A token's update of the SSM state S is a key k, a value u and a log decay g,
which make it S e^g + k u^T. To save memory traffic, a kernel may buffer updates in a journal, and write `ssm_state`
only when that is full. Page 0 is for padding tokens: it may hold anything, but its journal stays empty.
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
_CHUNK_BY_CHANNEL = 16  # The reference then takes a chunk's keys one at a time.
UNIT_EPS = 1e-6  # Of the L2 norm of queries and keys.
JOURNAL = 8  # The journal's capacity in updates. It is flushed when it fills.
UPDATE_TAIL = 8  # A head's log decay, and padding to 32 bytes.


class DeltaWeights(NamedTuple):
    convolution: Tensor  # [taps, queries + keys + values], oldest input first. In Mamba-2, then the bias.
    # [2, heads * decays] in float32: the log of the decay rate, and the time step's bias. In Mamba-2, then D.
    rates: Tensor
    norm_weight: Tensor  # [value_dim] in float32.


class DeltaStates(NamedTuple):
    # [pages, heads, taps - 1, query + key + value]: the convolution's latest inputs. Each head has its own copy of its
    # query's and key's, so that heads never write what another reads.
    conv_state: Tensor
    ssm_state: Tensor  # [pages, heads, key_dim, value_dim]: S, before the journal's updates.
    # [pages, heads, JOURNAL, key + value + tail] in float32, oldest first. An empty entry's tail starts with 0.
    journal: Tensor


class DraftUpdates(NamedTuple):
    """What draft tokens would add to the conv state and the journal, as [sequences, heads, steps, channels]."""

    inputs: Tensor
    updates: Tensor


@dataclass(frozen=True, kw_only=True)
class DeltaNet(Op):
    """`plan` runs once a step, and its result serves every layer."""

    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    taps: int
    eps: float
    ssm_dtype: torch.dtype
    sigmoid_gate: bool = False  # Otherwise the output gate is a SiLU.
    decay_bound: float | None = None  # If set, the decay is by key channel, and its log is this times a sigmoid.
    mamba: bool = False

    @property
    def decays(self) -> int:
        """For each head."""
        return self.key_dim if self.decay_bound else 1

    @property
    def tail(self) -> int:
        """The part of an update that has its log decays."""
        return self.key_dim if self.decay_bound else UPDATE_TAIL

    @property
    def input_dims(self) -> tuple[int, int]:
        """The widths of `qkvz` and `ba`."""
        gates, steps = self.heads * self.value_dim, self.heads * (self.decays + (not self.mamba))
        return (self.convolved, steps + gates) if self.decay_bound else (self.convolved + gates, steps)

    @property
    def rounds_to(self) -> torch.dtype:
        return max(self.dtype, self.ssm_dtype, key=lambda dtype: torch.finfo(dtype).eps)

    @property
    def convolved(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.heads * self.value_dim

    @property
    def conv_shape(self) -> tuple[int, ...]:
        return self.heads, self.taps - 1, 2 * self.key_dim + self.value_dim

    @property
    def ssm_shape(self) -> tuple[int, ...]:
        return self.heads, self.key_dim, self.value_dim

    @property
    def journal_shape(self) -> tuple[int, ...]:
        return self.heads, JOURNAL, self.key_dim + self.value_dim + self.tail

    def _updated(self, state: Tensor, update: Tensor) -> Tensor:
        k, u, tail = update[..., None, :].split([self.key_dim, self.value_dim, self.tail], dim=-1)
        return torch.addcmul(state * tail[..., : self.decays].mT.exp(), k.mT, u)

    def _ssm_state(self, states: DeltaStates, pages: Tensor | slice) -> Tensor:
        """S, with the journal's updates."""
        k, u, tail = states.journal[pages].split([self.key_dim, self.value_dim, self.tail], dim=-1)
        is_queued = tail[..., :1] != 0
        log_decays = tail[..., : self.decays] * is_queued
        kept = functional.pad(log_decays.flip(-2).cumsum(-2).flip(-2), (0, 0, 0, 1)).exp()
        queued = (k * kept[..., 1:, :]).mT @ (u * is_queued)
        return queued.addcmul_(states.ssm_state[pages], kept[..., :1, :].mT)

    def _write(self, states: DeltaStates, pages: Tensor, conv_state: Tensor, state: Tensor) -> None:
        states.conv_state[pages], states.ssm_state[pages] = conv_state, state.to(self.ssm_dtype)
        states.journal.index_fill_(0, pages.long(), 0)

    def _by_head(self, rows: Tensor) -> Tensor:
        """[heads, rows, query + key + value]."""
        keys = self.key_heads * self.key_dim
        shared = rows[:, : 2 * keys].unflatten(1, (2, self.key_heads, self.key_dim))
        q, k = shared.repeat_interleave(self.heads // self.key_heads, dim=2).unbind(1)
        return torch.cat([q, k, rows[:, 2 * keys : self.convolved].unflatten(1, (self.heads, -1))], -1).transpose(0, 1)

    def _convolve(self, inputs: Tensor, weights: DeltaWeights) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, from [..., heads, conv state + tokens, query + key + value]."""
        taps, tokens = self._by_head(weights.convolution).float(), inputs.shape[-2] - self.taps + 1
        mixed = inputs[..., :tokens, :] * taps[:, :1]
        for tap in range(1, self.taps):
            mixed.addcmul_(inputs[..., tap : tap + tokens, :], taps[:, tap, None])
        if self.mamba:
            mixed += taps[:, -1:]
        q, k, v = functional.silu(mixed, inplace=True).split([self.key_dim, self.key_dim, self.value_dim], dim=-1)
        if self.mamba:
            return q, k, v
        q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + UNIT_EPS) for x in (q, k))
        return q * self.key_dim**-0.5, k, v

    def _gates(self, ba: Tensor, weights: DeltaWeights) -> tuple[Tensor, Tensor]:
        """Beta as [tokens, heads, 1], and the log of the decay as [tokens, heads, decays]."""
        ba, (log_rate, bias) = ba.float(), weights.rates[:2]
        if self.mamba:
            step = functional.softplus(ba + bias)
            return step[..., None], (-log_rate.exp() * step)[..., None]
        if self.decay_bound:
            b, a = ba[:, -self.heads :], ba[:, : len(bias)]
            log_decay = self.decay_bound * (log_rate.exp() * (a + bias)).sigmoid()
        else:
            b, a = ba.chunk(2, dim=-1)
            log_decay = -log_rate.exp() * functional.softplus(a + bias)
        return b.sigmoid()[..., None], log_decay.unflatten(1, (self.heads, -1))

    def _written(self, beta: Tensor, v: Tensor, recalled: Tensor) -> Tensor:
        return beta * (v if self.mamba else v - recalled)

    def _output(self, read: Tensor, v: Tensor, qkvz: Tensor, ba: Tensor, weights: DeltaWeights) -> Tensor:
        """`read` and `v` are [tokens, heads, value_dim]."""
        if self.mamba:
            return (read + weights.rates[2, :, None] * v).flatten(1)
        z = ba[:, self.heads * self.decays : -self.heads] if self.decay_bound else qkvz[:, self.convolved :]
        gate = z.float().sigmoid() if self.sigmoid_gate else functional.silu(z.float())
        return rms_norm(read, weights.norm_weight, self.eps).flatten(1) * gate

    def _random_inputs(self, random: RandomInputs, rows: int) -> tuple[Tensor, Tensor, DeltaWeights]:
        # With slow decays, an early chunk's error shows in a late one, and outputs stay well above their rounding.
        rates = random.normal(2 + self.mamba, self.heads * self.decays, std=0.4) - 1.5
        if self.decay_bound:  # Most channels are slow, and a few stay at the bound.
            rates[0].add_(1.5)
            rates[1].mul_(12).add_(13)
        convolution = random.normal(self.taps + self.mamba, self.convolved, dtype=self.dtype, std=0.5)
        qkvz, ba = (random.normal(rows, dim, dtype=self.dtype) for dim in self.input_dims)
        return qkvz, ba, DeltaWeights(convolution, rates, random.normal(self.value_dim))

    def _random_states(self, random: RandomInputs, pages: int) -> DeltaStates:
        """Journals of every length, and the longest in the last head."""
        journal = random.normal(pages, *self.journal_shape, std=0.2)
        lengths = random.integers(JOURNAL, pages, self.heads, 1)
        lengths[:, -1], lengths[0] = JOURNAL - 1, 0
        journal[..., -self.tail :].abs_().add_(0.01).neg_()[..., 0].mul_(
            torch.arange(JOURNAL, device=self.device) < lengths
        )
        inputs = self._by_head(random.normal(pages * (self.taps - 1), self.convolved, dtype=self.dtype))
        conv_state = inputs.unflatten(1, (pages, -1)).transpose(0, 1).contiguous()
        return DeltaStates(conv_state, random.normal(pages, *self.ssm_shape, dtype=self.ssm_dtype, std=0.1), journal)

    def _comparable(self, states: DeltaStates) -> tuple[Tensor, Tensor]:
        """The states of all pages but page 0, with the journal applied: kernels may flush it at different times."""
        return states.conv_state[1:], self._ssm_state(states, slice(1, None)).flatten(2)


@dataclass(frozen=True, kw_only=True)
class DeltaDecode(DeltaNet):
    """Decodes the first rows, each of which is one sequence's token."""

    name = "delta_decode"
    largest_trial = 64

    def plan(self, page_table: Tensor, slots: Tensor) -> Tensor:
        return page_table[:, 0].index_select(0, slots)

    def __call__(
        self, qkvz: Tensor, ba: Tensor, weights: DeltaWeights, states: DeltaStates, plan: Tensor, out: Tensor
    ) -> None:
        rows = slice(len(plan))
        inputs = torch.cat([states.conv_state[plan], self._by_head(qkvz[rows]).transpose(0, 1)[:, :, None]], dim=2)
        q, k, v = self._convolve(inputs, weights)
        beta, log_decay = (gate[..., None] for gate in self._gates(ba[rows], weights))
        state = self._ssm_state(states, plan).mul_(log_decay.exp())
        state.addcmul_(k.mT, self._written(beta, v, k @ state))
        self._write(states, plan, inputs[:, :, 1:], state)
        out[rows] = self._output((q @ state)[:, :, 0], v[:, :, 0], qkvz[rows], ba[rows], weights)

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        plan = self.plan(1 + random.permutation(tokens + 1)[:, None], random.permutation(tokens + 1)[:tokens])
        states = self._random_states(random, tokens + 2)
        out = random.poisoned(tokens, self.heads * self.value_dim, dtype=self.dtype)
        self(*self._random_inputs(random, tokens), states, plan, out)
        return out, *self._comparable(states)


@dataclass(frozen=True, kw_only=True)
class DeltaDrafts(DeltaNet):
    """Verifies drafts: `steps` tokens for each sequence, with a decode's plan. The states change only in `commit`."""

    name = "delta_drafts"
    largest_trial = 8
    steps: int

    def draft_shapes(self, sequences: int) -> list[tuple[int, ...]]:
        return [(sequences, self.heads, self.steps, shape[-1]) for shape in (self.conv_shape, self.journal_shape)]

    def __call__(
        self, qkvz: Tensor, ba: Tensor, weights: DeltaWeights, states: DeltaStates, plan: Tensor, out: Tensor,
        drafts: DraftUpdates,
    ) -> None:  # fmt: skip
        count, state = len(plan), self._ssm_state(states, plan)
        inputs = self._by_head(qkvz[: self.steps * count]).unflatten(1, (self.steps, count)).permute(2, 0, 1, 3)
        drafts.inputs[:count] = inputs
        convolved = self._convolve(torch.cat([states.conv_state[plan], inputs], dim=2), weights)
        for number in range(self.steps):
            rows, update = slice(number * count, (number + 1) * count), drafts.updates[:count, :, number]
            q, k, v = (each[:, :, number, None] for each in convolved)
            beta, log_decay = (gate[..., None] for gate in self._gates(ba[rows], weights))
            written = self._written(beta, v, k * log_decay.mT.exp() @ state)
            update[:] = torch.cat([k, written, log_decay.mT.expand(-1, -1, -1, self.tail)], dim=-1)[:, :, 0]
            state = self._updated(state, update)
            out[rows] = self._output((q @ state)[:, :, 0], v[:, :, 0], qkvz[rows], ba[rows], weights)

    def commit(self, layers: DeltaStates, plan: Tensor, pending: DraftUpdates, counts: Tensor) -> None:
        """Advances each sequence by its accepted count. The states and the updates have a first axis of layers."""
        counts = counts[:, None, None, None]
        places = counts + torch.arange(self.taps - 1, device=self.device)[:, None]
        for *own, inputs, updates in zip(*layers, *pending, strict=True):
            states = DeltaStates(*own)
            state = self._ssm_state(states, plan)
            inputs = torch.cat([states.conv_state[plan], inputs[: len(plan)]], dim=2)
            for number in range(self.steps):
                state = torch.where(number < counts, self._updated(state, updates[: len(plan), :, number]), state)
            self._write(states, plan, inputs.take_along_dim(places, dim=2), state)

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        """Here `tokens` counts sequences. It runs two layers."""
        plan, pages = 1 + random.permutation(tokens + 1)[:tokens], tokens + 2
        apart = [self._random_states(random, pages) for _ in range(2)]
        layers = DeltaStates(*(torch.stack(pair, dim=1).transpose(0, 1) for pair in zip(*apart, strict=True)))
        shapes = zip(self.draft_shapes(tokens), (self.dtype, torch.float32), strict=True)
        pending = DraftUpdates(*(random.poisoned(2, *shape, dtype=dtype) for shape, dtype in shapes))
        out = random.poisoned(2, self.steps * tokens, self.heads * self.value_dim, dtype=self.dtype)
        states = [DeltaStates(*own) for own in zip(*layers, strict=True)]
        for own, read, *drafts in zip(states, out, *pending, strict=True):
            self(*self._random_inputs(random, len(read)), own, plan, read, DraftUpdates(*drafts))
        self.commit(layers, plan, pending, (torch.arange(tokens, device=self.device) + 2) % (self.steps + 1))
        return out, *self._comparable(states[0]), *self._comparable(states[1])


@dataclass(frozen=True, kw_only=True)
class DeltaPrefill(DeltaNet):
    """Spans of tokens, each continuing from its sequence's state."""

    name = "delta_prefill"
    largest_trial = 2048

    def plan(self, page_table: Tensor, spans: list[Span], first_row: int) -> Any:
        runs = []
        for span in spans:
            runs.append((slice(first_row, first_row + span.count), page_table[span.slot, :1]))
            first_row += span.count
        return runs

    def __call__(
        self, qkvz: Tensor, ba: Tensor, weights: DeltaWeights, states: DeltaStates, plan: Any, out: Tensor
    ) -> None:
        for rows, page in plan:
            inputs = torch.cat([states.conv_state[page][0], self._by_head(qkvz[rows])], dim=1)
            beta, log_decay = (gate.transpose(0, 1) for gate in self._gates(ba[rows], weights))
            q, k, v = self._convolve(inputs, weights)
            read, state = _by_chunks(self._ssm_state(states, page)[0], q, k, v, beta, log_decay, erases=not self.mamba)
            self._write(states, page, inputs[:, rows.stop - rows.start :], state)
            out[rows] = self._output(read.transpose(0, 1), v.transpose(0, 1), qkvz[rows], ba[rows], weights)

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        short, third = min(tokens // 3, 2), tokens // 3
        spans = [Span(2, 0, third), Span(0, 0, short), Span(1, 0, tokens - third - short)]
        plan = self.plan(1 + random.permutation(4)[:, None], [span for span in spans if span.count], 1)
        states = self._random_states(random, 5)
        out = random.poisoned(1 + tokens, self.heads * self.value_dim, dtype=self.dtype)
        self(*self._random_inputs(random, 1 + tokens), states, plan, out)
        return out[1:], *self._comparable(states)


def _by_chunks(state: Tensor, *per_token: Tensor, erases: bool = True) -> tuple[Tensor, Tensor]:
    """The delta rule over [heads, tokens, channels]. Returns what each query reads, and the last state.

    What a token writes depends on the writes before it in its chunk, which makes a triangular system. Its solution is
    `own - erase @ S` for the S at the chunk's start, so only S has to go from chunk to chunk.
    """
    tokens = per_token[0].shape[1]
    size = min(tokens, CHUNK if per_token[-1].shape[-1] == 1 else _CHUNK_BY_CHANNEL)
    q, k, v, beta, log_decay = (
        functional.pad(x, (0, 0, 0, -tokens % size)).unflatten(1, (-1, size)).transpose(0, 1) for x in per_token
    )
    log_kept = log_decay.cumsum(-2)
    (overlaps, scores), kept = _decayed_products(torch.stack([k, q]), k, log_kept), log_kept.exp()
    own, erase = torch.linalg.solve_triangular(
        erases * beta * overlaps, beta * torch.cat([v, erases * kept * k], dim=-1), upper=False, unitriangular=True
    ).split([v.shape[-1], k.shape[-1]], dim=-1)
    q, k = kept * q, (log_kept[..., -1:, :] - log_kept).exp() * k
    read = []
    for chunk in range(len(q)):
        written = torch.baddbmm(own[chunk], erase[chunk], state, alpha=-1)
        read.append(torch.baddbmm(q[chunk] @ state, scores[chunk], written))
        state = torch.baddbmm(kept[chunk, :, -1:].mT * state, k[chunk].mT, written)
    return torch.cat(read, dim=1)[:, :tokens], state


def _decayed_products(readers: Tensor, k: Tensor, log_kept: Tensor) -> Tensor:
    """The dot product of each reader with each key up to its own, after the decay between the two."""
    if log_kept.shape[-1] == 1:
        return (log_kept - log_kept.mT).tril().exp().tril() * (readers @ k.mT)
    pairs = zip(k.split(1, dim=-2), log_kept.split(1, dim=-2), strict=True)
    columns = [(readers * (key * (log_kept - own).clamp(max=0).exp())).sum(-1) for key, own in pairs]
    return torch.stack(columns, dim=-1).tril()
