"""What `--dcp-size` and HiSparse save at real sizes, and the models that they and context parallelism refuse."""

import json
import re

import pytest

from tests.support.checkpoints import CONFIGS
from trunkline.common.errors import StartupError
from trunkline.common.models.report import Devices
from trunkline.common.settings import Settings
from trunkline.common.settings.parallel import resolve_parallel
from trunkline.worker.execution.memory import within_host_memory
from trunkline.worker.inspection.model import inspect_model
from trunkline.worker.state import PagedState

H200S = Devices("H200", 8, 140 << 30, (9, 0))


def inspected(model, **flags):
    layers = json.dumps({"num_hidden_layers": 4} if model == "DeepSeek-V3.2" else {})
    settings = resolve_parallel(Settings(json_model_override_args=layers, context_length=8192, **flags))
    return inspect_model(settings, CONFIGS / model, None, H200S, search=False)


@pytest.mark.parametrize(
    ("flags", "times"),
    [({"enable_hisparse": True}, 1408 / 380), ({"tp_size": 8, "dcp_size": 8}, 1408 / 400)],
    ids=["hisparse", "dcp"],
)
def test_the_same_memory_holds_over_three_times_the_tokens(flags, times):
    """A token has a latent of 1,152 bytes and an index key of 256 in each layer."""
    plain, saving = (inspected("DeepSeek-V3.2", kv_cache_memory_bytes=4 << 30, **each).given for each in ({}, flags))
    assert saving.cache_tokens / plain.cache_tokens == pytest.approx(times, rel=0.01)


def test_host_memory_limits_hisparse():
    states = [PagedState(name=name, shape=(512,), dtype="bfloat16", value_bytes=2, buffered=0.1) for name in "ab"]
    settings = Settings(enable_hisparse=True, hisparse_config='{"host_pool_gib": 2}')
    assert within_host_memory(settings, states).max_total_tokens == 1 << 20


@pytest.mark.parametrize(
    ("model", "flags", "words"),
    [
        ("Qwen3.5-27B", {"tp_size": 2, "attn_cp_size": 2}, "--attn-cp-size: qwen3_5.* has linear attention"),
        ("Qwen3-0.6B", {"tp_size": 2, "dcp_size": 2}, "--dcp-size is not for qwen3"),
        ("Qwen3-0.6B", {"enable_hisparse": True}, "--enable-hisparse is not for qwen3"),
    ],
)
def test_refusals_name_the_family(model, flags, words):
    [problem] = inspected(model, **flags).problems
    assert re.search(words, problem)


def test_a_bad_ratio_is_named():
    with pytest.raises(StartupError, match=r"--hisparse-config: .*host_to_device_ratio"):
        inspected("DeepSeek-V3.2", enable_hisparse=True, hisparse_config='{"host_to_device_ratio": 0}')
