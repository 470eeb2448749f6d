import pytest

from tests.support.simulated_executor import MODELS, settings_for
from trunkline.common.errors import StartupError
from trunkline.worker.scheduling.kv_cache.sizing import size_cache
from trunkline.worker.state import PagedState, RecurrentState


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("budget", [20_000, 123_456, 10**7])
def test_the_pools_fill_the_budget(model, budget):
    layout = size_cache(MODELS[model], budget, settings_for(max_total_tokens=None))
    assert 0.95 * budget < layout.device_bytes <= budget
    assert sorted(e.name for pool in layout.pools for e in pool.entries) == sorted(e.name for e in MODELS[model])


def test_pages_hold_whole_rows_and_host_rows_cost_no_device_memory():
    layout = size_cache(MODELS["compressed"], 1 << 30, settings_for(max_total_tokens=85))
    assert [(pool.name, pool.page_tokens) for pool in layout.pools] == [("full", 8), ("window_9", 4), ("window_4", 4)]
    assert (layout.token_capacity, layout.max_sequence_length) == (80, 80)
    assert layout.device_bytes == 11 * (4 + 1) * 16 + 2 * 21 * 4 * 16


def h200_layout(states, gigabytes, running):
    flags = {"page_size": 16, "context_length": 131072, "chunked_prefill_size": 8192, "max_total_tokens": None}
    return size_cache(states, gigabytes * 10**9, settings_for(max_running_requests=running, **flags))


@pytest.mark.parametrize(("running", "least_blocks"), [(1, 64), (128, 3 * 128), (256, 2 * 256)])
def test_qwen3_next_has_room_for_its_batch_and_for_snapshots(running, least_blocks):
    states = [
        PagedState(name="kv", shape=(12, 2, 2, 256), dtype="bfloat16", value_bytes=2),
        RecurrentState(name="delta", shape=(36, 32, 128, 128), dtype="float32", value_bytes=4),
        RecurrentState(name="convolution", shape=(36, 8192, 3), dtype="bfloat16", value_bytes=2),
    ]
    layout = h200_layout(states, 50, running)
    assert layout.max_running == running and layout.pools[1].pages > least_blocks
    assert layout.token_capacity > max(running * 1280, 131072)


@pytest.mark.parametrize(("gigabytes", "is_changed"), [(15, False), (21, True), (46, True), (120, False)])
def test_a_context_length_that_was_asked_for_comes_before_states(gigabytes, is_changed):
    """Qwen3.5-27B needs 17.2 GB for its whole context, and 0.15 GB for each state."""
    states = [
        PagedState(name="kv", shape=(16, 4, 2, 256), dtype="bfloat16", value_bytes=2),
        RecurrentState(name="delta", shape=(48, 48, 128, 128), dtype="float32", value_bytes=4),
    ]
    settings = settings_for(page_size=16, context_length=2**18, max_total_tokens=None, max_running_requests=256)
    default, asked = (size_cache(states, gigabytes * 10**9, settings, length) for length in (None, 2**18))
    assert (asked != default) == is_changed and (asked.max_sequence_length == 2**18) == (gigabytes > 15)
    assert 0.95e9 * gigabytes < asked.device_bytes <= 1e9 * gigabytes


def test_gpt_oss_spends_little_on_windows_yet_keeps_thousands():
    half = {"shape": (12, 2, 8, 64), "dtype": "bfloat16", "value_bytes": 2}
    layout = h200_layout([PagedState(name="kv", **half), PagedState(name="near", window=128, **half)], 110, 256)
    full, window = layout.pools
    assert 2000 * (128 // 16) < window.pages < full.pages / 6


def test_deepseek_v4_flash_has_room_for_its_batch_and_for_a_million_tokens():
    def rows(name, layers, row_bytes, **fields):
        return PagedState(name=name, shape=(layers, row_bytes), dtype="uint8", value_bytes=1, **fields)

    states = [
        rows("recent", 43, 1024, window=128),
        rows("inputs_128", 20, 4096, window=128),
        rows("inputs_4", 21, 8192 + 2048, window=8),
        rows("rows_128", 20, 1024, compress_ratio=128),
        rows("rows_4", 21, 1024 + 256, compress_ratio=4),
    ]
    layout = h200_layout(states, 43, 256)
    _, wide, narrow = layout.pools
    assert layout.token_capacity > 2**20
    assert wide.pages * 16 > 256 * (256 + 2 * 128) + 2 * 8192 and narrow.pages * 16 > 256 * (136 + 2 * 16) + 2 * 8192


def test_too_little_memory_names_the_remedy():
    with pytest.raises(StartupError, match=r"Too little memory.*--mem-fraction-static"):
        size_cache(MODELS["hybrid"], 1000, settings_for())
    with pytest.raises(StartupError, match="--max-total-tokens 3 is less than a page"):
        size_cache(MODELS["full"], 1 << 30, settings_for(max_total_tokens=3))
