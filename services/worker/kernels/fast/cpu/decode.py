"""Decode steps on a CPU, in C. torch's GEMMs are tuned for many rows, and read weights several times more slowly."""

import ctypes
import functools
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trunkline.worker.jit.c_compiler import COMPILER, load_compiled
from trunkline.worker.kernels.ops.attention import CacheScales, DecodeAttention, RopeStore
from trunkline.worker.kernels.ops.base import Op
from trunkline.worker.kernels.ops.dense import AddNorm, GemmOp, WeightedOp
from trunkline.worker.kernels.ops.moe import Experts
from trunkline.worker.kernels.ops.sampling import (
    GOLDEN_RATIO,
    MIX_FIRST,
    MIX_SECOND,
    FloatParams,
    IntParams,
    SampleOp,
    logit_cutoff,
)
from trunkline.worker.quantization.base import Matrix
from trunkline.worker.quantization.unquantized import PLAIN

_DTYPES = (torch.float32, torch.bfloat16)
_INPUT_MULTIPLE, _MIN_OUTPUTS = 16, 4
_FLAGS = ["-O3", "-march=native", "-ffp-contract=fast", "-fno-trapping-math", "-fopenmp", "-lm"]
_FLAGS += [f"-DGOLDEN_RATIO={GOLDEN_RATIO}u", f"-DMIX_FIRST={MIX_FIRST}u", f"-DMIX_SECOND={MIX_SECOND}u"]


@functools.cache
def _library(bits: int) -> ctypes.CDLL:
    loaded = load_compiled(Path(__file__).with_suffix(".c"), *_FLAGS, f"-DBITS={bits}")
    loaded.draw.restype = ctypes.c_int64
    return loaded


def _call(name: str, dtype: torch.dtype, tensors: list[Tensor | None], sizes: list[int], *floats: float) -> int:
    assert all(tensor is None or tensor.is_contiguous() for tensor in tensors)
    pointers = (ctypes.c_void_p(None if tensor is None else tensor.data_ptr()) for tensor in tensors)
    function = getattr(_library(8 * dtype.itemsize), name)
    return function(*pointers, *map(ctypes.c_int64, sizes), *map(ctypes.c_float, floats))


def _unsupported(op: WeightedOp, *matrices: tuple[int, int]) -> str | None:
    if op.unsupported_format() or op.dtype not in _DTYPES:
        return "it takes unquantised float32 or bfloat16 weights"
    if any(inputs % _INPUT_MULTIPLE or outputs < _MIN_OUTPUTS for outputs, inputs in matrices):
        return f"it takes inputs in multiples of {_INPUT_MULTIPLE}, and at least {_MIN_OUTPUTS} outputs"
    return _missing_compiler()


def _unsupported_dim(op: Op, dim: int) -> str | None:
    if op.dtype not in _DTYPES or dim % _INPUT_MULTIPLE:
        return f"it takes float32 or bfloat16 rows in multiples of {_INPUT_MULTIPLE}"
    return _missing_compiler()


def _missing_compiler() -> str | None:
    return None if shutil.which(COMPILER) else f"it needs a C compiler named {COMPILER}"


