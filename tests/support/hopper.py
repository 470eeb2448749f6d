"""Compiles a published model's kernels for an H200, without one, and prints what each needs.

    python -m tests.support.hopper DeepSeek-V4-Flash [--tp 8] [--ops linear experts]

It runs each op's trial on tensors without memory, so it needs a process of its own, outside Triton's interpreter.
"""

import argparse
import dataclasses
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.support.checkpoints import CONFIGS
from tests.support.kernels import fast_kernel
from tests.support.meta_weights import meta_weights
from trunkline.common.models.config import read_config
from trunkline.worker.kernels.fast.runtime import launch
from trunkline.worker.kernels.ops.base import RandomInputs
from trunkline.worker.kernels.registry import OPS
from trunkline.worker.layout import ParallelLayout, RankInfo

SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 120: 99 << 10}  # By compute capability.
META = torch.device("meta")


class ShapesOnly(RandomInputs):
    def __init__(self):
        self.device, self._generator = META, None


class NotedOps(dict):
    def choose(self, op, max_tokens):
        return self.setdefault(op, op)


def _races(listing):
    """Counts the instructions in loops that write a register which a running wgmma still has to read."""
    code = [(int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(.*?);", listing)]
    jumps = ((at, re.search(r"BRA.*0x(\w+)", text)) for at, text in code)
    count = 0
    for start, end in ((int(jump[1], 16), at) for at, jump in jumps if jump):
        running, uncommitted = [], set()
        for text in [text for at, text in code if start <= at <= end] * 2:
            if "GMMA" in text:
                if first := re.match(r"\S+ R\d+, R(\d+)", text):
                    uncommitted |= set(range(int(first[1]), int(first[1]) + 4))
                if "gsb0" in text:
                    running, uncommitted = [*running, uncommitted], set()
            elif wait := re.match(r"WARPGROUP.DEPBAR.LE gsb0, 0x(\w+)", text):
                running = running[max(len(running) - int(wait[1], 16), 0) :]
            elif written := re.match(r"\S+ R(\d+)", text):
                count += any(int(written[1]) in registers for registers in running)
    return count


def unused_barriers(kernel):
    """Counts the mbarriers that a warp-specialised kernel makes, but passes to no other warps.

    Triton may reuse the memory of such a one without invalidating it, and a context switch then writes over the data.
    """
    _, *specialised = (text := kernel.asm["ttgir"]).split("ttg.warp_specialize(")
    barriers = re.findall(r"(%\w+) = ttg.local_alloc : \(\) -> !ttg.memdesc<\d+x1xi64", text)
    return len({*barriers} - {*re.findall(r"%\w+", specialised[0].partition(")")[0])}) if specialised else 0


def _needs(kernel):
    tools = triton.knobs.nvidia
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        options = ["-res-usage", *["-sass"] * ("wgmma" in kernel.asm["ptx"])]
        environment = {"PATH": str(Path(tools.nvdisasm.path).parent)}
        usage = subprocess.check_output([tools.cuobjdump.path, *options, cubin.name], text=True, env=environment)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {
        "shared": kernel.metadata.shared,
        "registers": registers,
        "spilled": stack,
        "races": _races(usage) + unused_barriers(kernel),
        "wgmma": sorted(set(re.findall(r"wgmma\.mma_async\.sync\.aligned\.(m\d+n\d+k\d+)", kernel.asm["ptx"]))),
    }


def pretend_to_have_a_gpu(take, capability=90):
    """From here on, a launch only compiles its kernel, and hands it to `take` if it is new."""
    target, run, seen = GPUTarget("cuda", capability, 32), triton.JITFunction.run, set()
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    )
    facts = {"sm_major": capability // 10, "num_sms": 132, "shared_memory_limit": SHARED_BYTES[capability]}
    for name, value in facts.items():
        original = getattr(launch, name)
        for module in [module for path, module in sys.modules.items() if path.startswith("trunkline.")]:
            if getattr(module, name, None) is original:
                setattr(module, name, lambda _, value=value: value)

    def only_compile(function, *arguments, **options):
        kernel = run(function, *arguments, **options | {"warmup": True})
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            take(kernel)

    triton.JITFunction.run = only_compile


def compile_for_hopper(model, tp, names, sizes, cache, kernel_name):
    def report(kernel):
        print(json.dumps({"op": op.name, "kernel": kernel.name, "tokens": tokens, **_needs(kernel)}), flush=True)

    pretend_to_have_a_gpu(report)
    ops, context = NotedOps(), read_config(CONFIGS / model, {}).size("max_position_embeddings")
    meta_weights(
        CONFIGS / model, RankInfo(ParallelLayout(tp=tp)), kernels=ops, context_length=context, kv_cache_dtype=cache
    )
    for op in (op for op in ops if op.name in names):
        kernel = fast_kernel(dataclasses.replace(op, device=META), kernel_name)
        assert kernel.unsupported_reason() is None, (op, kernel.unsupported_reason())
        for tokens in sizes:
            kernel.trial(tokens, ShapesOnly())


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--ops", nargs="+", default=OPS)
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 32, 200, 8192])
    parser.add_argument("--kv-cache-dtype", default="auto")
    parser.add_argument("--kernel", default="triton")
    given = parser.parse_args()
    compile_for_hopper(given.model, given.tp, given.ops, given.tokens, given.kv_cache_dtype, given.kernel)
