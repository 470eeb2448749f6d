"""The GPU's invariant kernels without a GPU: in Triton's interpreter, and through its compiler."""

import importlib
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.support import invariance
from tests.support.checkpoints import write_checkpoint
from tests.support.conformance import assert_answers_agree
from tests.support.engines import Engine
from tests.support.families import SMALL
from tests.support.kernels import fast_kernel
from tests.support.reference import Reference
from tests.support.stepping import generate, start
from tests.worker.kernels.fast.test_fast_kernels import FP8, FP8_CACHE, exact_fp8, experts, heads, name_of  # noqa: F401
from tests.worker.models.test_on_kernels import TWO
from trunkline.worker.execution import determinism
from trunkline.worker.kernels.check import disagreement, trial_sizes
from trunkline.worker.kernels.invariance import SPLIT_POSITIONS, InvariantTable, invariance_fault
from trunkline.worker.kernels.ops.attention import DecodeAttention, PrefillAttention, Span
from trunkline.worker.kernels.ops.base import RandomInputs
from trunkline.worker.kernels.ops.dense import GemmOp
from trunkline.worker.kernels.ops.gated_delta_net import DeltaDecode, DeltaDrafts, DeltaPrefill
from trunkline.worker.kernels.ops.mla import IndexerTopKOp, MlaOp, PagedEntries
from trunkline.worker.kernels.ops.mla_inputs import GroupedLinear
from trunkline.worker.kernels.ops.moe import Experts
from trunkline.worker.kernels.ops.sparse_attention import SparseAttention
from trunkline.worker.kernels.registry import DETERMINISTIC_CPU, DETERMINISTIC_GPU, kernel_paths, load_kernel
from trunkline.worker.quantization.fp4 import Mxfp4
from trunkline.worker.quantization.fp8 import Fp8
from trunkline.worker.quantization.unquantized import Unquantized

triton = pytest.importorskip("triton")
fixed_splits, invariant_attention, hopper = (
    importlib.import_module(f"trunkline.worker.kernels.fast.{name}")
    for name in ("attention.fixed_splits", "attention.invariant", "gemm.hopper")
)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy remarks on the infinities in masked lanes.
slow = pytest.mark.slow

