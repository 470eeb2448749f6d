"""Compiles a published DeepSeek model's kernels for an H200, without one, and prints what each needs.

    python -m tests.support.hopper DeepSeek-V4-Flash [--tp 8] [--ops linear experts]

It runs each op's trial on tensors without memory, so it needs a process of its own, outside Triton's interpreter.
"""

import argparse
import dataclasses
import importlib
import json
import re
import subprocess
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.support.checkpoints import CONFIGS
from tests.support.outline import outline
from trunkline.worker.kernels.fast.runtime import launch
from trunkline.worker.kernels.ops.base import RandomInputs
from trunkline.worker.kernels.table import FAST_KERNELS, fast_kernel
from trunkline.worker.layout import ParallelLayout, RankInfo

SHARED_BYTES = 227 * 1024
_META = torch.device("meta")


class _Shapes(RandomInputs):
    def __init__(self):
        self.device, self._generator = _META, None


class _NotedOps(dict):
    def choose(self, op, most_tokens):
        return self.setdefault(op, op)


def _needs(kernel):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {
        "shared": kernel.metadata.shared,
        "registers": registers,
        "spilled": stack,
        "wgmma": sorted(set(re.findall(r"wgmma\.mma_async\.sync\.aligned\.(m\d+n\d+k\d+)", kernel.asm["ptx"]))),
    }


def pretend_to_have_an_h200(take):
    """From here on, a launch only compiles its kernel, and hands it to `take` if it is new."""
    target, run, seen = GPUTarget("cuda", 90, 32), triton.JITFunction.run, set()
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    )
    launch.generation, launch.multiprocessors = lambda _: 9, lambda _: 132
    # Only now, since a module keeps the functions that it has imported from `launch`.
    importlib.import_module("trunkline.worker.kernels.fast.gemm.tiles")._shared_bytes = lambda _: SHARED_BYTES - 2048

    def only_compile(function, *arguments, **options):
        kernel = run(function, *arguments, **options | {"warmup": True})
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            take(kernel)

    triton.JITFunction.run = only_compile


def compile_for_hopper(model, tp, names, sizes, cache):
    def report(kernel):
        print(json.dumps({"op": op.name, "kernel": kernel.name, "tokens": tokens, **_needs(kernel)}), flush=True)

    pretend_to_have_an_h200(report)
    ops, context = _NotedOps(), json.loads((CONFIGS / model / "config.json").read_text())["max_position_embeddings"]
    outline(CONFIGS / model, RankInfo(ParallelLayout(tp=tp)), kernels=ops, context_length=context, kv_cache_dtype=cache)
    for op in (op for op in ops if op.name in names):
        kernel = fast_kernel(dataclasses.replace(op, device=_META), "triton")
        assert kernel.refusal() is None, (op, kernel.refusal())
        for tokens in sizes:
            kernel.trial(tokens, _Shapes())


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--ops", nargs="+", default=FAST_KERNELS)
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 32, 200, 8192])
    parser.add_argument("--kv-cache-dtype", default="auto")
    given = parser.parse_args()
    compile_for_hopper(given.model, given.tp, given.ops, given.tokens, given.kv_cache_dtype)
