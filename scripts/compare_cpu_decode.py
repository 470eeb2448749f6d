"""Decode speed on a CPU: trunkline through HTTP, beside transformers' `generate`.

Usage, from the top of the checkout: python -m scripts.compare_cpu_decode MODEL [DTYPE]
"""

import json
import random
import statistics
import subprocess
import sys
import time

import torch
from transformers import AutoModelForCausalLM

from tests.support.servers import TRUNKLINE, serving

BATCHES, PROMPT, OUTPUT, REPEATS = (1, 16), 32, 32, 3


def ours(model, dtype):
    with serving(model, "--device", "cpu", "--dtype", dtype) as server:
        flags = f"--url {server.url} --input-len {PROMPT} --output-len {OUTPUT} --repeats {REPEATS} --model {model}"
        command = [*TRUNKLINE, "bench", "batch", *flags.split(), "--batch-size", *map(str, BATCHES)]
        results = json.loads(subprocess.check_output(command).splitlines()[-1])["results"]
    return [result["median"]["decode_tokens_per_second"] for result in results]


def theirs(model, dtype):
    model = AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype))

    def speed(batch):
        stamps = []
        ids = torch.tensor([random.choices(range(model.config.vocab_size), k=PROMPT) for _ in range(batch)])
        model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=True,
            top_k=0,
            min_new_tokens=OUTPUT,
            max_new_tokens=OUTPUT,
            logits_processor=[lambda _, scores: (stamps.append(time.perf_counter()), scores)[1]],
        )
        return batch * (len(stamps) - 1) / (stamps[-1] - stamps[0])

    return [statistics.median([speed(batch) for _ in range(1 + REPEATS)][1:]) for batch in BATCHES]


if __name__ == "__main__":
    name, dtype = sys.argv[1], (sys.argv[2:] or ["float32"])[0]
    for batch, *speeds in zip(BATCHES, ours(name, dtype), theirs(name, dtype), strict=True):
        print("batch {}: trunkline {:.1f} tok/s, transformers {:.1f}".format(batch, *speeds))
