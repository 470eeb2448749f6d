"""How long generation stops while a trainer on the same device replaces all weights through shared memory.

Only the model's config.json is read. All layers are sent the same random tensors, so the trainer needs little memory.
"""

import argparse
import itertools
import json
import re
import threading
import time

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from trunkline import Engine

BLOCK = 128
MODULES = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def fused(shapes):
    """bfloat16, as transformers holds a model."""
    return [(name, shape, torch.bfloat16) for name, shape in shapes]


def separate(shapes):
    """bfloat16, with a tensor for each matrix of each expert."""
    for name, shape, dtype in fused(shapes):
        if len(shape) < 3:
            yield name, shape, dtype
            continue
        prefix, _, stack = name.rpartition(".")
        for expert, module in itertools.product(range(shape[0]), MODULES[stack]):
            yield f"{prefix}.{expert}.{module}.weight", (shape[1] // len(MODULES[stack]), shape[2]), dtype


def fp8(shapes):
    """As in the checkpoint."""
    for name, shape, dtype in separate(shapes):
        if name.endswith("_proj.weight"):
            yield name, shape, torch.float8_e4m3fn
            yield f"{name}_scale_inv", tuple(-(-size // BLOCK) for size in shape), torch.float32
        else:
            yield name, shape, dtype


def random_tensors(headers, device):
    tensors, of_any_layer = {}, {}
    for name, shape, dtype in headers:
        if (key := re.sub(r"layers\.\d+", "", name)) not in of_any_layer:
            of_any_layer[key] = (torch.randn(shape, device=device) / 50).to(dtype)
        tensors[name] = of_any_layer[key]
    return tensors


def timed_update(engine, tensors):
    """The seconds of the call, and of the longest wait for a token in a stream that runs through it."""
    sampling = {"max_new_tokens": 2000, "ignore_eos": True}
    stream = engine.generate(None, sampling, input_ids=[1] * 16, stream=True, rid=(rid := str(time.monotonic())))
    next(stream)
    arrivals, call = [time.monotonic()], []

    def update():
        began = time.monotonic()
        engine.update_weights_from_shared_memory(tensors)
        call.append(time.monotonic() - began)

    (trainer := threading.Thread(target=update)).start()
    for _ in stream:
        arrivals.append(time.monotonic())
        if not trainer.is_alive():
            engine.post("/abort_request", rid=rid)
            break
    return call[0], max(after - before for before, after in itertools.pairwise(arrivals))


def report(given):
    config = AutoConfig.from_pretrained(given.model_path)
    with torch.device("meta"):
        shapes = [(name, each.shape) for name, each in AutoModelForCausalLM.from_config(config).named_parameters()]
    flags = {"load_format": "dummy", "skip_tokenizer_init": True, "max_total_tokens": 4096, "max_running_requests": 4}
    with Engine(given.model_path, **flags | given.flags) as engine:
        for form in (fp8, separate, fused):
            tensors = random_tensors(form(shapes), engine.get_server_info()["device"])
            size = f"{len(tensors)} tensors, {sum(each.nbytes for each in tensors.values()) / 1e9:.1f} GB"
            for _ in range(given.rounds):
                call, pause = timed_update(engine, tensors)
                print(f"{form.__name__} ({size}): the call took {call:.2f} s, and tokens stopped for {pause:.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_path", help="An MoE model in block FP8, such as Qwen/Qwen3-30B-A3B-FP8")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--flags", type=json.loads, default={}, help="More keywords for Engine, as JSON")
    report(parser.parse_args())
