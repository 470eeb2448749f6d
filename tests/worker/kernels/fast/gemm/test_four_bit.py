"""The four-bit kernels for large batches: in the interpreter, compiled for Hopper, and on a GPU."""

import importlib
import json
import os
import subprocess
import sys

import pytest
import torch

from tests.support.kernels import fast_kernel
from tests.worker.kernels.fast.test_fast_kernels import GPT_OSS, INT4_ZEROS, NVFP4, experts
from trunkline.worker.kernels.check import disagreement
from trunkline.worker.kernels.ops.dense import GemmOp
from trunkline.worker.kernels.ops.moe import Experts
from trunkline.worker.quantization.int4 import Int4

triton = pytest.importorskip("triton")
hopper = pytest.importorskip("trunkline.worker.kernels.fast.gemm.hopper")
interpreted = pytest.mark.skipif(not triton.knobs.runtime.interpret, reason="the interpreter is for CPUs")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy remarks on infinities in masked lanes.

ON_CPU = {"dtype": torch.float32, "device": torch.device("cpu")}


def assert_agrees(reference, name, sizes):
    assert disagreement(fast_kernel(reference, name), reference, sizes) is None


@interpreted
@pytest.mark.parametrize("format", [NVFP4, GPT_OSS["format"], Int4(64), INT4_ZEROS])
def test_a_dequantized_linear_layer(format):
    shapes = {"inputs": 384, "outputs": 20, "has_bias": True, "out_dtype": torch.float32}
    assert_agrees(GemmOp(**ON_CPU, **shapes, format=format), "dequantized", [400])


@interpreted
@pytest.mark.slow
@pytest.mark.parametrize(
    ("shapes", "tokens"),
    [
        (experts(4, 2, 288, 160, local_experts=3, **GPT_OSS), 12),  # Partial steps and tiles.
        (experts(2, 1, 896, 128, format=NVFP4), 200),  # The ring wraps, and an expert has two tiles.
        (experts(2, 2, 256, 128, format=INT4_ZEROS), 30),
        (experts(2, 1, 128, 64, format=Int4(32)), 5),
    ],
)
def test_gluon_experts(monkeypatch, shapes, tokens):
    kernels = importlib.import_module("tests.support.gluon").interpreted("gemm.gluon_four_bit")
    monkeypatch.setattr(hopper, "gluon_four_bit", kernels)
    monkeypatch.setattr(hopper, "sm_major", lambda _: 9)
    monkeypatch.setattr(hopper.HopperExperts, "configs", lambda *_: None)
    assert_agrees(Experts(**ON_CPU, **shapes), "hopper", [tokens])


@pytest.mark.slow
def test_gluon_experts_compile_for_hopper():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    flags = ["gpt-oss-20b", "--ops", "experts", "--kernel", "hopper", "--tokens", "8192"]
    output = subprocess.check_output([sys.executable, "-m", "tests.support.hopper", *flags], env=environment)
    kernels = [each for each in map(json.loads, output.splitlines()) if each["kernel"] == "_four_bit_gemm"]
    assert len(kernels) == 2
    assert all(each["shared"] <= 227 << 10 and each["spilled"] <= 128 and not each["races"] for each in kernels), (
        kernels
    )


@pytest.mark.gpu(gib=5, seconds=40)
@pytest.mark.parametrize(
    ("name", "kind", "shapes"),
    [
        ("dequantized", GemmOp, {"inputs": 2048, "outputs": 5120, "format": NVFP4, "out_dtype": torch.bfloat16}),
        ("hopper", Experts, experts(8, 4, 2880, 2880, **GPT_OSS)),
        ("hopper", Experts, experts(16, 8, 2048, 768, format=NVFP4)),
        ("hopper", Experts, experts(16, 8, 2048, 768, format=INT4_ZEROS)),
    ],
)
def test_on_the_gpu(name, kind, shapes):
    if name == "hopper" and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("it needs a Hopper GPU")
    reference = kind(dtype=torch.bfloat16, device=torch.device("cuda", 0), **shapes)
    assert_agrees(reference, name, [30, 90, 8448] if name == "hopper" else [700, 8448])
