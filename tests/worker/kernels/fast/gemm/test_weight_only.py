"""The GEMMs for four-bit and MXFP8 weights in larger batches: in the interpreter, compiled for Hopper, and on a GPU."""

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
from trunkline.worker.quantization.fp8 import Mxfp8
from trunkline.worker.quantization.int4 import Int4

triton = pytest.importorskip("triton")
hopper = pytest.importorskip("trunkline.worker.kernels.fast.gemm.hopper")
interpreted = pytest.mark.skipif(not triton.knobs.runtime.interpret, reason="the interpreter is for CPUs")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy remarks on infinities in masked lanes.

ON_CPU = {"dtype": torch.float32, "device": torch.device("cpu")}


def assert_agrees(reference, name, sizes):
    assert disagreement(fast_kernel(reference, name), reference, sizes) is None


@pytest.fixture
def with_gluon(monkeypatch):
    kernels = importlib.import_module("tests.support.gluon").interpreted("gemm.gluon_weight_only")
    monkeypatch.setattr(hopper, "gluon_weight_only", kernels)
    monkeypatch.setattr(hopper, "sm_major", lambda _: 9)
    monkeypatch.setattr(hopper.HopperExperts, "configs", lambda *_: None)
    monkeypatch.setattr(hopper.HopperLinear, "config", lambda *_: None)


def linear(inputs, outputs, format):
    return GemmOp(**ON_CPU, inputs=inputs, outputs=outputs, has_bias=True, out_dtype=torch.float32, format=format)


@interpreted
@pytest.mark.parametrize("format", [NVFP4, GPT_OSS["format"], Int4(64), INT4_ZEROS, Mxfp8()])
def test_a_dequantized_linear_layer(format):
    assert_agrees(linear(384, 20, format), "hopper", [400])


@interpreted
@pytest.mark.usefixtures("with_gluon")
@pytest.mark.parametrize(("inputs", "format", "splits"), [(1632, NVFP4, 2), (128, INT4_ZEROS, 1), (96, Mxfp8(), 1)])
def test_a_gluon_linear_layer(inputs, format, splits):
    reference = linear(inputs, 48, format)
    assert fast_kernel(reference, "hopper").weight_only_tiling(70)[1] == splits
    assert_agrees(reference, "hopper", [70])


@interpreted
@pytest.mark.slow
@pytest.mark.parametrize(
    ("shapes", "tokens"),
    [
        (experts(4, 2, 288, 160, local_experts=3, **GPT_OSS), 12),  # Partial steps and tiles.
        (experts(2, 1, 896, 128, format=NVFP4), 200),  # The ring wraps, and an expert has two tiles.
        (experts(2, 2, 256, 128, format=INT4_ZEROS), 30),
        (experts(2, 1, 128, 64, format=Int4(32)), 5),
        (experts(2, 1, 640, 96, format=Mxfp8()), 70),
    ],
)
@pytest.mark.usefixtures("with_gluon")
def test_gluon_experts(shapes, tokens):
    assert_agrees(Experts(**ON_CPU, **shapes), "hopper", [tokens])


@pytest.mark.slow
@pytest.mark.parametrize("model", ["gpt-oss-20b", "Qwen3-30B-A3B-NVFP4", "Qwen3-30B-A3B-INT4"])
def test_gluon_compiles_for_hopper(model):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    flags = [model, "--ops", "experts", "--kernel", "hopper", "--tokens", "200", "8192"]
    output = subprocess.check_output([sys.executable, "-m", "tests.support.hopper", *flags], env=environment)
    kernels = [each for each in map(json.loads, output.splitlines()) if each["kernel"] == "_weight_only_gemm"]
    assert len(kernels) == 4
    assert all(each["shared"] <= 227 << 10 and each["spilled"] <= 128 and not each["races"] for each in kernels), (
        kernels
    )


@pytest.mark.gpu(gib=5, seconds=40)
@pytest.mark.parametrize(
    ("inputs", "outputs", "format"), [(2880, 9008, GPT_OSS["format"]), (4096, 2048, INT4_ZEROS), (2048, 512, Mxfp8())]
)
def test_linear_layers_on_the_gpu(inputs, outputs, format):
    """`test_fast_kernels` has the experts."""
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("it needs a Hopper GPU")
    shapes = {"inputs": inputs, "outputs": outputs, "format": format, "has_bias": True, "out_dtype": torch.bfloat16}
    assert_agrees(GemmOp(dtype=torch.bfloat16, device=torch.device("cuda", 0), **shapes), "hopper", [3, 30, 150, 700])
