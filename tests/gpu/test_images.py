"""Qwen3-VL-MoE's tower and a served screenshot, at their real widths on a GPU, against transformers."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.image_prompts import Prompt
from tests.support.pictures import as_base64
from tests.support.servers import serving
from tests.support.vision import VisionReference, write_vision_model
from trunkline.common.models.config import read_config
from trunkline.common.settings import Settings
from trunkline.common.stored_tensors import list_tensors
from trunkline.worker.checkpoints.weights import Weights
from trunkline.worker.layers.builder import Builder
from trunkline.worker.models.vision.checkpoint import served_vision
from trunkline.worker.models.vision.tower import VisionTower

pytestmark = pytest.mark.gpu(gib=10, seconds=90)

TOWER = {"depth": 4, "deepstack_visual_indexes": [0, 2], "hidden_size": 1152, "intermediate_size": 4304}
# Every token takes all experts, so that no near-tie in routing adds to the error.
SIZES = {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
SIZES |= {"num_experts": 8, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "vocab_size": 16_384}
SIZES |= {"rope_scaling": {"rope_type": "default", "mrope_section": [24, 20, 20]}}
FLAGS = "--max-total-tokens 4096 --chunked-prefill-size 1024 --max-running-requests 4 --image-cache-tokens 4096"
SCREENSHOT = 34, 60, 0


def assert_as_close_as_plain_torch(ours, plain, exact):
    errors = [np.abs(np.asarray(each) - np.asarray(exact)) for each in (ours, plain)]
    typical, worst = [np.sqrt(np.square(each).mean()) for each in errors], [each.max() for each in errors]
    print(f"error, ours and plain torch's: rms {typical}, worst {worst}")
    assert typical[0] <= 2 * typical[1] and worst[0] <= 2 * worst[1]


def check_tower(folder, references, image, device):
    prompt, (rows, columns, _) = Prompt(image), image
    [pixels] = prompt.arrays()
    tower = tower_of(folder, device)
    tokens, order = rows * columns, torch.arange(rows * columns, device=device)
    features = torch.empty(3, tokens, SIZES["hidden_size"], dtype=torch.bfloat16, device=device)
    tower.begin(torch.from_numpy(pixels).to(device), rows, columns)
    for start, stop in ((0, tokens + 5), (tokens + 5, TOWER["depth"] * tokens)):
        tower.run(start, stop, features, order)
    assert_as_close_as_plain_torch(features.float().cpu(), *(each.features(prompt) for each in references))


def tower_of(folder, device):
    settings = Settings(model_path=str(folder))
    config, stored = read_config(folder, {}), list_tensors(folder)
    weights = Weights(stored, torch.bfloat16, torch.device(device))
    builder = Builder(None, weights, *[None] * 5, weights.dtype, weights.device)
    tower = VisionTower(builder, served_vision(settings, config, folder, stored))
    weights.load()
    return tower


def check_served(server, references, image):
    """A screenshot over several chunks and a small image in one batch, and then both from the cache."""
    prompts, rows = [Prompt(9, image, 30), Prompt(3, (2, 5, 1), 4, (3, 2, 2), 6, seed=1)], []
    images = [[as_base64(Image.fromarray(pixels)) for pixels in prompt.arrays()] for prompt in prompts]
    sampling = {"temperature": 1, "ignore_eos": True, "sampling_seed": 1, "max_new_tokens": 24}
    for scored in ({"logprob_start_len": 0}, {}):
        body = {"input_ids": prompts, "image_data": images, "sampling_params": sampling, "return_logprob": True}
        for prompt, answer in zip(prompts, server.generate(**body, **scored), strict=True):
            meta, tokens = answer["meta_info"], prompt + answer["output_ids"]
            assert scored or meta["cached_tokens"]
            ours = [each[0] for each in [*meta.get("input_token_logprobs", [])[1:], *meta["output_token_logprobs"]]]
            rows.append([ours, *(each.logprobs(prompt, tokens)[-len(ours) :] for each in references)])
    assert_as_close_as_plain_torch(*np.concatenate(rows, axis=1))


def check(tmp_path, device, image):
    folder = write_vision_model(tmp_path, "qwen3_vl_moe", tower=TOWER, **SIZES)
    references = [VisionReference(folder, device, dtype) for dtype in (torch.bfloat16, torch.float32)]
    check_tower(folder, references, image, device)
    with serving(folder, "--device", torch.device(device).type, "--dtype", "bfloat16", *FLAGS.split()) as server:
        check_served(server, references, image)
        return server.http.get("/server_info").json()["kernels"], server.log


def test_the_tower_and_a_served_screenshot(tmp_path):
    kernels, log = check(tmp_path, "cuda:0", SCREENSHOT)
    assert "torch" not in json.dumps(kernels) and "without CUDA graphs" not in log, kernels
