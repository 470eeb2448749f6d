"""A residual of several streams, which a sublayer reads through a gate for each channel, and writes by a share each."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from trunkline.worker.kernels.ops.base import Op, RandomInputs
from trunkline.worker.kernels.ops.dense import rms_norm


class GatedStreams(NamedTuple):
    """The residual, and how the running sublayer will change it."""

    values: Tensor  # [tokens, streams, dim]
    post: Tensor  # float32 [tokens, streams]: each stream's share of the sublayer's output.


@dataclass(frozen=True, kw_only=True)
class InjectNorm(Op):
    name = "inject_norm"
    largest_trial = 256

    dim: int
    streams: int
    eps: float

    def __call__(self, x: Tensor | None, streams: GatedStreams, weight: Tensor) -> Tensor:
        """Adds a sublayer's output, if any, to the streams in place. Returns their RMSNorms, side by side."""
        if x is not None:
            streams.values.copy_(streams.values + streams.post[..., None] * x[:, None])
        return rms_norm(streams.values, weight, self.eps).flatten(1)

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        values = random.normal(tokens, self.streams, self.dim, dtype=self.dtype, std=3)
        streams, weight = GatedStreams(values, random.normal(tokens, self.streams)), random.normal(*values.shape[1:])
        added = self(random.normal(tokens, self.dim, dtype=self.dtype), streams, weight)
        return added, self(None, streams, weight), values


@dataclass(frozen=True, kw_only=True)
class MixStreams(Op):
    name = "mix_streams"
    largest_trial = 2048

    dim: int
    streams: int
    rank: int

    def __call__(self, normed: Tensor, low_rank: Tensor, up: Tensor, post: Tensor, out: Tensor) -> None:
        """Writes the gated mean of the normed streams to `out`, and their shares of the next output to `post`.

        A row of `low_rank` starts with the gates' `rank` inputs, which `up` projects, and then the shares' logits.
        """
        scaled = low_rank.float() / self.streams
        gates = functional.silu(scaled[:, : self.rank]).to(up.dtype).float() @ up.float().T
        out.copy_((gates.sigmoid_() * normed).unflatten(1, (self.streams, self.dim)).mean(1))
        post.copy_(2 * scaled[:, self.rank : self.rank + self.streams].sigmoid())

    @property
    def low_rank_dim(self) -> int:
        """With padding, since a GEMM needs aligned rows to be fast."""
        return -(-(self.rank + self.streams) // 16) * 16

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        normed = random.normal(tokens, self.streams * self.dim, dtype=self.dtype)
        low_rank = random.normal(tokens, self.low_rank_dim, dtype=self.dtype, std=self.streams)
        up = random.normal(self.streams * self.dim, self.rank, dtype=self.dtype, std=2 * self.rank**-0.5)
        post, out = random.normal(tokens, self.streams), random.poisoned(tokens, self.dim, dtype=self.dtype)
        self(normed, low_rank, up, post, out)
        return out, post
