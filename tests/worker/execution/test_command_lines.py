"""Command lines that people run SGLang with."""

import argparse

import pytest

from trunkline.common.errors import StartupError
from trunkline.common.settings.parallel import resolve_parallel
from trunkline.common.settings.parsing import add_flags, resolve
from trunkline.worker.execution.resolve import requested_kernels
from trunkline.worker.kernels.table import CrashGuard, KernelTable

ATTENTION = {"prefill_attention": "trtllm_mha", "decode_attention": "trtllm_mha"}
NVFP4 = (
    "--model-path nvidia/Qwen3-30B-A3B-NVFP4 --trust-remote-code --disable-radix-cache --max-running-requests 256 "
    "--chunked-prefill-size 1024 --mem-fraction-static 0.89 --max-prefill-tokens 16384 --quantization modelopt_fp4"
)


def parsed(line):
    add_flags(parser := argparse.ArgumentParser())
    return resolve_parallel(resolve(parser.parse_args(line.split()), {}))


@pytest.mark.parametrize(
    ("line", "replicas_tp_ep_groups", "kernels"),
    [
        (
            "--model Qwen/Qwen3-Next-80B-A3B-Thinking-FP8 --tp 4 --max-running-requests 1024 --chunked-prefill-size "
            "8192 --mem-fraction-static 0.8 --disable-radix-cache --mamba-ssm-dtype float32 --fp8-gemm-backend "
            "flashinfer_trtllm --attention-backend trtllm_mha --cuda-graph-max-bs=1024 --enable-symm-mem",
            (1, 4, 1, 1),
            ATTENTION | {"linear": "flashinfer_trtllm"},
        ),
        (
            "--model Qwen/Qwen3-Next-80B-A3B-Thinking-FP8 --disable-radix-cache --attention-backend trtllm_mha "
            "--tp-size 4 --ep 4 --cuda-graph-max-bs 512 --enable-dp-attention --dp 4 --stream-interval 10 "
            "--mem-fraction-static 0.9 --max-running-requests 2048 --enable-dp-lm-head --mamba-ssm-dtype float32 "
            "--fp8-gemm-backend flashinfer_trtllm --chunked-prefill-size 8192 --enable-symm-mem",
            (1, 4, 4, 4),
            ATTENTION | {"linear": "flashinfer_trtllm"},
        ),
        ("--model-path Qwen/Qwen3-Coder-Next --tp 4 --port 31080", (1, 4, 1, 1), {}),
        (NVFP4, (1, 1, 1, 1), {}),
        (f"{NVFP4} --moe-runner-backend flashinfer_trtllm", (1, 1, 1, 1), {"experts": "flashinfer_trtllm"}),
        (
            "--model-path LOCAL_DIR --moe-runner-backend flashinfer_trtllm --quantization modelopt_fp4 "
            "--trust-remote-code --disable-radix-cache --port 6677 --mem-fraction-static 0.89 --max-running-requests "
            "1024 --chunked-prefill-size 16384 --max-prefill-tokens 16384 --attention-backend trtllm_mha",
            (1, 1, 1, 1),
            ATTENTION | {"experts": "flashinfer_trtllm"},
        ),
    ],
    ids=range(6),
)
def test_each_gives_its_layout_and_kernels(line, replicas_tp_ep_groups, kernels):
    settings = parsed(line)
    assert (settings.dp_size, settings.tp_size, settings.ep_size, settings.attn_dp_size) == replicas_tp_ep_groups
    assert requested_kernels(settings) == kernels
    KernelTable(kernels, CrashGuard())  # It refuses names that it does not have.


def test_another_cache_type_is_refused_by_name():
    with pytest.raises(StartupError, match=r"--kv-cache-dtype must be one of .*fp8_e4m3, not 'fp8_e5m2'"):
        parsed("--kv-cache-dtype fp8_e5m2")
