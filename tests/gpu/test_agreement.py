"""The whole stack on a GPU, through HTTP, against transformers."""

import json
import random
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from tests.support.agreement import SCORED, Judge
from tests.support.checkpoints import write_real_widths
from tests.support.servers import serving

pytestmark = pytest.mark.gpu(gib=16, seconds=130)

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
POOL_TOKENS = 12_000


def generate(server, prompts, count, **fields):
    sampling = {"max_new_tokens": count, "temperature": 1, "ignore_eos": True, "sampling_seed": 1}
    return server.generate(input_ids=prompts, sampling_params=sampling, **SCORED, **fields)


def assert_fast_kernels_run(server):
    kernels = server.http.get("/server_info").json()["kernels"]
    assert "torch" not in json.dumps(kernels), kernels
    assert kernels["prefill_attention"] == ("gluon" if torch.cuda.get_device_capability()[0] == 9 else "flashinfer")


@pytest.mark.parametrize("eager", [[], ["--disable-prefill-cuda-graph"]], ids=["graphs", "eager"])
def test_qwen3_moe_at_real_widths(tmp_path, eager):
    folder = write_real_widths(tmp_path, "Qwen3-30B-A3B", layers=2)
    judge, rng = Judge(folder), random.Random(0)

    def prompts_of(*lengths):
        return [[rng.randrange(150_000) for _ in range(length)] for length in lengths]

    with serving(folder, "--enable-return-routed-experts", "--max-total-tokens", POOL_TOKENS, *eager) as server:
        assert_fast_kernels_run(server)

        def check(prompts, count, **fields):
            answers = generate(server, prompts, count, return_routed_experts=True, **fields)
            judge.check(prompts, answers)
            return [answer["meta_info"] for answer in answers]

        check(prompts_of(70), 100, logprob_start_len=0)
        mixed = prompts_of(1, 15, 16, 17, 300, 8500, 1100)
        check(mixed, 20, logprob_start_len=0)
        assert check(mixed, 20)[-1]["cached_tokens"] > 1000
        (stem,) = prompts_of(3000)  # Long enough, and shared widely enough, to be read once.
        check([stem + own for own in prompts_of(*range(1, 17))], 8)
        assert sum(meta["num_retractions"] for meta in check(prompts_of(*[60] * 100), 100)) > 0


@pytest.mark.gpu(gib=4, seconds=60)
def test_smollm2_on_real_text():
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    texts = [(Path(__file__).parents[2] / "README.md").read_text(), random.__doc__, json.__doc__, "Once upon a time"]
    prompts = [tokenizer.encode(text)[:2000] for text in texts]
    with serving("--model", SMOLLM, "--max-total-tokens", POOL_TOKENS) as server:
        assert_fast_kernels_run(server)
        Judge(SMOLLM).check(prompts, generate(server, prompts, 64, logprob_start_len=0))
        answer = server.post("/v1/chat/completions", messages=question, temperature=0, max_tokens=20)
        assert "Paris" in answer["choices"][0]["message"]["content"]
