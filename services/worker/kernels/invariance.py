"""The kernels of --enable-deterministic-inference. Each gives a row the same bits whatever rows come with it."""

from collections.abc import Callable

import torch
from torch import Tensor

from trunkline.common.errors import StartupError
from trunkline.worker.kernels.ops.base import Op, RandomInputs
from trunkline.worker.kernels.ops.dense import GemmOp
from trunkline.worker.kernels.ops.moe import EXPERT_ID_DTYPE, Experts
from trunkline.worker.kernels.table import REFERENCE, CrashGuard, KernelTable, kernel_at, runs_fast_kernels

# As in `FAST_KERNELS`. An op's last kernel defines its bits, and an earlier one is taken only if it has the same.
GPU_KERNELS = {
    "linear": {"invariant": "gemm.invariant.InvariantLinear", "one_tile": "gemm.invariant.OneTileLinear"},
    "experts": {"invariant": "gemm.invariant.InvariantExperts", "one_tile": "gemm.invariant.OneTileExperts"},
    "decode_attention": {"invariant": "attention.invariant.InvariantDecodeAttention"},
    "prefill_attention": {"invariant": "attention.invariant.InvariantPrefillAttention"},
    # The usual ones have the same programs for each row.
    "swiglu": {"triton": "norm_activation.TritonSwiGlu"},
    "add_norm": {"triton": "norm_activation.TritonAddNorm"},
    "rope_store": {"triton": "attention.rope.TritonRopeStore"},
    "route": {"triton": "moe.topk_softmax.TritonRoute"},
    "sample": {"triton": "sampling.TritonSample"},
}
CPU_KERNELS: dict[str, dict[str, str]] = {
    "linear": {"invariant": "cpu.invariant.InvariantLinear"},
    "experts": {"invariant": "cpu.invariant.InvariantExperts"},
    "prefill_attention": {"invariant": "cpu.invariant.InvariantPrefillAttention"},
    "swiglu": {"invariant": "cpu.invariant.InvariantSwiGlu"},
    "add_norm": {"invariant": "cpu.invariant.InvariantAddNorm"},
    # The references will do.
    "decode_attention": {},
    "rope_store": {},
    "route": {},
    "sample": {},
}
# Rounding to 16 bits hides all but a few in 100,000 of the differences between two sums, so many must be compared.
_LEAST_COMPARED_ROWS = 256

_RunRows = Callable[[Op, slice], Tensor]


class InvariantTable(KernelTable):
    """Nothing else stands in for these kernels: if none of an op's passes, the start stops."""

    def __init__(self, guard: CrashGuard) -> None:
        super().__init__({}, guard)

    def _candidates(self, op: Op) -> dict[str, str]:
        return (GPU_KERNELS if runs_fast_kernels(op.device) else CPU_KERNELS)[op.name]

    def _pick(self, op: Op) -> tuple[str, Op]:
        if not (kernels := self._candidates(op)):
            return REFERENCE, op
        for name, place in kernels.items():
            if isinstance(outcome := self._check(op, name, place), Op):
                return name, outcome
            self._pass_over(op, name, outcome)
        raise StartupError(
            f"--enable-deterministic-inference cannot be promised: the {name} kernel for {op.name} is needed, "
            f"but {outcome}"
        )

    def _fault(self, kernel: Op, op: Op, sizes: list[int]) -> str | None:
        standard = kernel_at(op, [*self._candidates(op).values()][-1])
        least_rows = _LEAST_COMPARED_ROWS if runs_fast_kernels(op.device) else 1
        return super()._fault(kernel, op, sizes) or variance(kernel, standard, sizes, least_rows)


def variance(kernel: Op, standard: Op, sizes: list[int], least_rows: int) -> str | None:
    """Compares a product's rows, in batches of each size, with those that `standard` gives in one larger batch."""
    if not isinstance(kernel, GemmOp | Experts):
        return None  # Its code does not change with the size. The whole model is compared later.
    total, random = max(sizes) + least_rows + 3, RandomInputs(kernel.device, seed=0)
    run = _linear_rows(kernel, total, random) if isinstance(kernel, GemmOp) else _expert_rows(kernel, total, random)
    expected = run(standard, slice(total))
    for tokens in sizes:
        # From an odd row, so that each has another place in its tile.
        got = torch.cat([run(kernel, slice(first, first + tokens)) for first in range(3, 3 + least_rows, tokens)])
        if differing := int((got != expected[3 : 3 + len(got)]).sum()):
            return f"{differing} values have other bits at {tokens} tokens than at {total}"
    return None


def _linear_rows(op: GemmOp, total: int, random: RandomInputs) -> _RunRows:
    matrix = op.format.random_matrix(random, op.outputs, op.inputs, dtype=op.dtype, has_bias=op.has_bias)
    x = random.normal(total, op.inputs, dtype=op.dtype)

    def run(kernel: Op, rows: slice) -> Tensor:
        assert isinstance(kernel, GemmOp)
        out = random.poisoned(len(x[rows]), op.outputs, dtype=op.out_dtype)
        kernel(x[rows], matrix, out)
        return out

    return run


def _expert_rows(op: Experts, total: int, random: RandomInputs) -> _RunRows:
    gate_up, down = (
        op.format.random_matrix(random, op.held, *shape, dtype=op.dtype, has_bias=op.has_bias)
        for shape in ((2 * op.width, op.hidden), (op.hidden, op.width))
    )
    x, weights = random.normal(total, op.hidden, dtype=op.dtype), random.normal(total, op.top_k).softmax(-1)
    ids = (random.normal(total, op.experts) + random.normal(op.experts)).topk(op.top_k).indices.to(EXPERT_ID_DTYPE)

    def run(kernel: Op, rows: slice) -> Tensor:
        assert isinstance(kernel, Experts)
        out = random.poisoned(len(x[rows]), op.hidden, dtype=op.dtype)
        # Copies, because Triton compiles again for a pointer that is aligned differently.
        kernel(x[rows], ids[rows].clone(), weights[rows].clone(), 0, gate_up, down, out)
        return out

    return run
