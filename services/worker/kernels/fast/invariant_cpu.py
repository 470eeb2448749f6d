"""On a CPU, the ops whose references round a row by its place in the batch.

torch's products sum in an order that depends on the row count. Its `silu`, and its `add` with a factor, have one
formula for whole vectors and another for the elements left over.
"""

from typing import Any

import torch
from torch import Tensor

from trunkline.worker.kernels.fast.cpu import CpuExperts, CpuLinear, linear
from trunkline.worker.kernels.ops.attention import PrefillAttention, Span
from trunkline.worker.kernels.ops.dense import AddNorm, SwiGlu, rms_norm
from trunkline.worker.kernels.ops.formats import Matrix


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    gate = gate.float()
    return gate / (1 + (-gate).exp()) * up


class InvariantLinear(CpuLinear):
    def __call__(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        out.copy_(linear(x, matrix))


class InvariantExperts(CpuExperts):
    def __call__(
        self, x: Tensor, ids: Tensor, weights: Tensor, first: int, gate_up: Matrix, down: Matrix, out: Tensor
    ) -> None:
        terms = self._expert_outputs(x, ids, first, gate_up, down, _swiglu) * weights[:, :, None]
        out.copy_(sum(terms.unbind(1), torch.zeros(())))


class InvariantSwiGlu(SwiGlu):
    def __call__(self, gate_up: Tensor) -> Tensor:
        return _swiglu(*gate_up.chunk(2, dim=-1)).to(self.dtype)


class InvariantAddNorm(AddNorm):
    def __call__(self, x: Tensor, scale: float, residual: Tensor, weight: Tensor, out: Tensor) -> None:
        out.copy_(rms_norm(residual.copy_(x.float() * scale + residual), weight, self.eps, self.gain_offset))


class InvariantPrefillAttention(PrefillAttention):
    def plan(self, page_table: Tensor, spans: list[Span]) -> Any:
        """Each token as a decode."""
        tokens = [Span(slot, start + at, 1) for slot, start, count in spans for at in range(count)]
        return self._page_lists(page_table, tokens)
