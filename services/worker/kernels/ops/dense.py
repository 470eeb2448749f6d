"""Matrix products, activations and norms."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from trunkline.worker.kernels.ops.base import Op, RandomInputs


@dataclass(frozen=True, kw_only=True)
class Linear(Op):
    name = "linear"

    inputs: int
    outputs: int
    has_bias: bool
    out_dtype: torch.dtype

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
        if self.out_dtype == self.dtype:
            torch.mm(x, weight.T, out=out)
        elif x.is_cuda:
            torch.mm(x, weight.T, out_dtype=self.out_dtype, out=out)
        else:
            out.copy_(x @ weight.T)
        if bias is not None:
            out += bias

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        out = random.poisoned(tokens, self.outputs, dtype=self.out_dtype)
        weight = random.normal(self.outputs, self.inputs, dtype=self.dtype, std=self.inputs**-0.5)
        bias = random.normal(self.outputs, dtype=self.dtype) if self.has_bias else None
        self(random.normal(tokens, self.inputs, dtype=self.dtype), weight, bias, out)
        return (out,)


@dataclass(frozen=True, kw_only=True)
class SwiGlu(Op):
    name = "swiglu"

    width: int

    def __call__(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return functional.silu(gate) * up

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        return (self(random.normal(tokens, 2 * self.width, dtype=self.dtype)),)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype) * weight


@dataclass(frozen=True, kw_only=True)
class AddNorm(Op):
    name = "add_norm"

    width: int
    eps: float

    def __call__(self, x: Tensor, scale: float, residual: Tensor, weight: Tensor) -> Tensor:
        """Adds `scale * x` to the residual in place, and returns the sum's RMSNorm."""
        return rms_norm(residual.add_(x, alpha=scale), weight, self.eps)

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        x, residual = random.normal(2, tokens, self.width, dtype=self.dtype)
        return self(x, 0.7, residual, random.normal(self.width, dtype=self.dtype)), residual
