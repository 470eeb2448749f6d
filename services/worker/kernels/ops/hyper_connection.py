"""Hyper-connections (mHC): a residual of several streams, which each sublayer reads and writes by learned weights."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from trunkline.worker.kernels.ops.base import Op, RandomInputs
from trunkline.worker.kernels.ops.dense import rms_norm


class Streams(NamedTuple):
    """The residual, and how the running sublayer will change it."""

    values: Tensor  # [tokens, streams, dim]
    post: Tensor  # float32 [tokens, streams]: each stream's share of the sublayer's output.
    comb: Tensor  # float32 [tokens, from stream, to stream]


class HyperWeights(NamedTuple):
    """In float32. The mixes are the read weights (`pre`), then `post`, then `comb`; each of the three has a scale."""

    projection: Tensor  # [mixes, streams * dim]
    base: Tensor
    scale: Tensor


@dataclass(frozen=True, kw_only=True)
class HyperConnect(Op):
    name = "hyper_connect"
    largest_trial = 2048

    dim: int
    streams: int
    rounds: int
    eps: float
    norm_eps: float
    is_last: bool  # No sublayer follows, so there are only the read weights.

    @property
    def mixes(self) -> list[int]:
        return [self.streams] if self.is_last else [self.streams, self.streams, self.streams**2]

    def __call__(self, x: Tensor, streams: Streams, weights: HyperWeights, norm_weight: Tensor, out: Tensor) -> None:
        """Mixes a sublayer's output into the streams, in place, and writes the next one's normed input to `out`."""
        values = streams.post[..., None] * x[:, None] + streams.comb.mT @ streams.values.float()
        streams.values.copy_(values)
        mixes = rms_norm(values.flatten(1), values.new_ones(()), self.norm_eps) @ weights.projection.T
        parts = zip(mixes.split(self.mixes, dim=1), weights.scale, weights.base.split(self.mixes), strict=True)
        read, *writes = (mix * scale + base for mix, scale, base in parts)
        out.copy_(rms_norm(((read.sigmoid() + self.eps)[:, None] @ values)[:, 0], norm_weight, self.norm_eps))
        if writes:
            streams.post.copy_(2 * writes[0].sigmoid())
            streams.comb.copy_(self._doubly_stochastic(writes[1].unflatten(1, (self.streams, self.streams))))

    def _doubly_stochastic(self, logits: Tensor) -> Tensor:
        """Sinkhorn's iteration. The softmax is its first pass over the rows."""
        comb = logits.softmax(2) + self.eps
        for axis in [1, *[2, 1] * (self.rounds - 1)]:
            comb /= comb.sum(axis, keepdim=True) + self.eps
        return comb

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        count, mixes, inputs = self.streams, sum(self.mixes), self.streams * self.dim
        values = random.normal(tokens, count, self.dim, dtype=self.dtype, std=3)
        streams = Streams(values, random.normal(tokens, count), random.normal(tokens, count, count).softmax(1))
        projection = random.normal(mixes, inputs, std=inputs**-0.5)
        weights = HyperWeights(projection, random.normal(mixes), random.normal(len(self.mixes)))
        out = random.poisoned(tokens, self.dim, dtype=self.dtype)
        self(random.normal(*out.shape, dtype=self.dtype), streams, weights, random.normal(self.dim), out)
        return out, *streams
