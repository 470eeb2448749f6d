"""LoRA at Qwen3-30B-A3B's widths on a GPU, on fast kernels and in CUDA graphs.

The GPU's machine has no peft, so the truth is transformers with each adapter merged into the weights.
"""

import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.agreement import SCORED, Judge
from tests.support.checkpoints import VOCAB_SIZE, write_real_widths
from tests.support.servers import serving

RANK, ALPHA = 16, 32
FLAGS = "--max-total-tokens 4096 --chunked-prefill-size 256 --max-running-requests 4 --max-loras-per-batch 2"
MODULES = {"attention": (".self_attn.",), "experts": (".self_attn.", ".experts."), "output": (".o_proj.",)}


def write_adapter(base, folder, fragments):
    """Returns the base model with the adapter merged in. The update is about a third as large as the weights."""
    merged, adapter = load_file(base / "model.safetensors"), {}
    generator = torch.Generator().manual_seed(len(folder.name))
    for name, weight in merged.items():
        if weight.dim() == 2 and any(each in name for each in fragments):
            a = (torch.randn(RANK, weight.shape[1], generator=generator) * weight.shape[1] ** -0.5).bfloat16()
            b = (torch.randn(len(weight), RANK, generator=generator) * 0.04).bfloat16()
            module = f"base_model.model.{name.removesuffix('.weight')}"
            adapter |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
            merged[name] = weight.float() + b.float() @ a.float() * ALPHA / RANK
    twin = shutil.copytree(base, folder / "merged", ignore=shutil.ignore_patterns("*.safetensors"))
    save_file(merged, twin / "model.safetensors", metadata={"format": "pt"})
    save_file(adapter, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA}))
    return twin


@pytest.mark.gpu(gib=6, seconds=90)
def test_mixed_batches_with_more_adapters_than_slots(tmp_path):
    base = write_real_widths(tmp_path / "base", "Qwen3-30B-A3B", layers=2, num_experts=16, vocab_size=1024)
    twins = {None: base} | {name: write_adapter(base, tmp_path / name, own) for name, own in MODULES.items()}
    flags = [
        *FLAGS.split(),
        "--enable-return-routed-experts",
        "--lora-paths",
        *(f"{n}={tmp_path / n}" for n in MODULES),
    ]
    rng, names = random.Random(0), [*twins] * 2
    prompts = [rng.choices(range(VOCAB_SIZE), k=length) for length in [9] * len(twins) + [300] * len(twins)]
    sampling = {"max_new_tokens": 16, "temperature": 1, "ignore_eos": True, "sampling_seed": 1}
    request = {"input_ids": prompts, "lora_path": names, "sampling_params": sampling, "return_routed_experts": True}
    with serving(base, *flags) as server:
        kernels = server.http.get("/server_info").json()["kernels"]
        assert {"lora", "lora_experts"} <= kernels.keys() and "torch" not in json.dumps(kernels), server.log
        assert "without CUDA graphs" not in server.log
        answers = server.generate(**request, **SCORED, logprob_start_len=0)
    for index, twin in enumerate(twins.values()):
        Judge(twin).check(prompts[index :: len(twins)], answers[index :: len(twins)])
