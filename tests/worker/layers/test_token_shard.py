import random

import numpy as np
import pytest

from trunkline.worker.kernels.ops.attention import Span
from trunkline.worker.layers.token_shard import divide


@pytest.mark.parametrize("seed", range(20))
def test_every_token_goes_to_one_rank_with_its_slot_and_position(seed):
    rng = random.Random(seed)
    decodes, ranks = rng.randrange(6), rng.choice([2, 3, 8])
    spans = [Span(slot, rng.randrange(99), rng.choice([1, 2, 5, 40])) for slot in range(rng.randrange(5))]
    tokens = [None] * decodes + [(slot, start + at) for slot, start, count in spans for at in range(count)]
    shares = divide(decodes, spans, ranks)
    assert sorted(row for share in shares for row in share.rows) == [*range(len(tokens))]
    for share in shares:
        own = [None] * share.decodes + [(slot, start + at) for slot, start, count in share.spans for at in range(count)]
        assert [tokens[row] for row in share.rows] == own
        assert len(own) <= -(-len(tokens) // ranks)


@pytest.mark.parametrize("start", [0, 100_000])
def test_the_causal_work_of_a_long_prompt_is_balanced(start):
    shares = divide(3, [Span(0, start, 8189)], 8)
    work = [sum((np.arange(count) + first + 1).sum() for _, first, count in share.spans) for share in shares]
    assert max(work) < 1.005 * min(work)
