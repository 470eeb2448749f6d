"""Qwen3-Next and Qwen3.5-MoE at their real widths on a GPU, through HTTP, against transformers."""

import json
import random

import pytest

from tests.support.agreement import SCORED, Judge
from tests.support.quantize import quantize_checkpoint
from tests.support.qwen3_next import NEXT, QWEN3_5, write_hybrid
from tests.support.servers import serving

pytestmark = pytest.mark.gpu(gib=7, seconds=110)

VOCABULARY = 16_384
FLAGS = "--enable-return-routed-experts --max-total-tokens 4096 --chunked-prefill-size 2048 --max-running-requests 24"


@pytest.mark.parametrize(("model", "kind"), [(NEXT, "bf16"), (NEXT, "fp8"), (QWEN3_5, "bf16")])
def test_at_real_widths(tmp_path, model, kind):
    sizes = {"num_hidden_layers": 4, "num_experts": 32, "vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 2}
    folder, rng = write_hybrid(tmp_path / "model", model, sizes, device="cuda", drafter=False), random.Random(0)
    sampling = {"temperature": 1, "ignore_eos": True, "sampling_seed": 1}

    def prompts_of(*lengths):
        return [rng.choices(range(VOCABULARY), k=length) for length in lengths]

    judge = Judge(quantize_checkpoint(folder, kind, device="cuda") if kind == "fp8" else folder)
    with serving(folder, *FLAGS.split()) as server:
        kernels = server.http.get("/server_info").json()["kernels"]
        assert "torch" not in json.dumps(kernels), kernels

        def check(prompts, count, **fields):
            fields |= {"sampling_params": sampling | {"max_new_tokens": count}, "return_routed_experts": True}
            answers = server.generate(input_ids=prompts, **SCORED, **fields)
            judge.check(prompts, answers)
            return [answer["meta_info"] for answer in answers]

        mixed = prompts_of(1, 2, 16, 17, 63, 64, 65, 2500)
        check(mixed, 20, logprob_start_len=0)
        assert [meta["cached_tokens"] for meta in check(mixed, 20)] == [0, 0, 0, 16, 48, 48, 64, 2496]
        # Like keys are the hard case for a chunk's triangular system.
        check([phrase * (300 // len(phrase)) for phrase in prompts_of(1, 1, 1, 3, 5)], 8, logprob_start_len=0)
        assert any(meta["num_retractions"] for meta in check(prompts_of(*[300] * 12), 80))
