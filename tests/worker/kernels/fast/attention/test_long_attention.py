"""The GPU's attention kernels against transformers' attention, at real head sizes and 32,000 tokens."""

import contextlib
import importlib
import itertools
from types import SimpleNamespace

import pytest
import torch

from tests.support.kernels import fast_kernel
from trunkline.worker.execution.shared_prefixes import PrefixFinder
from trunkline.worker.kernels.check import tolerance, worst_row_error
from trunkline.worker.kernels.ops.attention import CacheScales, DecodeAttention, PrefillAttention, Span
from trunkline.worker.kernels.ops.base import RandomInputs
from trunkline.worker.kernels.ops.shared_prefixes import PrefixJobs
from trunkline.worker.step import PageWrite, StepPlan

pytestmark = pytest.mark.gpu(gib=5, seconds=35)

TOKENS, PAGE, CHUNK = 32_000, 16, 8192
GPT_OSS = {"heads": 64, "kv_heads": 8, "head_dim": 64, "has_sinks": True}
MODELS = {
    "qwen3_moe": {"heads": 32, "kv_heads": 4, "head_dim": 128},
    "qwen3_next": {"heads": 16, "kv_heads": 2, "head_dim": 256},
    "gemma4": {"heads": 16, "kv_heads": 2, "head_dim": 512},
    "gpt_oss": GPT_OSS,
    "gpt_oss-window": GPT_OSS | {"window": 128},
}


def kernel_names():
    return ["gluon", "triton"] if torch.cuda.get_device_capability()[0] == 9 else ["triton"]


def attention_inputs(kind, model, cache_dtype):
    device = torch.device("cuda", 0)
    shapes = MODELS[model] | {"page_tokens": PAGE, "scale": MODELS[model]["head_dim"] ** -0.5}
    op = kind(dtype=torch.bfloat16, device=device, cache_dtype=cache_dtype, **shapes)
    random, scales = RandomInputs(device, seed=0), CacheScales(0.7, 1.6) if cache_dtype else CacheScales()
    return op, random, scales, random.normal(op.heads, std=3) + 8 if op.has_sinks else None


