from types import SimpleNamespace

import numpy as np
import pytest

from trunkline.worker.engine.messages import Report
from trunkline.worker.serving.expert_load import ExpertTotals
from trunkline.worker.step import Rebalanced


def totals_and_handler(ep_size):
    handlers, metadata = [], SimpleNamespace(expert_layers=(1, 2), experts=4)
    info = SimpleNamespace(metadata=metadata, settings=SimpleNamespace(ep_size=ep_size))
    return ExpertTotals(SimpleNamespace(info=info, subscribe=lambda _, each: handlers.append(each))), handlers[0]


@pytest.mark.parametrize(("ep_size", "expected"), [(1, {}), (2, {1: 0.625, 2: 1}), (4, {1: 0.5, 2: 0.5})])
def test_without_rebalancing_the_balance_comes_from_the_heat_maps_counts(ep_size, expected):
    totals, report = totals_and_handler(ep_size)
    report(0, Report([SimpleNamespace(expert_tokens=np.array([[5, 3, 1, 1], [4, 0, 0, 4]]))]))
    assert totals.balance() == expected


def test_each_layer_has_the_mean_of_the_replicas_that_have_reported_it():
    totals, report = totals_and_handler(2)
    for replica, balance in [(0, {1: 0.6}), (0, {1: 0.5}), (1, {1: 1.0}), (0, {2: 0.9})]:
        report(replica, Report([], Rebalanced(balance, 3)))
    assert totals.balance() == {1: 0.75, 2: 0.9} and totals.moved_experts == 12
