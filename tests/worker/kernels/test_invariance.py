"""The GPU's invariant kernels without a GPU: in Triton's interpreter, and through its compiler."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.support.checkpoints import write_checkpoint
from tests.support.kernels import fast_kernel
from tests.support.stepping import generate, start
from tests.worker.kernels.fast.test_fast_kernels import FP8, FP8_CACHE, exact_fp8, experts, heads, name_of  # noqa: F401
from trunkline.worker.execution import determinism
from trunkline.worker.kernels.check import disagreement, trial_sizes
from trunkline.worker.kernels.invariance import InvariantTable, invariance_fault
from trunkline.worker.kernels.ops.attention import CacheScales, DecodeAttention, PrefillAttention, Span
from trunkline.worker.kernels.ops.base import RandomInputs
from trunkline.worker.kernels.ops.dense import GemmOp
from trunkline.worker.kernels.ops.moe import Experts
from trunkline.worker.kernels.registry import DETERMINISTIC_GPU, kernel_paths, load_kernel
from trunkline.worker.quantization.fp8 import Fp8
from trunkline.worker.quantization.unquantized import Unquantized

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy remarks on the infinities in masked lanes.
slow = pytest.mark.slow

CPU = {"dtype": torch.float32, "device": torch.device("cpu")}
LINEAR = {"inputs": 256, "outputs": 200, "out_dtype": torch.float32}
PRODUCTS = [
    (GemmOp, {**LINEAR, "has_bias": True}, [1, 20]),
    pytest.param(Experts, experts(4, 2, 128, 64), [1], marks=slow),
    pytest.param(GemmOp, LINEAR, [2, 40, 140, 270], marks=slow),
    pytest.param(GemmOp, {**LINEAR, "format": FP8}, [1, 20, 40, 140], marks=slow),
    pytest.param(Experts, experts(4, 2, 128, 128), [1, 5, 30, 60, 130], marks=slow),
    pytest.param(Experts, experts(4, 2, 256, 128, format=FP8), [1, 30, 60], marks=slow),
]


@pytest.fixture
def interpreted(monkeypatch, exact_fp8):  # noqa: F811
    """Sums in order of the inputs, as tensor cores do. The interpreter's BLAS picks an order by the tile's shape."""
    if not triton.knobs.runtime.interpret:
        pytest.skip("the interpreter is for machines without a GPU")
    from triton.runtime import interpreter

    def widened(operand):
        kind = torch.float8_e4m3fn if operand.dtype.is_fp8e4nv() else torch.float32
        return torch.tensor(operand.data).view(kind).float().numpy()

    def dot(builder, left, right, start, *precision):
        total = start.data.copy()
        for column, row in zip(widened(left).T, widened(right), strict=True):
            total += column[:, None] * row
        return interpreter.TensorHandle(total, start.dtype.scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)


def invariant(op, name="invariant"):
    return load_kernel(op, kernel_paths(op.name, DETERMINISTIC_GPU)[name])


@pytest.mark.parametrize(("kind", "shapes", "sizes"), PRODUCTS, ids=name_of)
def test_products_are_right_and_the_same_at_every_size(interpreted, kind, shapes, sizes):
    reference = kind(**CPU, **shapes)
    one_tile = invariant(reference, "one_tile")
    for kernel in (invariant(reference), one_tile):
        assert disagreement(kernel, reference, sizes) is None
        assert invariance_fault(kernel, one_tile, sizes, min_rows=2) is None


@slow
@pytest.mark.parametrize(
    ("kind", "shapes"), [(GemmOp, {**LINEAR, "format": FP8}), (Experts, experts(4, 2, 128, 64))], ids=name_of
)
def test_the_usual_kernels_are_found_to_vary(interpreted, kind, shapes):
    usual = fast_kernel(kind(**CPU, **shapes), "triton")
    assert "other bits at 1 tokens" in invariance_fault(usual, usual, [1], min_rows=2)


@pytest.mark.parametrize(
    "shapes", [heads(6, 2, 80, 5), pytest.param({**heads(8, 1, 64), **FP8_CACHE}, marks=slow)], ids=["plain", "fp8"]
)
def test_attention_is_right_and_the_same_by_decode_and_in_any_chunks(interpreted, shapes):
    reference = PrefillAttention(**CPU, **shapes, scale=0.1)
    prefill, decode = invariant(reference), invariant(DecodeAttention(**CPU, **shapes, scale=0.1))
    random, length = RandomInputs(reference.device, seed=0), 135
    cache, table = reference._random_cache(random, 2, length)
    queries = random.normal(length, reference.heads, reference.head_dim)

    def attend(op, positions, *work):
        out = random.poisoned(len(positions), *queries.shape[1:], dtype=torch.float32)
        op(queries[positions], cache, CacheScales(0.7, 1.6), None, op.plan(table, *work), out)
        return out

    whole = attend(prefill, range(length), [Span(1, 0, length)])
    torch.testing.assert_close(whole, attend(reference, range(length), [Span(1, 0, length)]))
    chunked = attend(prefill, [0, 1, *range(59, length)], [Span(0, 0, 2), Span(1, 59, 4), Span(1, 63, length - 63)])
    assert torch.equal(chunked[2:], whole[59:])
    positions = torch.tensor([0, 63, 64, 127, 128, 134], dtype=torch.int32)
    assert torch.equal(attend(decode, positions, torch.ones_like(positions), positions), whole[positions])


@pytest.mark.parametrize(
    ("kind", "shapes", "reason"),
    [
        (GemmOp, {**LINEAR, "inputs": 96}, "multiples of 64"),
        (GemmOp, {**LINEAR, "format": Fp8(32)}, "blocks of 64"),
        (DecodeAttention, {**heads(4, 2, 32), "scale": 1}, "heads of 64"),
    ],
)
def test_narrow_products_are_declined(kind, shapes, reason):
    assert reason in invariant(kind(**CPU, **shapes)).unsupported_reason()


@pytest.mark.parametrize("format", [Unquantized(), FP8])
@pytest.mark.parametrize("outputs", [128, 2048, 5120, 6144, 24576, 151936])
def test_the_start_up_check_meets_every_tile(monkeypatch, format, outputs):
    monkeypatch.setattr("trunkline.worker.kernels.fast.gemm.invariant.num_sms", lambda _: 132)
    kernel = invariant(GemmOp(**CPU, **LINEAR | {"outputs": outputs}, format=format))
    assert {*map(kernel.tile, trial_sizes(8448))} == {*map(kernel.tile, range(1, 8449, 7))}


@slow
@pytest.mark.parametrize("quantization", [None, "fp8"])
def test_a_whole_model_passes_the_rehearsal(interpreted, monkeypatch, tmp_path, quantization):
    widths = {"hidden_size": 128, "head_dim": 64, "moe_intermediate_size": 128, "num_experts": 6}
    folder = write_checkpoint(tmp_path, "qwen3_moe", num_hidden_layers=2, intermediate_size=128, **widths)
    settings = {"max_running_requests": 3, "quantization": quantization}
    expected = generate(start(folder, **settings), list(range(10, 30)), 1)[1]
    monkeypatch.setattr(determinism, "_CPU_SIZES", (62, 5, 26))
    monkeypatch.setattr(
        InvariantTable,
        "_pick",
        lambda _, op: ("first", load_kernel(op, next(iter(kernel_paths(op.name, DETERMINISTIC_GPU).values())))),
    )
    scores = generate(start(folder, enable_deterministic_inference=True, **settings), list(range(10, 30)), 1)[1]
    assert np.median(np.abs(scores - expected)) < (0.2 if quantization else 1e-4)  # Only ours rounds activations.


@slow
def test_for_hopper_each_product_has_one_kind_of_instruction_and_attention_is_one_binary():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.worker.kernels.compile_for_hopper"]
    kernels = [json.loads(line) for line in subprocess.check_output(command, env=environment).splitlines()]
    assert all(kernel["fits"] for kernel in kernels)
    for name in ("_prefill_tiles", "_attend_tokens"):  # One for each type of cache.
        assert sum(kernel["name"] == name for kernel in kernels) == 1
    for kernel in kernels:
        if kernel["name"] == "_prefill_tiles":
            assert kernel["waits"] == 3 * kernel["limits"] > 0  # A limited wait tries in three places.
        if kernel["name"] in ("_gemm", "_grouped_gemm", "_attend_tokens"):
            assert {instruction.partition(".")[0] for instruction in kernel["instructions"]} == {"wgmma"}, kernel
