"""Quantised Qwen3-MoE at real widths, through HTTP, against transformers on the dequantised weights."""

import random

import pytest

from tests.gpu.test_agreement import POOL_TOKENS, assert_fast_kernels_run, generate
from tests.support.agreement import Judge
from tests.support.checkpoints import write_real_widths
from tests.support.quantize import quantize_checkpoint
from tests.support.servers import serving

pytestmark = pytest.mark.gpu(gib=6, seconds=100)


@pytest.mark.parametrize("kind", ["fp8", "nvfp4"])
def test_a_format_agrees(tmp_path, kind):
    folder = write_real_widths(tmp_path / "model", "Qwen3-30B-A3B", layers=2, num_experts=32, vocab_size=16_000)
    judge, rng = Judge(quantize_checkpoint(folder, kind, device="cuda")), random.Random(0)
    flags = ["--enable-return-routed-experts", "--max-total-tokens", POOL_TOKENS, "--kv-cache-dtype", "bf16"]
    with serving(folder, *flags) as server:
        assert_fast_kernels_run(server)
        one_phrase_in_one_chunk = [([11, 2042, 977, 13, 5310] * 801)[:4001]]
        for prompts, count in (
            (one_phrase_in_one_chunk, 40),
            ([rng.choices(range(16_000), k=length) for length in (1, 15, 17, 300, 1100)], 20),
            ([rng.choices(range(16_000), k=5) for _ in range(40)], 10),
        ):
            judge.check(prompts, generate(server, prompts, count, return_routed_experts=True, logprob_start_len=0))
