import pytest

from trunkline.worker.execution.graphs import bucket_of, decode_sizes, mixed_sizes
from trunkline.worker.layers.builder import Limits


def limits_of(step_tokens, sequences=256, context_length=8192):
    return Limits(context_length, 16, sequences, step_tokens, step_tokens, sequences)


@pytest.mark.parametrize("step_tokens", [5, 32, 68, 1552, 2304, 8448])
def test_every_step_of_the_default_chunks_has_a_graph(step_tokens):
    sizes = mixed_sizes(limits_of(step_tokens), all_to_all=False)
    assert sizes == sorted(set(sizes)) and sizes[-1] == step_tokens
    assert all(tokens <= bucket_of(sizes, tokens) <= 1.25 * tokens + 64 for tokens in range(1, step_tokens + 1))


@pytest.mark.parametrize(("all_to_all", "largest"), [(False, 8448), (True, 1280)])
def test_larger_steps_have_none(all_to_all, largest):
    sizes = mixed_sizes(limits_of(40_000), all_to_all)
    assert (bucket_of(sizes, largest), bucket_of(sizes, largest + 1)) == (largest, None)


def test_no_graph_is_larger_than_all_sequences_together():
    assert mixed_sizes(limits_of(8194, sequences=2, context_length=1000), all_to_all=False)[-1] == 2000


def test_decode_sizes_end_at_the_largest_batch():
    assert decode_sizes(1) == [1]
    assert decode_sizes(30) == [1, 2, 4, 8, 16, 24, 30]
