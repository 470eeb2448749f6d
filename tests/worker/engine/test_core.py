"""A real model behind `EngineCore`, in this process, with no socket and nothing patched."""

from collections import defaultdict

import torch
from transformers import AutoModelForCausalLM

from tests.support.checkpoints import write_checkpoint
from trunkline.common.settings import Settings
from trunkline.common.token_ids import pack_ids
from trunkline.worker.engine.core import EngineCore
from trunkline.worker.engine.executor import LocalExecutor
from trunkline.worker.engine.startup import allocate_cache
from trunkline.worker.execution.loader import LoadedModel
from trunkline.worker.scheduling.messages import SequenceRequest


def test_it_generates_the_tokens_of_transformers_and_an_abort_ends_one_sequence(tmp_path):
    folder = write_checkpoint(tmp_path, "qwen3_moe")
    model = LoadedModel(Settings(model_path=str(folder), device="cpu", dtype="float32", max_total_tokens=1024))
    core = EngineCore(LocalExecutor(model), allocate_cache(model))
    prompts, tokens, finishes = [[5, 6, 7], list(range(10, 50)), [9]], defaultdict(list), {}
    for number, prompt in enumerate(prompts):
        core.add(SequenceRequest(id=number, packed_ids=pack_ids(prompt), prompt_length=len(prompt), max_new_tokens=8))

    while not core.is_idle:
        for report in core.step():
            output = report.groups[0].output
            for number, token in zip(output.ids, output.tokens, strict=True):
                tokens[number].append(token)
            finishes |= {number: update.finish.kind for number, update in output.updates.items() if update.finish}
        if len(tokens[2]) == 3 and 2 not in finishes:
            core.abort(2)

    assert finishes == {0: "length", 1: "length", 2: "abort"}
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for number, (prompt, count) in enumerate(zip(prompts, (8, 8, 3), strict=True)):
        logits = reference(torch.tensor([prompt + tokens[number]])).logits[0, len(prompt) - 1 : -1]
        assert len(tokens[number]) == count and tokens[number] == logits.argmax(-1).tolist()
