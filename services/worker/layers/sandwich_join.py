"""The join of the families that have a norm after each sublayer too."""

import functools

import torch
from torch import Tensor

from trunkline.worker.kernels.ops.norms import SandwichNorm, SandwichWeights
from trunkline.worker.layers.batch import Batch
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.join import Join
from trunkline.worker.parallel.communicator import Partial, Placement


def branch_buffer(builder: Builder) -> Tensor:
    """Where a sublayer with two branches leaves the total of the one that it does not return."""
    return builder.buffer("branch", builder.spec.hidden_size)


class SandwichJoin(Join):
    def __init__(
        self, builder: Builder, placement: Placement, post_eps: float | None = None, **factors: Tensor
    ) -> None:
        """`factors` are fields of `SandwichWeights`. Those left out are 1."""
        spec, has_branch = builder.spec, "branches" in factors
        ones = builder.shared("unit factors", lambda: torch.ones(spec.hidden_size))
        self._weights = SandwichWeights(ones, ones, ones, ones, ones)._replace(**factors)
        self._branch = branch_buffer(builder) if has_branch else None
        post_eps = post_eps or spec.post_norm_eps
        self._op = builder.op(
            SandwichNorm, dim=spec.hidden_size, post_eps=post_eps, eps=spec.norm_eps, has_branch=has_branch
        )
        self._placement, self._communicator = placement, builder.communicator

    def __call__(self, output: Partial, residual: Tensor, batch: Batch) -> Tensor:
        return self._communicator.join_by(functools.partial(self._mix, residual), output, self._placement)

    def _mix(self, residual: Tensor, total: Tensor, out: Tensor) -> None:
        self._op(total, None if self._branch is None else self._branch[: len(total)], self._weights, residual, out)
