import random

import pytest

from trunkline.worker.kernels.fast.attention.tile_schedule import schedule_tiles
from trunkline.worker.kernels.ops.attention import Span


@pytest.mark.parametrize("seed", range(20))
def test_each_token_and_kv_head_is_in_one_job(seed):
    rng = random.Random(seed)
    spans = [Span(slot, rng.choice([0, 9000]), rng.randint(1, 900)) for slot in range(rng.randint(1, 5))]
    size, kv_heads = rng.choice([10, 16, 24]), rng.choice([1, 4])
    jobs = schedule_tiles(spans, size, kv_heads, 132, rng.choice([None, 128])).jobs.tolist()
    assert all(0 < end - start <= size for *_, start, end in jobs)
    done = [(row + at - start, slot, at, head) for head, row, slot, start, end in jobs for at in range(start, end)]
    tokens = [(slot, at) for slot, start, count in spans for at in range(start, start + count)]
    assert sorted(done) == [(row, *token, head) for row, token in enumerate(tokens) for head in range(kv_heads)]


@pytest.mark.parametrize(("start", "count"), [(8192, 8192), (16384, 8192), (24576, 7424)])
@pytest.mark.parametrize("size", [16, 24])
def test_the_programs_of_a_long_chunk_end_together(start, count, size):
    ends = schedule_tiles([Span(0, start, count)], size, 4, 132, None).jobs[:, 4].tolist()
    zigzag = [*range(132), *reversed(range(132))]
    loads = [sum(end for job, end in enumerate(ends) if zigzag[job % 264] == program) for program in range(132)]
    assert max(loads) <= 1.02 * sum(loads) / 132
