"""An RMSNorm over all query heads together, and one over all key heads."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trunkline.worker.kernels.ops.base import Op, RandomInputs


@dataclass(frozen=True, kw_only=True)
class CrossHeadNormOp(Op):
    """It has two parts, so that ranks can average their mean squares in between."""

    name = "cross_head_norm"
    largest_trial = 256

    queries: int  # The first channels of a row of `qkv`.
    keys: int  # The next ones.
    eps: float

    def mean_squares(self, qkv: Tensor) -> Tensor:
        """[tokens, 2] in float32: of the queries, and of the keys."""
        return torch.stack([part.float().square().mean(1) for part in self._parts(qkv)], dim=1)

    def __call__(self, qkv: Tensor, mean_squares: Tensor, weight: Tensor) -> None:
        """Normalises in place. `weight` is the queries' and then the keys'."""
        factors = (mean_squares + self.eps).rsqrt().split(1, dim=1)
        for part, factor, gain in zip(self._parts(qkv), factors, self._parts(weight), strict=True):
            part.copy_(part * factor * gain)

    def _parts(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return x[..., : self.queries], x[..., self.queries : self.queries + self.keys]

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        qkv = random.normal(tokens, self.queries + 2 * self.keys, dtype=self.dtype)
        qkv[:, : self.queries] *= 4
        mean_squares = self.mean_squares(qkv)
        self(qkv, mean_squares, random.normal(self.queries + self.keys, dtype=self.dtype))
        return qkv, mean_squares
