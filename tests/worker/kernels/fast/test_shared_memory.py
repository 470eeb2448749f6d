"""Tiles were tuned on Hopper, but must also fit GPUs with less than half of its shared memory."""

import json
import os
import subprocess
import sys

import pytest
import torch

from trunkline.worker.kernels.check import trial_sizes
from trunkline.worker.quantization.fp4 import Mxfp4, Nvfp4
from trunkline.worker.quantization.fp8 import Fp8, Mxfp8
from trunkline.worker.quantization.int4 import Int4
from trunkline.worker.quantization.unquantized import Unquantized

pytest.importorskip("triton")

from tests.support.hopper import META, SHARED_BYTES, ShapesOnly
from trunkline.worker.kernels.fast.gemm import hopper, skinny
from trunkline.worker.kernels.fast.runtime import nvrtc

FORMATS = [Unquantized(), Fp8(128), Nvfp4(), Mxfp4(), Mxfp8(), Int4(32), Int4(has_zeros=True)]
SHAPES = [(2048, 5120), (4096, 2048), (7168, 2112), (16384, 7168), (18432, 7168), (28672, 8192), (65536, 4096)]


@pytest.mark.parametrize("format", FORMATS)
def test_the_skinny_gemm_fits_compute_capability_12(monkeypatch, format):
    asked = []
    monkeypatch.setattr(nvrtc, "CudaKernel", lambda *given: asked.append(given[3]) or (lambda *_: None))
    monkeypatch.setattr(skinny, "_kernel", skinny._kernel.__wrapped__)
    monkeypatch.setattr(skinny, "shared_memory_limit", lambda _: SHARED_BYTES[120], raising=False)
    monkeypatch.setattr(hopper, "num_sms", lambda _: 170)
    for inputs, outputs in SHAPES:
        fields = {"inputs": inputs, "outputs": outputs, "format": format, "out_dtype": torch.bfloat16}
        kernel = hopper.HopperLinear(dtype=torch.bfloat16, device=META, **fields)
        for tokens in filter(kernel.config, trial_sizes(144)):
            kernel.trial(tokens, ShapesOnly())
    assert SHARED_BYTES[120] // 2 < max(asked) <= SHARED_BYTES[120]


@pytest.mark.parametrize("format", FORMATS)
def test_hopper_keeps_its_tuned_plans(monkeypatch, format):
    plan, inputs = skinny.Tiling(row_tiles=2, output_tiles=2, groups=1, splits=8, depth=4), 18432
    monkeypatch.setattr(skinny, "shared_memory_limit", lambda _: SHARED_BYTES[90])
    assert plan.fitted(format, inputs, META) == plan


@pytest.mark.slow
@pytest.mark.parametrize(
    "op",
    ["decode_attention", "prefill_attention", "latent_attention", "grouped_linear", "delta_prefill", "experts"],
)
def test_triton_kernels_fit_compute_capability_12(op):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.worker.kernels.fast.shared_memory_needs", "120", op]
    kernels = [*map(json.loads, subprocess.check_output(command, env=environment).splitlines())]
    assert kernels and [kernel for kernel in kernels if kernel["shared"] > SHARED_BYTES[120]] == []
