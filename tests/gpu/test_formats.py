"""Quantised Qwen3-MoE at real widths, through HTTP, against transformers on the dequantised weights."""

import functools
import random

import pytest
import torch

from tests.gpu.test_agreement import POOL_TOKENS, assert_fast_kernels_run, generate
from tests.support.agreement import Judge
from tests.support.checkpoints import write_real_widths
from tests.support.quantize import quantize_checkpoint
from tests.support.servers import serving
from tests.support.spellings import awq, of_schemes, usual_modules, write_quantized

pytestmark = pytest.mark.gpu(gib=6, seconds=100)


MIXED = {"0.mlp.experts": "int4", "1.mlp.experts": "mxfp8", "0.self_attn": "fp8_channel", "lm_head": "nvfp4"}
MIXED |= {"1.self_attn.o_proj": "int4_zeros", "1.self_attn": "mxfp8"}
AWQ = {"quant_method": "awq", "group_size": 128}, usual_modules(functools.partial(awq, group=128))
WRITERS = {
    "fp8": lambda folder: quantize_checkpoint(folder, "fp8", device="cuda"),
    "nvfp4": lambda folder: quantize_checkpoint(folder, "nvfp4", device="cuda"),
    "mixed": lambda folder: write_quantized(folder, *of_schemes(MIXED), device="cuda"),
    "awq": lambda folder: write_quantized(folder, *AWQ, device="cuda"),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_a_format_agrees(tmp_path, kind):
    folder = write_real_widths(tmp_path / "model", "Qwen3-30B-A3B", layers=2, num_experts=32, vocab_size=16_000)
    judge, rng = Judge(WRITERS[kind](folder)), random.Random(0)
    flags = ["--enable-return-routed-experts", "--max-total-tokens", POOL_TOKENS, "--kv-cache-dtype", "bf16"]
    if kind == "awq":  # As most are published.
        flags[-1:] = ["auto", "--dtype", "float16"]
    with serving(folder, *flags) as server:
        kernels = server.http.get("/server_info").json()["kernels"]
        assert_fast_kernels_run(server)
        assert "without CUDA graphs" not in server.log
        if torch.cuda.get_device_capability()[0] >= 9:
            assert kernels["linear"] == kernels["experts"] == "hopper", server.log
        one_phrase_in_one_chunk = [([11, 2042, 977, 13, 5310] * 801)[:4001]]
        for prompts, count in (
            (one_phrase_in_one_chunk, 40),
            ([rng.choices(range(16_000), k=length) for length in (1, 15, 17, 300, 1100)], 20),
            ([rng.choices(range(16_000), k=5) for _ in range(40)], 10),
        ):
            judge.check(prompts, generate(server, prompts, count, return_routed_experts=True, logprob_start_len=0))
