"""Chooses the batch-invariant kernels of --enable-deterministic-inference: a row's bits never depend on its batch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trunkline.worker.kernels.ops.base import Op, RandomInputs
from trunkline.worker.kernels.ops.dense import GemmOp
from trunkline.worker.kernels.ops.mla_inputs import GroupedLinear
from trunkline.worker.kernels.ops.moe import EXPERT_ID_DTYPE, Experts
from trunkline.worker.kernels.registry import DETERMINISTIC_CPU, DETERMINISTIC_GPU, kernel_paths, load_kernel
from trunkline.worker.kernels.table import CrashGuard, KernelTable, is_gpu

REFUSED = "--enable-deterministic-inference cannot be promised"
SPLIT_POSITIONS = 1024  # On a GPU, GQA is split at multiples of this.
# These treat each row alike already.
_INVARIANT_CPU_REFERENCES = {
    *("decode_attention", "rope_store", "route", "sample", "cross_head_norm", "norm_rope", "index_rope"),
    *("fetch_entries", "inject_norm", "ngram_lookup", "sandwich_norm", "cap_logits", "slot_mapping", "concat_norms"),
}
# Rounding to 16 bits hides all but a few in 100,000 of the differences between two sums, so many must be compared.
_MIN_COMPARED_ROWS = 256

_RunRows = Callable[[Op, slice], Tensor]


class InvariantTable(KernelTable):
    """There is no fallback: if none of an op's invariant kernels passes, the start fails."""

    def __init__(self, guard: CrashGuard) -> None:
        super().__init__({}, guard)

    def _candidates(self, op: Op) -> dict[str, str]:
        return kernel_paths(op.name, DETERMINISTIC_GPU if is_gpu(op.device) else DETERMINISTIC_CPU)

    def _no_fallback_error(self, op: Op, name: str, reason: str) -> str | None:
        if not is_gpu(op.device) and op.name in _INVARIANT_CPU_REFERENCES:
            return None
        cause = (
            f"the {name} kernel for {op.name} is needed, but {reason}" if reason else f"{op.name} has no kernel for it"
        )
        return f"{REFUSED}: {cause}"

    def _fault(self, kernel: Op, op: Op, sizes: list[int]) -> str | None:
        baseline = load_kernel(op, [*self._candidates(op).values()][-1])
        min_rows = _MIN_COMPARED_ROWS if is_gpu(op.device) else 1
        return super()._fault(kernel, op, sizes) or invariance_fault(kernel, baseline, sizes, min_rows)


def invariance_fault(kernel: Op, baseline: Op, sizes: list[int], min_rows: int) -> str | None:
    """Compares the bits of a GEMM's rows, in batches of each size, with those of `baseline` in one larger batch."""
    if not (rows_of := _ROWS.get(kernel.name)):
        return None  # Other ops have one order of sums by design. The whole model is compared later.
    total = max(sizes) + min_rows + 3
    run = rows_of(kernel, total, RandomInputs(kernel.device, seed=0))
    expected = run(baseline, slice(total))
    for tokens in sizes:
        # Starts at an odd row, so that each row has a different position in its tile.
        got = torch.cat([run(kernel, slice(first, first + tokens)) for first in range(3, 3 + min_rows, tokens)])
        if differing := int((got != expected[3 : 3 + len(got)]).sum()):
            return f"{differing} values have other bits at {tokens} tokens than at {total}"
    return None


def _linear_rows(op: GemmOp, total: int, random: RandomInputs) -> _RunRows:
    matrix = op.format.random_matrix(random, op.outputs, op.inputs, dtype=op.dtype, has_bias=op.has_bias)
    matrix, x = op.repack(matrix), random.normal(total, op.inputs, dtype=op.dtype)

    def run(kernel: Op, rows: slice) -> Tensor:
        assert isinstance(kernel, GemmOp)
        out = random.poisoned(len(x[rows]), op.outputs, dtype=op.out_dtype)
        kernel(x[rows], matrix, out)
        return out

    return run


def _expert_rows(op: Experts, total: int, random: RandomInputs) -> _RunRows:
    gate_up, down = (
        op.format.random_matrix(random, op.local_experts, *shape, dtype=op.dtype, has_bias=op.has_bias)
        for shape in ((op.activation.parts * op.intermediate, op.hidden), (op.hidden, op.intermediate))
    )
    gate_up, down = op.repack(gate_up, down)
    x, weights = random.normal(total, op.hidden, dtype=op.dtype), random.normal(total, op.top_k).softmax(-1)
    ids = (random.normal(total, op.experts) + random.normal(op.experts)).topk(op.top_k).indices.to(EXPERT_ID_DTYPE)

    def run(kernel: Op, rows: slice) -> Tensor:
        assert isinstance(kernel, Experts)
        out = random.poisoned(len(x[rows]), op.hidden, dtype=op.dtype)
        # Copies, because Triton compiles again for a pointer that is aligned differently.
        kernel(x[rows], ids[rows].clone(), weights[rows].clone(), 0, gate_up, down, out)
        return out

    return run


def _group_rows(op: GroupedLinear, total: int, random: RandomInputs) -> _RunRows:
    matrix = op.format.random_matrix(random, op.groups * op.rows, op.columns, dtype=op.dtype, has_bias=False)
    x = random.normal(total, op.groups, len(op.used) if op.transposed else op.columns, dtype=op.dtype)

    def run(kernel: Op, rows: slice) -> Tensor:
        assert isinstance(kernel, GroupedLinear)
        return kernel(x[rows], matrix)

    return run


_ROWS: dict[str, Callable[[Any, int, RandomInputs], _RunRows]] = {
    GemmOp.name: _linear_rows,
    Experts.name: _expert_rows,
    GroupedLinear.name: _group_rows,
}
