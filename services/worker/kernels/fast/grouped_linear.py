"""A product for each group of a matrix's rows, in Triton. FP8 weights are widened, and activations not rounded."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trunkline.worker.checkpoints.quantization import FP8
from trunkline.worker.kernels.fast.launch import hand_over, overlap
from trunkline.worker.kernels.fast.tiles import Tile
from trunkline.worker.kernels.fast.unpack import format_refusal
from trunkline.worker.kernels.ops.formats import Matrix
from trunkline.worker.kernels.ops.latent_inputs import GroupedLinear


@triton.jit(do_not_specialize=["tokens"])
def _group_product(
    x, token_stride, group_stride, values, scales, out, tokens,
    GROUPS: tl.constexpr, ROWS: tl.constexpr, FIRST_ROW: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    TRANSPOSED: tl.constexpr, BLOCK: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """The columns of a tile of weights lie in one FP8 block, so each of its rows has one scale."""
    COLUMNS: tl.constexpr = N if TRANSPOSED else K
    first_output, group = tl.program_id(0) * BLOCK_N, tl.program_id(2)
    members = (tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    outputs = first_output + tl.arange(0, BLOCK_N)
    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    hand_over(PDL)
    for first in range(0, K, BLOCK_K):
        inputs = first + tl.arange(0, BLOCK_K)
        if TRANSPOSED:
            rows, used, columns, block = inputs, inputs < K, outputs, first_output // BLOCK
        else:
            rows, used, columns, block = outputs, outputs < N, inputs, first // BLOCK
        rows += group * ROWS + FIRST_ROW
        tile = tl.load(values + rows[:, None] * COLUMNS + columns, used[:, None] & (columns < COLUMNS), 0.0)
        if scales is not None:
            factors = tl.load(scales + rows // BLOCK * ((COLUMNS + BLOCK - 1) // BLOCK) + block, used, 0.0)
            tile = (tile.to(tl.float16).to(tl.float32) * factors[:, None]).to(x.dtype.element_ty)
        part = tl.load(x + members * token_stride + group * group_stride + inputs, (members < tokens) & (inputs < K), 0)
        total = tl.dot(part, tile if TRANSPOSED else tile.T, total)
    tl.store(out + (members * GROUPS + group) * N + outputs, total, (members < tokens) & (outputs < N))


class TritonGroupedLinear(GroupedLinear):
    @property
    def rounds_to(self) -> torch.dtype:
        return self.dtype

    def refusal(self) -> str | None:
        if self.format.is_four_bit or (self.format.kind == FP8 and self.format.block < 64):
            return "it takes unquantised weights, or FP8 in blocks of 64 or more"
        return format_refusal(self)

    def tile(self, tokens: int) -> Tile:
        """Under 64 tokens a product avoids Hopper's wgmma, where Triton 3.6 miscompiles narrow operands."""
        if tokens <= 64:
            return Tile(16 if tokens <= 16 else 32, 32, 128, 4, 5)
        return Tile(64, 64, 64, 4, 4) if tokens <= 256 else Tile(128, 128, 64, 8, 3)

    def __call__(self, x: Tensor, matrix: Matrix) -> Tensor:
        tokens, _, inputs = x.shape
        outputs, tile = self.columns if self.transposed else len(self.used), self.tile(tokens)
        across, depth = (min(size, self.format.block) if self.format.kind == FP8 else size for size in tile[1:3])
        out = x.new_empty(tokens, self.groups, outputs)
        _group_product[(triton.cdiv(outputs, across), triton.cdiv(tokens, tile.rows), self.groups)](
            x, *x.stride()[:2], matrix.values, matrix.scales, out, tokens, self.groups, self.rows, self.used.start,
            outputs, inputs, self.transposed, self.format.block, tile.rows, across, depth,
            num_warps=tile.warps, num_stages=tile.stages, **overlap(self.device),
        )  # fmt: skip
        return out
