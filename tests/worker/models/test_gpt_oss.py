"""What gpt-oss needs beyond the conformance suite."""

import json
import random

import numpy as np
import pytest

from tests.support import stepping
from tests.support.checkpoints import CONFIGS, VOCAB_SIZE
from tests.support.gpt_oss import TINY, write_gpt_oss
from tests.support.meta_weights import meta_weights
from tests.support.reference import Reference
from trunkline.common.errors import StartupError
from trunkline.common.stored_tensors import list_tensors
from trunkline.worker.checkpoints.files import stored_part
from trunkline.worker.layout import ParallelLayout, RankInfo


def prompts_of(*lengths):
    return [random.Random(length).choices(range(VOCAB_SIZE), k=length) for length in lengths]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return write_gpt_oss(tmp_path_factory.mktemp("gpt_oss"), layers=3, **TINY)


@pytest.fixture(scope="module")
def reference(folders):
    return Reference(folders[1])


def test_unquantised_experts_match_transformers(folders, reference):
    [prompt] = prompts_of(70)
    executor = stepping.start(folders[1], max_running_requests=2)
    assert [state.window for state in executor.states] == [10, None, 10]
    tokens, logprobs, _ = stepping.generate(executor, prompt, 8)
    ids = prompt + tokens
    np.testing.assert_allclose(logprobs, reference.forward(ids[:-1]).logprobs[range(len(ids) - 1), ids[1:]], atol=1e-3)


def test_a_rank_passes_over_the_gate_and_up_rows_of_other_ranks(folders):
    name = "model.layers.0.mlp.experts.gate_up_proj_blocks"
    stored, weights = list_tensors(folders[0])[name], meta_weights(folders[0], RankInfo(ParallelLayout(tp=2)))
    parts, whole = (
        [stored_part(name, stored, read.selection) for read in weights.loaders if read.name == name],
        stored_part(name, stored, ()),
    )
    assert sum(part.end - part.start for part in parts) == (whole.end - whole.start) / 2


def test_the_published_config_expects_the_published_tensors():
    weights = meta_weights(CONFIGS / "gpt-oss-20b")
    assert (len(weights.expected_names), round(weights.bytes / 1e9, 1)) == (459, 13.8)


@pytest.mark.parametrize("kinds", [["full_attention"], ["full_attention", "chunked_attention", "full_attention"]])
def test_missing_and_unknown_layer_types_are_refused(folders, kinds):
    with pytest.raises(StartupError, match=r"layer_types .* for all"):
        stepping.start(folders[0], json_model_override_args=json.dumps({"layer_types": kinds}))
