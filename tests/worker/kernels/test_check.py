"""The start-up check's measure for an FP8 KV cache: it must pass rounding flips, and catch real faults."""

import pytest
import torch

from trunkline.worker.kernels.check import disagreement, worst_row_error
from trunkline.worker.kernels.ops.attention import CacheScales, RopeStore
from trunkline.worker.kernels.ops.base import RandomInputs

SHAPES = {"heads": 1, "kv_heads": 4, "head_dim": 128, "page_tokens": 16, "norm_eps": 1e-6}
SHAPES |= {"dtype": torch.bfloat16, "device": torch.device("cpu"), "cache_dtype": torch.float8_e4m3fn}


class Fused(RopeStore):
    """Like the fast kernel, it does not round to bfloat16 between the norm and the rotation."""

    def __call__(self, qkv, norms, *rest):
        super().__call__(qkv.float(), norms.float(), *rest)


class WrongScale(Fused):
    def __call__(self, *given):
        *before, scales, query = given
        super().__call__(*before, CacheScales(scales.key * 1.02, scales.value), query)


def with_fault(plant):
    class Faulty(Fused):
        def __call__(self, qkv, norms, cos_sin, positions, rows, cache, scales, query):
            super().__call__(qkv, norms, cos_sin, positions, rows, cache, scales, query)
            plant(cache.view(torch.uint8).flatten(0, 1)[rows[-1], 0, 0], query[-1])

    return Faulty


def test_a_rounding_flip_in_a_dominant_channel_is_no_fault():
    kernel, reference = Fused(**SHAPES), RopeStore(**SHAPES)
    caches = (op.trial(8448, RandomInputs(op.device, seed=8448))[1] for op in (kernel, reference))
    assert worst_row_error(*caches) > 0.06
    assert disagreement(kernel, reference, [1, 8448]) is None


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (WrongScale, "one code off"),
        (with_fault(lambda key, _: key.add_(2)), "a row is off"),
        (with_fault(lambda key, _: key[:8].zero_()), "a row is off"),
        (with_fault(lambda key, _: key[:1].fill_(0x7F)), "a row is off by nan"),
        (with_fault(lambda _, query: query.mul_(1.05)), "a row is off"),
    ],
)
def test_a_planted_fault_is_caught(kind, message):
    assert message in disagreement(kind(**SHAPES), RopeStore(**SHAPES), [300])
