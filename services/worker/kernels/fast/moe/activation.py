"""The activations of experts, and those of dense MLPs other than SwiGLU."""

import triton
import triton.language as tl
from torch import Tensor

from trunkline.common.models import specs
from trunkline.worker.kernels.fast.runtime.launch import pdl_args, pdl_sync
from trunkline.worker.kernels.ops.moe import Activate

GELU, RELU2 = tl.constexpr(specs.GELU), tl.constexpr(specs.RELU2)


@triton.jit
def activate(gate, up, LIMIT: tl.constexpr, ALPHA: tl.constexpr, UP_OFFSET: tl.constexpr):
    if LIMIT is not None:
        gate, up = tl.minimum(gate, LIMIT), tl.minimum(tl.maximum(up, -LIMIT), LIMIT) + UP_OFFSET
    return gate * tl.sigmoid(ALPHA * gate) * up


@triton.jit
def gated_gelu(gate, up):
    return gate * tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)) * up


@triton.jit
def squared_relu(up):
    return tl.maximum(up, 0.0) * up


@triton.jit
def _activate(gate_up, out, DIM: tl.constexpr, FUNCTION: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pdl_sync(PDL)
    if FUNCTION == RELU2:
        result = squared_relu(tl.load(gate_up + token * DIM + columns, columns < DIM).to(tl.float32))
    else:
        gates = gate_up + token * 2 * DIM + columns
        result = gated_gelu(tl.load(gates, columns < DIM).to(tl.float32), tl.load(gates + DIM, columns < DIM))
    tl.store(out + token * DIM + columns, result, columns < DIM)


class TritonActivate(Activate):
    def __call__(self, gate_up: Tensor) -> Tensor:
        out = gate_up.new_empty(len(gate_up), self.dim)
        _activate[(len(out), triton.cdiv(self.dim, 1024))](
            gate_up, out, self.dim, self.activation.function, 1024, **pdl_args(self.device)
        )
        return out
