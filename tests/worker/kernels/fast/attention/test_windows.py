"""The scheduler frees pages behind a window, so no kernel may read them."""

import pytest
import torch

from tests.support.kernels import fast_kernel
from trunkline.worker.kernels.ops.attention import CacheScales, DecodeAttention, PrefillAttention, Span

triton = pytest.importorskip("triton")
WINDOW, PAGE, START = 70, 4, 203


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize(("kind", "count"), [(DecodeAttention, 1), (PrefillAttention, 90)])
def test_a_window_of_equal_scores_gives_the_mean_of_its_values_alone(kind, count, fast):
    on_gpu = not triton.knobs.runtime.interpret
    where = {"dtype": torch.float16, "device": torch.device("cuda:0" if on_gpu else "cpu")}
    op = kind(heads=2, kv_heads=1, head_dim=16, page_tokens=PAGE, scale=1.0, window=WINDOW, **where)
    op = fast_kernel(op, "triton") if fast else op
    positions = torch.arange(300, dtype=torch.int32, device=op.device)
    cache = positions.to(op.dtype).view(-1, PAGE, 1, 1, 1).repeat(1, 1, 1, 2, 16)
    cache.flatten(0, 1)[: START + 1 - WINDOW] = cache.flatten(0, 1)[START + count :] = torch.nan
    page_table = positions[None, : len(cache)].clone()
    asked = positions[START : START + count].clone()
    if kind is DecodeAttention:
        plan = op.plan(page_table, torch.zeros_like(asked), asked)
    else:
        plan = op.plan(page_table, [Span(0, START, count)])
    query, out = torch.zeros(2, count, 2, 16, **where)
    op(query, cache, CacheScales(), None, plan, out)
    torch.testing.assert_close(out, (asked - (WINDOW - 1) / 2).to(out)[:, None, None].expand_as(out))
