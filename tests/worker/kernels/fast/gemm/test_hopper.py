"""Which GEMM runs at which batch size."""

import pytest
import torch

from trunkline.worker.kernels.check import sizes_to_check
from trunkline.worker.quantization.fp4 import Nvfp4
from trunkline.worker.quantization.fp8 import Fp8

hopper = pytest.importorskip("trunkline.worker.kernels.fast.gemm.hopper")


@pytest.fixture(autouse=True)
def on_an_h200(monkeypatch):
    for module in (hopper, hopper.gluon_fp8):
        monkeypatch.setattr(module, "sm_major", lambda _: 9)
    monkeypatch.setattr(hopper, "num_sms", lambda _: 132)


def path(kernel, tokens):
    if kernel.config(tokens):
        return "skinny"
    if kernel.format.is_four_bit:
        return "dequantized" if kernel.dequantizes(tokens) else kernel.weight_only_tiling(tokens)
    return "gluon" if kernel.has_large_tiles(tokens) else "triton"


@pytest.mark.parametrize("format", [Fp8(128), Nvfp4()], ids=["fp8", "nvfp4"])
@pytest.mark.parametrize(("inputs", "outputs"), [(4096, 2048), (2048, 1280), (2048, 512), (5120, 34_816)])
def test_the_start_up_check_reaches_every_path(format, inputs, outputs):
    shapes = {"inputs": inputs, "outputs": outputs, "format": format, "out_dtype": torch.bfloat16}
    kernel = hopper.HopperLinear(dtype=torch.bfloat16, device=torch.device("cpu"), **shapes)
    for most in (256, 1900, 2304, 4352, 8448):
        checked = {path(kernel, tokens) for tokens in sizes_to_check(kernel, most)}
        assert checked == {path(kernel, tokens) for tokens in range(1, most + 1)}, most
