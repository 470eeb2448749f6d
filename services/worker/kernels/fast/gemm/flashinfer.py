"""Linear and expert layers through FlashInfer's TensorRT-LLM and CUTLASS kernels.

Our routers choose and weigh the experts, so a model's routing method, correction bias and scaling factor are already
in what FlashInfer gets.
"""

import torch
from flashinfer import RoutingMethodType, SfLayout, fp4_quantize
from flashinfer.fused_moe import cutlass_fused_moe, trtllm_fp4_block_scale_routed_moe, trtllm_fp8_block_scale_routed_moe
from flashinfer.gemm import gemm_fp8_nt_groupwise
from torch import Tensor

from trunkline.worker.kernels.fast.gemm.dequant import gemm_inputs
from trunkline.worker.kernels.fast.gemm.triton import TritonLinear
from trunkline.worker.kernels.fast.runtime.launch import sm_major
from trunkline.worker.kernels.ops.moe import Activation, Experts
from trunkline.worker.quantization.base import Matrix
from trunkline.worker.quantization.fp4 import NVFP4, Nvfp4
from trunkline.worker.quantization.fp8 import E4M3, FP8, FP8_BLOCK, Fp8

_WHOLE_BLOCKS = Fp8()


def _fp8_inputs(x: Tensor) -> tuple[Tensor, Tensor]:
    """The scales are [blocks, tokens]."""
    values, scales = gemm_inputs(_WHOLE_BLOCKS, x)
    assert scales is not None
    return values, scales.view(len(x), -1).T.contiguous()


def _up_then_gate(rows: Tensor) -> Tensor:
    return torch.cat([rows[:, 1::2], rows[:, 0::2]], dim=1)


def _shuffled(rows: Tensor) -> Tensor:
    """In each 32 rows, row 4i + j moves to 8j + i."""
    return rows.unflatten(1, (-1, 8, 4)).transpose(2, 3).flatten(1, 3)


def _swizzled(scales: Tensor) -> Tensor:
    """Tiles of 128 rows by 4 scales become consecutive, each ordered by row % 32, then row // 32."""
    return scales.unflatten(2, (-1, 4)).unflatten(1, (-1, 4, 32)).transpose(2, 4).reshape(scales.shape)


def _by_part(matrix: Matrix, parts: int) -> tuple[Tensor, Tensor, Tensor]:
    """NVFP4 with one global scale for each of an expert's alternating parts, which is all that checkpoints have.

    Returns the block scales as bytes, the global scales [parts, experts], and each expert's input scale.
    """
    assert matrix.scales is not None and matrix.row_scales is not None and matrix.input_scales is not None
    row_scales = matrix.row_scales.unflatten(1, (-1, parts))
    largest = row_scales.amax(1, keepdim=True)
    scales = (matrix.scales.float() * (row_scales / largest).flatten(1)[..., None]).to(E4M3)
    return scales.view(torch.uint8), largest[:, 0].T.contiguous(), matrix.input_scales.amax(1)


