"""Through HTTP, on CPUs: context parallelism and HiSparse give one rank's tokens and captures, and its logprobs."""

import json

import pytest

from tests.e2e.test_pipeline import TIGHT, check_together, on_one_rank  # noqa: F401
from tests.support.servers import serving

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        *((family, "--tp 2 --attn-cp-size 2") for family in ("qwen3_moe", "deepseek_v32", "deepseek_v4")),
        ("deepseek_v32", "--tp 2 --dcp-size 2"),
    ],
)
def test_context_parallelism_agrees_with_one_rank(on_one_rank, family, layout):  # noqa: F811
    flags, expected = on_one_rank(family)
    with serving(*flags, *TIGHT, *layout.split()) as server:
        check_together(server, family, expected)


@pytest.mark.parametrize("family", ["deepseek_v32", "deepseek_v4"])
def test_hisparse_agrees_with_the_whole_cache_on_the_device(on_one_rank, family):  # noqa: F811
    flags, expected = on_one_rank(family)
    config = json.dumps({"top_k": 2048, "device_buffer_size": 4096, "host_to_device_ratio": 4})
    with serving(*flags, *TIGHT, "--enable-hisparse", "--hisparse-config", config, "--enable-metrics") as server:
        check_together(server, family, expected)
        engine = server.engine()
        assert 0 < engine["decode_missed_entries"] < engine["decode_selected_entries"]
        assert "trunkline:hisparse_missed_total{" in server.http.get("/metrics").text
