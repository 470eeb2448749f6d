"""What DeepSeek-V3, V3.2 and V4 need beyond the conformance suite."""

import base64
import json
import shutil

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from tests.support import stepping
from tests.support.agreement import routes_of
from tests.support.checkpoints import CONFIGS, VOCAB_SIZE
from tests.support.conformance import LENGTHS, assert_agrees, assert_answers_agree, assert_indexers_agree
from tests.support.deepseek import MODELS, write_deepseek
from tests.support.engines import Engine
from tests.support.meta_weights import meta_weights
from tests.support.reference import Reference
from tests.support.rounded_cache import round_latents
from tests.support.servers import serving
from tests.support.speculation import FLAGS
from trunkline.common import captures
from trunkline.common.errors import StartupError
from trunkline.worker.kernels.ops import mla


def prompt_of(length):
    return np.random.default_rng(length).integers(VOCAB_SIZE, size=length).tolist()


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {model: write_deepseek(tmp_path_factory.mktemp(model), model) for model in MODELS}


@pytest.fixture(scope="module")
def references(folders):
    return {model: Reference(wide) for model, (_, wide) in folders.items()}


@pytest.mark.parametrize("model", ["v32", "v4"])
def test_indexers_pick_what_transformers_picks_across_tiles_hits_and_preemptions(
    folders, references, model, monkeypatch
):
    monkeypatch.setattr(mla, "_TILE_ENTRIES", 11)
    monkeypatch.setattr(captures, "_STEP_BYTES", 5000)
    engine, prompt = Engine(folders[model][0], enable_return_indexer_topk=True, **FLAGS), prompt_of(141)
    engine.generate([prompt], 1)
    # The second goes on from another worker's rows, and the third asks for none.
    answers = engine.generate([prompt] * 3, 9, preempt_every=3, indexer_starts=[0, 130])
    assert [answer.cached_tokens for answer in answers[:2]] == [0, 128] and answers[1].preemptions
    assert not answers[2].indexer_topk
    assert_answers_agree(references[model], answers[:1])
    for answer, start in zip(answers, [0, 130], strict=False):
        assert_indexers_agree(references[model], answer.tokens, answer.indexer_topk, start)


@pytest.mark.parametrize("model", [pytest.param("v32", marks=pytest.mark.slow), "v4"])
def test_the_fp8_cache_matches_transformers_with_rounded_rows(tmp_path, model):
    """Rows feed the next layer's rounding, so there is only one. Its indexer keeps every row."""
    published, wide = write_deepseek(tmp_path, model, num_hidden_layers=1, compress_ratios=[4], index_topk=128)
    engine, reference = (
        Engine(published, kv_cache_dtype="fp8_e4m3", enable_return_routed_experts=False, **FLAGS),
        Reference(wide),
    )
    [answer] = engine.generate([prompt_of(90)], 4, score_prompts=True)

    def typical_error():
        truth = reference.forward(answer.tokens[:-1]).logprobs[range(93), answer.tokens[1:]]
        return np.median(np.abs(truth.numpy() - answer.logprobs))

    unrounded = typical_error()
    round_latents(reference)
    assert typical_error() < 1e-3 < unrounded


@pytest.mark.parametrize("form", ["fp8 experts", "unquantised"])
def test_the_format_of_v4_experts_is_told_from_the_tensors(tmp_path, form):
    # With the published window, which shares a pool with the inputs of the 128-token groups.
    sizes = {"num_hidden_layers": 2, "compress_ratios": [128, 4], "num_hash_layers": 1, "sliding_window": 128}
    published, wide = write_deepseek(tmp_path, "v4", base=True, **sizes)
    engine = Engine(published if form == "fp8 experts" else wide, **FLAGS)
    assert_answers_agree(Reference(wide), engine.generate([prompt_of(270)], 2, score_prompts=True))


@pytest.mark.parametrize(
    ("requests", "shared", "chunk"), [(12, 400, 75), pytest.param(64, 30_000, 512, marks=pytest.mark.slow)]
)
def test_v4_requests_share_a_prefix_and_balance_the_pools_while_every_third_step_preempts(
    folders, requests, shared, chunk
):
    sizes = {
        "max_total_tokens": shared + 256 * requests,
        "max_running_requests": requests,
        "chunked_prefill_size": chunk,
    }
    longer = json.dumps({"max_position_embeddings": 32_768})
    engine, prefix = Engine(folders["v4"][0], json_model_override_args=longer, **FLAGS | sizes), prompt_of(shared)
    prompts = [prefix + prompt_of(length) for length in range(1, requests + 1)]
    answers = engine.generate(prompts, 8, preempt_every=3)
    assert [len(answer.tokens) for answer in answers] == [len(prompt) + 8 for prompt in prompts]
    assert [answer.cached_tokens for answer in answers] == [0] + [shared // 128 * 128] * (requests - 1)
    assert sum(answer.preemptions for answer in answers) >= 3
    pools = engine.scheduler.stats().pools
    assert len(pools) == 4 and all(pool.in_use == 0 and pool.free + pool.cached == pool.total for pool in pools)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "layout"), [("v32", "--tp 2"), ("v4", "--tp 2 --ep 2 --attn-dp-size 2")])
