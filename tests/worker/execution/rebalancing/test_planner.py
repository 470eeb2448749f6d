"""The planner, on random loads and on the Granite model's routing of real text, which record_granite.py recorded."""

from pathlib import Path

import numpy as np
import pytest
import torch

from trunkline.worker.execution.rebalancing.planner import UNUSED, balance, initial_placement, moves, plan
from trunkline.worker.kernels.ops.moe import MapExperts

GROUPS = 8


def replayed_excess(placements, loads):
    """The busiest group's tokens over the mean, less one, when the routes go through the layers' own map."""
    op = MapExperts(dtype=torch.float32, device=torch.device("cpu"), experts=32, top_k=1, max_copies=GROUPS)
    busiest = []
    for placement, load in zip(placements, loads, strict=True):
        ids = torch.from_numpy(np.random.default_rng(0).permutation(np.repeat(np.arange(32), load)))[:, None]
        slots = op(ids, torch.from_numpy(op.table(placement.ravel())), 0, torch.zeros(32, dtype=torch.int64)).numpy()
        assert np.array_equal(placement.ravel()[slots], ids.numpy())
        busiest.append(np.bincount(slots.flatten() // placement.shape[1]).max() / (len(ids) / GROUPS))
    return np.mean(busiest) - 1


@pytest.mark.parametrize("redundant", [0, 8, 16])
@pytest.mark.parametrize("kinds", ["manual code law", "manual", "code", "law"])
def test_it_halves_granites_excess_on_documents_that_it_has_not_seen(kinds, redundant):
    recorded = np.load(Path(__file__).with_name("granite_loads.npz"))
    passages = np.concatenate([recorded[kind] for kind in kinds.split()]).astype(np.int64)
    seen, unseen = passages[0::2].sum(0), passages[1::2].sum(0)
    initial = initial_placement(32, GROUPS, (32 + redundant) // GROUPS)
    before = replayed_excess([initial] * len(seen), unseen)
    after = replayed_excess([plan(initial, load) for load in seen], unseen)
    print(f"{kinds}, {redundant} redundant: the excess falls from {before:.1%} to {after:.1%}")
    assert after <= before / 2


@pytest.mark.parametrize(("experts", "groups", "slots"), [(8, 2, 4), (8, 4, 3), (4, 2, 5), (6, 6, 1), (64, 8, 10)])
def test_changing_loads_leave_every_expert_a_slot_and_the_moves_reach_the_plan(experts, groups, slots):
    rng, placement = np.random.default_rng(0), initial_placement(experts, groups, slots)
    weights = placement.copy()
    for _ in range(30):
        load = np.floor(rng.lognormal(rng.uniform(-3, 5), rng.uniform(0, 3), experts))
        target = plan(placement, load)
        assert balance(target, load) >= balance(placement, load)
        assert set(target.ravel()) - {UNUSED} == set(range(experts))
        assert all(len(set(row[row != UNUSED])) == (row != UNUSED).sum() for row in target)
        sources = weights.copy()
        for source, source_slot, group, slot in moves(placement, target):
            weights[group, slot] = sources[source, source_slot]
        assert (weights == target)[target != UNUSED].all()
        placement = target


def test_one_busy_expert_is_copied_to_every_group():
    load = np.array([1000, *[1] * 7])
    placement = plan(initial_placement(8, 4, 3), load)
    assert (placement == 0).sum(1).tolist() == [1] * 4 and balance(placement, load) > 0.99


def test_a_steady_load_with_noise_moves_nothing_more():
    rng = np.random.default_rng(0)
    rates = rng.lognormal(9, 0.7, 256)
    placement = plan(initial_placement(256, 8, 36), rng.poisson(rates))
    assert balance(placement, rates) > 0.98
    assert all(moves(placement, plan(placement, rng.poisson(rates))) == [] for _ in range(5))
