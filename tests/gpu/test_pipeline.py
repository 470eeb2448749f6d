"""Two pipeline stages that take turns on one GPU, with graphs on, against transformers."""

import random

import pytest

from tests.support.agreement import SCORED, Judge
from tests.support.checkpoints import VOCAB_SIZE, write_checkpoint
from tests.support.qwen3_next import BLOCKS, NEXT, write_hybrid
from tests.support.servers import serving

pytestmark = pytest.mark.gpu(gib=3, seconds=60)

FLAGS = "--pp-size 2 --gpu-id-step 0 --max-running-requests 4 --chunked-prefill-size 64 --max-total-tokens 2048"
DRAFTS = "--speculative-algorithm NEXTN --speculative-disable-backoff"


@pytest.mark.parametrize("drafts", [False, True], ids=["qwen3_moe", "qwen3_next with drafts"])
def test_two_stages_agree_with_transformers(tmp_path, drafts):
    folder = (
        write_hybrid(tmp_path, NEXT, BLOCKS) if drafts else write_checkpoint(tmp_path, "qwen3_moe", hidden_size=256)
    )
    judge, rng = Judge(folder), random.Random(0)
    sampling = {"max_new_tokens": 12, "temperature": 1, "ignore_eos": True, "sampling_seed": 1}
    with serving(folder, "--enable-return-routed-experts", *FLAGS.split(), *DRAFTS.split() * drafts) as server:
        assert "without CUDA graphs" not in server.log
        for lengths in ([30], [1, 300, 17, 70]):
            prompts = [rng.choices(range(VOCAB_SIZE), k=length) for length in lengths]
            request = {"input_ids": prompts, "sampling_params": sampling, "return_routed_experts": True, **SCORED}
            cold, cached = server.generate(**request, logprob_start_len=0), server.generate(**request)
            judge.check(prompts * 2, cold + cached)
    assert cached[1]["meta_info"]["cached_tokens"] >= 256
    assert not drafts or any(answer["meta_info"]["spec_num_proposed_drafts"] for answer in cached)