def test_a_server_matches_transformers(folders, references, model, layout):
    flags = f"--device cpu --dtype float32 --enable-return-routed-experts --chunked-prefill-size 150 {layout}"
    flags += " --enable-return-indexer-topk"
    prompts, sampling = [prompt_of(length) for length in LENGTHS], {"max_new_tokens": 8, "ignore_eos": True}
    with serving(folders[model][0], *flags.split()) as server:
        for _ in range(2):
            answers = server.generate(
                input_ids=prompts, sampling_params=sampling, return_logprob=True, return_routed_experts=True
            )
            for prompt, answer in zip(prompts, answers, strict=True):
                logprobs = [row[0] for row in answer["meta_info"]["output_token_logprobs"]]
                assert_agrees(
                    references[model], prompt + answer["output_ids"], logprobs, routes_of(answer["meta_info"])
                )
        assert answers[0]["meta_info"]["cached_tokens"] >= 128
        answers = server.generate(input_ids=prompts, sampling_params=sampling, return_indexer_topk=True)
        for prompt, answer in zip(prompts, answers, strict=True):
            values = base64.b64decode(answer["meta_info"]["indexer_topk"])
            assert_indexers_agree(references[model], prompt + answer["output_ids"], values)


@pytest.mark.parametrize(
    ("model", "tensors"),
    [
        ("DeepSeek-V3", 91_991),
        pytest.param("DeepSeek-V3.2", 92_425, marks=pytest.mark.slow),
        ("DeepSeek-V4-Flash", 69_187),
        pytest.param("DeepSeek-V4-Pro", 145_116, marks=pytest.mark.slow),
    ],
)
def test_published_configs_expect_the_published_tensors(model, tensors):
    """The MTP head, which is skipped, is one more layer and a few tensors around it."""
    names = meta_weights(CONFIGS / model).expected_names
    if "V4" in model:
        # Its layer has only a window. Two FP8 projections, three norms and a hyper-connection head go with it.
        mtp = sum(name.startswith("layers.3.") and ".compressor." not in name for name in names) + 2 * 2 + 3 + 3
    else:
        # Three norms, a projection, and copies of the embedding and the head.
        mtp = sum(name.startswith("model.layers.60.") for name in names) + 3 + 1 + 2
    assert len(names) + mtp == tensors


@pytest.mark.parametrize(
    ("model", "overrides", "message"),
    [
        ("v3", {"n_group": 3}, "cannot pick 3 of 8 experts in 2 of 3 groups"),
        ("v3", {"topk_group": 1}, "cannot pick 3 of 8 experts in 1 of 4 groups"),
        ("v3", {"scoring_func": "softmax"}, "scoring_func='softmax'"),
        ("v32", {"index_head_dim": 8}, "qk_rope_head_dim"),
        ("v4", {"compress_ratios": [0, 4]}, "compress_ratios"),
        ("v4", {"compress_ratios": [0, 4, 8, 4]}, "compress_ratios"),
        ("v4", {"o_groups": 3}, "4 heads do not fit 3 output groups"),
    ],
)
def test_an_unsupported_config_is_refused_by_name(folders, model, overrides, message):
    with pytest.raises(StartupError, match=message):
        stepping.start(folders[model][0], json_model_override_args=json.dumps(overrides))


def test_v3_refuses_to_return_indexer_choices(folders):
    with pytest.raises(StartupError, match="no indexer"):
        stepping.start(folders["v3"][0], enable_return_indexer_topk=True)


def test_a_routing_table_that_lists_no_such_expert_is_refused(folders, tmp_path):
    folder = shutil.copytree(folders["v4"][0], tmp_path / "model")
    tensors = load_file(folders["v4"][0] / "model.safetensors")
    tensors["layers.1.ffn.gate.tid2eid"] = tensors["layers.1.ffn.gate.tid2eid"] + 1
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(StartupError, match=r"layers\.1\.ffn\.gate\.tid2eid lists experts other than"):
        stepping.start(folder)
