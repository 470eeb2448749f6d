import pytest

from trunkline.worker.execution.graphs import bucket_of, decode_sizes, mixed_sizes


@pytest.mark.parametrize("step_tokens", [5, 32, 68, 1552, 2304, 8448])
def test_every_step_of_the_default_chunks_has_a_graph(step_tokens):
    sizes = mixed_sizes(step_tokens, all_to_all=False)
    assert sizes == sorted(set(sizes)) and sizes[-1] == step_tokens
    assert all(tokens <= bucket_of(sizes, tokens) <= 1.25 * tokens + 64 for tokens in range(1, step_tokens + 1))


@pytest.mark.parametrize(("all_to_all", "largest"), [(False, 8448), (True, 1280)])
def test_larger_steps_have_none(all_to_all, largest):
    sizes = mixed_sizes(40_000, all_to_all)
    assert (bucket_of(sizes, largest), bucket_of(sizes, largest + 1)) == (largest, None)


def test_decode_sizes_end_at_the_largest_batch():
    assert decode_sizes(1) == [1]
    assert decode_sizes(30) == [1, 2, 4, 8, 16, 24, 30]
