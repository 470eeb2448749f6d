"""The ops that have no fast version: their trials are ready to judge one."""

import pytest
import torch

from trunkline.worker.kernels.check import disagreement
from trunkline.worker.kernels.ops.formats import Format
from trunkline.worker.kernels.ops.hyper import HyperConnect
from trunkline.worker.kernels.ops.latent import LatentAttention, SelectRows
from trunkline.worker.kernels.ops.latent_inputs import Compress, GroupedLinear, IndexRope, NormRope
from trunkline.worker.kernels.ops.moe import CHOOSE, NO_EXPERT, PADDING, REPLAY
from trunkline.worker.kernels.ops.scored_route import SIGMOID, SQRT_SOFTPLUS, ScoredRoute
from trunkline.worker.kernels.table import FAST_KERNELS

ON_CPU = {"dtype": torch.bfloat16, "device": torch.device("cpu")}
ROWS = {"width": 16, "cache_dtype": torch.bfloat16}
ATTENTION = {**ROWS, "heads": 2, "value_width": 8, "scale": 0.3}
ROUTE = {"experts": 8, "top_k": 2, "renormalize": True, "scale": 2.5}
OPS = [
    (LatentAttention, ATTENTION),
    (LatentAttention, {**ATTENTION, "window": 9, "tokens_per_row": 4, "top_k": 5, "has_sinks": True}),
    (SelectRows, {**ROWS, "heads": 4, "tokens_per_row": 4, "top_k": 5}),
    (Compress, {**ROWS, "ratio": 4, "overlaps": True, "rotated": 4, "eps": 1e-6}),
    (NormRope, {"heads": 2, "width": 16, "normed": 12, "eps": 1e-6, "has_gain": True, "rotated": 4}),
    (IndexRope, {"heads": 2, "width": 16, "rotated": 4, "eps": 1e-6}),
    (GroupedLinear, {"format": Format("fp8", 8), "groups": 2, "rows": 16, "columns": 24, "used": range(8, 16)}),
    (HyperConnect, {"width": 16, "streams": 4, "rounds": 3, "eps": 1e-6, "norm_eps": 1e-6, "is_last": False}),
    (ScoredRoute, {**ROUTE, "scoring": SIGMOID, "groups": 4, "kept_groups": 2}),
    (ScoredRoute, {**ROUTE, "scoring": SQRT_SOFTPLUS, "hashed": True}),
]


def test_every_such_op_is_tried():
    assert {kind.name for kind, _ in OPS} == {name for name, fast in FAST_KERNELS.items() if not fast}


@pytest.mark.parametrize(("kind", "shapes"), OPS, ids=[kind.name for kind, _ in OPS])
def test_a_trial_is_finite_and_repeats(kind, shapes):
    op = kind(**ON_CPU, **shapes)
    assert disagreement(op, op, [1, 23]) is None


@pytest.mark.parametrize("hashed", [False, True])
def test_scored_routing_honours_padding_and_replay(hashed):
    route = ScoredRoute(**ON_CPU, **ROUTE, scoring=SIGMOID, hashed=hashed)
    scores = torch.arange(1, 9).expand(3, 8) / 10
    guide = torch.tensor([[0, 7]], dtype=torch.int16) if hashed else torch.eye(8)[0]
    ids, modes = torch.tensor([[2, 1]] * 3, dtype=torch.int16), torch.tensor([CHOOSE, PADDING, REPLAY])
    weights = route(scores.logit(), guide, torch.zeros(3, dtype=torch.int32), modes, ids)
    assert ids.tolist() == [[0, 7], [NO_EXPERT] * 2, [2, 1]]
    torch.testing.assert_close(weights[[0, 2]], 2.5 * torch.tensor([[1 / 9, 8 / 9], [3 / 5, 2 / 5]]))
