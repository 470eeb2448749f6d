import pytest
import torch

from trunkline.worker.quantization.base import Matrix
from trunkline.worker.quantization.fp4 import Mxfp4

unpack = pytest.importorskip("trunkline.worker.kernels.fast.gemm.dequant")


def nibbles(values):
    return torch.stack([values & 15, values >> 4], dim=-1).flatten(-2)


@pytest.mark.parametrize("shape", [(7, 32), (5, 3, 32)])
def test_codes_are_regrouped_in_place_a_piece_at_a_time(shape, monkeypatch):
    monkeypatch.setattr(unpack, "_REGROUPED_BYTES", 100)
    values = torch.randint(256, shape, dtype=torch.uint8)
    expected = nibbles(values).unflatten(-1, (-1, 4, 8)).transpose(-1, -2).flatten(-3)
    regrouped = unpack.regroup_codes(Mxfp4(), Matrix(values, torch.empty(0)))
    assert regrouped.values.data_ptr() == values.data_ptr() and torch.equal(nibbles(values), expected)
