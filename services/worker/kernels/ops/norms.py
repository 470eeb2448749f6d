"""Norms other than the usual one before a sublayer, and the cap on logits."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from trunkline.worker.kernels.ops.base import Op, RandomInputs


def _unit(x: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(x.float(), x.shape[-1:], eps=eps)


class SandwichWeights(NamedTuple):
    """Factors by channel, in float32."""

    before: Tensor  # Of the sublayer's output, before its norm.
    after: Tensor  # The same, after it.
    kept: Tensor  # Of the old residual.
    scalar: Tensor  # Of the new residual. Only its first value counts.
    next: Tensor  # The weight of the next sublayer's norm.
    branches: Tensor | None = None  # [2, dim]: the norms' weights for two sublayers that ran side by side.


@dataclass(frozen=True, kw_only=True)
class SandwichNorm(Op):
    name = "sandwich_norm"

    dim: int
    post_eps: float
    eps: float
    has_branch: bool = False

    def __call__(
        self, x: Tensor, branch: Tensor | None, weights: SandwichWeights, residual: Tensor, out: Tensor
    ) -> None:
        """Mixes the norm of `x` into the residual in place, and writes the result's norm to `out`."""
        if branch is not None and weights.branches is not None:
            x = _unit(x, self.post_eps) * weights.branches[0] + _unit(branch, self.post_eps) * weights.branches[1]
        total = (weights.kept * residual + weights.after * _unit(x * weights.before, self.post_eps)) * weights.scalar[0]
        residual.copy_(total)
        out.copy_(_unit(total, self.eps) * weights.next)

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        x, branch, residual = random.normal(3, tokens, self.dim, dtype=self.dtype)
        branches = random.normal(2, self.dim) if self.has_branch else None
        weights = SandwichWeights._make([*random.normal(5, self.dim), branches])
        out = random.poisoned(tokens, self.dim, dtype=self.dtype)
        self(x, branch if self.has_branch else None, weights, residual, out)
        return out, residual


@dataclass(frozen=True, kw_only=True)
class ConcatNorms(Op):
    """An MTP head's input: the RMSNorms of an embedding and of a hidden state, side by side."""

    name = "concat_norms"

    dim: int
    eps: float

    def __call__(self, first: Tensor, second: Tensor, weights: Tensor) -> Tensor:
        return (_unit(torch.stack([first, second], dim=1), self.eps) * weights).flatten(1).to(self.dtype)

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        first, second = (random.normal(tokens, self.dim, dtype=self.dtype, std=std) for std in (0.5, 3))
        return (self(first, second, random.normal(2, self.dim)),)


@dataclass(frozen=True, kw_only=True)
class HeadNorm(Op):
    """An RMSNorm without weights on each head, in place. With gates, the result is multiplied by their sigmoid."""

    name = "head_norm"

    heads: int
    head_dim: int
    eps: float
    gated: bool = False

    def __call__(self, rows: Tensor, gates: Tensor | None) -> None:
        """The heads are the last columns of `rows`."""
        heads = rows[:, -self.heads * self.head_dim :]
        normed = _unit(heads.unflatten(1, (self.heads, -1)), self.eps).flatten(1)
        heads.copy_(normed if gates is None else normed * gates.float().sigmoid())

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        size = self.heads * self.head_dim
        rows = random.normal(tokens, size + (not self.gated) * self.head_dim, dtype=self.dtype, std=3)
        self(rows, random.normal(tokens, size, dtype=self.dtype) if self.gated else None)
        return (rows,)


@dataclass(frozen=True, kw_only=True)
class GatedGroupNorm(Op):
    """Mamba-2's: a SiLU gate, and then an RMSNorm on each group of `dim` channels."""

    name = "gated_group_norm"

    groups: int
    dim: int
    eps: float

    def __call__(self, x: Tensor, gate_rows: Tensor, weight: Tensor) -> Tensor:
        """The gates are the last columns of their rows."""
        gated = x * functional.silu(gate_rows[:, -x.shape[1] :].float())
        return (_unit(gated.unflatten(1, (self.groups, -1)), self.eps).flatten(1) * weight).to(self.dtype)

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        size = self.groups * self.dim
        x, gate_rows = (random.normal(tokens, width, dtype=self.dtype) for width in (size, 2 * size))
        return (self(x, gate_rows, random.normal(size)),)


@dataclass(frozen=True, kw_only=True)
class NormedSum(Op):
    """The weighted sum of each token's experts, whose outputs are first scaled by channel and then normed."""

    name = "normed_sum"
    largest_trial = 1024

    dim: int
    top_k: int
    eps: float

    def __call__(self, outputs: Tensor, factors: Tensor, weights: Tensor, out: Tensor) -> None:
        """`outputs` has a row for each token and expert. It is zero for an expert of another rank."""
        normed = _unit(outputs * factors, self.eps).view(-1, self.top_k, self.dim)
        out.copy_((normed * weights[..., None]).sum(1))

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        outputs = random.normal(tokens * self.top_k, self.dim, dtype=self.dtype, std=3)
        outputs[1::3] = 0
        out = random.poisoned(tokens, self.dim, dtype=self.dtype)
        self(outputs, random.normal(self.dim), random.normal(tokens, self.top_k).softmax(-1), out)
        return (out,)


@dataclass(frozen=True, kw_only=True)
class CapLogits(Op):
    name = "cap_logits"
    largest_trial = 64

    vocabulary: int
    scale: float
    cap: float

    def __call__(self, logits: Tensor) -> Tensor:
        """In place."""
        return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        return (self(random.normal(tokens, self.vocabulary, dtype=torch.float32, std=self.cap / self.scale)),)
