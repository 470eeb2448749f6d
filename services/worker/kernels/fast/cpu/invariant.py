"""Batch-invariant kernels for a CPU, for the ops whose references round a row differently by its place in the batch.

torch's GEMMs sum in an order that depends on the row count. Its `silu`, and its `add` with a factor, have one formula
for whole vectors and another for the remainder.
"""

import math
from typing import Any

from torch import Tensor

from trunkline.worker.kernels.fast.cpu.decode import CpuExperts, CpuLinear
from trunkline.worker.kernels.ops.attention import PrefillAttention, Span
from trunkline.worker.kernels.ops.dense import AddNorm, SwiGlu, rms_norm


class CpuInvariantLinear(CpuLinear):
    max_rows = math.inf


class CpuInvariantExperts(CpuExperts):
    max_rows = math.inf


class CpuInvariantSwiGlu(SwiGlu):
    def __call__(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.float().chunk(2, dim=-1)
        return (gate / (1 + (-gate).exp()) * up).to(self.dtype)


class CpuInvariantAddNorm(AddNorm):
    def __call__(self, x: Tensor, scale: float, residual: Tensor, weight: Tensor, out: Tensor) -> None:
        out.copy_(rms_norm(residual.copy_(x.float() * scale + residual), weight, self.eps, self.norm_offset))


class CpuInvariantPrefillAttention(PrefillAttention):
    def plan(self, page_table: Tensor, spans: list[Span]) -> Any:
        """Runs each token as a decode."""
        tokens = [Span(slot, start + at, 1) for slot, start, count in spans for at in range(count)]
        return self._page_lists(page_table, tokens)
