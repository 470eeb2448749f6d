"""The CPU time that a JSON schema adds to a decode step, from the last tokens to the masks in the sampler's table.

python -m tests.benchmarks.masks HuggingFaceTB/SmolLM2-135M-Instruct [VOCABULARY_SIZE]
"""

import json
import random
import statistics
import sys
import time
from pathlib import Path

import torch
from llguidance import grammar_from
from tokenizers import Tokenizer

from trunkline.common.settings import Settings
from trunkline.common.tokenizer_files import locate_tokenizer
from trunkline.worker.execution.sampling.sampler import Sampler
from trunkline.worker.grammar import manager
from trunkline.worker.kernels.ops.sampling import SampleOp
from trunkline.worker.step import SamplingParams, TokenMasks

STEPS = 300
WORDS = (Path(__file__).parents[2] / "README.md").read_text().split()
FIELDS = {"name": {"type": "string"}, "age": {"type": "integer"}, "role": {"enum": ["user", "admin"]}}
FIELDS |= {"tags": {"type": "array", "items": {"type": "string"}}, "summary": {"type": "string"}}
RECORD = {"type": "object", "properties": FIELDS, "required": [*FIELDS], "additionalProperties": False}


def record(rng):
    name, summary = (" ".join(rng.choices(WORDS, k=count)) for count in (2, 12))
    return {"name": name, "age": rng.randrange(99), "role": "user", "tags": rng.sample(WORDS, 3), "summary": summary}


def measure(grammars, tokenizer, vocabulary, batch):
    grammar, rng = grammar_from("json_schema", json.dumps({"type": "array", "items": RECORD})), random.Random(0)
    outputs = [
        tokenizer.encode(json.dumps([record(rng) for _ in range(12)], ensure_ascii=False)).ids for _ in range(batch)
    ]
    matchers = [grammars.start(0, grammar, (), SamplingParams())[0] for _ in outputs]
    while grammars.is_busy:
        time.sleep(0.01)
        grammars.deliver()
    sampler = Sampler(SampleOp(dtype=torch.float32, device=torch.device("cpu"), vocab_size=vocabulary), batch)
    computing, copying = [], []
    for step in range(STEPS):
        began, requests = time.process_time(), [manager.MaskRequest(matcher) for matcher in matchers]
        grammars.fill(requests)
        filled = time.process_time()
        sampler.write_masks(TokenMasks([*range(batch)], b"".join(request.masks[0] for request in requests)))
        computing.append(1e3 * (filled - began))
        copying.append(1e3 * (time.process_time() - filled))
        for matcher, output in zip(matchers, outputs, strict=True):
            matcher.advance(output[step])
    for name, times in (("computing", computing), ("copying", copying)):
        print(f"batch {batch}, {name}: mean {statistics.fmean(times):.2f} ms, p99 {sorted(times)[-STEPS // 100]:.2f}")


if __name__ == "__main__":
    manager.DEADLINE_SECONDS = manager._FREE_WAIT_SECONDS = 60  # On a busy machine, no mask may count as late.
    settings = Settings(model_path=sys.argv[1])
    tokenizer = Tokenizer.from_file(str(locate_tokenizer(settings) / "tokenizer.json"))
    size = int(sys.argv[2]) if sys.argv[2:] else tokenizer.get_vocab_size()
    for batch in (1, 128):
        measure(manager.GrammarManager.load(settings, size, []), tokenizer, size, batch)
