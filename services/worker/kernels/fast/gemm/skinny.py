"""Launches skinny.cu, the GEMM for small batches, for any weight format."""

import functools
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from trunkline.worker.kernels.fast.moe.sort import Groups
from trunkline.worker.kernels.fast.runtime import nvrtc
from trunkline.worker.kernels.fast.runtime.launch import shared_memory_limit, sm_major
from trunkline.worker.kernels.ops.dense import WeightedOp
from trunkline.worker.kernels.ops.moe import Activation
from trunkline.worker.quantization.base import Matrix, WeightFormat
from trunkline.worker.quantization.fp4 import MXFP4, NVFP4
from trunkline.worker.quantization.fp8 import FP8, MXFP8
from trunkline.worker.quantization.int4 import INT4, INT4_ZEROS
from trunkline.worker.quantization.unquantized import PLAIN

LINEAR, GATE_UP, DOWN = range(3)
_ROLES = {"LINEAR": LINEAR, "GATE_UP": GATE_UP, "DOWN": DOWN}
_KINDS = {PLAIN: 0, FP8: 1, NVFP4: 2, MXFP4: 3, MXFP8: 4, INT4: 5}
_SCALE_BYTES = {NVFP4: 1, MXFP4: 1, MXFP8: 1, INT4: 2, INT4_ZEROS: 4}  # For each block of a row, by layout.
# A warp takes 128 bytes of each weight row at a time.
LINE_INPUTS = {PLAIN: 64, FP8: 128, MXFP8: 128, NVFP4: 256, MXFP4: 256, INT4: 256}


def _scale_bytes(format: WeightFormat, inputs: int) -> int:
    """Of a row's scales, which the kernel keeps in shared memory."""
    return inputs // format.block * _SCALE_BYTES.get(format.layout[0], 0)


class Unsorted(NamedTuple):
    """Routes so few that sorting them would cost more than reading a repeated expert again."""

    ids: Tensor
    first: int


class Tiling(NamedTuple):
    """A block has groups x splits warps. Groups take different outputs, and splits different inputs."""

    row_tiles: int  # Of 8 rows.
    output_tiles: int  # Of 16 outputs, for each warp.
    groups: int
    splits: int
    depth: int  # Pipeline stages: the lines of each weight row that a warp keeps in flight.

    @property
    def rows(self) -> int:
        return 8 * self.row_tiles

    @property
    def outputs(self) -> int:
        return 16 * self.output_tiles * self.groups

    @property
    def ring_bytes(self) -> int:
        """Each warp's ring buffer holds weights first, and partial sums at the end."""
        warp_outputs = 16 * self.output_tiles
        return max(self.depth * warp_outputs * 128, self.rows * (warp_outputs + 4) * 4)

    def shared_bytes(self, format: WeightFormat, inputs: int) -> int:
        scale_bytes = self.outputs * (row_bytes + 16) if (row_bytes := _scale_bytes(format, inputs)) else 0
        return self.groups * self.splits * self.ring_bytes + 8 * self.outputs + scale_bytes

    def fitted(self, format: WeightFormat, inputs: int, device: torch.device) -> "Tiling":
        """Shrinks the pipeline, and then the block, until the config fits this GPU's shared memory."""
        config = self._replace(depth=min(self.depth, cdiv(inputs, LINE_INPUTS[format.kind] * self.splits)))
        for field in ("depth", "groups", "output_tiles", "splits"):
            while getattr(config, field) > 1 and config.shared_bytes(format, inputs) > shared_memory_limit(device):
                config = config._replace(**{field: cdiv(getattr(config, field), 2)})
        return config


@functools.cache
def _kernel(
    op: WeightedOp, role: int, outputs: int, inputs: int, config: Tiling, is_sorted: bool
) -> tuple[nvrtc.CudaKernel, Tiling]:
    kind, config = op.format.kind, config.fitted(op.format, inputs, op.device)
    limit, alpha, up_offset, _ = getattr(op, "activation", Activation())
    constants: dict[str, float] = _ROLES | {name.upper(): number for name, number in _KINDS.items()}
    constants |= {name.upper(): value for name, value in config._asdict().items()}
    constants |= {"ROLE": role, "KIND": _KINDS[kind], "N": outputs, "K": inputs, "TOP_K": getattr(op, "top_k", 1)}
    constants |= {"HAS_BIAS": op.has_bias, "WIDE_OUT": getattr(op, "out_dtype", None) == torch.float32}
    constants |= {"LIMIT": min(limit, torch.finfo().max), "ALPHA": alpha, "UP_OFFSET": up_offset}
    constants |= {"RING_BYTES": config.ring_bytes, "FLOAT16": op.dtype == torch.float16}
    constants |= {"BLOCK": op.format.block, "SCALE_BYTES": _scale_bytes(op.format, inputs)}
    constants |= {"HAS_ROW_SCALES": op.format.has_row_scales, "SORTED": is_sorted}
    constants |= {"LOCAL": 0 if is_sorted else getattr(op, "local_experts", 0), "BATCH": getattr(op, "groups", 1)}
    source = nvrtc.with_constants(Path(__file__).with_suffix(".cu"), constants)
    threads, shared_bytes = 32 * config.groups * config.splits, config.shared_bytes(op.format, inputs)
    return nvrtc.CudaKernel(source, "skinny_gemm", threads, shared_bytes, op.device), config


def unsupported_reason(op: WeightedOp, outputs: int) -> str | None:
    if sm_major(op.device) < 9:
        return "it needs a Hopper GPU or later"
    if op.dtype != torch.bfloat16 and not (op.dtype == torch.float16 and op.format.kind in (PLAIN, INT4)):
        return "it needs bfloat16, or float16 with INT4 or unquantised weights"
    if op.format.kind == FP8 and op.format.block != 128:
        return f"it needs FP8 blocks of 128, not {op.format.block}"
    if outputs % (multiple := 16 if op.format.kind in _SCALE_BYTES else 2):
        return f"it needs a multiple of {multiple} outputs, not {outputs}"
    return None


def multiply(
    op: WeightedOp, role: int, config: Tiling, x: Tensor, matrix: Matrix, out: Tensor,
    routes: Groups | Unsorted | None = None,
) -> None:  # fmt: skip
    outputs = matrix.values.shape[-2]
    kernel, config = _kernel(op, role, outputs, x.shape[-1], config, isinstance(routes, Groups))
    if isinstance(routes, Groups):
        tiles, tables = len(routes.tiles), (*routes, None, 0)
    elif routes:
        tiles, tables = len(out), (None, None, None, *routes)
    else:
        tiles, tables = cdiv(len(x), config.rows), (None, None, None, None, 0)
    kernel((cdiv(outputs, config.outputs), tiles), x, *matrix[:3], matrix.bias, out, *tables, len(x))
