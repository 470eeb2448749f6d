"""Hopper's attention kernels against the reference, without a GPU."""

import pytest
import torch

from trunkline.worker.kernels.check import disagreement
from trunkline.worker.kernels.ops.attention import DecodeAttention, PrefillAttention

triton = pytest.importorskip("triton")
pytestmark = [
    pytest.mark.skipif(not triton.knobs.runtime.interpret, reason="the interpreter is for machines without a GPU"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # numpy remarks on the infinities in masked lanes.
    pytest.mark.slow,
]
SHAPES = {"dtype": torch.float32, "device": torch.device("cpu"), "head_dim": 64, "page_tokens": 16, "scale": 0.1}


@pytest.fixture(scope="module")
def kernels():
    from tests.support.gluon import interpreted

    return interpreted("trunkline.worker.kernels.fast.gluon_attention")


@pytest.mark.parametrize("merges", [False, True])
def test_decode(kernels, monkeypatch, merges):
    monkeypatch.setattr(kernels.GluonDecodeAttention, "merges_itself", lambda *_: merges)
    shapes = SHAPES | {"heads": 6, "kv_heads": 2}
    assert disagreement(kernels.GluonDecodeAttention(**shapes), DecodeAttention(**shapes), [1, 3]) is None


@pytest.mark.parametrize(("heads", "kv_heads", "tokens"), [(6, 2, 140), (1, 1, 400)])
def test_prefill(kernels, heads, kv_heads, tokens):
    shapes = SHAPES | {"heads": heads, "kv_heads": kv_heads}
    assert disagreement(kernels.GluonPrefillAttention(**shapes), PrefillAttention(**shapes), [1, tokens]) is None
