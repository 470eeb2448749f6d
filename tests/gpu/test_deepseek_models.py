"""DeepSeek-V3, V3.2 and V4-Flash at their real widths on a GPU, through HTTP, against transformers."""

import json
import random
import re

import pytest

from tests.support.agreement import SCORED, Judge, routes_of, rows_of
from tests.support.checkpoints import VOCAB_SIZE
from tests.support.deepseek import real_widths, write_deepseek
from tests.support.large_references import turn_for
from tests.support.quantize import ROUNDED_MODULES, round_activations
from tests.support.rounded_cache import round_latents
from tests.support.servers import serving

pytestmark = pytest.mark.gpu(gib=14, seconds=150)

FLAGS = "--enable-return-routed-experts --max-total-tokens 4096 --chunked-prefill-size 1536 --max-running-requests 16"
# The judge cannot tell a near-tie between groups of experts, so all groups are kept.
V3_LAYERS = {"num_hidden_layers": 2, "topk_group": 4}
LAYERS = {"v3": V3_LAYERS, "v32": V3_LAYERS, "v4": {"num_hidden_layers": 3, "num_hash_layers": 1}}
# In transformers' names: the products whose inputs we round to FP8.
ROUNDED = r"(attn\.kv_proj|q_[ab]_proj|with_mqa|o_(b_)?proj|wq_b|wk|(mlp|shared_experts)\.(gate|up|down)_proj)$"
TWO_LIKELY_TOKENS = {"logit_bias": {"7": 30, "8": 30}, "max_new_tokens": 60}  # Copying is right about half the time.


def written(folder, model, **options):
    published, twin = write_deepseek(folder, model, device="cuda", **real_widths(model), **LAYERS[model], **options)
    judge = Judge(twin)
    (twin / "model.safetensors").unlink()  # Several gigabytes.
    for module in judge.plain.model.modules():
        if type(module).__name__ == "DeepseekV4RMSNorm":  # transformers 5.17 lets its float32 gain widen the result.
            module.register_forward_hook(lambda _, inputs, normed: normed.to(inputs[0].dtype))
    names = [name for name, _ in judge.plain.model.named_modules() if re.search(ROUNDED, name)]
    (twin / ROUNDED_MODULES).write_text(json.dumps(names + ["layers.1.mlp.experts.0"] * (model != "v4")))
    round_activations(judge.plain.model, twin)
    return published, judge


def prompts_of(*lengths):
    rng = random.Random(sum(lengths))
    return [rng.choices(range(VOCAB_SIZE), k=length) for length in lengths]


def check(server, judge, prompts, sampling, **fields):
    sampling = {"temperature": 1, "ignore_eos": True, "sampling_seed": 1} | sampling
    answers = server.generate(
        input_ids=prompts, sampling_params=sampling, return_routed_experts=True, **SCORED, **fields
    )
    judge.check(prompts, answers)
    return [answer["meta_info"] for answer in answers]


def assert_runs_kernels_in_graphs(server):
    kernels = server.http.get("/server_info").json()["kernels"]
    assert "torch" not in json.dumps(kernels), server.log
    assert "without CUDA graphs" not in server.log


@pytest.mark.parametrize("model", LAYERS)
def test_cold_cached_and_preempted_at_real_widths(tmp_path, model):
    folder, judge = written(tmp_path, model)
    with serving(folder, *FLAGS.split()) as server:
        assert_runs_kernels_in_graphs(server)
        check(server, judge, prompts_of(100), {"max_new_tokens": 60}, logprob_start_len=0)
        # Past 2,048 tokens both indexers discard.
        mixed = prompts_of(1, 3, 120, 129, 2600)
        check(server, judge, mixed, {"max_new_tokens": 20}, logprob_start_len=0)
        assert check(server, judge, mixed[-1:], {"max_new_tokens": 20})[0]["cached_tokens"] >= 2560
        crowd = check(server, judge, prompts_of(*[250] * 14), {"max_new_tokens": 150})
        assert any(meta["num_retractions"] for meta in crowd)


@pytest.mark.parametrize("model", ["v32", "v4"])
def test_the_fp8_cache_costs_no_more_than_its_rounding(tmp_path, model):
    folder, judge = written(tmp_path, model)
    round_latents(judge.plain)
    with serving(folder, *FLAGS.split(), "--kv-cache-dtype", "fp8_e4m3") as server:
        assert_runs_kernels_in_graphs(server)
        check(server, judge, prompts_of(3, 120, 2200), {"max_new_tokens": 20}, logprob_start_len=0)


@pytest.mark.parametrize(("model", "drafts"), [("v32", False), ("v4", False), ("v4", True)])
def test_indexer_choices_stray_no_more_than_plain_torchs(tmp_path, model, drafts):
    folder, judge = written(tmp_path, model)
    prompts, sampling = prompts_of(3, 2600), TWO_LIKELY_TOKENS | {"ignore_eos": True, "sampling_seed": 1}
    drafting = ["--speculative-disable-backoff", "--speculative-algorithm", "NGRAM"] * drafts
    with serving(folder, *FLAGS.split(), "--enable-return-indexer-topk", *drafting) as server:
        assert_runs_kernels_in_graphs(server)
        answers = server.generate(
            input_ids=prompts, sampling_params=sampling, return_routed_experts=True, return_indexer_topk=True
        )
    assert not drafts or all(answer["meta_info"]["spec_num_correct_drafts"] for answer in answers)
    our_strays = plain_strays = 0
    for prompt, answer in zip(prompts, answers, strict=True):
        meta, inputs = answer["meta_info"], (prompt + answer["output_ids"])[:-1]
        rows = rows_of(meta, "indexer_topk")
        with turn_for(len(inputs)):
            truth, plain = (each.forward(inputs, routes_of(meta)).indexer_topk for each in (judge.exact, judge.plain))
        for layer in zip(rows.swapaxes(0, 1), truth, plain, strict=True):
            for ours, exact, rounded in zip(*(each.tolist() for each in layer), strict=True):
                wanted, chosen = set(exact) - {-1}, sorted(set(ours) - {-1})
                assert ours == chosen + [-1] * (len(ours) - len(wanted))
                our_strays += len(wanted - set(ours))
                plain_strays += len(wanted - set(rounded))
    print(f"choices missed, by us and by plain torch: {our_strays}, {plain_strays}")
    assert our_strays <= 2 * plain_strays


@pytest.mark.parametrize(("model", "algorithm"), [("v32", "NEXTN"), ("v4", "NEXTN"), ("v4", "NGRAM")])
def test_steps_that_draft_at_real_widths(tmp_path, model, algorithm):
    folder, judge = written(tmp_path, model, drafter=True)
    with serving(
        folder, *FLAGS.split(), "--speculative-disable-backoff", "--speculative-algorithm", algorithm
    ) as server:
        assert_runs_kernels_in_graphs(server)
        for meta in check(server, judge, prompts_of(1, 100, 2200), TWO_LIKELY_TOKENS):
            assert meta["spec_num_correct_drafts"] < meta["spec_num_proposed_drafts"]
            assert meta["spec_num_correct_drafts"] or algorithm == "NEXTN"
