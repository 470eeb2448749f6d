"""A shared expert's gate and sum, in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from trunkline.worker.kernels.fast.norm_activation import norm_warps
from trunkline.worker.kernels.fast.runtime.launch import hand_over, overlap
from trunkline.worker.kernels.ops.shared_gate import GatedAdd


@triton.jit
def _gated_add(x, gate, term, total, WIDTH: tl.constexpr, PDL: tl.constexpr):
    columns = tl.arange(0, triton.next_power_of_2(WIDTH))
    inside = columns < WIDTH
    row = tl.program_id(0).to(tl.int64) * WIDTH + columns
    weight = tl.load(gate + columns, inside, 0.0).to(tl.float32)
    hand_over(PDL)
    inputs, added, before = tl.load(x + row, inside, 0.0), tl.load(term + row, inside), tl.load(total + row, inside)
    tl.store(total + row, before + tl.sigmoid(tl.sum(inputs * weight)) * added.to(tl.float32), inside)


class TritonGatedAdd(GatedAdd):
    def __call__(self, x: Tensor, gate: Tensor, term: Tensor, total: Tensor) -> None:
        _gated_add[(len(x),)](
            x, gate, term, total, self.width, num_warps=norm_warps(self.width), **overlap(self.device)
        )
