"""Adds two captures to a copy of the source, by editing one layer and one table, as docs/extending.md says."""

import base64
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import trunkline
from tests.support.checkpoints import VOCAB_SIZE, write_checkpoint
from tests.support.servers import serving

NAMES = ["router_logits", "cached_router_logits"]
DRAFTS = ["--speculative-algorithm", "NGRAM", "--speculative-disable-backoff"]  # Back-off depends on timing.
# A file, a text in it, and what goes in before that text.
EDITS = [
    (
        "common/captures.py",
        "        CaptureSpec(INDEXER_TOPK",
        '        CaptureSpec("router_logits", "experts", "float32"),\n'
        '        CaptureSpec("cached_router_logits", "experts", "float32", large=False),\n',
    ),
    (
        "worker/layers/moe/routers.py",
        "        self._logits, tokens = _gate(",
        f"        self._captures = [(each, builder.declare_capture(each, spec.experts)) for each in {NAMES}]\n",
    ),
    (
        "worker/layers/moe/routers.py",
        "        return self._route(self._logits(x), batch.route_modes",
        "        for name, layer in self._captures:\n            batch.capture(name, layer, self._logits(x))\n",
    ),
]


@pytest.mark.parametrize("flags", [[], pytest.param(DRAFTS, marks=pytest.mark.slow)], ids=["plain", "drafts"])
def test_router_logits_come_back_through_chunks_preemption_and_prefix_hits(tmp_path, flags):
    source = shutil.copytree(Path(trunkline.__file__).parent, tmp_path / "source" / "trunkline")
    for name, anchor, added in EDITS:
        text = (source / name).read_text()
        assert text.count(anchor) == 1
        (source / name).write_text(text.replace(anchor, added + anchor))
    folder = write_checkpoint(tmp_path / "model", "qwen3_moe")
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    rng = random.Random(0)
    prompts = [rng.choices(range(3, VOCAB_SIZE), k=length) for length in (21, 30, 37, 26)]

    def generate(prompts, names):
        sampling = {"temperature": 0, "max_new_tokens": 100, "ignore_eos": True}
        replies = server.generate(input_ids=prompts, sampling_params=sampling, return_captures=names)
        for prompt, reply in zip(prompts, replies, strict=True):
            with torch.no_grad():
                output = reference(torch.tensor([prompt + reply["output_ids"][:-1]]), output_router_logits=True)
            meta, expected = reply["meta_info"], torch.stack(output.router_logits, dim=1)
            assert [name for name in NAMES if name in meta] == names
            for name in names:
                rows = np.frombuffer(base64.b64decode(meta[name]), "<f4").reshape(meta[f"{name}_shape"])
                np.testing.assert_allclose(rows, expected, atol=1e-4)
        return [reply["meta_info"] for reply in replies]

    sizes = ["--page-size", "4", "--chunked-prefill-size", "16", "--max-total-tokens", "320"]
    options = ["--device", "cpu", "--dtype", "float32", "--skip-tokenizer-init", *sizes, *flags]
    env = {"PYTHONPATH": os.pathsep.join([str(source.parent), os.environ.get("PYTHONPATH", "")])}
    with serving(str(folder), *options, env=env) as server:
        metas = generate(prompts, NAMES)
        assert sum(meta["num_retractions"] for meta in metas) > 0
        assert not flags or sum(meta["spec_verify_ct"] for meta in metas) > 0
        generate(prompts[:1], [])
        assert generate(prompts[:1], ["cached_router_logits"])[0]["cached_tokens"] == 20
        assert generate(prompts[:1], ["router_logits"])[0]["cached_tokens"] == 0
        refusal = server.http.post("/generate", json={"input_ids": [3], "return_captures": ["logits"]})
        assert refusal.status_code == 400 and "router_logits" in refusal.text
