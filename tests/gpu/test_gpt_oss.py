"""Sinks, windows and the FP8 cache on a GPU, through HTTP, against transformers."""

import json
import random

import pytest

from tests.support.agreement import SCORED, Judge
from tests.support.checkpoints import write_real_widths
from tests.support.gpt_oss import write_gpt_oss
from tests.support.rounded_cache import in_fp8, round_cache, store_scales
from tests.support.servers import serving

pytestmark = pytest.mark.gpu(gib=10, seconds=100)

VOCABULARY = 8192
FLAGS = "--enable-return-routed-experts --max-total-tokens 4096 --chunked-prefill-size 1536 --max-running-requests 40"


def check_cold_cached_and_preempted(judge, folder, *flags):
    rng = random.Random(0)

    def prompts_of(*lengths):
        return [rng.choices(range(VOCABULARY), k=length) for length in lengths]

    def check(prompts, count, **fields):
        sampling = {"max_new_tokens": count, "temperature": 1, "ignore_eos": True, "sampling_seed": 1}
        answers = server.generate(
            input_ids=prompts, sampling_params=sampling, return_routed_experts=True, **SCORED, **fields
        )
        judge.check(prompts, answers)
        return [answer["meta_info"] for answer in answers]

    with serving("--model", folder, *FLAGS.split(), *flags) as server:
        kernels = server.http.get("/server_info").json()["kernels"]
        assert "torch" not in json.dumps(kernels), kernels
        check(prompts_of(100), 100, logprob_start_len=0)
        mixed = prompts_of(1, 17, 127, 128, 129, 2100)
        check(mixed, 20, logprob_start_len=0)
        assert check(mixed, 20)[-1]["cached_tokens"] > 2000
        assert sum(meta["num_retractions"] for meta in check(prompts_of(*[90] * 32), 100)) > 0


def test_gpt_oss_at_real_widths(tmp_path):
    folder, twin = write_gpt_oss(tmp_path, layers=2, num_local_experts=8, vocab_size=VOCABULARY, device="cuda")
    check_cold_cached_and_preempted(Judge(twin), folder)


def test_the_fp8_cache_costs_no_more_than_its_rounding(tmp_path):
    folder = write_real_widths(tmp_path, "Qwen3-30B-A3B", layers=2, vocab_size=VOCABULARY)
    judge, scales = Judge(folder), (0.05, 0.3)
    round_cache(judge.plain, in_fp8, scales)
    check_cold_cached_and_preempted(judge, store_scales(folder, *scales), "--kv-cache-dtype", "fp8_e4m3")
