"""An embedding of each token's latest n-grams, which are hashed to rows of a table, and its way into the residual."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from trunkline.worker.kernels.ops.base import Op, RandomInputs
from trunkline.worker.kernels.ops.dense import rms_norm
from trunkline.worker.kernels.ops.mla import PagedEntries, random_cache, random_step

GATE_FLOOR = 1e-6  # Under the square root of a gate's magnitude.
_TRIAL_VOCABULARY = 5


class NgramTable(NamedTuple):
    rows: Tensor  # [rows, dim]. It may be in host memory, which is then pinned.
    scale: Tensor  # One float32 for all rows.
    multipliers: Tensor  # int64: one for the token, and one for each earlier token of the longest n-gram.
    ranges: Tensor  # int64 [2, heads]: how many rows each head has, and its first.


@dataclass(frozen=True, kw_only=True)
class NgramLookup(Op):
    """Each length of n-gram, from 2 up, has `heads_per_length` heads. An n-gram is padded with EOS past an EOS."""

    name = "ngram_lookup"
    graph_safe = False
    largest_trial = 256

    longest: int
    heads_per_length: int
    dim: int
    eos: int
    table_dtype: torch.dtype

    @property
    def heads(self) -> int:
        return (self.longest - 1) * self.heads_per_length

    def __call__(
        self, token_ids: Tensor, history: PagedEntries, table: NgramTable, slots: Tensor, positions: Tensor
    ) -> Tensor:
        """Appends the tokens to `history`, and returns their heads' rows side by side."""
        history.write(slots, positions, token_ids[:, None])
        hashes, has_ended = [token_ids.long() * table.multipliers[0]], torch.zeros_like(positions, dtype=torch.bool)
        for age in range(1, self.longest):
            earlier = history.read(slots, (positions - age).clamp(min=0))[:, 0].long()
            has_ended |= (positions < age) | (earlier == self.eos)
            hashes.append(hashes[-1] ^ earlier.masked_fill(has_ended, self.eos) * table.multipliers[age])
        by_head = torch.stack(hashes[1:], dim=1).repeat_interleave(self.heads_per_length, dim=1)
        rows = (by_head % table.ranges[0] + table.ranges[1]).flatten().to(table.rows.device)
        found = table.rows.index_select(0, rows).to(token_ids.device).float() * table.scale
        return found.to(self.dtype).view(len(token_ids), -1)

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        slots, positions, bound = random_step(random, tokens)
        history, first_id = random_cache(random, bound, 1, torch.float32), max(self.eos - 1, 0)
        history = history._replace(pages=first_id + random.integers(_TRIAL_VOCABULARY, *history.pages.shape))
        heads = torch.arange(self.heads, device=self.device)
        # The products need all 63 bits.
        multipliers = (2**63 - 1) // (first_id + _TRIAL_VOCABULARY) - random.integers(2**30, self.longest).long()
        rows = random.normal(100 * self.heads, self.dim).to(self.table_dtype)
        table = NgramTable(rows, random.normal(1), multipliers, torch.stack([97 - heads % 50, 100 * heads]))
        found = self(first_id + random.integers(_TRIAL_VOCABULARY, tokens), history, table, slots, positions)
        return found, history.pages


@dataclass(frozen=True, kw_only=True)
class NgramInject(Op):
    """Each stream gains the embedding's value times a gate, and a dilated convolution over the norms of those terms."""

    name = "ngram_inject"
    largest_trial = 256

    dim: int
    streams: int
    taps: int
    dilation: int
    eps: float

    def __call__(
        self,
        keys_and_value: Tensor,
        queries: Tensor,
        norms: Tensor,
        convolution: Tensor,
        inputs: PagedEntries,
        slots: Tensor,
        positions: Tensor,
        streams: Tensor,
    ) -> None:
        """`queries` are the normed streams, and `inputs` has the convolution's.

        `norms` is [2, streams, dim], for the keys and for the convolution. `convolution` has its oldest tap first.
        """
        keys, value = keys_and_value.float().unflatten(1, (-1, self.dim)).split([self.streams, 1], dim=1)
        scores = (rms_norm(keys, norms[0], self.eps) * queries.view_as(keys)).sum(-1, keepdim=True) * self.dim**-0.5
        gated = (scores.abs().clamp(min=GATE_FLOOR).sqrt() * scores.sign()).sigmoid() * value
        inputs.write(slots, positions, rms_norm(gated, norms[1], self.eps).flatten(1))
        mixed = torch.zeros_like(queries, dtype=torch.float32)
        for tap, weights in enumerate(convolution):
            sources = positions - (self.taps - 1 - tap) * self.dilation
            mixed += inputs.read(slots, sources.clamp(min=0)).masked_fill(sources[:, None] < 0, 0) * weights
        streams.copy_(streams + gated + functional.silu(mixed).view_as(gated))

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        slots, positions, bound = random_step(random, tokens, 1024)
        width = self.streams * self.dim
        inputs, streams = random_cache(random, bound, width, self.dtype), random.normal(tokens, width, dtype=self.dtype)
        projected, queries = (random.normal(tokens, size, dtype=self.dtype) for size in (width + self.dim, width))
        weights = random.normal(2, self.streams, self.dim), random.normal(self.taps, width, dtype=self.dtype, std=0.5)
        self(projected, queries, *weights, inputs, slots, positions, streams.view(tokens, self.streams, self.dim))
        return streams, inputs.read(slots, positions)
