import json

import numpy as np
import pytest
import torch

from tests.support import stepping
from tests.support.checkpoints import CONFIGS, VOCAB_SIZE
from tests.support.marks import slow
from tests.support.meta_weights import meta_weights
from tests.support.quantize import quantize_checkpoint
from tests.support.qwen3_next import BLOCKS, NEXT, QWEN3_5, write_hybrid
from tests.support.reference import Reference
from trunkline.common.errors import StartupError
from trunkline.common.models.config import read_config
from trunkline.worker.layout import ParallelLayout, RankInfo
from trunkline.worker.state import RecurrentState
from trunkline.worker.step import Chunk, LogprobSettings, PageCopy, StepPlan

PROMPT = np.random.default_rng(0).integers(3, VOCAB_SIZE, 140).tolist()


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {model: write_hybrid(tmp_path_factory.mktemp("model"), model) for model in (NEXT, QWEN3_5)}


def logprob_error(folder, twin=None, **settings):
    """Chunks of 1 and 2 are shorter than the convolution's history, and the last spans three of the scan's."""
    executor = stepping.start(folder, max_running_requests=1, **settings)
    admission = stepping.admit(0, PROMPT, logprobs=LogprobSettings())
    plans = [
        StepPlan(chunks=[Chunk(0, start, PROMPT[start:end], end == len(PROMPT), 0, PROMPT[start + 1 : end + 1])])
        for start, end in ((0, 1), (1, 6), (6, 8), (8, len(PROMPT)))
    ]
    fresh = PageCopy(0, None, admission["page_writes"][0].pages[0])
    plans[0] = StepPlan(**admission | {"page_copies": [fresh]}, chunks=plans[0].chunks)
    results = [stepping.run(executor, plan) for plan in [*plans, *[StepPlan(decode_slots=[0])] * 5]]
    ids = PROMPT + [token for result in results for token in result.tokens]
    scores = [part[0].chosen for result in results for part in (result.prompt_logprobs, result.sample_logprobs) if part]
    expected = Reference(twin or folder).forward(ids[:-1]).logprobs[range(len(ids) - 1), ids[1:]]
    return np.abs(np.concatenate(scores) - expected.numpy()).max()


@pytest.mark.parametrize("model", [NEXT, QWEN3_5])
def test_the_published_form_matches_transformers(folders, model):
    assert logprob_error(folders[model]) < 1e-3


def test_fp8_matches_transformers_on_the_dequantised_weights(tmp_path):
    folder = write_hybrid(tmp_path / "model", NEXT, BLOCKS)
    assert logprob_error(folder, quantize_checkpoint(folder, "fp8")) < 1e-3


@pytest.mark.parametrize(
    ("flag", "in_config", "kept_as"),
    [(None, None, "float32"), (None, "float16", "float16"), ("bfloat16", "float32", "bfloat16")],
)
def test_the_flag_and_then_the_config_decide_the_type_of_the_state(folders, flag, in_config, kept_as):
    overrides = json.dumps({"mamba_ssm_dtype": in_config})
    executor = stepping.start(folders[NEXT], mamba_ssm_dtype=flag, json_model_override_args=overrides)
    dtypes = [entry.dtype for entry in executor.states if isinstance(entry, RecurrentState)]
    assert dtypes == ["float32", kept_as, "float32"] * 3


def test_a_narrow_state_costs_no_more_than_its_rounding(folders):
    assert logprob_error(folders[NEXT], mamba_ssm_dtype="float16") < 20 * torch.finfo(torch.float16).eps


def test_overrides_reach_a_nested_config_with_or_without_the_nesting():
    config = read_config(CONFIGS / QWEN3_5, {"text_config": {"num_experts": 4}, "head_dim": 8})
    assert [config.size(key) for key in ("num_experts", "head_dim", "hidden_size")] == [4, 8, 2048]
    assert (config.get(str, "model_type"), config.token_ids("eos_token_id")) == ("qwen3_5_moe", [248044])


def drafter_tensors(experts, per_matrix):
    """Attention, routed and shared experts; four norms and two gates in the layer; `fc` and three norms around it."""
    return (4 + 3 * experts + 3) * per_matrix + 6 + 4


# 27 blocks of six modules with biases; the patch and position embeddings; a merger of three modules.
VISION_TENSORS = 27 * 12 + 3 + 6


@pytest.mark.parametrize(
    ("model", "published", "unserved"),
    [
        slow("Qwen3-Next-80B-A3B-Instruct-FP8", 151_479, drafter_tensors(512, 2)),
        (QWEN3_5, 1_811, drafter_tensors(256, 1) + VISION_TENSORS),
    ],
)
def test_published_configs_expect_the_published_tensors(model, published, unserved):
    assert len(meta_weights(CONFIGS / model).expected_names) + unserved == published


@pytest.mark.slow
def test_coder_next_has_the_published_parameters():
    """Its tensor count is not published. It has Qwen3-Next's tensors, less the scales and the drafter."""
    weights, scales = meta_weights(CONFIGS / NEXT), 48 * (3 * 512 + 3) + 12 * 4 + 36 * 2
    widened = 36 * (2 * 32 + 128)  # A_log, dt_bias and the output norm are held in float32.
    assert len(weights.expected_names) == 151_479 - drafter_tensors(512, 2) - scales
    assert weights.bytes // 2 - widened == 79_674_391_296


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"layer_types": ["sliding_attention"] * 4}, "layer_types"),
        ({"layer_types": ["full_attention"]}, "all 4 layers"),
        ({"linear_num_value_heads": 6}, "6 linear value heads do not fit 4 key heads"),
        ({"mamba_ssm_dtype": "int8"}, "mamba_ssm_dtype='int8'"),
        ({"mlp_only_layers": [0]}, "mlp_only_layers"),
        ({"text_config": 3}, "text_config"),
    ],
)
def test_an_unsupported_config_is_refused_by_name(folders, overrides, message):
    with pytest.raises(StartupError, match=message):
        stepping.start(folders[NEXT], json_model_override_args=json.dumps(overrides))


def test_ranks_may_not_outnumber_the_linear_key_heads(folders):
    with pytest.raises(StartupError, match=r"4 linear key heads cannot be divided.*--tp-size 1, 2, 4"):
        meta_weights(folders[NEXT], RankInfo(ParallelLayout(tp=8)))
