"""Decode steps on a CPU, in C. torch's products are made for many rows, and read the weights several times slower."""

import contextlib
import ctypes
import functools
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trunkline.worker.checkpoints.quantization import PLAIN
from trunkline.worker.kernels.ops.attention import CacheScales, DecodeAttention
from trunkline.worker.kernels.ops.dense import Linear, WeightedOp
from trunkline.worker.kernels.ops.formats import Matrix
from trunkline.worker.kernels.ops.moe import Experts
from trunkline.worker.kernels.verdicts import Verdicts

# With more rows for each matrix, arithmetic matters more than reading it, and torch's products take over.
_MOST_ROWS = {torch.float32: 64, torch.bfloat16: 16}
_INPUT_MULTIPLE, _LEAST_OUTPUTS = 16, 4
_COMPILE = ["cc", "-O3", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]


@functools.cache
def _library(bits: int) -> ctypes.CDLL:
    kept = Verdicts(torch.device("cpu")).file(f"library of {bits} bits")
    with tempfile.TemporaryDirectory() as folder:
        library = kept
        if not kept.exists():
            library = Path(folder) / "cpu.so"
            command = [*_COMPILE, f"-DBITS={bits}", str(Path(__file__).with_suffix(".c")), "-lm", "-o", str(library)]
            if (compiled := subprocess.run(command, capture_output=True, text=True)).returncode:
                raise RuntimeError(compiled.stderr)
            with contextlib.suppress(OSError):  # Renamed, so that another rank never loads half of it.
                kept.parent.mkdir(parents=True, exist_ok=True)
                Path(shutil.copy(library, kept.with_suffix(f".{Path(folder).name}"))).replace(kept)
        loaded = ctypes.CDLL(str(library))
    loaded.grouped_product.argtypes = [ctypes.c_void_p] * 4 + [ctypes.c_int64] * 4
    loaded.decode_attention.argtypes = [ctypes.c_void_p] * 6 + [ctypes.c_int64] * 7 + [ctypes.c_float]
    return loaded


def _grouped_product(x: Tensor, weights: Tensor, bounds: Tensor) -> Tensor:
    """In float32. The rows from bounds[g] to bounds[g + 1] meet weights[g], and any others give zeros."""
    assert weights.is_contiguous() and x.shape[1] == weights.shape[-1] and bounds.dtype == torch.int64
    x, outputs = x.to(weights.dtype).contiguous(), weights.shape[-2]
    out = torch.zeros(len(x), outputs)
    pointers = (tensor.data_ptr() for tensor in (x, weights, out, bounds))
    sizes = len(bounds) - 1, outputs, x.shape[1], torch.get_num_threads()
    _library(8 * weights.itemsize).grouped_product(*pointers, *sizes)
    return out


def linear(x: Tensor, matrix: Matrix) -> Tensor:
    product = _grouped_product(x, matrix.values, torch.tensor([0, len(x)]))
    return product if matrix.bias is None else product + matrix.bias


def _refusal(op: WeightedOp, *matrices: tuple[int, int]) -> str | None:
    if op.format.kind != PLAIN or op.dtype not in _MOST_ROWS:
        return "it takes unquantised float32 or bfloat16 weights"
    if any(inputs % _INPUT_MULTIPLE or outputs < _LEAST_OUTPUTS for outputs, inputs in matrices):
        return f"it takes inputs in multiples of {_INPUT_MULTIPLE}, and at least {_LEAST_OUTPUTS} outputs"
    return _compiler_refusal()


def _compiler_refusal() -> str | None:
    return None if shutil.which(_COMPILE[0]) else f"it needs a C compiler named {_COMPILE[0]}"


class CpuLinear(Linear):
    def refusal(self) -> str | None:
        return _refusal(self, (self.outputs, self.inputs))

    def __call__(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        if len(x) > _MOST_ROWS[self.dtype]:
            super().__call__(x, matrix, out)
        else:
            out.copy_(linear(x, matrix))


class CpuExperts(Experts):
    def refusal(self) -> str | None:
        if self.has_bias:
            return "it takes no biases"
        return _refusal(self, (2 * self.width, self.hidden), (self.hidden, self.width))

    def __call__(
        self, x: Tensor, ids: Tensor, weights: Tensor, first: int, gate_up: Matrix, down: Matrix, out: Tensor
    ) -> None:
        if ids.numel() > self.experts * _MOST_ROWS[self.dtype]:
            super().__call__(x, ids, weights, first, gate_up, down, out)
            return
        terms = self._expert_outputs(x, ids, first, gate_up, down, self.activation.__call__)
        out.copy_((weights[:, None].float() @ terms)[:, 0])

    def _expert_outputs(
        self, x: Tensor, ids: Tensor, first: int, gate_up: Matrix, down: Matrix, act: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor:
        """[tokens, top_k, hidden], not yet weighted."""
        sorted_ids, pairs = ids.flatten().long().sort(stable=True)
        bounds = torch.searchsorted(sorted_ids, torch.arange(first, first + self.held + 1))
        both = _grouped_product(x[pairs // self.top_k], gate_up.values, bounds)
        rows = _grouped_product(act(both[:, 0::2], both[:, 1::2]), down.values, bounds)
        return rows[pairs.argsort()].view(-1, self.top_k, self.hidden)


class CpuDecodeAttention(DecodeAttention):
    def refusal(self) -> str | None:
        if self.dtype not in _MOST_ROWS or self.cache_dtype or self.window or self.has_sinks:
            return "it takes a float32 or bfloat16 cache of the model's type, with no window or sinks"
        if self.head_dim % _INPUT_MULTIPLE:
            return f"it takes heads in multiples of {_INPUT_MULTIPLE}"
        return _compiler_refusal()

    def plan(self, page_table: Tensor, slots: Tensor, positions: Tensor) -> Any:
        return [tensor.int().contiguous() for tensor in (page_table, slots, positions)]

    def __call__(
        self, query: Tensor, cache: Tensor, scales: CacheScales, sinks: Tensor | None, plan: Any, out: Tensor
    ) -> None:
        assert query.is_contiguous() and cache.is_contiguous()
        attended = torch.empty(query.shape)
        pointers = (tensor.data_ptr() for tensor in (query, cache, attended, *plan))
        sizes = plan[0].shape[1], len(query), self.heads, self.kv_heads, self.head_dim, self.page_tokens
        _library(8 * cache.itemsize).decode_attention(*pointers, *sizes, torch.get_num_threads(), self.scale)
        out.copy_(attended)
