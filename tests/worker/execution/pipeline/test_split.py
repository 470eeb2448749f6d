import itertools
import random

import pytest

from trunkline.common.errors import StartupError
from trunkline.worker.execution.pipeline.split import split_layers


def test_no_split_has_a_smaller_largest_stage():
    rng = random.Random(0)
    for _ in range(500):
        sizes = [rng.choice([1, 2, 10, 11, 50]) for _ in range(rng.randint(1, 9))]
        count = rng.randint(1, len(sizes))
        stages = split_layers(sizes, count)
        assert len(stages) == count and all(stages) and [*itertools.chain(*stages)] == [*range(len(sizes))]
        best = min(
            max(sum(sizes[start:end]) for start, end in itertools.pairwise([0, *cuts, len(sizes)]))
            for cuts in itertools.combinations(range(1, len(sizes)), count - 1)
        )
        assert max(sum(sizes[layer] for layer in layers) for layers in stages) == best


def test_like_layers_are_divided_evenly():
    assert [len(layers) for layers in split_layers([7] * 10, 4)] == [2, 2, 3, 3]


def test_every_stage_needs_a_layer():
    with pytest.raises(StartupError, match="--pp-size 3 is more than the model's 2 layers"):
        split_layers([1, 1], 3)