class TrtllmLinear(TritonLinear):
    """Takes the FP8 GEMMs whose shapes TensorRT-LLM has kernels for, and leaves the others to Triton."""

    def unsupported_reason(self) -> str | None:
        if sm_major(self.device) != 10:
            return "it needs a Blackwell GPU of compute capability 10.x; on this one use --fp8-gemm-backend triton"
        return super().unsupported_reason()

    def __call__(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        fits = self.format.layout == _WHOLE_BLOCKS.layout and self.inputs % 256 == 0 and self.outputs % 128 == 0
        if not fits or self.has_bias or self.format.has_row_scales or out.dtype != torch.bfloat16:
            super().__call__(x, matrix, out)
            return
        assert matrix.scales is not None
        values, scales = _fp8_inputs(x)
        gemm_fp8_nt_groupwise(values, matrix.values, scales.T, matrix.scales.T, out=out, backend="trtllm")


class _FlashInferExperts(Experts):
    """After `repack`, NVFP4's `row_scales` multiply a GEMM's output, and its `input_scales` the input to quantise."""

    formats = (NVFP4, FP8)
    graph_safe = True

    @property
    def rounds_to(self) -> torch.dtype:
        return torch.float4_e2m1fn_x2 if self.format.kind == NVFP4 else E4M3

    def unsupported_reason(self) -> str | None:
        multiple = 64 if self.format.kind == NVFP4 else FP8_BLOCK
        if self.unsupported_format() or self.has_bias or self.activation != Activation():
            need = "NVFP4 or FP8 experts, with plain SwiGLU and no bias"
        elif self.format.kind == FP8 and self.format.has_row_scales:
            need = "FP8 scales by block"
        elif isinstance(self.format, Nvfp4) and not self.format.has_input_scale:
            need = "the activation scales that a weight-only checkpoint lacks"
        elif self.dtype != torch.bfloat16:
            need = "bfloat16"
        elif self.hidden % 256 or self.intermediate % multiple:
            need = f"a hidden size in multiples of 256, and an intermediate size per rank in multiples of {multiple}"
        else:
            return None
        return f"it needs {need}; use --moe-runner-backend triton"

    def _repack_fp8(self, gate_up: Matrix, down: Matrix) -> tuple[Matrix, Matrix]:
        return gate_up.map(_up_then_gate), down


class TrtllmExperts(_FlashInferExperts):
    def unsupported_reason(self) -> str | None:
        if sm_major(self.device) != 10:
            return "it needs a Blackwell GPU of compute capability 10.x; on this one use --moe-runner-backend triton"
        return super().unsupported_reason()

    def repack(self, gate_up: Matrix, down: Matrix) -> tuple[Matrix, Matrix]:
        if self.format.kind == FP8:
            return self._repack_fp8(gate_up, down)
        scales, (gate, up), inputs = _by_part(gate_up, 2)
        down_scales, (last,), middle = _by_part(down, 1)
        first = inputs.amax(0, keepdim=True)  # A token is quantised once, for all its experts.
        values, scales = (rows.unflatten(1, (-1, 2)).flip(2).flatten(1, 2) for rows in (gate_up.values, scales))
        factors = torch.stack([first * gate, first * up / middle])
        return (
            Matrix(_shuffled(values), _swizzled(_shuffled(scales)).view(E4M3), factors, 1 / first),
            Matrix(_shuffled(down.values), _swizzled(_shuffled(down_scales)).view(E4M3), middle * last),
        )

    def __call__(
        self, x: Tensor, ids: Tensor, weights: Tensor, first: int, gate_up: Matrix, down: Matrix, out: Tensor
    ) -> None:
        common = {
            "topk_ids": (ids.int(), weights),
            "gemm1_weights": gate_up.values,
            "gemm1_weights_scale": gate_up.scales,
            "gemm2_weights": down.values,
            "gemm2_weights_scale": down.scales,
            "num_experts": self.experts,
            "top_k": self.top_k,
            "intermediate_size": self.intermediate,
            "local_expert_offset": first,
            "local_num_experts": self.local_experts,
            "routing_method_type": RoutingMethodType.Renormalize,  # Given weights, it only selects a sorting kernel.
            "output": out,
        } | dict.fromkeys(["routing_bias", "n_group", "topk_group", "routed_scaling_factor"])
        if self.format.kind == FP8:
            values, scales = _fp8_inputs(x)
            trtllm_fp8_block_scale_routed_moe(hidden_states=values, hidden_states_scale=scales, **common)
            return
        assert gate_up.row_scales is not None
        values, scales = fp4_quantize(x, gate_up.input_scales, is_sf_swizzled_layout=False)
        trtllm_fp4_block_scale_routed_moe(
            hidden_states=values,
            hidden_states_scale=scales.view(E4M3),
            hidden_states_scale_layout=SfLayout.layout_linear,
            output1_scale_gate_scalar=gate_up.row_scales[0],
            output1_scale_scalar=gate_up.row_scales[1],
            output2_scale_scalar=down.row_scales,
            **dict.fromkeys(["gemm1_bias", "gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit", "gemm2_bias"]),
            **common,
        )


class CutlassExperts(_FlashInferExperts):
    def unsupported_reason(self) -> str | None:
        gpu = sm_major(self.device)
        if self.format.kind == FP8 and gpu != 9:
            other = "flashinfer_trtllm" if gpu == 10 else "triton"
            return f"for FP8 in blocks it needs a Hopper GPU; on this one use --moe-runner-backend {other}"
        if self.format.kind == NVFP4 and gpu < 10:
            return "for NVFP4 it needs a Blackwell GPU; on this one use --moe-runner-backend triton"
        return super().unsupported_reason()

    def repack(self, gate_up: Matrix, down: Matrix) -> tuple[Matrix, Matrix]:
        if self.format.kind == FP8:
            return self._repack_fp8(gate_up, down)
        scales, (gate, up), inputs = _by_part(gate_up, 2)
        down_scales, (last,), middle = _by_part(down, 1)
        first = inputs.amax()
        values, scales = _up_then_gate(gate_up.values), _swizzled(_up_then_gate(scales))
        # Both halves get the gate's scale. SwiGLU is linear in the up half, so the next input scale corrects it.
        return (
            Matrix(values.view(torch.int64), scales.view(torch.int32), first * gate, 1 / first),
            Matrix(
                down.values.view(torch.int64),
                _swizzled(down_scales).view(torch.int32),
                middle * last,
                up / gate / middle,
            ),
        )

    def __call__(
        self, x: Tensor, ids: Tensor, weights: Tensor, first: int, gate_up: Matrix, down: Matrix, out: Tensor
    ) -> None:
        fields = ["scales"] if self.format.kind == FP8 else ["input_scales", "scales", "row_scales"]
        # It has no id for "no expert", so all that are not local go to a second rank that does not exist.
        local = torch.where((ids >= first) & (ids < first + self.local_experts), ids - first, self.local_experts).int()
        cutlass_fused_moe(
            x,
            local,
            weights,
            gate_up.values,
            down.values,
            self.dtype,
            [getattr(matrix, field) for matrix in (gate_up, down) for field in fields],
            ep_size=2,
            output=out,
            use_deepseek_fp8_block_scale=self.format.kind == FP8,
            use_fused_finalize=False,  # Its sums would depend on the order of atomic additions.
        )
