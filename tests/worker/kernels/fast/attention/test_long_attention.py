"""The GPU's attention kernels against transformers' attention, at real head sizes and 32,000 tokens."""

import importlib
from types import SimpleNamespace

import pytest
import torch

from tests.support.kernels import fast_kernel
from trunkline.worker.kernels.check import tolerance, worst_row_error
from trunkline.worker.kernels.ops.attention import CacheScales, DecodeAttention, PrefillAttention, Span
from trunkline.worker.kernels.ops.base import RandomInputs

pytestmark = pytest.mark.gpu(gib=5, seconds=35)

TOKENS, PAGE, CHUNK = 32_000, 16, 8192
GPT_OSS = {"heads": 64, "kv_heads": 8, "head_dim": 64, "has_sinks": True}
MODELS = {
    "qwen3_moe": {"heads": 32, "kv_heads": 4, "head_dim": 128},
    "qwen3_next": {"heads": 16, "kv_heads": 2, "head_dim": 256},
    "gpt_oss": GPT_OSS,
    "gpt_oss-window": GPT_OSS | {"window": 128},
}


def transformers_attention(family, op, query, positions, keys, values, sinks):
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    layer = SimpleNamespace(num_key_value_groups=op.heads // op.kv_heads, training=False, sinks=sinks)
    distance = positions[:, None] - torch.arange(TOKENS, device=op.device)
    mask = torch.where((distance >= 0) & (distance < (op.window or TOKENS)), 0.0, -torch.inf)
    query, keys, values = (x.float().transpose(0, 1)[None] for x in (query, keys, values))
    return module.eager_attention_forward(layer, query, keys, values, mask[None, None], scaling=op.scale)[0][0]


@pytest.mark.parametrize("cache_dtype", [None, torch.float8_e4m3fn], ids=["bf16", "fp8"])
@pytest.mark.parametrize("model", MODELS)
def test_prefill_and_decode_agree_with_transformers(model, cache_dtype):
    device = torch.device("cuda", 0)
    shapes = MODELS[model] | {"page_tokens": PAGE, "scale": MODELS[model]["head_dim"] ** -0.5}
    shapes |= {"dtype": torch.bfloat16, "device": device, "cache_dtype": cache_dtype}
    op, random = PrefillAttention(**shapes), RandomInputs(device, seed=0)
    scales = CacheScales(0.7, 1.6) if cache_dtype else CacheScales()
    cache = random.normal(TOKENS // PAGE, PAGE, op.kv_heads, 2, op.head_dim).to(cache_dtype or op.dtype)
    page_table = random.permutation(len(cache))[None]
    # As in trained models, a few positions take most of the weight, so a rounded query would show.
    query = random.normal(TOKENS, op.heads, op.head_dim, dtype=op.dtype, std=4)
    sinks = random.normal(op.heads, std=3) + 8 if op.has_sinks else None
    edges = torch.tensor([0, 1, 127, 128, CHUNK - 1, CHUNK, TOKENS - 1], dtype=torch.int32, device=device)
    positions = torch.cat([edges, random.integers(TOKENS, 41)])
    keys, values = cache.float()[page_table[0]].flatten(0, 1).unbind(2)
    family = model.partition("-")[0]
    expected = transformers_attention(
        family, op, query[positions], positions, keys * scales.key, values * scales.value, sinks
    )

    for name in ["gluon", "triton"] if torch.cuda.get_device_capability()[0] == 9 else ["triton"]:
        prefill, out = fast_kernel(op, name), random.poisoned(*query.shape, dtype=op.dtype)
        for start in range(0, TOKENS, CHUNK):
            rows = slice(start, start + CHUNK)
            plan = prefill.plan(page_table, [Span(0, start, len(query[rows]))])
            prefill(query[rows], cache, scales, sinks, plan, out[rows])
        assert out.isfinite().all(), name
        assert worst_row_error(out[positions], expected) <= tolerance(op.dtype), name

        decode = fast_kernel(DecodeAttention(**shapes), name)
        for rows in (slice(6, 7), slice(None)):  # The last token alone, and then all as one batch.
            at, out = positions[rows].clone(), random.poisoned(*expected[rows].shape, dtype=op.dtype)
            decode(query[at], cache, scales, sinks, decode.plan(page_table, torch.zeros_like(at), at), out)
            assert worst_row_error(out, expected[rows]) <= tolerance(op.dtype), name
