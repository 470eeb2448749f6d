"""Context parallelism on two ranks that take turns on one GPU, and HiSparse, with graphs on, against transformers."""

import json

import pytest

from tests.gpu.test_deepseek_models import assert_runs_kernels_in_graphs, check, prompts_of, written
from tests.support.agreement import Judge
from tests.support.checkpoints import write_checkpoint
from tests.support.servers import serving

FLAGS = "--enable-return-routed-experts --max-total-tokens 4096 --chunked-prefill-size 256 --max-running-requests 4"
CP2 = "--tp 2 --gpu-id-step 0 --attn-cp-size 2"


def check_cold_and_cached(server, judge, longest):
    assert_runs_kernels_in_graphs(server)
    prompts = prompts_of(1, 17, 130, longest)
    check(server, judge, prompts, {"max_new_tokens": 12}, logprob_start_len=0)
    [meta] = check(server, judge, prompts[-1:], {"max_new_tokens": 12})
    assert meta["cached_tokens"] >= longest - 128


@pytest.mark.gpu(gib=3, seconds=50)
def test_two_token_shards_of_gqa(tmp_path):
    folder = write_checkpoint(tmp_path, "qwen3_moe", hidden_size=256)
    with serving(folder, *FLAGS.split(), *CP2.split()) as server:
        check_cold_and_cached(server, Judge(folder), 301)


@pytest.mark.gpu(gib=16, seconds=150)
@pytest.mark.parametrize(
    ("model", "flags"),
    [("v32", f"{CP2} --ep 2 --dcp-size 2"), ("v4", f"{CP2} --ep 2"), ("v32", "--enable-hisparse")],
    ids=["v32 with a divided cache", "v4", "hisparse"],
)
def test_sparse_attention_at_real_widths(tmp_path, model, flags):
    """Past 2,048 tokens both indexers discard. HiSparse's buffer has room for 2,048 of each layer's entries."""
    folder, judge = written(tmp_path, model)
    config = json.dumps({"host_to_device_ratio": 2})
    with serving(folder, *FLAGS.split(), *flags.split(), "--hisparse-config", config) as server:
        check_cold_and_cached(server, judge, 2301)
        if "hisparse" in flags:
            assert 0 < server.engine()["decode_missed_entries"] < server.engine()["decode_selected_entries"] / 2
