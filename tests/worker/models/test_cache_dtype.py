"""--kv-cache-dtype, against transformers with its keys and values rounded in the same way."""

import numpy as np
import pytest

from tests.support import stepping
from tests.support.checkpoints import write_checkpoint
from tests.support.reference import Reference
from tests.support.rounded_cache import in_fp8, round_cache, store_scales
from trunkline.common.errors import StartupError

PROMPT = np.random.default_rng(0).integers(3, 259, 20).tolist()
SCALES = 0.003, 1.7  # The first clips some keys.


def write_with_scales(folder, *scales):
    return store_scales(write_checkpoint(folder, "qwen3", num_hidden_layers=2), *scales)


@pytest.mark.parametrize(
    ("flag", "kept_as", "rounded"),
    [
        ("auto", ("float32", 4), lambda x, scale: x),
        ("bf16", ("bfloat16", 2), lambda x, scale: x.bfloat16().float()),
        ("fp8_e4m3", ("float8_e4m3fn", 1), in_fp8),
    ],
)
def test_the_cache_is_rounded_as_asked(tmp_path, flag, kept_as, rounded):
    reference = Reference(write_with_scales(tmp_path, *SCALES))
    round_cache(reference, rounded, SCALES)
    executor = stepping.start(tmp_path, max_running_requests=2, kv_cache_dtype=flag)
    assert {(state.dtype, state.value_bytes) for state in executor.states} == {kept_as}
    tokens, logprobs, _ = stepping.generate(executor, PROMPT, 4)
    ids = PROMPT + tokens
    np.testing.assert_allclose(logprobs, reference.forward(ids[:-1]).logprobs[range(len(ids) - 1), ids[1:]], atol=1e-3)


@pytest.mark.parametrize("scale", [0.0, -1.0, float("nan")])
def test_a_useless_scale_is_refused_by_name(tmp_path, scale):
    with pytest.raises(StartupError, match=r"layers\.0\.self_attn\.k_proj\.k_scale is"):
        stepping.start(write_with_scales(tmp_path, scale, 1.0), kv_cache_dtype="fp8_e4m3")