CPU = {"dtype": torch.float32, "device": torch.device("cpu")}
LINEAR = {"inputs": 256, "outputs": 200, "out_dtype": torch.float32}
DELTA = {"key_heads": 2, "heads": 2, "key_dim": 16, "value_dim": 32, "taps": 4, "eps": 1e-6, "ssm_dtype": torch.float32}
PRODUCTS = [
    pytest.param(GemmOp, {**LINEAR, "format": Mxfp4()}, [1, 70], marks=slow),
    pytest.param(GroupedLinear, {"groups": 2, "rows": 96, "columns": 256, "used": range(32, 96)}, [1, 20], marks=slow),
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
        values = torch.tensor(operand.data)
        return (values.view(torch.float8_e4m3fn) if operand.dtype.is_fp8e4nv() else values).float().numpy()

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


@pytest.mark.parametrize("tokens", [1, pytest.param(19, marks=slow)])
def test_an_ordered_split_has_the_bits_of_one_tile(interpreted, tokens):
    reference = GemmOp(**CPU, inputs=384, outputs=256, out_dtype=torch.float32, format=FP8)
    kernel = invariant(reference, "invariant_hopper")
    assert disagreement(kernel, reference, [tokens]) is None
    assert invariance_fault(kernel, invariant(reference, "one_tile"), [tokens], min_rows=2) is None


@slow
@pytest.mark.parametrize(
    ("kind", "shapes"), [(GemmOp, {**LINEAR, "format": FP8}), (Experts, experts(4, 2, 128, 64))], ids=name_of
)
def test_the_usual_kernels_are_found_to_vary(interpreted, kind, shapes):
    usual = fast_kernel(kind(**CPU, **shapes), "triton")
    assert "other bits at 1 tokens" in invariance_fault(usual, usual, [1], min_rows=2)


@pytest.fixture
def short_splits(monkeypatch):
    """Of 128 positions, and so few SMs that a batch of five fills them."""
    monkeypatch.setattr(fixed_splits, "SPLIT_POSITIONS", 128)
    monkeypatch.setattr(fixed_splits, "_SPLIT", triton.language.constexpr(128))
    monkeypatch.setattr(fixed_splits, "num_sms", lambda _: 3)


def check_attention(shapes, length=290, **tolerance):
    reference = PrefillAttention(**shapes, scale=0.1)
    prefill, decode = invariant(reference), invariant(DecodeAttention(**shapes, scale=0.1))
    random, scales = RandomInputs(reference.device, seed=0), reference._trial_scales
    cache, table = reference._random_cache(random, 2, length)
    queries = random.normal(length, reference.heads, reference.head_dim, dtype=reference.dtype)
    sinks = random.normal(reference.heads) + 3 if reference.has_sinks else None

    def attend(op, positions, plan):
        out = random.poisoned(len(positions), *queries.shape[1:], dtype=reference.dtype)
        op(queries[positions], cache, scales, sinks, plan, out)
        return out

    def in_chunks(op, *spans):
        positions = [start + at for _, start, count in spans for at in range(count)]
        return attend(op, positions, op.plan(table, [Span(*span) for span in spans]))

    first = length - 50  # Its chunks cross into the third split.
    whole = in_chunks(prefill, (1, 0, 3), (1, first, 50))
    torch.testing.assert_close(whole, in_chunks(reference, (1, 0, 3), (1, first, 50)), **tolerance)
    assert torch.equal(in_chunks(prefill, (0, 0, 2), (1, first + 3, 4), (1, first + 7, 43))[2:], whole[6:])
    spread = []
    for rows in ([52], [0, 18, 19], [19, 52, 18, 30, 2]):
        positions = torch.tensor([row if row < 3 else first + row - 3 for row in rows], dtype=torch.int32)
        plan = decode.plan(table, torch.ones_like(positions), positions)
        assert torch.equal(attend(decode, positions, plan), whole[rows])
        spread.append(plan.spread is not None and bool(plan.spread[:, 2].any()))
    assert spread == [not reference.window, not reference.window, False]


@pytest.mark.parametrize(
    "shapes",
    [
        heads(6, 2, 80, 5),
        pytest.param({**heads(8, 2, 64), **FP8_CACHE, "has_sinks": True}, marks=slow),
        pytest.param({**heads(4, 2, 64), "window": 70, "has_sinks": True}, marks=slow),
    ],
    ids=["plain", "fp8 and sinks", "window"],
)
def test_attention_is_right_and_the_same_by_decode_and_in_any_chunks(interpreted, short_splits, shapes):
    check_attention(CPU | shapes)


@slow
@pytest.mark.parametrize("shapes", [{"has_sinks": True}, {"window": 70}], ids=str)
def test_the_same_for_hoppers_attention(interpreted, short_splits, monkeypatch, shapes):
    kernels = importlib.import_module("tests.support.gluon").interpreted("attention.gluon_invariant")
    monkeypatch.setattr(invariant_attention, "attend_on_hopper", kernels.attend_on_hopper)
    monkeypatch.setattr(invariant_attention, "unsupported_on_hopper", lambda _: None)
    check_attention(CPU | {"dtype": torch.float16} | heads(6, 2, 64) | shapes, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("seed", range(5))
def test_a_plan_of_decodes_has_every_split_once(monkeypatch, seed):
    monkeypatch.setattr(fixed_splits, "num_sms", lambda _: 132)
    random, op = np.random.default_rng(seed), DecodeAttention(**CPU, **heads(32, 4, 128), scale=1)
    lengths = [32_000, *(2 ** random.uniform(0, 18, [0, 7, 40, 100, 255][seed])).astype(int).tolist()]
    slots, table = torch.arange(len(lengths), dtype=torch.int32), torch.empty(0, 2**18 // op.page_tokens)
    plan = fixed_splits.plan_decodes(op, table, slots, torch.tensor(lengths, dtype=torch.int32) - 1)
    jobs, spread = plan.jobs[: plan.total].tolist(), {row: rest for row, *rest in plan.spread.tolist() if rest[1]}
    assert seed or len(jobs) == 128  # One sequence fills an H200.
    for row, length in enumerate(lengths):
        splits = range(-(-length // SPLIT_POSITIONS)) if row in spread else [fixed_splits.ALL_SPLITS]
        own = [[head, row, row, length - 1, length, split] for split in splits for head in range(4)]
        assert sorted(job[:6] for job in jobs if job[1] == row) == sorted(own)
        if row in spread:
            first, count = spread[row]
            assert all(job[6] == first + job[5] for job in jobs if job[1] == row)
            assert first + count <= len(plan.partials)
    assert len({(job[0], job[6]) for job in jobs}) == len(jobs)
    sizes = [end if split < 0 else min(end - split * SPLIT_POSITIONS, SPLIT_POSITIONS) for *_, end, split, _ in jobs]
    assert sizes == sorted(sizes, reverse=True)


@slow
@pytest.mark.parametrize(
    ("kind", "shapes"), [(GemmOp, {**LINEAR, "outputs": 256}), (Experts, experts(2, 2, 256, 128))], ids=name_of
)
def test_hoppers_large_fp8_tiles_have_the_bits_of_tritons(interpreted, monkeypatch, kind, shapes):
    monkeypatch.setattr(
        hopper, "gluon_fp8", importlib.import_module("tests.support.gluon").interpreted("gemm.gluon_fp8")
    )
    reference = kind(**CPU | {"dtype": torch.float16} | shapes | {"format": FP8})
    kernel = invariant(reference, "invariant_hopper")
    monkeypatch.setattr(type(kernel), "has_large_tiles", lambda *_: True)
    assert invariance_fault(kernel, invariant(reference, "one_tile"), [20], min_rows=2) is None


@slow
@pytest.mark.parametrize("kind", [DeltaDecode, DeltaPrefill, DeltaDrafts])
@pytest.mark.parametrize("variant", [{}, {"decay_bound": -5.0}, {"mamba": True}], ids=str)
def test_the_recurrence_is_right(interpreted, kind, variant):
    reference = kind(**CPU, **DELTA, **variant, **{"steps": 3} if kind is DeltaDrafts else {})
    assert disagreement(invariant(reference), reference, [7 if kind is DeltaPrefill else 2]) is None


@pytest.mark.parametrize("use", [DETERMINISTIC_CPU, pytest.param(DETERMINISTIC_GPU, marks=slow)], ids=["cpu", "gpu"])
def test_of_equal_scores_an_indexer_keeps_the_earliest_in_any_batch(request, use):
    if use is DETERMINISTIC_GPU:
        request.getfixturevalue("interpreted")
    reference = IndexerTopKOp(**CPU, heads=2, dim=16, entry_type=torch.float32, top_k=4, max_entries=32)
    op, keys = load_kernel(reference, *kernel_paths(reference.name, use).values()), torch.zeros(2, 16, 16)
    keys[:, 1::3], keys[1, 5] = 1, 2  # Ten entries tie for second place.
    cache, positions = PagedEntries(keys, torch.arange(2, dtype=torch.int32)[None]), torch.tensor([31, 9, 31]).int()
    for count in (1, 3):
        plan = op.plan(torch.zeros(count, dtype=torch.int32), positions[:count])
        chosen = op(torch.ones(count, 2, 16), torch.ones(count, 2), cache, plan)
        assert chosen.tolist() == [[1, 4, 7, 21], [0, 1, 4, 7], [1, 4, 7, 21]][:count]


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


def use_gpu_kernels(monkeypatch, sizes, names=None):
    """For those ops or for all, without their own checks."""
    pick = InvariantTable._pick

    def pick_for_gpu(table, op):
        if names and op.name not in names:
            return pick(table, op)
        paths = kernel_paths(op.name, DETERMINISTIC_GPU)
        return "gpu", load_kernel(op, paths.get("invariant", [*paths.values()][-1]))

    monkeypatch.setattr(determinism, "_CPU_SIZES", sizes)
    monkeypatch.setattr(InvariantTable, "_pick", pick_for_gpu)


@slow
def test_a_whole_model_passes_the_start_up_check(interpreted, monkeypatch, tmp_path):
    widths = {"hidden_size": 128, "head_dim": 64, "moe_intermediate_size": 128, "num_experts": 6}
    folder = write_checkpoint(tmp_path, "qwen3_moe", num_hidden_layers=1, intermediate_size=128, **widths)
    settings = {"max_running_requests": 3}
    expected = generate(start(folder, **settings), list(range(10, 30)), 1)[1]
    use_gpu_kernels(monkeypatch, (20, 4, 18))
    scores = generate(start(folder, enable_deterministic_inference=True, **settings), list(range(10, 30)), 1)[1]
    assert np.median(np.abs(scores - expected)) < 1e-4


@slow
def test_so_does_a_hybrid_with_sparse_mla_and_drafts(interpreted, monkeypatch, tmp_path):
    write, sizes = (
        SMALL["glm5_next"].write,
        TWO | {"index_topk": 8, "linear_attn_config": {"num_heads": 1, "head_dim": 16}},
    )
    folder, wide = write(tmp_path, sizes=write.keywords["sizes"] | {"linear_conv_kernel_dim": 4} | sizes)
    use_gpu_kernels(monkeypatch, (8, 3, 2), ("delta_decode", "delta_prefill", "delta_drafts", "latent_attention"))
    engine = Engine(folder, speculative_algorithm="NGRAM", speculative_num_draft_tokens=2, **invariance.FLAGS)
    assert_answers_agree(Reference(wide), [invariance.ask(engine, invariance.prompt_of(13), count=2)])


@slow
@pytest.mark.parametrize(
    ("kind", "shapes"),
    [
        (MlaOp, {"heads": 2, "dim": 48, "value_dim": 32, "entry_type": torch.float32, "top_k": 600}),
        (SparseAttention, heads(4, 1, 64) | {"group": 64, "top_k": 9}),
    ],
    ids=name_of,
)
def test_fixed_splits_of_chosen_entries_are_right_over_several_launches(interpreted, monkeypatch, kind, shapes):
    monkeypatch.setattr("trunkline.worker.kernels.fast.mla.invariant._OUTPUT_BYTES", 1)
    reference = kind(**CPU, **shapes, scale=0.1)
    block = invariant(reference).tile(1) if kind is MlaOp else 32
    assert invariant(reference).splits(1, block) == invariant(reference).splits(1000, block)
    assert disagreement(invariant(reference), reference, [17]) is None


@slow
def test_for_hopper_each_product_has_one_kind_of_instruction_and_decode_has_prefills_arithmetic():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.worker.kernels.compile_for_hopper"]
    kernels = [json.loads(line) for line in subprocess.check_output(command, env=environment).splitlines()]
    assert all(kernel["fits"] and not kernel["unused_barriers"] for kernel in kernels)
    assert sum(kernel["name"] == "_attend_tokens" for kernel in kernels) == 1
    decode, prefill = (kernel["arithmetic"] for kernel in kernels if kernel["name"] == "_invariant_tiles")
    assert decode == prefill and "mul.rn.f32" in decode
    assert not {"mul.f32", "add.f32"} & {*decode}  # Without a rounding mode, the assembler may fuse them.
    for kernel in kernels:
        if kernel["name"] == "_invariant_tiles":
            assert kernel["waits"] == 3 * kernel["limits"] > 0  # A limited wait tries in three places.
        if kernel["name"] in ("_gemm", "_grouped_gemm", "_attend_tokens"):
            assert {instruction.partition(".")[0] for instruction in kernel["instructions"]} == {"wgmma"}, kernel
