"""Logprobs as sampled must follow from the raw ones of the same step."""

import pytest
import torch
import transformers

from tests.support.checkpoints import VOCAB_SIZE, write_checkpoint
from tests.support.servers import serving

pytestmark = pytest.mark.gpu(gib=2, seconds=50)


def test_sampled_logprobs_are_the_raw_ones_after_temperature_and_truncation(tmp_path):
    sampling = {"temperature": 1.5, "top_k": 30, "top_p": 0.7, "sampling_seed": 1, "max_new_tokens": 16}
    request = {"input_ids": [5, 6, 7], "return_logprob": True, "token_ids_logprob": [*range(VOCAB_SIZE)]}
    with serving(write_checkpoint(tmp_path, "qwen3_moe", hidden_size=256), "--max-total-tokens", 2048) as server:
        raw, sampled = (
            server.generate(**request, sampling_params=sampling, logprobs_mode=mode)["meta_info"]
            for mode in ("raw", "sampled")
        )
    expected, got = (
        torch.tensor([[entry[0] for entry in row] for row in meta["output_token_ids_logprobs"]])
        for meta in (raw, sampled)
    )
    for warper in (
        transformers.TemperatureLogitsWarper(1.5),
        transformers.TopKLogitsWarper(30),
        transformers.TopPLogitsWarper(0.7),
    ):
        expected = warper(None, expected)
    torch.testing.assert_close(got, expected.log_softmax(-1).clamp(min=-9999), atol=1e-3, rtol=0)
