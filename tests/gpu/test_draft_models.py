"""EAGLE3 and DFlash in CUDA graphs, at Qwen3-30B-A3B's real widths, against transformers."""

import random

import pytest

from tests.support.agreement import SCORED, Judge
from tests.support.checkpoints import write_real_widths
from tests.support.draft_models import LAYOUTS, draft_only, write_draft_model
from tests.support.servers import serving

pytestmark = pytest.mark.gpu(gib=7, seconds=90)

SIZES = {"num_experts": 16, "vocab_size": 16_384, "bos_token_id": 0, "eos_token_id": 2}
DRAFT_SIZES = {"intermediate_size": 6144, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
FLAGS = "--enable-return-routed-experts --max-total-tokens 4096 --max-running-requests 8 --chunked-prefill-size 256"


@pytest.mark.parametrize(("name", "flags"), [("eagle3", []), ("dflash", ["--speculative-disable-backoff"])])
def test_the_output_is_the_models_own(tmp_path, name, flags):
    """The short prompts draft beside the long one's chunks. With back-off, every number of drafts is tried."""
    folder, rng = write_real_widths(tmp_path / "model", "Qwen3-30B-A3B", layers=4, **SIZES), random.Random(0)
    layout = LAYOUTS[name]._replace(keys=LAYOUTS[name].keys | {"draft_vocab_size": 96})
    algorithm, path = write_draft_model(tmp_path / "draft", layout, folder, **DRAFT_SIZES).values()
    draft_only(tmp_path / "draft", 7, 8)
    prompts = [rng.choices(range(SIZES["vocab_size"]), k=length) for length in (1, 17, 120, 900, 64)]
    sampling = {"logit_bias": {"7": 30, "8": 30}, "ignore_eos": True, "sampling_seed": 1, "max_new_tokens": 60}
    drafting = "--speculative-algorithm", algorithm, "--speculative-draft-model-path", path
    with serving(folder, *FLAGS.split(), *drafting, *flags) as server:
        answers = server.generate(input_ids=prompts, sampling_params=sampling, return_routed_experts=True, **SCORED)
        assert "without CUDA graphs" not in server.log
    Judge(folder).check(prompts, answers)
    counts = [
        [answer["meta_info"][f"spec_num_{kind}_drafts"] for answer in answers] for kind in ("correct", "proposed")
    ]
    assert 0 < sum(counts[0]) < sum(counts[1])
