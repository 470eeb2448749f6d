"""Weights are written under CUDA graphs and fast kernels, and memory is given back."""

import pytest
import torch

from tests.gpu.test_agreement import POOL_TOKENS, assert_fast_kernels_run, generate
from tests.gpu.test_formats import WRITERS
from tests.support.agreement import Judge
from tests.support.checkpoints import write_real_widths
from tests.support.servers import serving
from tests.support.trainer import Trainer
from tests.support.updates import ADMIN_KEY, PREFIX, as_admin, rewritten, upside_down

pytestmark = pytest.mark.gpu(gib=7, seconds=85)

FLAGS = ["--enable-return-routed-experts", "--max-total-tokens", POOL_TOKENS, "--admin-api-key", ADMIN_KEY]
PROMPTS = [PREFIX, PREFIX * 9, PREFIX[:3]]


@pytest.fixture
def folders(tmp_path):
    first = write_real_widths(tmp_path / "first", "Qwen3-30B-A3B", layers=2, num_experts=32, vocab_size=16_000)
    return first, rewritten(first, tmp_path / "second", upside_down)


def check(server, folder):
    Judge(folder).check(PROMPTS, generate(server, PROMPTS, 20, return_routed_experts=True, logprob_start_len=0))


def finds_cache(server):
    return generate(server, [PREFIX * 9], 1)[0]["meta_info"]["cached_tokens"] > 0


@pytest.mark.parametrize("kind", [None, "fp8", "nvfp4", "mixed"])
def test_an_update_from_disk_agrees(folders, kind):
    twins = [WRITERS[kind](folder) if kind else folder for folder in folders]
    with serving(folders[0], *FLAGS, "--kv-cache-dtype", "bf16") as server:
        assert_fast_kernels_run(as_admin(server))
        assert [finds_cache(server) for _ in range(2)] == [False, True]
        server.post("/update_weights_from_disk", model_path=str(folders[1]))
        assert not finds_cache(server)
        check(server, twins[1])


@pytest.mark.gpu(gib=7, seconds=150)  # Among the longest, so it must not start last.
def test_an_update_over_nccl_agrees_and_the_trainers_death_is_survived(folders, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    with Trainer("nccl") as trainer, serving(folders[0], *FLAGS, "--weight-update-timeout", "20") as server:
        trainer.join(as_admin(server))
        assert trainer.send(folders[1]).status_code == 200
        trainer.kill()
        headers = {"names": ["model.norm.weight"], "dtypes": ["bfloat16"], "shapes": [[2048]], "group_name": "policy"}
        assert server.http.post("/update_weights_from_distributed", json=headers).status_code == 400
        check(server, folders[1])


@pytest.mark.gpu(gib=float("inf"), seconds=0)  # It measures the card's free memory, so it runs alone, and last.
def test_released_memory_is_free_and_comes_back(folders):
    pytest.importorskip("torch_memory_saver")
    with serving(folders[0], *FLAGS, "--enable-memory-saver") as server:
        usage, free = as_admin(server).engine()["memory_usage"], torch.cuda.mem_get_info()[0]
        server.post("/release_memory_occupation")
        assert torch.cuda.mem_get_info()[0] - free > 0.9 * (usage["weight"] + usage["kvcache"]) * 2**30
        server.post("/resume_memory_occupation")
        check(server, folders[0])
