"""Other weights for a model, and requests that tell whose weights a server has."""

import base64
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from safetensors.torch import load_file, save, save_file

ADMIN_KEY = "trainer"
PREFIX = random.Random(0).choices(range(3, 259), k=48)


def as_admin(router):
    router.http.headers["authorization"] = f"Bearer {ADMIN_KEY}"
    return router


def tensors_of(folder):
    return load_file(folder / "model.safetensors")


def rewritten(folder, target, change):
    """A copy of the checkpoint, with the tensors that `change` makes of its own."""
    shutil.copytree(folder, target, dirs_exist_ok=True)
    save_file(change(tensors_of(folder)), target / "model.safetensors", metadata={"format": "pt"})
    return target


def upside_down(tensors):
    """Other values that are valid in any format."""

    def turn(tensor):
        if not tensor.ndim:
            return tensor * 1.25
        return (tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor).flip(0).view(tensor.dtype)

    return {name: turn(tensor) for name, tensor in tensors.items()}


def serialized(tensors):
    return base64.b64encode(save(tensors)).decode()


def rollout(index, new_tokens, **sampling):
    sampling = {"max_new_tokens": new_tokens, "ignore_eos": True, "temperature": 1, "sampling_seed": index, **sampling}
    return {
        "input_ids": [*PREFIX, *range(3 + index, 9 + 2 * index)],
        "sampling_params": sampling,
        "return_logprob": True,
        "return_routed_experts": True,
    }


def probe(router, count=8):
    """Answers to prompts with a common prefix, all at once so that every worker and replica gets some."""
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda index: router.generate(**rollout(index, 6)), range(count)))


def logprobs_of(answer):
    return [entry[0] for entry in answer["meta_info"]["output_token_logprobs"]]


def assert_same(answers, expected, version):
    for ours, theirs in zip(answers, expected, strict=True):
        assert ours["output_ids"] == theirs["output_ids"]
        assert ours["meta_info"]["routed_experts"] == theirs["meta_info"]["routed_experts"]
        np.testing.assert_allclose(logprobs_of(ours), logprobs_of(theirs), atol=1e-4)
        assert ours["meta_info"]["weight_version"] == version and "weight_versions" not in ours["meta_info"]


def in_memory(folder):
    """The tensors as transformers holds them: with its own names, and with each layer's experts fused."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}
