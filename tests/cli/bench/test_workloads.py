import pytest

from trunkline.cli.bench.client import Trace
from trunkline.cli.bench.workloads import BatchWorkload, ServingWorkload, StallWorkload
from trunkline.cli.errors import CommandError

EARLY = Trace(sent=0, arrivals=[(1, 1), (2, 3), (3, 4), (4, 5)])
LATE = Trace(sent=0, arrivals=[(2, 1), (4, 3), (7, 5)])


def test_decode_counts_only_tokens_that_arrive_after_the_last_prefill():
    assert BatchWorkload(2, 2, 100, 5).figures([EARLY, LATE]) == {
        "prefill_tokens_per_second": 200 / 2,
        "decode_tokens_per_second": (2 + 4) / 5,
        "total_seconds": 7,
    }


def test_serving_figures():
    assert ServingWorkload(2, 2, 100, 5).figures([EARLY, LATE]) == pytest.approx(
        {"requests_per_second": 2 / 7, "output_tokens_per_second": 10 / 7, "first_token_ms": 1500, "ms_per_token": 1000}
        | {"median_first_token_ms": 1500, "p99_first_token_ms": 1990, "median_gap_ms": 1000, "p99_gap_ms": 2960}
    )


def test_a_stall_counts_only_the_gaps_that_overlap_the_long_prompt():
    stall = StallWorkload(2, 2, 100, 5, long_len=1000)
    figures = stall.figures([EARLY, LATE, Trace(sent=2.5, arrivals=[(3.5, 1)])])
    assert (figures["longest_gap_ms"], figures["median_gap_ms"], figures["first_token_ms"]) == (2000, 1000, 1000)
    with pytest.raises(CommandError, match="raise --output-len"):
        stall.figures([EARLY, LATE, Trace(sent=5, arrivals=[(6, 1)])])


def test_a_single_token_has_no_decode_speed():
    traces = [Trace(sent=0, arrivals=[(1, 1)])]
    assert BatchWorkload(1, 1, 100, 1).figures(traces)["decode_tokens_per_second"] is None
    assert ServingWorkload(1, 1, 100, 1).figures(traces)["ms_per_token"] is None
