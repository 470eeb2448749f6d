"""What DeepSeek's kernels must do beyond agreeing with their references on one trial."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.support.checkpoints import VOCAB_SIZE
from tests.support.conformance import assert_answers_agree, assert_indexers_agree
from tests.support.deepseek import write_deepseek
from tests.support.engines import Engine
from tests.support.kernels import fast_kernel
from tests.support.reference import Reference
from tests.support.rounded_cache import in_fp8_groups
from tests.worker.kernels.fast.test_fast_kernels import exact_fp8  # noqa: F401
from trunkline.worker.execution.model_runner import ModelRunner
from trunkline.worker.kernels.check import disagreement, worst_row_error
from trunkline.worker.kernels.ops.base import RandomInputs
from trunkline.worker.kernels.ops.mla import NO_ENTRY, IndexerTopKOp, MlaOp, random_cache
from trunkline.worker.kernels.ops.moe import NO_EXPERT, PADDING, REPLAY, RUN_TOP_K
from trunkline.worker.kernels.ops.packed_entries import PackedEntryFormat
from trunkline.worker.kernels.ops.scored_route import SIGMOID, SQRT_SOFTPLUS, GroupedTopKOp
from trunkline.worker.kernels.table import KernelTable
from trunkline.worker.step import SamplingParams

triton = pytest.importorskip("triton")
interpreted = pytest.mark.skipif(not triton.knobs.runtime.interpret, reason="the interpreter is for CPUs")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy remarks on infinities in masked lanes.

CPU = torch.device("cpu")
ON_CPU = {"dtype": torch.float32, "device": CPU}
ROWS = {**ON_CPU, "heads": 2, "dim": 16, "entry_type": torch.float32}
ROUTE = {**ON_CPU, "experts": 8, "top_k": 2, "renormalize": True, "scale": 2.5}
OPS = "latent_attention select_rows compress norm_rope index_rope grouped_linear hyper_connect scored_route swiglu"
OPS = [*OPS.split(), "latent_prefill"]


def integers(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize("hashed", [False, True])
def test_scored_routing_honours_padding_and_replay(hashed):
    route = GroupedTopKOp(**ROUTE, scoring=SIGMOID, hashed=hashed)
    scores = torch.arange(1, 9).expand(3, 8) / 10
    table = torch.tensor([[0, 7]], dtype=torch.int16) if hashed else torch.eye(8)[0]
    ids, modes = torch.tensor([[2, 1]] * 3, dtype=torch.int16), torch.tensor([RUN_TOP_K, PADDING, REPLAY])
    weights = route(scores.logit(), table, torch.zeros(3, dtype=torch.int32), modes, ids)
    assert ids.tolist() == [[0, 7], [NO_EXPERT] * 2, [2, 1]]
    torch.testing.assert_close(weights[[0, 2]], 2.5 * torch.tensor([[1 / 9, 8 / 9], [3 / 5, 2 / 5]]))


@interpreted
def test_routing_weighs_tiny_scores_and_survives_nans():
    reference = GroupedTopKOp(**ROUTE, scoring=SQRT_SOFTPLUS, groups=4, kept_groups=2)
    logits = torch.stack([-torch.arange(8.0) - 20, torch.full([8], torch.nan)])
    ids, wanted_ids = torch.zeros(2, 2, 2, dtype=torch.int16)
    arguments = logits, torch.zeros(8), None, torch.zeros(2, dtype=torch.int8)
    weights, wanted = fast_kernel(reference, "triton")(*arguments, ids), reference(*arguments, wanted_ids)
    torch.testing.assert_close(weights[0], wanted[0])
    assert len(set(ids[1].tolist()) & set(range(8))) == 2


@interpreted
def test_the_indexer_picks_alike_over_several_rounds_and_slabs(monkeypatch):
    reference = IndexerTopKOp(**ROWS, top_k=24, max_entries=450)
    kernel = fast_kernel(reference, "triton")
    monkeypatch.setattr(type(kernel), "chunk", 128)
    monkeypatch.setattr(sys.modules[kernel.__module__], "SCORE_BUFFER_BYTES", 8000)
    assert len(kernel.candidates()) == 2
    assert disagreement(kernel, reference, [6]) is None
    monkeypatch.setattr(type(kernel), "chunk", 64)
    assert len(kernel.candidates()) == 4
    assert disagreement(kernel, reference, [3]) is None


@interpreted
def test_the_indexer_picks_valid_rows_from_nans():
    kernel = fast_kernel(IndexerTopKOp(**ROWS, top_k=5, max_entries=40), "triton")
    keys, weights = random_cache(RandomInputs(CPU, 0), 40, 16, torch.float32), torch.full([1, 2], torch.nan)
    [chosen] = kernel(torch.ones(1, 2, 16), weights, keys, kernel.plan(integers(0), integers(29))).tolist()
    assert len(set(chosen) & set(range(30))) == 5


@interpreted
def test_attention_lists_a_long_piece_in_several_goes(monkeypatch):
    reference = MlaOp(**ROWS, value_dim=16, scale=0.3, window=40, compress_ratio=128)
    kernel = fast_kernel(reference, "triton")
    monkeypatch.setattr(sys.modules[kernel.__module__], "_INDEX_TILE", triton.language.constexpr(64))
    assert disagreement(kernel, reference, [3]) is None


@interpreted
def test_attention_reads_only_its_window_and_its_chosen_rows():
    """Slot 1's tokens lie apart, as drafts do."""
    reference = MlaOp(**ROWS, value_dim=16, scale=0.3, window=5, compress_ratio=4, top_k=3)
    random, slots, positions = RandomInputs(CPU, 0), integers(1, 2, 1), integers(70, 4, 71)
    chosen = integers([2, 9, 16], [0, NO_ENTRY, NO_ENTRY], [1, 9, 17])
    swa, kv_cache = caches = [random_cache(random, 80, 16, torch.float32) for _ in range(2)]
    for cache in caches:
        cache.pages.fill_(torch.nan)
    swa.write(slots[:, None], positions[:, None] - torch.arange(5), random.normal(3, 5, 16))
    kv_cache.write(slots[:, None], chosen.clamp(min=0), random.normal(3, 3, 16))
    query, ops = random.normal(3, 2, 16), (fast_kernel(reference, "triton"), reference)
    got, wanted = (op(query, swa, kv_cache, chosen, None, op.plan(slots, positions)) for op in ops)
    assert worst_row_error(got, wanted) < 1e-5


