from bisect import bisect_left
from types import SimpleNamespace

import numpy as np
import pytest

from trunkline.common.rpc.member_pb2 import Lease, ModelPoolState
from trunkline.router.metrics import BOUNDS
from trunkline.router.telemetry.load_history import ModelHistory, percentile


@pytest.mark.parametrize("rank", [50, 95, 99])
def test_percentiles_are_near_numpys(rank):
    values = np.random.default_rng(0).uniform(0, 0.65, 20_000)
    counts = np.bincount([bisect_left(BOUNDS, value) for value in values], minlength=len(BOUNDS) + 1)
    assert percentile(counts.tolist(), rank) == pytest.approx(np.percentile(values, rank), rel=0.02)
    assert percentile([0] * len(counts), rank) is None
    assert percentile([0] * len(BOUNDS) + [3], rank) == BOUNDS[-1]


def test_routers_that_come_and_go_do_not_disturb_the_rate():
    def rate(**tokens):
        states = {
            name: ModelPoolState(counters={"trunkline:output_tokens_total": each}) for name, each in tokens.items()
        }
        pool = SimpleNamespace(state_in=lambda lease: states[lease.id], workers=list)
        return history.add(pool, [Lease(id=name) for name in tokens], 2)["output_tokens_per_s"]

    history = ModelHistory()
    rates = [rate(own=20), rate(own=40, old=10**6), rate(own=50, old=10**6 + 10), rate(own=70)]
    assert rates == [10] * 4
