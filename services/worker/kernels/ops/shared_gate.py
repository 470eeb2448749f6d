"""The gate of a shared expert."""

from dataclasses import dataclass

from torch import Tensor

from trunkline.worker.kernels.ops.base import Op, RandomInputs


@dataclass(frozen=True, kw_only=True)
class GatedAdd(Op):
    name = "gated_add"

    width: int

    def __call__(self, x: Tensor, gate: Tensor, term: Tensor, total: Tensor) -> None:
        """Adds `sigmoid(x . gate) * term` to `total`, in place."""
        total.addcmul_((x.float() @ gate.float()).sigmoid()[:, None], term)

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        x, term, total = random.normal(3, tokens, self.width, dtype=self.dtype)
        self(x, random.normal(self.width, dtype=self.dtype, std=self.width**-0.5), term, total)
        return (total,)
