"""Linear layers and experts in CUDA, for steps of few tokens. Larger steps go on to the Triton kernels."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from trunkline.worker.checkpoints.quantization import FP8, MXFP4, NVFP4, PLAIN
from trunkline.worker.kernels.fast import nvrtc
from trunkline.worker.kernels.fast.experts import TritonExperts
from trunkline.worker.kernels.fast.grouping import group_pairs
from trunkline.worker.kernels.fast.launch import generation, multiprocessors
from trunkline.worker.kernels.fast.linear import TritonLinear
from trunkline.worker.kernels.ops.dense import WeightedOp
from trunkline.worker.kernels.ops.formats import Matrix
from trunkline.worker.kernels.ops.moe import Activation

LINEAR, GATE_UP, DOWN = range(3)
_ROLES = {"LINEAR": LINEAR, "GATE_UP": GATE_UP, "DOWN": DOWN}
_KINDS = {PLAIN: 0, FP8: 1, NVFP4: 2, MXFP4: 3}
_LINE_INPUTS = {PLAIN: 64, FP8: 128, NVFP4: 256, MXFP4: 256}  # A warp takes 128 bytes of each weight row at a time.


class Plan(NamedTuple):
    """A block has groups x splits warps. Groups take different outputs, and splits different inputs.

    Plans were measured on an H200.
    """

    row_tiles: int  # Of 8 rows.
    output_tiles: int  # Of 16 outputs, for each warp.
    groups: int
    splits: int
    depth: int  # Lines of each weight row that a warp keeps on their way.

    @property
    def rows(self) -> int:
        return 8 * self.row_tiles

    @property
    def outputs(self) -> int:
        return 16 * self.output_tiles * self.groups


@functools.cache
def _kernel(op: WeightedOp, role: int, outputs: int, inputs: int, plan: Plan) -> nvrtc.CudaKernel:
    kind, warps = op.format.kind, plan.groups * plan.splits
    depth = min(plan.depth, cdiv(inputs, _LINE_INPUTS[kind] * plan.splits))
    limit, sharpness, up_offset = getattr(op, "activation", Activation())
    constants: dict[str, float] = _ROLES | {name.upper(): number for name, number in _KINDS.items()}
    constants |= {name.upper(): value for name, value in plan._replace(depth=depth)._asdict().items()}
    constants |= {"ROLE": role, "KIND": _KINDS[kind], "N": outputs, "K": inputs, "TOP_K": getattr(op, "top_k", 1)}
    constants |= {"HAS_BIAS": op.has_bias, "WIDE_OUT": getattr(op, "out_dtype", None) == torch.float32}
    constants |= {"LIMIT": min(limit, torch.finfo().max), "SHARPNESS": sharpness, "UP_OFFSET": up_offset}
    warp_outputs = 16 * plan.output_tiles
    constants["RING_BYTES"] = ring_bytes = max(depth * warp_outputs * 128, plan.rows * (warp_outputs + 4) * 4)
    scale_bytes = plan.outputs * (inputs // op.format.block + 16) if op.format.is_four_bit else 0
    source = nvrtc.with_constants("few_rows.cu", constants)
    return nvrtc.CudaKernel(source, "few_rows", 32 * warps, warps * ring_bytes + scale_bytes, op.device)


def _refusal(op: WeightedOp, outputs: int) -> str | None:
    if generation(op.device) < 9 or op.dtype != torch.bfloat16:
        return "it needs bfloat16, and a Hopper GPU or later"
    if op.format.kind == FP8 and op.format.block != 128:
        return f"it needs FP8 blocks of 128, not {op.format.block}"
    if outputs % (multiple := 16 if op.format.is_four_bit else 2):
        return f"it needs a multiple of {multiple} outputs, not {outputs}"
    return None


class CudaLinear(TritonLinear):
    def refusal(self) -> str | None:
        return _refusal(self, self.outputs) or super().refusal()

    def plan(self, tokens: int) -> Plan | None:
        if tokens > self._most_tokens() or (tokens == 1 and self.format.kind == PLAIN):
            return None
        # Every block reads all of its rows, so take the smallest tile with which the blocks run at once.
        most_tiles = min(next_power_of_2(cdiv(tokens, 8)), 2 if self.format.is_four_bit else 4)
        for row_tiles, output_tiles in ((1, 1), (2, 1), (2, 2), (4, 2)):
            splits = min(16 // output_tiles, cdiv(self.inputs, _LINE_INPUTS[self.format.kind]))
            plan = Plan(min(row_tiles, most_tiles), output_tiles, 1, splits, 2)
            if cdiv(self.outputs, plan.outputs) * cdiv(tokens, plan.rows) <= multiprocessors(self.device):
                break
        return plan

    def _most_tokens(self) -> int:
        weights = self.inputs * self.outputs
        if weights <= 2 << 20:
            return 144
        return 32 if self.format.is_four_bit or (self.format.kind == FP8 and weights <= 24 << 20) else 16

    def __call__(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        if not (plan := self.plan(len(x))):
            super().__call__(x, matrix, out)
            return
        grid = cdiv(self.outputs, plan.outputs), cdiv(len(x), plan.rows)
        kernel = _kernel(self, LINEAR, self.outputs, self.inputs, plan)
        kernel(grid, x, *matrix[:3], matrix.bias, out, None, None, None, len(x))


class CudaExperts(TritonExperts):
    def refusal(self) -> str | None:
        return _refusal(self, self.hidden) or super().refusal()

    def plans(self, tokens: int) -> tuple[Plan, Plan] | None:
        """For gate-up and for down."""
        pairs = tokens * self.top_k
        if self.format.kind == FP8 and tokens > 1 and pairs <= 128:
            return Plan(1, 2, 1, 4, 2), Plan(1, 1, 4, 1, 2)
        if not self.format.is_four_bit or pairs > 10 * self.experts:
            return None
        if pairs <= 16:
            return Plan(1, 1, 2, 2, 4), Plan(1, 2, 1, 4, 2)
        row_tiles = 1 if pairs <= 4 * self.experts else 2
        return Plan(row_tiles, 2, 2, 2, 2), Plan(row_tiles, 2, 4, 1, 2)

    def __call__(
        self, x: Tensor, ids: Tensor, weights: Tensor, first: int, gate_up: Matrix, down: Matrix, out: Tensor
    ) -> None:
        if not (plans := self.plans(len(x))):
            super().__call__(x, ids, weights, first, gate_up, down, out)
            return
        groups = group_pairs(ids, first, self.held, plans[0].rows)
        inner, products = (x.new_empty(ids.numel(), width) for width in (self.width, self.hidden))
        for plan, (role, source, matrix, target) in zip(
            plans, ((GATE_UP, x, gate_up, inner), (DOWN, inner, down, products)), strict=True
        ):
            outputs = matrix.values.shape[1]
            kernel = _kernel(self, role, outputs, source.shape[1], plan)
            kernel(
                (cdiv(outputs, plan.outputs), len(groups.tiles)), source, *matrix[:3], matrix.bias, target, *groups, 0
            )
        self.add_up(products, ids, first, weights, out)
