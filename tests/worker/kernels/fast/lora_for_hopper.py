"""Compiles the LoRA kernels at Qwen3-30B-A3B's widths, without a GPU, and prints what each needs.

It is a program of its own because Triton cannot both interpret and compile in one process.
"""

import json

import torch

from tests.support.hopper import META, ShapesOnly, _needs, pretend_to_have_a_gpu
from trunkline.worker.kernels.fast.lora.triton import TritonLora, TritonLoraExperts
from trunkline.worker.kernels.ops.moe import ExpertUpdates
from trunkline.worker.quantization.fp8 import Fp8
from trunkline.worker.quantization.unquantized import Unquantized

ON_DEVICE = {"dtype": torch.bfloat16, "device": META}
EXPERTS = {"experts": 128, "top_k": 8}
GEMMS = [
    {"rank": 48, "inputs": 2048, "outputs": 5120},
    {"rank": 16, "inputs": 4096, "outputs": 2048},
    {"rank": 16, "inputs": 2048, "outputs": 1, "out_dtype": torch.float32},
    {"rank": 16, "inputs": 128, "outputs": 512, "experts": 128},  # DeepSeek-V3's kv_b_proj.
    {"rank": 32, "inputs": 2048, "outputs": 1536, "overwrites": True, **EXPERTS},
    {"rank": 16, "inputs": 768, "outputs": 2048, "gathers": True, **EXPERTS},
]


def experts(format, tokens):
    op = TritonLoraExperts(local_experts=128, hidden=2048, intermediate=768, format=format, **EXPERTS, **ON_DEVICE)
    random = ShapesOnly()
    shapes = (1536, 2048), (2048, 768)
    stacks = (format.random_matrix(random, 128, *shape, dtype=op.dtype, has_bias=False) for shape in shapes)
    x, ids = random.normal(tokens, 2048, dtype=op.dtype), random.integers(128, tokens, 8).short()
    updates = ExpertUpdates(random.integers(2, tokens * 8), x.new_empty(tokens * 8, 1536), lambda *_: None)
    op.updated(x, ids, random.normal(tokens, 8), 0, *stacks, torch.empty_like(x), updates=updates)


if __name__ == "__main__":
    compiled = []
    pretend_to_have_a_gpu(compiled.append)
    for tokens in (64, 4096):
        for shapes in GEMMS:
            TritonLora(slots=8, **{"out_dtype": torch.bfloat16} | shapes, **ON_DEVICE).trial(tokens, ShapesOnly())
        experts(Unquantized() if tokens > 64 else Fp8(128), tokens)
    print(json.dumps([{"name": kernel.name, **_needs(kernel)} for kernel in compiled]))
