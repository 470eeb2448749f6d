"""GEMMs, activations and norms."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from trunkline.worker.kernels.ops.base import Op, RandomInputs
from trunkline.worker.quantization.base import Matrix, WeightFormat
from trunkline.worker.quantization.unquantized import Unquantized


@dataclass(frozen=True, kw_only=True)
class WeightedOp(Op):
    """The references dequantise the weights, and never round activations."""

    formats: ClassVar[tuple[str, ...]] = ()  # The weight formats that a kernel takes. The reference takes all.

    format: WeightFormat = Unquantized()  # noqa: RUF009  (immutable)
    has_bias: bool = False

    @property
    def rounds_to(self) -> torch.dtype:
        return self.format.activation_dtype or self.dtype

    def unsupported_format(self) -> str | None:
        return None if self.format.kind in self.formats else f"it takes no {self.format.kind.upper()} weights"


@dataclass(frozen=True, kw_only=True)
class GemmOp(WeightedOp):
    name = "linear"

    inputs: int
    outputs: int
    out_dtype: torch.dtype

    def repack(self, matrix: Matrix) -> Matrix:
        """Converts the loaded weight to this kernel's layout."""
        return matrix

    def __call__(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        weight = self.format.dequantize(matrix, self.dtype)
        if self.out_dtype == self.dtype:
            torch.mm(x, weight.T, out=out) if matrix.bias is None else torch.addmm(matrix.bias, x, weight.T, out=out)
            return
        if x.is_cuda:
            torch.mm(x, weight.T, out_dtype=self.out_dtype, out=out)
        else:
            out.copy_(x @ weight.T)
        if matrix.bias is not None:
            out += matrix.bias

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        out = random.poisoned(tokens, self.outputs, dtype=self.out_dtype)
        matrix = self.format.random_matrix(random, self.outputs, self.inputs, dtype=self.dtype, has_bias=self.has_bias)
        self(random.normal(tokens, self.inputs, dtype=self.dtype), self.repack(matrix), out)
        return (out,)


@dataclass(frozen=True, kw_only=True)
class SwiGlu(Op):
    name = "swiglu"

    dim: int
    limit: float = math.inf
    alpha: float = 1.0  # Scales the gate inside its sigmoid.
    up_offset: float = 0.0

    def __call__(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        if self.limit < math.inf:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        if (self.alpha, self.up_offset) != (1, 0):
            return gate * torch.sigmoid(self.alpha * gate) * (up + self.up_offset)
        return functional.silu(gate) * up

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        std = 1 if self.limit == math.inf else self.limit
        return (self(random.normal(tokens, 2 * self.dim, dtype=self.dtype, std=std)),)


def rms_norm(x: Tensor, weight: Tensor, eps: float, norm_offset: float = 0.0) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * (weight.float() + norm_offset)).to(x.dtype)


@dataclass(frozen=True, kw_only=True)
class AddNorm(Op):
    name = "add_norm"

    dim: int
    eps: float
    norm_offset: float = 0.0  # Some families multiply by 1 + weight.

    def __call__(self, x: Tensor, scale: float, residual: Tensor, weight: Tensor, out: Tensor) -> None:
        """Adds `scale * x` to the residual in place, and writes the sum's RMSNorm to `out`."""
        out.copy_(rms_norm(residual.add_(x, alpha=scale), weight, self.eps, self.norm_offset))

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        x, residual = random.normal(2, tokens, self.dim, dtype=self.dtype)
        out = random.poisoned(tokens, self.dim, dtype=self.dtype)
        self(x, 0.7, residual, random.normal(self.dim, dtype=self.dtype), out)
        return out, residual


@dataclass(frozen=True, kw_only=True)
class GatedAdd(Op):
    """The gate of a shared expert."""

    name = "gated_add"

    dim: int

    def __call__(self, x: Tensor, gate: Tensor, term: Tensor, total: Tensor) -> None:
        """Adds `sigmoid(x . gate) * term` to `total`, in place."""
        total.addcmul_((x.float() @ gate.float()).sigmoid()[:, None], term)

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        x, term, total = random.normal(3, tokens, self.dim, dtype=self.dtype)
        self(x, random.normal(self.dim, dtype=self.dtype, std=self.dim**-0.5), term, total)
        return (total,)
