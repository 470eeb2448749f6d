"""Steps that draft, in CUDA graphs, at Qwen3-Next's real widths, against transformers."""

import random

import pytest

from tests.support.agreement import SCORED, Judge
from tests.support.qwen3_next import NEXT, write_hybrid
from tests.support.servers import serving

pytestmark = pytest.mark.gpu(gib=7, seconds=110)

SIZES = {"num_hidden_layers": 4, "num_experts": 32, "vocab_size": 16_384, "bos_token_id": 0, "eos_token_id": 2}
FLAGS = "--enable-return-routed-experts --max-total-tokens 4096 --max-running-requests 8"
ALWAYS = "--speculative-disable-backoff --speculative-algorithm"


@pytest.mark.parametrize("algorithm", ["NEXTN", "NGRAM", "by default"])
def test_accepted_and_rejected_drafts_leave_the_right_state(tmp_path, algorithm):
    folder, rng = write_hybrid(tmp_path / "model", NEXT, SIZES, device="cuda"), random.Random(0)
    prompts = [rng.choices(range(SIZES["vocab_size"]), k=length) for length in (1, 17, 120, 300, 64)]
    # With two likely tokens, copying is right about half the time.
    sampling = {"logit_bias": {"7": 30, "8": 30}, "ignore_eos": True, "sampling_seed": 1, "max_new_tokens": 60}
    # By default, steps with each number of drafts and with none take turns while the engine times them.
    drafting = [] if algorithm == "by default" else [*ALWAYS.split(), algorithm]
    with serving(folder, *FLAGS.split(), *drafting) as server:
        answers = server.generate(input_ids=prompts, sampling_params=sampling, return_routed_experts=True, **SCORED)
        assert "without CUDA graphs" not in server.log
    Judge(folder).check(prompts, answers)
    for meta in (answer["meta_info"] for answer in answers):
        assert meta["spec_num_correct_drafts"] < meta["spec_num_proposed_drafts"]
        assert meta["spec_num_correct_drafts"] or algorithm != "NGRAM"
