"""Linear layers and experts for Hopper. The batch size picks the skinny, Gluon or Triton GEMM, as tuned on an H200."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from trunkline.worker.kernels.fast.gemm import gluon_fp8, gluon_weight_only, skinny
from trunkline.worker.kernels.fast.gemm.dequant import WEIGHT_ONLY, quantize_fp8
from trunkline.worker.kernels.fast.gemm.dequantized import dequantized
from trunkline.worker.kernels.fast.gemm.gluon_fp8 import TILE_OUTPUTS, TILE_ROWS
from trunkline.worker.kernels.fast.gemm.gluon_weight_only import STEP_INPUTS, GluonTiling
from trunkline.worker.kernels.fast.gemm.grouped import TritonGroupedLinear
from trunkline.worker.kernels.fast.gemm.skinny import DOWN, GATE_UP, LINE_INPUTS, LINEAR, Tiling
from trunkline.worker.kernels.fast.gemm.triton import TritonLinear
from trunkline.worker.kernels.fast.moe.experts import TritonExperts
from trunkline.worker.kernels.fast.moe.sort import group_pairs
from trunkline.worker.kernels.fast.runtime.launch import num_sms, sm_major
from trunkline.worker.kernels.ops.dense import GemmOp
from trunkline.worker.quantization.base import Matrix
from trunkline.worker.quantization.fp8 import FP8
from trunkline.worker.quantization.unquantized import PLAIN, Unquantized

_SMALL_WEIGHTS, _LARGE_WEIGHTS = 2 << 20, 24 << 20
_MAX_SCRATCH_BYTES = 512 << 20
_UNSORTED_PAIRS = 16
_BATCHED_GEMM_TOKENS = 1024  # From here on, cuBLAS makes up for dequantising a grouped matrix.


class HopperLinear(TritonLinear):
    def unsupported_reason(self) -> str | None:
        return skinny.unsupported_reason(self, self.outputs) or super().unsupported_reason()

    def config(self, tokens: int) -> Tiling | None:
        if tokens > self._max_tokens():
            return None
        if tokens == 1 and self.format.kind == PLAIN:
            return self._plain_config()
        if tokens == 1 and self.format.kind == FP8 and self.inputs <= 1024 and self._weights > _LARGE_WEIGHTS:
            return Tiling(1, 1, 4, 1, 4)  # Such rows are too short to split.
        if self.format.kind in WEIGHT_ONLY and tokens <= 4 and self._weights > _SMALL_WEIGHTS:
            # Dequantising takes the time, so many small blocks beat one wave of large ones.
            return Tiling(1, 1, 1, 4 if self._weights > _LARGE_WEIGHTS else 8, 2)
        # Every block reads all of its rows, so take the smallest tile with which all blocks run in one wave.
        max_tiles = min(next_power_of_2(cdiv(tokens, 8)), 2 if self.format.is_four_bit else 4)
        for row_tiles, output_tiles in ((1, 1), (2, 1), (2, 2), (4, 2)):
            splits = min(16 // output_tiles, cdiv(self.inputs, LINE_INPUTS[self.format.kind]))
            config = Tiling(min(row_tiles, max_tiles), output_tiles, 1, splits, 4 if output_tiles > 1 else 2)
            if cdiv(self.outputs, config.outputs) * cdiv(tokens, config.rows) <= num_sms(self.device):
                return config
        return config._replace(depth=2)

    def _plain_config(self) -> Tiling | None:
        """For one token. The GEMV is as fast, but for two cases."""
        lines = cdiv(self.inputs, LINE_INPUTS[PLAIN])
        if self._weights <= _SMALL_WEIGHTS or self.inputs > 4096:
            return None
        if self._weights <= 10 << 20:  # All of the weights can wait in shared memory for the previous kernel.
            return Tiling(1, 1, 1, cdiv(lines, 4), 4)
        # The GEMV pads a row to a power of two.
        return Tiling(1, 1, 1, cdiv(lines, 9), 3) if self._weights <= 16 << 20 and self.inputs.bit_count() > 1 else None

    @property
    def _weights(self) -> int:
        return self.inputs * self.outputs

    def _max_tokens(self) -> int:
        if self._weights <= _SMALL_WEIGHTS:
            return 144
        return 32 if self.format.kind != PLAIN and self._weights <= _LARGE_WEIGHTS else 16

    def has_large_tiles(self, tokens: int) -> bool:
        """Unless their last wave would leave too much of the GPU idle."""
        waves = cdiv(tokens, TILE_ROWS) * (self.outputs // TILE_OUTPUTS) / num_sms(self.device)
        return gluon_fp8.takes(self, self.outputs) and (waves >= 1.75 or 0.8 <= waves <= 1)

    def extra_trials(self) -> list[int]:
        one_wave = num_sms(self.device) // max(self.outputs // TILE_OUTPUTS, 1) * TILE_ROWS
        return [one_wave] if self.has_large_tiles(one_wave) else []

    def dequantizes(self, tokens: int) -> bool:
        return tokens > (256 if self._weights > _LARGE_WEIGHTS else 128) and 2 * self._weights <= _MAX_SCRATCH_BYTES

    def weight_only_tiling(self, tokens: int) -> tuple[GluonTiling, int]:
        """Also the split-K factor with which the last program ends soonest."""
        rows = 32 if tokens <= 32 else 64 if tokens <= 64 or self._weights <= _LARGE_WEIGHTS else 128
        tiles, steps = cdiv(tokens, rows) * cdiv(self.outputs, TILE_OUTPUTS), cdiv(self.inputs, STEP_INPUTS)

        def cost(splits: int) -> float:
            """In steps. A tile's start and end take about three, and summing the splits two."""
            return cdiv(tiles * splits, num_sms(self.device)) * (cdiv(steps, splits) + 3) + 2 * (splits > 1)

        splits = min(range(1, 9), key=cost) if tokens <= 256 else 1
        return gluon_weight_only.tiling(self.format, rows, is_grouped=False), splits

    def __call__(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        is_weight_only = self.format.kind in WEIGHT_ONLY
        if config := self.config(len(x)):
            skinny.multiply(self, LINEAR, config, x, matrix, out)
        elif self.has_large_tiles(len(x)):
            gluon_fp8.multiply(*quantize_fp8(x, self.format.block), matrix, out)
        elif is_weight_only and self.dequantizes(len(x)):
            self._plain(x, dequantized(self, matrix), out)
        elif is_weight_only and sm_major(self.device) == 9:
            self._weight_only(x, matrix, out)
        else:
            super().__call__(x, matrix, out)

    @functools.cached_property
    def _plain(self) -> GemmOp:
        return dataclasses.replace(self.as_kernel(GemmOp), format=Unquantized())

    def _weight_only(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        tiling, splits = self.weight_only_tiling(len(x))
        if splits == 1:
            gluon_weight_only.multiply(self.format, x, matrix, out, tiling)
            return
        terms = out.new_empty(splits, *out.shape, dtype=torch.float32)
        gluon_weight_only.multiply(self.format, x, Matrix(matrix.values, matrix.scales), terms, tiling)
        self.sum_splits(terms, matrix, out)


class HopperGroupedLinear(TritonGroupedLinear):
    def unsupported_reason(self) -> str | None:
        return skinny.unsupported_reason(self, self.rows) or super().unsupported_reason()

    @functools.cached_property
    def _whole(self) -> HopperLinear:
        shapes: dict[str, Any] = {"inputs": self.columns, "outputs": self.groups * self.rows, "format": self.format}
        return HopperLinear(dtype=self.dtype, device=self.device, out_dtype=self.dtype, **shapes)

    def __call__(self, x: Tensor, matrix: Matrix) -> Tensor:
        # Both of its own paths use all of the matrix, in tiles that must not span two groups.
        is_whole = not self.transposed and len(self.used) == self.rows and self.rows % 128 == self.columns % 128 == 0
        config = self._whole.config(len(x))
        if not (is_whole and (config or len(x) >= _BATCHED_GEMM_TOKENS)):
            return super().__call__(x, matrix)
        out = x.new_empty(len(x), self.groups, self.rows)
        if config:
            skinny.multiply(self, LINEAR, config, x.contiguous(), matrix, out)
        else:
            weights = (matrix if self.format.kind == PLAIN else dequantized(self._whole, matrix)).values
            torch.bmm(x.transpose(0, 1), weights.view(self.groups, self.rows, -1).mT, out=out.transpose(0, 1))
        return out


class HopperExperts(TritonExperts):
    rounds_activation = False

    def unsupported_reason(self) -> str | None:
        return self.needs_swiglu() or skinny.unsupported_reason(self, self.hidden) or super().unsupported_reason()

    def configs(self, tokens: int) -> tuple[Tiling, Tiling] | None:
        """The skinny GEMM's configs for gate-up and for down."""
        pairs = tokens * self.top_k
        if self.format.kind == PLAIN and tokens == 1 and self.hidden * self.intermediate <= _SMALL_WEIGHTS:
            return Tiling(1, 1, 1, 8, 2), Tiling(1, 1, 1, 4, 3)
        if self.format.kind == FP8 and pairs <= _UNSORTED_PAIRS:
            return Tiling(1, 1, 1, 4, 4), Tiling(1, 1, 2, 2, 3)
        if self.format.kind == FP8 and pairs <= 128:
            return Tiling(1, 2, 4, 1, 2) if pairs > 48 else Tiling(1, 2, 1, 4, 2), Tiling(1, 1, 4, 1, 2)
        if self.format.kind not in WEIGHT_ONLY or pairs > (4 if sm_major(self.device) == 9 else 10) * self.experts:
            return None
        if pairs <= _UNSORTED_PAIRS:
            return Tiling(1, 1, 1, 4, 3), Tiling(1, 1, 1, 4, 3)
        row_tiles = 1 if pairs <= 4 * self.experts else 2
        return Tiling(row_tiles, 2, 2, 2, 2), Tiling(row_tiles, 2, 4, 1, 2)

    def weight_only_tiling(self, tokens: int) -> GluonTiling | None:
        """Gluon's tile, for batches beyond the skinny GEMM's. Most experts then fit in one."""
        if self.format.kind not in WEIGHT_ONLY or sm_major(self.device) != 9:
            return None
        mean_rows = tokens * self.top_k / self.experts
        rows = 16 if mean_rows <= 11 else 32 if mean_rows <= 26 else 64 if mean_rows <= 56 else 128
        return gluon_weight_only.tiling(self.format, rows, is_grouped=True)

    def has_large_tiles(self, tokens: int) -> bool:
        is_half_full = 2 * tokens * self.top_k >= TILE_ROWS * self.experts
        return is_half_full and gluon_fp8.takes(self, 2 * self.intermediate, self.hidden)

    def __call__(
        self, x: Tensor, ids: Tensor, weights: Tensor, first: int, gate_up: Matrix, down: Matrix, out: Tensor
    ) -> None:
        configs, tiling = self.configs(len(x)), self.weight_only_tiling(len(x))
        if not (configs or tiling or self.has_large_tiles(len(x))):
            super().__call__(x, ids, weights, first, gate_up, down, out)
            return
        sort = functools.partial(group_pairs, ids, first, self.local_experts)
        partials = x.new_empty(ids.numel(), self.hidden)
        if configs:
            routes = skinny.Unsorted(ids, first) if ids.numel() <= _UNSORTED_PAIRS else sort(configs[0].rows)
            inner = x.new_empty(ids.numel(), self.intermediate)
            skinny.multiply(self, GATE_UP, configs[0], x, gate_up, inner, routes)
            skinny.multiply(self, DOWN, configs[1], inner, down, partials, routes)
        elif tiling:
            groups, inner = sort(tiling.rows), x.new_empty(ids.numel(), self.intermediate)
            gluon_weight_only.multiply(self.format, x, gate_up, inner, tiling, groups, self.activation_constants)
            gluon_weight_only.multiply(self.format, inner, down, partials, tiling, groups)
        else:
            groups = sort(TILE_ROWS)
            quantized, rounded = quantize_fp8(x, self.format.block), self.dtype if self.rounds_activation else None
            inner, scales = gluon_fp8.gate_and_up(*quantized, gate_up, groups, self.activation_constants, rounded)
            gluon_fp8.multiply(inner, scales, down, partials, groups)
        self.combine(partials, ids, first, weights, out)
