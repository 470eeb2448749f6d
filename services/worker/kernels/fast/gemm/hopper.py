"""Linear layers and experts for Hopper. The batch size picks the skinny, Gluon or Triton GEMM, as tuned on an H200."""

from torch import Tensor
from triton import cdiv, next_power_of_2

from trunkline.worker.kernels.fast.gemm import gluon_four_bit, gluon_fp8, skinny
from trunkline.worker.kernels.fast.gemm.dequant import WEIGHT_ONLY, quantize_fp8
from trunkline.worker.kernels.fast.gemm.gluon_fp8 import TILE_OUTPUTS, TILE_ROWS
from trunkline.worker.kernels.fast.gemm.skinny import DOWN, GATE_UP, LINE_INPUTS, LINEAR, Tiling
from trunkline.worker.kernels.fast.gemm.triton import TritonLinear
from trunkline.worker.kernels.fast.moe.experts import TritonExperts
from trunkline.worker.kernels.fast.moe.sort import group_pairs
from trunkline.worker.kernels.fast.runtime.launch import num_sms, sm_major
from trunkline.worker.quantization.base import Matrix
from trunkline.worker.quantization.fp8 import FP8
from trunkline.worker.quantization.unquantized import PLAIN


class HopperLinear(TritonLinear):
    def unsupported_reason(self) -> str | None:
        return skinny.unsupported_reason(self, self.outputs) or super().unsupported_reason()

    def config(self, tokens: int) -> Tiling | None:
        if tokens > self._max_tokens() or (tokens == 1 and self._prefers_gemv()):
            return None
        # Every block reads all of its rows, so take the smallest tile with which all blocks run in one wave.
        max_tiles = min(next_power_of_2(cdiv(tokens, 8)), 2 if self.format.is_four_bit else 4)
        for row_tiles, output_tiles in ((1, 1), (2, 1), (2, 2), (4, 2)):
            splits = min(16 // output_tiles, cdiv(self.inputs, LINE_INPUTS[self.format.kind]))
            config = Tiling(min(row_tiles, max_tiles), output_tiles, 1, splits, 4 if output_tiles > 1 else 2)
            if cdiv(self.outputs, config.outputs) * cdiv(tokens, config.rows) <= num_sms(self.device):
                return config
        return config._replace(depth=2)

    def _prefers_gemv(self) -> bool:
        return self.format.kind == PLAIN or (self.format.kind == FP8 and self.inputs * self.outputs <= 8 << 20)

    def _max_tokens(self) -> int:
        weights = self.inputs * self.outputs
        if weights <= 2 << 20:
            return 144
        return 32 if self.format.kind in WEIGHT_ONLY or (self.format.kind == FP8 and weights <= 24 << 20) else 16

    def has_large_tiles(self, tokens: int) -> bool:
        """With fewer tiles, the last wave would leave too much of the GPU idle."""
        tiles = cdiv(tokens, TILE_ROWS) * (self.outputs // TILE_OUTPUTS)
        return gluon_fp8.takes(self, self.outputs) and tiles >= 1.75 * num_sms(self.device)

    def __call__(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        if config := self.config(len(x)):
            skinny.multiply(self, LINEAR, config, x, matrix, out)
        elif self.has_large_tiles(len(x)):
            gluon_fp8.multiply(*quantize_fp8(x, self.format.block), matrix, out)
        else:
            super().__call__(x, matrix, out)


class HopperExperts(TritonExperts):
    rounds_activation = False

    def unsupported_reason(self) -> str | None:
        return self.needs_swiglu() or skinny.unsupported_reason(self, self.hidden) or super().unsupported_reason()

    def configs(self, tokens: int) -> tuple[Tiling, Tiling] | None:
        """The skinny GEMM's configs for gate-up and for down."""
        pairs = tokens * self.top_k
        if self.format.kind == FP8 and tokens > 1 and pairs <= 128:
            return Tiling(1, 2, 4, 1, 2) if pairs > 48 else Tiling(1, 2, 1, 4, 2), Tiling(1, 1, 4, 1, 2)
        if self.format.kind not in WEIGHT_ONLY or pairs > 10 * self.experts:
            return None
        if pairs <= 16:
            return Tiling(1, 1, 2, 2, 4), Tiling(1, 2, 1, 4, 2)
        row_tiles = 1 if pairs <= 4 * self.experts else 2
        return Tiling(row_tiles, 2, 2, 2, 2), Tiling(row_tiles, 2, 4, 1, 2)

    def four_bit_rows(self, tokens: int) -> int | None:
        """Gluon's tile, for batches beyond the skinny GEMM's. Most experts then fit in one."""
        if not self.format.is_four_bit or sm_major(self.device) != 9:
            return None
        mean_rows = tokens * self.top_k / self.experts
        return 32 if mean_rows <= 26 else 64 if mean_rows <= 56 else 128

    def has_large_tiles(self, tokens: int) -> bool:
        is_half_full = 2 * tokens * self.top_k >= TILE_ROWS * self.experts
        return is_half_full and gluon_fp8.takes(self, 2 * self.intermediate, self.hidden)

    def __call__(
        self, x: Tensor, ids: Tensor, weights: Tensor, first: int, gate_up: Matrix, down: Matrix, out: Tensor
    ) -> None:
        configs, four_bit_rows = self.configs(len(x)), self.four_bit_rows(len(x))
        if not (configs or four_bit_rows or self.has_large_tiles(len(x))):
            super().__call__(x, ids, weights, first, gate_up, down, out)
            return
        groups = group_pairs(ids, first, self.local_experts, configs[0].rows if configs else four_bit_rows or TILE_ROWS)
        partials = x.new_empty(ids.numel(), self.hidden)
        if configs:
            inner = x.new_empty(ids.numel(), self.intermediate)
            skinny.multiply(self, GATE_UP, configs[0], x, gate_up, inner, groups)
            skinny.multiply(self, DOWN, configs[1], inner, down, partials, groups)
        elif four_bit_rows:
            inner = x.new_empty(ids.numel(), self.intermediate)
            gluon_four_bit.multiply(self.format, x, gate_up, inner, groups, four_bit_rows, self.activation_constants)
            gluon_four_bit.multiply(self.format, inner, down, partials, groups, four_bit_rows)
        else:
            quantized, rounded = quantize_fp8(x, self.format.block), self.dtype if self.rounds_activation else None
            inner, scales = gluon_fp8.gate_and_up(*quantized, gate_up, groups, self.activation_constants, rounded)
            gluon_fp8.multiply(inner, scales, down, partials, groups)
        self.combine(partials, ids, first, weights, out)