@pytest.mark.parametrize(
    ("packing", "size"),
    [(PackedEntryFormat(512, 64), 656), (PackedEntryFormat(448, 64), 592), (PackedEntryFormat(128, 0), 144)],
)
def test_a_packed_row_keeps_each_group_at_its_own_scale(packing, size):
    values = RandomInputs(CPU, 0).normal(3, sum(packing)) * 30.0 ** (torch.arange(sum(packing)) // 64 - 4)
    values[2] = 0
    rows = packing.pack(values)
    assert rows.shape == (3, size)
    narrow, wide = packing.unpack(rows).split(packing, dim=1)
    assert torch.equal(narrow, in_fp8_groups(values[:, : packing.fp8_dim]))
    assert torch.equal(wide, values[:, packing.fp8_dim :].bfloat16().float())


@pytest.fixture
def on_kernels(monkeypatch):
    """Engines run DeepSeek's ops in the interpreter, on steps that are padded as for a graph."""
    run = ModelRunner._run_model
    monkeypatch.setattr(
        ModelRunner, "_run_model", lambda self, plans, tokens: run(self, plans, tokens + (tokens < 60) * 2)
    )
    pick = KernelTable._pick
    monkeypatch.setattr(
        KernelTable,
        "_pick",
        lambda self, op: ("triton", fast_kernel(op, "triton")) if op.name in OPS else pick(self, op),
    )


def prompts_of(*lengths):
    return [np.random.default_rng(length).integers(VOCAB_SIZE, size=length).tolist() for length in lengths]


FLAGS = {"page_size": 4, "chunked_prefill_size": 75, "max_total_tokens": 1024, "max_running_requests": 4}
FEW_LAYERS = {
    "v3": {"num_hidden_layers": 2, "qk_nope_head_dim": 32},
    "v32": {"num_hidden_layers": 2},
    "v4": {"num_hidden_layers": 2, "compress_ratios": [128, 4, 0], "num_hash_layers": 1},
}


@interpreted
@pytest.mark.slow
@pytest.mark.parametrize(("model", "length"), [("v3", 80), ("v32", 77), ("v4", 126)])
def test_a_whole_model_matches_transformers(tmp_path, on_kernels, model, length):
    published, wide = write_deepseek(tmp_path, model, **FEW_LAYERS[model])
    reference, indexes = Reference(wide), model != "v3"
    engine = Engine(published, enable_return_indexer_topk=indexes, **FLAGS)
    answers = engine.generate(prompts_of(length, 2), 5, score_prompts=True, indexer_starts=[0] * indexes)
    assert_answers_agree(reference, answers)
    if indexes:
        assert_indexers_agree(reference, answers[0].tokens, answers[0].indexer_topk)


@interpreted
@pytest.mark.slow
@pytest.mark.parametrize(("model", "algorithm"), [("v32", "NEXTN"), ("v4", "NEXTN"), ("v4", "NGRAM")])
def test_steps_that_draft_match_transformers(tmp_path, on_kernels, model, algorithm):
    published, wide = write_deepseek(tmp_path, model, drafter=True, index_topk=3, **FEW_LAYERS[model])
    engine = Engine(published, speculative_algorithm=algorithm, **FLAGS)
    two_tokens = SamplingParams(temperature=1.0, logit_bias={7: 30, 8: 30})
    answers = engine.generate([[7, 8, 8] * 5, [7, 7, 8]], 8, samplings=[two_tokens] * 2)
    assert_answers_agree(Reference(wide), answers)
    proposed, accepted = np.sum([outcome for answer in answers for outcome in answer.drafts], axis=0)
    assert accepted < proposed and (accepted or algorithm == "NEXTN")


@interpreted
@pytest.mark.slow
@pytest.mark.parametrize("model", ["v32", "v4"])
def test_a_model_with_packed_rows_answers_as_on_the_references(tmp_path, request, exact_fp8, model):  # noqa: F811
    published, _ = write_deepseek(tmp_path, model, num_hidden_layers=1, compress_ratios=[4], index_topk=3)

    def logprobs():
        engine = Engine(published, kv_cache_dtype="fp8_e4m3", enable_return_routed_experts=False, **FLAGS)
        return engine.generate(prompts_of(30), 3, score_prompts=True)[0].logprobs

    wanted = logprobs()
    request.getfixturevalue("on_kernels")
    np.testing.assert_allclose(logprobs(), wanted, atol=1e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["auto", "fp8_e4m3"])
@pytest.mark.parametrize("model", ["DeepSeek-V3", "DeepSeek-V3.2", "DeepSeek-V4-Flash", "DeepSeek-V4-Pro"])
def test_they_compile_for_hopper_and_spill_little(model, cache):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.hopper", model, "--kv-cache-dtype", cache, "--ops", *OPS]
    kernels = [*map(json.loads, subprocess.check_output(command, env=environment).splitlines())]
    assert {"latent_attention", "grouped_linear"} < {kernel["op"] for kernel in kernels}
    # Triton 3.6 has miscompiled narrow products. These have agreed with their references on an H200.
    checked = {"grouped_linear": {"m64n16k16", "m64n32k16"}}
    if "V4" in model and cache == "auto":
        checked["latent_attention"] = {"m64n32k16"}
    for kernel in kernels:
        assert kernel["shared"] <= 227 * 1024 and kernel["spilled"] <= 128 and not kernel["races"], kernel
        narrow = {shape for shape in kernel["wgmma"] if any(dim in shape for dim in ("n8k", "n16k", "n32k"))}
        assert narrow <= checked.get(kernel["op"], set()), kernel


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["auto", "fp8_e4m3"])
@pytest.mark.parametrize("model", ["DeepSeek-V3", "DeepSeek-V4-Flash"])
def test_gluons_spill_little_on_this_triton(model, cache):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    flags = [model, "--ops", "latent_attention", "latent_prefill", "--kernel", "gluon", "--tokens", "2048"]
    command = [sys.executable, "-m", "tests.support.hopper", *flags, "--kv-cache-dtype", cache]
    kernels = [*map(json.loads, subprocess.check_output(command, env=environment).splitlines())]
    assert any("m64n256k16" in each["wgmma"] for each in kernels)
    assert all(each["shared"] <= 227 << 10 and each["spilled"] <= 128 and not each["races"] for each in kernels), (
        kernels
    )