def random_cache(op, random, tokens):
    return random.normal(tokens // PAGE, PAGE, op.kv_heads, 2, op.head_dim).to(op.cache_dtype or op.dtype)


def transformers_attention(model, op, query, positions, cache, pages, scales, sinks):
    family = model.partition("-")[0]
    keys, values = cache.index_select(0, pages).float().flatten(0, 1).unbind(2)
    keys, values = keys * scales.key, values * scales.value
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    layer = SimpleNamespace(num_key_value_groups=op.heads // op.kv_heads, training=False, sinks=sinks)
    distance = positions[:, None] - torch.arange(TOKENS, device=op.device)
    mask = torch.where((distance >= 0) & (distance < (op.window or TOKENS)), 0.0, -torch.inf)
    query, keys, values = (x.float().transpose(0, 1)[None] for x in (query, keys, values))
    return module.eager_attention_forward(layer, query, keys, values, mask[None, None], scaling=op.scale)[0][0]


@pytest.mark.parametrize("cache_dtype", [None, torch.float8_e4m3fn], ids=["bf16", "fp8"])
@pytest.mark.parametrize("model", MODELS)
def test_prefill_and_decode_agree_with_transformers(model, cache_dtype):
    op, random, scales, sinks = attention_inputs(PrefillAttention, model, cache_dtype)
    cache = random_cache(op, random, TOKENS)
    page_table = random.permutation(len(cache))[None]
    # As in trained models, a few positions take most of the weight, so a rounded query would show.
    query = random.normal(TOKENS, op.heads, op.head_dim, dtype=op.dtype, std=4)
    edges = torch.tensor([0, 1, 127, 128, CHUNK - 1, CHUNK, TOKENS - 1], dtype=torch.int32, device=op.device)
    positions = torch.cat([edges, random.integers(TOKENS, 41)])
    expected = transformers_attention(model, op, query[positions], positions, cache, page_table[0], scales, sinks)

    for name in kernel_names():
        prefill, out = fast_kernel(op, name), random.poisoned(*query.shape, dtype=op.dtype)
        for start in range(0, TOKENS, CHUNK):
            rows = slice(start, start + CHUNK)
            plan = prefill.plan(page_table, [Span(0, start, len(query[rows]))])
            prefill(query[rows], cache, scales, sinks, plan, out[rows])
        assert out.isfinite().all(), name
        assert worst_row_error(out[positions], expected) <= tolerance(op.dtype), name

        decode_op = attention_inputs(DecodeAttention, model, cache_dtype)[0]
        decode = fast_kernel(decode_op, name if op.head_dim <= 256 else "triton")
        for rows in (slice(6, 7), slice(None)):  # The last token alone, and then all as one batch.
            at, out = positions[rows].clone(), random.poisoned(*expected[rows].shape, dtype=op.dtype)
            decode(query[at], cache, scales, sinks, decode.plan(page_table, torch.zeros_like(at), at), out)
            assert worst_row_error(out, expected[rows]) <= tolerance(op.dtype), name


@pytest.mark.parametrize("cache_dtype", [None, torch.float8_e4m3fn], ids=["bf16", "fp8"])
@pytest.mark.parametrize("model", ["qwen3_moe", "qwen3_next", "gpt_oss"])
def test_shared_prefixes_agree_with_transformers(model, cache_dtype):
    """One CUDA graph runs a tree of two levels beside a second group and a lone sequence, and then a part of them."""
    op, random, scales, sinks = attention_inputs(DecodeAttention, model, cache_dtype)
    cache = random_cache(op, random, 5 * TOKENS)
    free = iter(random.permutation(len(cache)).tolist())

    def extended(pages, tokens):
        return pages + list(itertools.islice(free, tokens // PAGE - len(pages)))

    root = extended([], 20_016)
    stems = [extended(root, 31_712)] * 19 + [extended(root, 29_008)] * 5 + [root] + [extended([], 31_904)] * 6 + [[]]
    tables = [extended(stems[at], TOKENS) for at in random.permutation(len(stems)).tolist()]
    page_table = torch.tensor(tables, dtype=torch.int32, device=op.device)
    positions = TOKENS - 1 - random.integers(PAGE, len(tables))
    query = random.normal(len(tables), op.heads, op.head_dim, dtype=op.dtype, std=4)
    expected = torch.cat(
        [
            transformers_attention(model, op, query[[slot]], positions[[slot]], cache, pages, scales, sinks)
            for slot, pages in enumerate(page_table)
        ]
    )

    for name in kernel_names():
        kernel, slots = fast_kernel(op, name), random.permutation(len(tables))
        finder = PrefixFinder(kernel.prefix_tiling(), 0, PAGE)
        finder.follow(StepPlan(page_writes=[PageWrite(0, slot, 0, pages) for slot, pages in enumerate(tables)]))
        jobs, out = PrefixJobs(kernel.prefix_tiling(), len(slots), op.device), torch.empty_like(query)
        graph = torch.cuda.CUDAGraph()
        for context in (contextlib.nullcontext(), torch.cuda.graph(graph)):
            with context:
                plan = kernel.plan_shared(page_table, slots, positions[slots], jobs)
                kernel(query[slots], cache, scales, sinks, plan, out)
        for sharing, least_prefixes in ((len(slots), 3), (len(slots) // 2, 1)):
            slots.copy_(random.permutation(len(slots)))
            finder.follow(StepPlan(decode_slots=slots[:sharing].tolist()))
            assert len(finder.prefixes) >= least_prefixes
            jobs.write(finder.prefixes)
            out.fill_(torch.nan)
            graph.replay()
            assert worst_row_error(out, expected[slots]) <= tolerance(op.dtype), name