class CpuLinear(GemmOp):
    formats = (PLAIN,)
    max_rows: float = 64  # With more, the GEMM is compute-bound, and torch's is faster.

    def unsupported_reason(self) -> str | None:
        return _unsupported(self, (self.outputs, self.inputs))

    def __call__(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        if len(x) > self.max_rows:
            return super().__call__(x, matrix, out)
        assert matrix.values.shape == (self.outputs, x.shape[1]) and matrix.values.dtype == self.dtype
        result, sizes = torch.empty(len(x), self.outputs), [len(x), self.outputs, x.shape[1], torch.get_num_threads()]
        _call("linear", self.dtype, [x.to(self.dtype).contiguous(), matrix.values, result], sizes)
        out.copy_(result if matrix.bias is None else result + matrix.bias)


class CpuExperts(Experts):
    formats = (PLAIN,)
    max_rows: float = 128  # For each expert, on average.

    def unsupported_reason(self) -> str | None:
        if self.has_bias:
            return "it takes no biases"
        shapes = (2 * self.intermediate, self.hidden), (self.hidden, self.intermediate)
        return self.needs_swiglu() or _unsupported(self, *shapes)

    def __call__(
        self, x: Tensor, ids: Tensor, weights: Tensor, first: int, gate_up: Matrix, down: Matrix, out: Tensor
    ) -> None:
        if (pairs := ids.numel()) / self.experts > self.max_rows:
            return super().__call__(x, ids, weights, first, gate_up, down, out)
        inputs = x.to(self.dtype).contiguous(), ids.short().contiguous(), weights.float().contiguous()
        rows = torch.empty(pairs, max(self.hidden, self.intermediate), dtype=self.dtype)
        results = torch.empty(pairs, max(self.hidden, 2 * self.intermediate))
        scratch = rows, results, torch.empty(pairs, dtype=torch.int64)
        total = torch.empty(len(x), self.hidden)
        sizes = [len(x), self.top_k, first, self.local_experts, self.hidden, self.intermediate, torch.get_num_threads()]
        _call(
            "experts", self.dtype, [*inputs, gate_up.values, down.values, *scratch, total], sizes, *self.activation[:3]
        )
        out.copy_(total)


class CpuAddNorm(AddNorm):
    def unsupported_reason(self) -> str | None:
        return _unsupported_dim(self, self.dim)

    def __call__(self, x: Tensor, scale: float, residual: Tensor, weight: Tensor, out: Tensor) -> None:
        tensors = [x, residual, weight, out]
        if not all(tensor.dtype == self.dtype and tensor.is_contiguous() for tensor in tensors):
            return super().__call__(x, scale, residual, weight, out)
        assert x.shape == residual.shape == out.shape
        sizes = [x.numel() // self.dim, self.dim]
        _call("add_norm", self.dtype, [*tensors], sizes, scale, self.eps, self.norm_offset)


class CpuRopeStore(RopeStore):
    def unsupported_reason(self) -> str | None:
        return "it takes a cache of the model's type" if self.cache_dtype else _unsupported_dim(self, self.head_dim)

    def __call__(
        self,
        qkv: Tensor,
        norms: Tensor | None,
        cos_sin: Tensor,
        positions: Tensor,
        rows: Tensor,
        cache: Tensor,
        scales: CacheScales,
        query: Tensor,
    ) -> None:
        assert cos_sin.dtype == torch.float32 and qkv.dtype == self.dtype
        tensors = [qkv, norms, cos_sin, positions.int().contiguous(), rows.int().contiguous(), cache, query]
        sizes = [len(qkv), self.heads, self.kv_heads, self.head_dim, self.head_dim - self.unrotated, 1 + self.gated]
        _call("rope_store", self.dtype, tensors, sizes, self.norm_eps or 0, self.norm_offset)


class CpuDecodeAttention(DecodeAttention):
    def unsupported_reason(self) -> str | None:
        if self.cache_dtype or self.window or self.has_sinks:
            return "it takes a cache of the model's type, with no window or sinks"
        return _unsupported_dim(self, self.head_dim)

    def plan(self, page_table: Tensor, slots: Tensor, positions: Tensor) -> Any:
        return [tensor.int().contiguous() for tensor in (page_table, slots, positions)]

    def __call__(
        self, query: Tensor, cache: Tensor, scales: CacheScales, sinks: Tensor | None, plan: Any, out: Tensor
    ) -> None:
        attended = torch.empty(query.shape)
        sizes = [plan[0].shape[1], len(query), self.heads, self.kv_heads, self.head_dim, self.page_tokens]
        sizes.append(torch.get_num_threads())
        _call("decode_attention", self.dtype, [query, cache, attended, *plan], sizes, self.scale)
        out.copy_(attended)


class CpuSample(SampleOp):
    def unsupported_reason(self) -> str | None:
        return _missing_compiler()

    def _draw_with_noise(self, logits: Tensor, position: int, floats: FloatParams, settings: IntParams) -> int:
        top = float(logits.max())
        cutoff = logit_cutoff(top - logits, floats, settings.top_k)
        sizes = [len(logits), position, settings.key_low, settings.key_high]
        return _call("draw", self.dtype, [logits.float().contiguous()], sizes, top, cutoff, floats.temperature)
