"""gpt-oss against transformers, in float32."""

import json
import random

import numpy as np
import pytest

from tests.support import stepping
from tests.support.agreement import routes_of
from tests.support.checkpoints import CONFIGS, VOCAB_SIZE
from tests.support.gpt_oss import TINY, write_gpt_oss
from tests.support.marks import slow
from tests.support.meta_weights import meta_weights
from tests.support.reference import Reference
from tests.support.servers import serving
from trunkline.common.errors import StartupError
from trunkline.common.stored_tensors import list_tensors
from trunkline.worker.checkpoints.files import stored_part
from trunkline.worker.layout import ParallelLayout, RankInfo

FLAGS = "--device cpu --dtype float32 --enable-return-routed-experts"
# Windows end inside pages, prompts span chunks, and freed pages are soon taken again.
TIGHT = "--page-size 4 --chunked-prefill-size 16 --max-total-tokens 160"


def prompts_of(*lengths):
    return [random.Random(length).choices(range(VOCAB_SIZE), k=length) for length in lengths]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return write_gpt_oss(tmp_path_factory.mktemp("gpt_oss"), layers=3, **TINY)


@pytest.fixture(scope="module")
def reference(folders):
    return Reference(folders[1])


@pytest.mark.parametrize("layout", ["--tp 2", slow("--tp 1"), slow("--tp 2 --ep 2")])
def test_cold_cached_and_preempted_answers_match_transformers(folders, reference, layout):
    def check(prompts, count, **fields):
        sampling = {"max_new_tokens": count, "temperature": 1, "sampling_seed": 1, "ignore_eos": True}
        answers = server.generate(
            input_ids=prompts, sampling_params=sampling, return_logprob=True, return_routed_experts=True, **fields
        )
        for prompt, answer in zip(prompts, answers, strict=True):
            meta, ids = answer["meta_info"], prompt + answer["output_ids"]
            ours = [row[0] for row in meta.get("input_token_logprobs", [])[1:] + meta["output_token_logprobs"]]
            expected = reference.forward(ids[:-1])
            truth = expected.logprobs[range(len(ids) - 1), ids[1:]]
            np.testing.assert_allclose(ours, truth[-len(ours) :], atol=1e-3)
            np.testing.assert_array_equal(routes_of(meta), expected.routes)
        return [answer["meta_info"] for answer in answers]

    with serving(folders[0], *f"{FLAGS} {TIGHT} {layout}".split()) as server:
        check(prompts_of(1, 9, 10, 11, 15, 16, 17), 3, logprob_start_len=0)
        prompts = prompts_of(23, 41)
        assert [meta["cached_tokens"] for meta in check(prompts, 3, logprob_start_len=0)] == [0, 0]
        assert [meta["cached_tokens"] for meta in check(prompts, 3)] == [20, 40]
        assert sum(meta["num_retractions"] for meta in check(prompts_of(12, 13, 14, 18), 36)) > 0


@pytest.mark.parametrize("form", [0, 1], ids=["mxfp4", "unquantised"])
def test_one_rank_matches_transformers(folders, reference, form):
    [prompt] = prompts_of(70)
    executor = stepping.start(folders[form], max_running_requests=2)
    assert [state.window for state in executor.states] == [10, None, 10]
    tokens, logprobs, _ = stepping.generate(executor, prompt, 8)
    ids = prompt + tokens
    np.testing.assert_allclose(logprobs, reference.forward(ids[:-1]).logprobs[range(len(ids) - 1), ids[1:]], atol=1e-3)


def test_a_rank_passes_over_the_gate_and_up_rows_of_other_ranks(folders):
    name = "model.layers.0.mlp.experts.gate_up_proj_blocks"
    stored, weights = list_tensors(folders[0])[name], meta_weights(folders[0], RankInfo(ParallelLayout(tp=2)))
    parts, whole = (
        [stored_part(name, stored, read.selection) for read in weights.loaders if read.name == name],
        stored_part(name, stored, ()),
    )
    assert sum(part.end - part.start for part in parts) == (whole.end - whole.start) / 2


def test_the_published_config_expects_the_published_tensors():
    weights = meta_weights(CONFIGS / "gpt-oss-20b")
    assert (len(weights.expected_names), round(weights.bytes / 1e9, 1)) == (459, 13.8)


@pytest.mark.parametrize("kinds", [["full_attention"], ["full_attention", "chunked_attention", "full_attention"]])
def test_missing_and_unknown_layer_types_are_refused(folders, kinds):
    with pytest.raises(StartupError, match=r"layer_types .* for all"):
        stepping.start(folders[0], json_model_override_args=json.dumps({"layer_types": kinds}))
