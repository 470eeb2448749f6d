"""Two ranks that take turns on one GPU, with graphs on."""

import json
import random

import pytest

from tests.gpu.test_agreement import generate
from tests.support import ranks
from tests.support.agreement import Judge
from tests.support.checkpoints import VOCAB_SIZE, write_checkpoint
from tests.support.qwen3_next import BLOCKS, NEXT, write_hybrid
from tests.support.servers import serving
from trunkline.worker.layout import ParallelLayout

pytestmark = pytest.mark.gpu(gib=3, seconds=50)
COMPILES_FLASHINFER = pytest.mark.gpu(gib=3, seconds=500)  # With an empty cache, so these must start first.

SHARED_GPU = "--tp 2 --gpu-id-step 0 --max-running-requests 4 --chunked-prefill-size 64 --max-total-tokens 2048"
UNFUSED = "--enforce-disable-flashinfer-allreduce-fusion"


def forced(name):
    return "--kernels " + json.dumps({"all_reduce": name}, separators=(",", ":"))


@pytest.mark.parametrize(
    ("flags", "all_reduce"),
    [
        (UNFUSED, "nccl"),
        (f"{UNFUSED} --enable-symm-mem {forced('two_shot_unfused')}", "two_shot_unfused"),
        (f"--ep 2 {forced('one_shot')}", "one_shot"),
        (f"--enable-symm-mem {forced('two_shot')}", "two_shot"),
        pytest.param("--flashinfer-allreduce-fusion-backend trtllm", "flashinfer", marks=COMPILES_FLASHINFER),
        ("--enable-symm-mem", ""),
        ("--ep 2 --attn-dp-size 2 --enable-symm-mem", None),
        (
            "--attn-dp-size 2 --moe-a2a-backend all_to_all --chunked-prefill-size 3000 --disable-prefill-cuda-graph "
            '--kernels {"all_to_all":"nccl"}',
            None,
        ),
    ],
    ids=["plain", "symmetric", "fused", "both", "flashinfer", "timed", "dp", "all_to_all"],
)
def test_two_ranks_agree_with_transformers(tmp_path, flags, all_reduce):
    folder, rng = write_checkpoint(tmp_path, "qwen3_moe", hidden_size=256), random.Random(0)
    with serving(folder, "--enable-return-routed-experts", *SHARED_GPU.split(), *flags.split()) as server:
        kernels, judge = server.http.get("/server_info").json()["kernels"], Judge(folder)
        print(kernels)
        assert (kernels.pop("symmetric_memory") != "none") == ("--enable-symm-mem" in flags)
        assert all_reduce is None or kernels["all_reduce"].startswith(all_reduce)
        assert "torch" not in kernels.values() and "without CUDA graphs" not in server.log
        beyond_graphs = [[1400]] if "all_to_all" in flags else []
        for lengths in ([30], [1, 150, 17, 70], *beyond_graphs):
            prompts = [rng.choices(range(VOCAB_SIZE), k=length) for length in lengths]
            judge.check(prompts, generate(server, prompts, 10, return_routed_experts=True, logprob_start_len=0))


@pytest.mark.parametrize("shared_expert", [False, True], ids=["routed", "shared"])
def test_the_collective_reads_what_the_layer_wrote_with_no_copy(tmp_path, shared_expert):
    settings = {"device": "cuda", "dtype": "bfloat16", "enable_symm_mem": True, "disable_cuda_graph": True}
    settings |= {"kernels": '{"all_reduce": "one_shot"}', "max_running_requests": 2, "chunked_prefill_size": 16}
    if shared_expert:
        write_hybrid(tmp_path, NEXT, BLOCKS)
    else:
        write_checkpoint(tmp_path, "qwen3_moe", hidden_size=256)
    for findings in ranks.on_ranks(ParallelLayout(tp=2), ranks.collective_inputs, tmp_path, settings):
        assert len(findings) > 20 and all(findings)
